"""Max pooling of a channels-last map, which keeps one byte for each maximum's place where torch keeps eight."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

MAX_WINDOW = 25  # elements. Its loop is unrolled


def _empty_map(like: Tensor, size: Sequence[int]) -> Tensor:
    shape = (*like.shape[:2], *size)
    return torch.empty(shape, dtype=like.dtype, device=like.device, memory_format=torch.channels_last)


def _outputs(x: Tensor, size: Sequence[int], window: Sequence[int]) -> tuple[Tensor, Tensor]:
    y = _empty_map(x, size)
    return y, torch.empty_like(y, dtype=torch.int8)


def _channels_last(x: Tensor) -> Tensor:
    return x.contiguous(memory_format=torch.channels_last)


@torch.library.custom_op("fastpath::max_pool", mutates_args=())
def max_pool(x: Tensor, size: Sequence[int], window: Sequence[int]) -> tuple[Tensor, Tensor]:
    """``size`` is the result's. ``window`` has the kernel's size, the stride and the padding, each as two numbers."""
    from lightning_fastpath.kernels.max_pool import kernel

    y, places = _outputs(x, size, window)
    kernel.run(kernel.max_pool_forward, y, _channels_last(x), y, places, window)
    return y, places


@torch.library.custom_op("fastpath::max_pool_backward", mutates_args=())
def max_pool_backward(dy: Tensor, places: Tensor, size: Sequence[int], window: Sequence[int]) -> Tensor:
    from lightning_fastpath.kernels.max_pool import kernel

    dx = _empty_map(dy, size)
    kernel.run(kernel.max_pool_backward, dx, dx, _channels_last(dy), _channels_last(places), window)
    return dx


def _save(ctx: Any, inputs: tuple[Tensor, Sequence[int], Sequence[int]], output: tuple[Tensor, Tensor]) -> None:
    ctx.save_for_backward(output[1])
    ctx.set_materialize_grads(False)  # or the places would get a map of zeros
    ctx.settings = inputs[0].shape[2:], inputs[2]


def _differentiate(ctx: Any, dy: Tensor | None, _: None) -> tuple[Tensor | None, None, None]:
    return None if dy is None else max_pool_backward(dy, *ctx.saved_tensors, *ctx.settings), None, None


max_pool.register_fake(_outputs)
max_pool_backward.register_fake(lambda dy, places, size, window: _empty_map(dy, size))
max_pool.register_autograd(_differentiate, setup_context=_save)
