"""A wide linear layer with its cross-entropy. The logits' gradient only ever exists for a slice of the classes."""

from typing import Any

import torch
from torch import Tensor

SLICE_ELEMENTS = 1 << 26
_ALIGNED = 256  # a matmul's widest tile


def head_loss(
    x: Tensor, weight: Tensor, bias: Tensor | None, targets: Tensor, width: int, ignored: int, averages: bool
) -> tuple[Tensor, Tensor]:
    """The logits and the fp32 loss. The weight has a multiple of 8 rows: ``width``, and padding."""
    return _HeadLoss.apply(x, weight, bias, targets.contiguous(), width, ignored, averages)  # type: ignore[no-any-return]


@torch.library.custom_op("fastpath::log_sum_exp", mutates_args=["narrow"])
def _log_sum_exp(logits: Tensor, narrow: Tensor | None) -> Tensor:
    """``narrow`` gets the logits without their padding."""
    from lightning_fastpath.kernels.head_loss import kernel

    return kernel.forward(logits, logits if narrow is None else narrow)


@torch.library.custom_op("fastpath::logit_gradients", mutates_args=["out"])
def _logit_gradients(
    logits: Tensor, sums: Tensor, targets: Tensor, scales: Tensor, out: Tensor, first: int, width: int
) -> None:
    from lightning_fastpath.kernels.head_loss import kernel

    kernel.backward(logits, sums, targets, scales, out, first, width)


class _HeadLoss(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        targets: Tensor,
        width: int,
        ignored: int,
        averages: bool,
    ) -> tuple[Tensor, Tensor]:
        wide = x.new_empty(*x.shape[:-1], len(weight))
        rows, flat = wide.flatten(0, -2), x.flatten(0, -2)
        torch.mm(flat, weight.T, out=rows) if bias is None else torch.addmm(bias, flat, weight.T, out=rows)
        logits = wide if width == len(weight) else x.new_empty(*x.shape[:-1], width)
        sums, counts = _log_sum_exp(rows, None if logits is wide else logits), targets != ignored
        picked = rows[:, :width].gather(1, (targets * counts)[:, None])  # which refuses a class that does not exist
        losses = torch.where(counts, sums[:, 0] - picked[:, 0] + sums[:, 1], 0)
        divisor = counts.sum() if averages else counts.new_ones(())
        ctx.save_for_backward(x, weight, wide, sums, targets, counts, divisor)
        ctx.set_materialize_grads(False)
        ctx.width = width
        return logits, losses.sum() / divisor

    @staticmethod
    def backward(ctx: Any, of_logits: Tensor | None, of_loss: Tensor | None) -> tuple[Tensor | None, ...]:
        x, weight, wide, sums, targets, counts, divisor = ctx.saved_tensors
        rows, flat = wide.flatten(0, -2), x.flatten(0, -2)
        scales = torch.where(counts, (0.0 if of_loss is None else of_loss) / divisor, 0)
        dx = flat.new_zeros(flat.shape, dtype=torch.float32) if ctx.needs_input_grad[0] else None
        dweight = weight.new_empty(weight.shape) if ctx.needs_input_grad[1] else None
        dbias = weight.new_empty(len(weight)) if ctx.needs_input_grad[2] else None
        step = _slice_width(*rows.shape)
        memory = rows.new_empty(len(rows) * step)
        for first in range(0, len(weight), step):
            classes = slice(first, first + step)
            part = weight[classes]
            gradient = memory[: len(rows) * len(part)].view(len(rows), -1)
            _logit_gradients(rows, sums, targets, scales, gradient, first, ctx.width)
            if of_logits is not None:
                gradient[:, : max(ctx.width - first, 0)] += of_logits[..., classes].flatten(0, -2)
            if dx is not None:
                dx += _product_in_fp32(gradient, part)
            if dweight is not None:
                torch.mm(gradient.T, flat, out=dweight[classes])
            if dbias is not None:
                torch.sum(gradient, 0, out=dbias[classes])
        return dx if dx is None else dx.to(x.dtype).view(x.shape), dweight, dbias, None, None, None, None


def _slice_width(rows: int, classes: int) -> int:
    """Even slices, so that none is too narrow for a good matmul."""
    slices = -(-rows * classes // SLICE_ELEMENTS)
    return min(-(-classes // (slices * _ALIGNED)) * _ALIGNED, classes)


def _product_in_fp32(left: Tensor, right: Tensor) -> Tensor:
    """The slices' products are summed before they are rounded, as one matmul would do."""
    return torch.mm(left, right, out_dtype=torch.float32) if left.is_cuda else left.float() @ right.float()
