"""Norms that apply their activation themselves: APEX's, and this package's."""

from typing import Any

import torch
from torch import Tensor, nn

from lightning_fastpath import kernels
from lightning_fastpath.nn import GroupNorm
from lightning_fastpath.rewrites.protocol import count, resolve


def has_own_activation(module: nn.Module) -> bool:
    """A subclass with another ``forward`` does not count."""
    forward = type(module).forward
    is_apex = forward.__module__.startswith("apex.contrib.group_norm") and forward.__qualname__ == "GroupNorm.forward"
    return (is_apex or forward is GroupNorm.forward) and module.act in (None, "", "silu", "swish")


class ActivatingGroupNorm:
    fastpath_kernel: Any

    def forward(self: Any, input: Tensor) -> Tensor:
        if input.dtype not in kernels.DTYPES:
            return super().forward(input)  # type: ignore[misc]
        if not torch.compiler.is_compiling():
            input = resolve(input)
            count(self.fastpath_kernel.counts(bool(self.act)))
        op = self.fastpath_kernel.op
        return op(input, self.num_groups, self.weight, self.bias, self.eps, bool(self.act), input.dtype)
