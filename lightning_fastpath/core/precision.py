"""The numerical settings that a call runs under, and Lightning's names for them."""

from collections.abc import Iterator
from contextlib import contextmanager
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


@dataclass(frozen=True)
class Ambient:
    """The settings in force where a region is called.

    They are read at the call, not from the Trainer's flag, so that they also hold for
    a block that the user keeps in fp32 and for a step that enters autocast by itself.
    """

    device_type: str
    autocast: torch.dtype | None
    default_dtype: torch.dtype
    grad_enabled: bool
    tf32: tuple[bool, bool]
    kernel_choices: tuple[bool, ...]

    @classmethod
    def current(cls, device_type: str) -> "Ambient":
        cuda, cudnn = torch.backends.cuda, torch.backends.cudnn
        return cls(
            device_type,
            autocast_dtype(device_type),
            torch.get_default_dtype(),
            torch.is_grad_enabled(),
            (cuda.matmul.fp32_precision == "tf32", cudnn.conv.fp32_precision == "tf32"),  # type: ignore[attr-defined]
            (
                torch.are_deterministic_algorithms_enabled(),
                bool(cudnn.enabled),
                bool(cudnn.deterministic),
                cuda.flash_sdp_enabled(),
                cuda.mem_efficient_sdp_enabled(),
                cuda.cudnn_sdp_enabled(),
            ),
        )

    @contextmanager
    def restored(self) -> Iterator[None]:
        """The call's autocast, default dtype and grad mode, wherever its forward has to run."""
        previous = torch.get_default_dtype()
        torch.set_default_dtype(self.default_dtype)
        try:
            with autocast(self.device_type, self.autocast), torch.set_grad_enabled(self.grad_enabled):
                yield
        finally:
            torch.set_default_dtype(previous)
