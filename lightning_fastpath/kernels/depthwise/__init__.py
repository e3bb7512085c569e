"""A channels-last depthwise convolution of stride 1. Its input's gradient is one with the mirrored filter.

The ops take maps as (samples, height, width, channels), and a filter's taps as (height, width, channels).
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

_SUMS = 1 << 15  # partial ones for each row of the filter, in enough programs to fill a GPU


def _output(x: Tensor, taps: Tensor, bias: Tensor | None, padding: Sequence[int]) -> Tensor:
    height, width = (x.shape[1 + axis] + 2 * padding[axis] - taps.shape[axis] + 1 for axis in range(2))
    return x.new_empty(len(x), height, width, x.shape[-1])


def _partial_sums(x: Tensor, dy: Tensor, padding: Sequence[int]) -> Tensor:
    height, width = (x.shape[1 + axis] + 2 * padding[axis] - dy.shape[1 + axis] + 1 for axis in range(2))
    parts = max(min(_SUMS // (width * x.shape[-1]), dy.shape[:3].numel() // 256), 1)
    return x.new_empty(parts, height, width, x.shape[-1], dtype=torch.float32)


@torch.library.custom_op("fastpath::depthwise_taps", mutates_args=())
def convolve(x: Tensor, taps: Tensor, bias: Tensor | None, padding: Sequence[int]) -> Tensor:
    from lightning_fastpath.kernels.depthwise import kernel

    y = _output(x, taps, bias, padding)
    kernel.forward(x.contiguous(), taps.contiguous(), bias if bias is None else bias.contiguous(), y, padding)
    return y


@torch.library.custom_op("fastpath::depthwise_tap_gradients", mutates_args=())
def tap_gradients(x: Tensor, dy: Tensor, padding: Sequence[int]) -> Tensor:
    """In parts, which are still to be summed."""
    from lightning_fastpath.kernels.depthwise import kernel

    sums = _partial_sums(x, dy, padding)
    kernel.backward(x.contiguous(), dy.contiguous(), sums, padding)
    return sums


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[:2])
    ctx.padding = inputs[3]


def _differentiate(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
    (x, taps), dy, wanted = ctx.saved_tensors, dy.contiguous(), ctx.needs_input_grad
    padding = [side - 1 - each for side, each in zip(taps.shape[:2], ctx.padding, strict=True)]
    return (
        convolve(dy, taps.flip(0, 1), None, padding) if wanted[0] else None,
        tap_gradients(x, dy, ctx.padding).sum(0) if wanted[1] else None,
        dy.sum((0, 1, 2)) if wanted[2] else None,
        None,
    )


def depthwise(x: Tensor, weight: Tensor, bias: Tensor | None, padding: Sequence[int], dtype: torch.dtype) -> Tensor:
    """On a convolution's own operands."""
    maps, taps = (each.to(dtype).contiguous() for each in (x.movedim(1, -1), weight[:, 0].movedim(0, -1)))
    return convolve(maps, taps, None if bias is None else bias.to(dtype), padding).movedim(-1, 1)  # type: ignore[no-any-return]


convolve.register_fake(_output)
tap_gradients.register_fake(_partial_sums)
convolve.register_autograd(_differentiate, setup_context=_save)
torch.library.define(
    "fastpath::depthwise", "(Tensor x, Tensor weight, Tensor? bias, int[] padding, ScalarType dtype) -> Tensor"
)
torch.library.impl("fastpath::depthwise", "CompositeImplicitAutograd", depthwise)
