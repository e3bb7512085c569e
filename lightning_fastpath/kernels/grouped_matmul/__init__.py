"""The experts' matmuls of a mixture in fp32, in one launch. Torch reads the offsets on the host and loops."""

from typing import Any

import torch
from torch import Tensor


def grouped_matmul(rows: Tensor, weights: Tensor, ends: Tensor, splits: bool) -> Tensor:
    """``rows[ends[g - 1] : ends[g]] @ weights[g]`` for each group, and zero for any later row.

    With ``splits``, each operand is the sum of two bf16 numbers, and tensor cores multiply those.
    """
    return _GroupedMatmul.apply(rows, weights, ends.contiguous(), splits)


class _GroupedMatmul(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, weights: Tensor, ends: Tensor, splits: bool) -> Tensor:
        from lightning_fastpath.kernels.grouped_matmul import kernel

        ctx.save_for_backward(rows, weights, ends)
        ctx.splits = splits
        with torch.cuda.device_of(rows):
            return kernel.products(rows, weights, ends, splits)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, Tensor | None, None, None]:
        from lightning_fastpath.kernels.grouped_matmul import kernel

        (rows, weights, ends), (for_rows, for_weights, *_) = ctx.saved_tensors, ctx.needs_input_grad
        with torch.cuda.device_of(rows):
            of_rows = kernel.products(gradient, weights.mT, ends, ctx.splits) if for_rows else None
            of_weights = kernel.sums(rows, gradient, ends, weights, ctx.splits) if for_weights else None
        return of_rows, of_weights, None, None
