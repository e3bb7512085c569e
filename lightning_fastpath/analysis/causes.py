"""Known causes of a slow region, as its analysed calls show them. Each is a name and an explanation with a fix."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from lightning_fastpath._compat.tensors import storage_id
from lightning_fastpath.analysis.effects import OpEffects
from lightning_fastpath.core.observer import tensors_in
from lightning_fastpath.core.precision import dtype_name
from lightning_fastpath.core.pytree import is_ordinary
from lightning_fastpath.core.shapes import span

Cause = tuple[str, str]

_NOTABLE_SHARE = 0.05  # of the multiplications. Models keep small parts in fp32 on purpose, such as rotary angles


class InputHistory:
    def __init__(self) -> None:
        self._first: dict[tuple[torch.Size, ...], list[tuple[tuple[int, ...], torch.dtype]]] = {}  # by sizes

    def causes(self, tensors: Sequence[Tensor], batch: object) -> Iterator[Cause]:
        loaded = set(map(storage_id, filter(is_ordinary, tensors_in(batch))))
        forms = [(tensor.stride(), tensor.dtype) for tensor in tensors]
        first = self._first.setdefault(tuple(tensor.shape for tensor in tensors), forms)
        for index, (tensor, (strides, dtype)) in enumerate(zip(tensors, first, strict=True)):
            name = f"input {index} of size {list(tensor.shape)}"
            if tensor.dtype != dtype:
                seen = f"{dtype_name(dtype)} and as {dtype_name(tensor.dtype)}"
                yield "recompile", f"{name} comes as {seen}, and each is prepared. Give it one dtype"
            elif tensor.stride() != strides:
                seen = f"{list(strides)} and {list(tensor.stride())}"
                yield "recompile", f"{name} comes with the strides {seen}, and each is prepared. Call .contiguous()"
            if span(tensor) > tensor.numel() > 0 and storage_id(tensor) in loaded:
                yield "copy", f"{name} is a slice with gaps, which most kernels copy first. Stack it in the loader"


def causes_in(effects: OpEffects, device_type: str, autocast: torch.dtype | None) -> Iterator[Cause]:
    if effects.slow_attention:
        usual = "its dtype, mask, dropout or head width suits no fused kernel, or those are switched off"
        yield "slow attention", f"scaled_dot_product_attention fell to its math path: {usual}"
    work = effects.matmul_work
    if (share := work[torch.float32] / max(work.total(), 1)) >= _NOTABLE_SHARE and (autocast or device_type == "cuda"):
        fix = f"Leave autocast on at {effects.largest_fp32_matmul[1]}" if autocast else 'Use precision="bf16-mixed"'
        yield "fp32", f"{'most' if share > 0.5 else 'part'} of the work of matmuls and convolutions is in fp32. {fix}"
