"""Autocast, and Lightning's names for precisions."""

from dataclasses import dataclass

import torch

from lightning_fastpath.errors import ConfigError, nearest

_MIXED = {"16-mixed": torch.float16, "16": torch.float16, "bf16-mixed": torch.bfloat16, "bf16": torch.bfloat16}
_TRUE = {
    "16-true": torch.float16,
    "bf16-true": torch.bfloat16,
    "32-true": torch.float32,
    "32": torch.float32,
    "64-true": torch.float64,
    "64": torch.float64,
}


@dataclass(frozen=True)
class Precision:
    autocast: torch.dtype | None
    weights: torch.dtype | None


def parse_precision(name: str | int) -> Precision:
    key = str(name)
    if key not in _MIXED and key not in _TRUE:
        raise ConfigError(f"`precision` cannot be {name!r}. {nearest(name, [*_MIXED, *_TRUE])}")
    return Precision(autocast=_MIXED.get(key), weights=_TRUE.get(key))


def autocast_dtype(device_type: str) -> torch.dtype | None:
    return torch.get_autocast_dtype(device_type) if torch.is_autocast_enabled(device_type) else None


def autocast(device_type: str, dtype: torch.dtype | None) -> torch.autocast:
    """Autocast to ``dtype``, or none. Its weight cache is off: a cached cast would be missing from a CUDA graph."""
    return torch.autocast(device_type, dtype=dtype, enabled=dtype is not None, cache_enabled=False)


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def converted(dtype: torch.dtype, tensor: torch.Tensor) -> torch.Tensor:
    return tensor.to(dtype) if tensor.is_floating_point() else tensor
