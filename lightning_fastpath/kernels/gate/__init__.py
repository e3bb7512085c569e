"""One half of the last dimension times an activation of the other, as in GEGLU and SwiGLU.

Inductor's backward for it is a masked concatenation that runs at a third of the memory's speed.
"""

from typing import Any

import torch
from torch import Tensor


def _output(x: Tensor, activation: str, gate_first: bool) -> Tensor:
    return x.new_empty((*x.shape[:-1], x.shape[-1] // 2))


@torch.library.custom_op("fastpath::gate", mutates_args=())
def gate(x: Tensor, activation: str, gate_first: bool) -> Tensor:
    from lightning_fastpath.kernels.gate import kernel

    y = _output(x, activation, gate_first)
    kernel.run(x.contiguous(), y, None, activation, gate_first)
    return y


@torch.library.custom_op("fastpath::gate_backward", mutates_args=())
def gate_backward(dy: Tensor, x: Tensor, activation: str, gate_first: bool) -> Tensor:
    from lightning_fastpath.kernels.gate import kernel

    dx = x.new_empty(x.shape)
    kernel.run(x.contiguous(), dy.contiguous(), dx, activation, gate_first)
    return dx


def _save(ctx: Any, inputs: tuple[Tensor, str, bool], output: Tensor) -> None:
    ctx.save_for_backward(inputs[0])
    ctx.settings = inputs[1:]


gate.register_fake(_output)
gate_backward.register_fake(lambda dy, x, activation, gate_first: x.new_empty(x.shape))
gate.register_autograd(
    lambda ctx, dy: (gate_backward(dy, *ctx.saved_tensors, *ctx.settings), None, None), setup_context=_save
)
