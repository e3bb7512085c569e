"""Bilinear upsampling whose backward pass is two matmuls. Torch's adds each gradient to four places, with atomics."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F


def _weights(inputs: int, outputs: int, align_corners: bool, device: torch.device) -> Tensor:
    """How much of each input goes into each output, along one axis."""
    identity = torch.eye(inputs, dtype=torch.float32, device=device)
    return F.interpolate(identity[None], outputs, mode="linear", align_corners=align_corners)[0]


class _Upsampling(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, size: Sequence[int], align_corners: bool) -> Tensor:
        ctx.sides, ctx.align_corners = x.shape[2:], align_corners
        return F.interpolate(x, list(size), mode="bilinear", align_corners=align_corners)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        with torch.autocast(gradient.device.type, enabled=False):
            sides = zip(ctx.sides, gradient.shape[2:], strict=True)
            rows, columns = (_weights(*pair, ctx.align_corners, gradient.device) for pair in sides)
            narrow = F.linear(gradient.float().contiguous(), columns)
            return F.linear(narrow.mT.contiguous(), rows).mT.to(gradient.dtype), None, None


def upsample_bilinear(x: Tensor, size: Sequence[int], align_corners: bool, dtype: torch.dtype) -> Tensor:
    with torch.autocast(x.device.type, enabled=False):
        return _Upsampling.apply(x.to(dtype), size, align_corners)


torch.library.define(
    "fastpath::upsample_bilinear", "(Tensor x, int[] size, bool align_corners, ScalarType dtype) -> Tensor"
)
torch.library.impl("fastpath::upsample_bilinear", "CompositeImplicitAutograd", upsample_bilinear)
