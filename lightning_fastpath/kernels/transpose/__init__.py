"""A cast that also swaps the last two dimensions: a weight becomes channels-last at the price of autocast's cast."""

from typing import Any

import torch
from torch import Tensor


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
