"""Layers to use directly, with or without the plugin."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from lightning_fastpath import kernels
from lightning_fastpath.core.versions import torch_obstacle

__all__ = ["GroupNorm"]

_KERNEL_DEVICES: tuple[str, ...] = ()
if not torch_obstacle():
    from lightning_fastpath.kernels import group_norm as _registers_the_op  # noqa: F401

    _KERNEL_DEVICES = tuple(kind for kind in ("cuda", "cpu") if kernels.why_unavailable(kind) is None)


class GroupNorm(nn.GroupNorm):
    """GroupNorm, and a SiLU if ``act`` is "silu" or "swish", in one reproducible kernel. The arguments are APEX's.

    The result has the dtype and layout of the input. Where the kernel cannot run, torch's own norm does.
    """

    def __init__(
        self,
        num_groups: int,
        num_channels: int,
        eps: float = 1e-5,
        affine: bool = True,
        device: Any = None,
        dtype: torch.dtype | None = None,
        act: str | None = None,
    ) -> None:
        if act and (not isinstance(act, str) or act.lower() not in ("silu", "swish")):
            raise ValueError(f'`act` cannot be {act!r}. Use "silu", "swish" or None, and apply any other one yourself.')
        super().__init__(num_groups, num_channels, eps, affine, device, dtype)
        self.act = act.lower() if act else act

    def forward(self, input: Tensor) -> Tensor:
        if input.dim() < 2 or input.shape[1] != self.num_channels:
            raise ValueError(f"Expected an input of [batch, {self.num_channels}, ...], not {list(input.shape)}.")
        if input.device.type in _KERNEL_DEVICES and input.dtype in kernels.DTYPES:
            arguments = (self.num_groups, self.weight, self.bias, self.eps, bool(self.act), input.dtype)
            return torch.ops.fastpath.group_norm(input, *arguments)
        wide = torch.promote_types(input.dtype, torch.float32)
        weight, bias = (self.weight.to(wide), self.bias.to(wide)) if self.affine else (None, None)
        # Contiguous, because torch's CPU backward can crash on channels-last.
        output = F.group_norm(input.to(wide).contiguous(), self.num_groups, weight, bias, self.eps)
        return torch.empty_like(input).copy_(F.silu(output) if self.act else output)

    def extra_repr(self) -> str:
        return super().extra_repr() + (f", act={self.act}" if self.act else "")
