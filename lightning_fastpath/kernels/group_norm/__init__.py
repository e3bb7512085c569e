"""GroupNorm with an optional SiLU, for channels-last and contiguous maps."""

from lightning_fastpath.kernels.group_norm.op import group_norm

__all__ = ["group_norm"]
