"""A cast that also swaps the last two dimensions: a weight becomes channels-last at the price of autocast's cast."""

from typing import Any

import torch
from torch import Tensor

from lightning_fastpath import kernels

_LARGE = 1 << 20  # elements. Torch's own copy of fewer is done before our kernel is launched


def copy_(target: Tensor, source: Tensor) -> Tensor:
    """``target.copy_(source)``, which in torch takes several times as long where only one is channels-last."""
    if _LARGE <= source.numel() < 1 << 31 and (pair := _as_transposes(target, source)):
        from lightning_fastpath.kernels.transpose import kernel

        with torch.cuda.device_of(source):
            kernel.run(*pair)
        return target
    return target.copy_(source)


def _as_transposes(target: Tensor, source: Tensor) -> tuple[Tensor, Tensor] | None:
    is_alike = source.dim() > 2 and (source.shape, source.device) == (target.shape, target.device)
    is_plain = all(type(each) is Tensor and each.dtype in kernels.DTYPES for each in (source, target))
    if not (is_alike and is_plain and kernels.on_gpu(source.device.type)) or source.requires_grad or source.is_neg():
        return None
    if source.is_contiguous() and target.movedim(1, -1).is_contiguous():
        return source.flatten(2), target
    if target.is_contiguous() and source.movedim(1, -1).is_contiguous():
        return source.movedim(1, -1).flatten(1, -2), target
    return None


def _buffer(x: Tensor, dtype: torch.dtype) -> Tensor:
    return x.new_empty((x.shape[0], x.shape[2], x.shape[1]), dtype=dtype)


@torch.library.custom_op("fastpath::transpose_cast", mutates_args=())
def transpose_cast(x: Tensor, dtype: torch.dtype) -> Tensor:
    """``x.transpose(1, 2).to(dtype).contiguous()`` for a 3-D tensor."""
    from lightning_fastpath.kernels.transpose import kernel

    y = _buffer(x, dtype)
    if x.numel():
        with torch.cuda.device_of(x):
            kernel.run(x.contiguous(), y)
    return y


def _save(ctx: Any, inputs: tuple[Tensor, torch.dtype], output: Tensor) -> None:
    ctx.dtype = inputs[0].dtype


def _differentiate(ctx: Any, dy: Tensor) -> tuple[Tensor, None]:
    return transpose_cast(dy, ctx.dtype), None


transpose_cast.register_fake(_buffer)
transpose_cast.register_autograd(_differentiate, setup_context=_save)
