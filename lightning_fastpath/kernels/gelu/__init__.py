"""The GELU after a linear layer. Its backward kernel also sums the gradient of that layer's bias.

Inductor's kernels for it are limited by `erf` and not by memory, and the sum reads the whole gradient once more.
"""

from typing import Any

import torch
from torch import Tensor

ROWS = 64  # that one program sums


def _gradients(dy: Tensor, x: Tensor, is_tanh: bool) -> tuple[Tensor, Tensor]:
    rows = x.shape[:-1].numel()
    return x.new_empty(x.shape), x.new_empty(-(-rows // ROWS), x.shape[-1], dtype=torch.float32)


@torch.library.custom_op("fastpath::gelu", mutates_args=())
def gelu(x: Tensor, bias: Tensor | None, is_tanh: bool) -> Tensor:
    """``bias`` has been added to ``x`` already, but detached. It gets its gradient from here."""
    from lightning_fastpath.kernels.gelu import kernel

    y = x.new_empty(x.shape)
    kernel.forward(x.contiguous(), y, is_tanh)
    return y


@torch.library.custom_op("fastpath::gelu_backward", mutates_args=())
def gelu_backward(dy: Tensor, x: Tensor, is_tanh: bool) -> tuple[Tensor, Tensor]:
    from lightning_fastpath.kernels.gelu import kernel

    dx, sums = _gradients(dy, x, is_tanh)
    kernel.backward(dy.contiguous(), x.contiguous(), dx, sums, ROWS, is_tanh)
    return dx, sums


def _save(ctx: Any, inputs: tuple[Tensor, Tensor | None, bool], output: Tensor) -> None:
    ctx.save_for_backward(inputs[0])
    ctx.is_tanh = inputs[2]


def _differentiate(ctx: Any, dy: Tensor) -> tuple[Tensor, Tensor | None, None]:
    dx, sums = gelu_backward(dy, *ctx.saved_tensors, ctx.is_tanh)
    return dx, sums.sum(0) if ctx.needs_input_grad[1] else None, None


gelu.register_fake(lambda x, bias, is_tanh: x.new_empty(x.shape))
gelu_backward.register_fake(_gradients)
gelu.register_autograd(_differentiate, setup_context=_save)
