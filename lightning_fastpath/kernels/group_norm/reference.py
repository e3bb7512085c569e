"""What the kernel computes, in plain PyTorch and fp64."""

from torch import Tensor
from torch.nn import functional as F


def group_norm_reference(
    x: Tensor, groups: int, weight: Tensor | None, bias: Tensor | None, eps: float, silu: bool
) -> Tensor:
    grouped = x.double().reshape(x.shape[0], groups, -1)
    centered = grouped - grouped.mean(-1, keepdim=True)
    y = (centered * (centered.square().mean(-1, keepdim=True) + eps).rsqrt()).reshape(x.shape)
    per_channel = (-1, *[1] * (x.dim() - 2))
    if weight is not None:
        y = y * weight.double().view(per_channel)
    if bias is not None:
        y = y + bias.double().view(per_channel)
    return F.silu(y) if silu else y
