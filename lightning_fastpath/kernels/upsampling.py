"""Upsampling whose backward pass is two matmuls, or a sum of slices. Inductor's scatters the gradient with atomics."""

from collections.abc import Sequence
from functools import reduce
from itertools import product
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F


def _weights(inputs: int, outputs: int, align_corners: bool, device: torch.device) -> Tensor:
    """How much of each input goes into each output, along one axis."""
    identity = torch.eye(inputs, dtype=torch.float32, device=device)
    return F.interpolate(identity[None], outputs, mode="linear", align_corners=align_corners)[0]


class _Bilinear(torch.autograd.Function):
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


class _Nearest(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, factors: Sequence[int]) -> Tensor:
        ctx.factors = factors
        return F.interpolate(x, scale_factor=[float(each) for each in factors])

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        """Unlike a reduction, the sum keeps the gradient's layout."""
        wide = gradient.float()
        places = product(*([slice(first, None, step) for first in range(step)] for step in (1, 1, *ctx.factors)))
        return reduce(torch.add, (wide[place] for place in places)).to(gradient.dtype), None


def upsample_nearest(x: Tensor, factors: Sequence[int], dtype: torch.dtype) -> Tensor:
    with torch.autocast(x.device.type, enabled=False):
        return _Nearest.apply(x.to(dtype), factors)


def upsample_bilinear(x: Tensor, size: Sequence[int], align_corners: bool, dtype: torch.dtype) -> Tensor:
    with torch.autocast(x.device.type, enabled=False):
        return _Bilinear.apply(x.to(dtype), size, align_corners)


torch.library.define(
    "fastpath::upsample_bilinear", "(Tensor x, int[] size, bool align_corners, ScalarType dtype) -> Tensor"
)
torch.library.impl("fastpath::upsample_bilinear", "CompositeImplicitAutograd", upsample_bilinear)
torch.library.define("fastpath::upsample_nearest", "(Tensor x, int[] factors, ScalarType dtype) -> Tensor")
torch.library.impl("fastpath::upsample_nearest", "CompositeImplicitAutograd", upsample_nearest)
