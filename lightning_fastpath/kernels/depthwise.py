"""A depthwise convolution of stride 1, whose input's gradient is a convolution with the mirrored filter.

cuDNN's own kernel for that gradient takes about twice as long as its forward kernel.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F


class _Depthwise(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, padding: Sequence[int]) -> Tensor:
        ctx.save_for_backward(x, weight)
        ctx.padding = padding
        return F.conv2d(x, weight, bias, padding=padding, groups=len(weight))

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        dy, channels = dy.contiguous(memory_format=torch.channels_last), len(weight)
        padding = [side - 1 - each for side, each in zip(weight.shape[2:], ctx.padding, strict=True)]
        settings = [channels], [1, 1], ctx.padding, [1, 1], False, [0, 0], channels, [False, True, False]
        trains_weight, trains_bias = ctx.needs_input_grad[1:3]
        with torch.autocast(dy.device.type, enabled=False):
            dx = F.conv2d(dy, weight.flip(2, 3), padding=padding, groups=channels)
            dw = torch.ops.aten.convolution_backward(dy, x, weight, *settings)[1] if trains_weight else None
            return dx, dw, dy.sum((0, 2, 3)) if trains_bias else None, None


def depthwise(x: Tensor, weight: Tensor, bias: Tensor | None, padding: Sequence[int], dtype: torch.dtype) -> Tensor:
    with torch.autocast(x.device.type, enabled=False):
        return _Depthwise.apply(x.to(dtype), weight.to(dtype), None if bias is None else bias.to(dtype), padding)


torch.library.define(
    "fastpath::depthwise", "(Tensor x, Tensor weight, Tensor? bias, int[] padding, ScalarType dtype) -> Tensor"
)
torch.library.impl("fastpath::depthwise", "CompositeImplicitAutograd", depthwise)
