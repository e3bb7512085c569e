"""The process-wide settings of torch that a call runs under."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass

import torch

from lightning_fastpath._compat.dispatch import default_device
from lightning_fastpath.core.precision import autocast, autocast_dtype


@dataclass(frozen=True)
class GlobalState:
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
    default_device: torch.device | None = None

    @classmethod
    def current(cls, device_type: str) -> "GlobalState":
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
            default_device(),
        )

    @contextmanager
    def restored(self) -> Iterator[None]:
        """The call's autocast, defaults and grad mode, wherever its forward has to run."""
        previous = torch.get_default_dtype()
        torch.set_default_dtype(self.default_dtype)
        torch.clear_autocast_cache()  # an autocast inside the call may fill it, and each pass has to do the same work
        try:
            is_lost = self.default_device is not None and self.default_device != default_device()
            with (
                torch.device(self.default_device) if is_lost and self.default_device else nullcontext(),
                autocast(self.device_type, self.autocast),
                torch.set_grad_enabled(self.grad_enabled),
            ):
                yield
        finally:
            torch.set_default_dtype(previous)
