"""The arithmetic of a step, and what a card could do at best."""

from typing import Any

import torch
from torch.utils.flop_counter import flop_registry

from lightning_fastpath.core.log import log_swallowed
from lightning_fastpath.core.observer import ObserverMode

# Dense 16-bit TFLOP/s from NVIDIA's data sheets. The first entry whose words are all in the card's name counts.
_PEAKS = {
    "B200": 2250.0,
    "H200 NVL": 835.5,
    "H200": 989.5,
    "H100 NVL": 835.5,
    "H100 PCIe": 756.5,
    "H100": 989.5,
    "A100": 312.0,
    "L40S": 362.0,
    "L4": 121.0,
    "A10": 125.0,
}


def peak_tflops(device: torch.device) -> float | None:
    words = set(torch.cuda.get_device_name(device).replace("-", " ").split()) if device.type == "cuda" else set()
    return None if "MIG" in words else next((peak for card, peak in _PEAKS.items() if words >= {*card.split()}), None)


class FlopCounter(ObserverMode):
    """Counts matmuls, convolutions and attention. Unlike torch's own counter, it decomposes nothing."""

    def __init__(self) -> None:
        super().__init__()
        self.flops: int | None = 0  # None if something could not be counted

    def note(self, op: Any, args: Any, kwargs: dict[str, Any], result: Any) -> None:
        formula = flop_registry.get(getattr(op, "overloadpacket", None))
        if formula is not None and self.flops is not None:
            try:
                is_plain = all(type(each) in (torch.Tensor, torch.nn.Parameter) for each in args[:2])
                self.flops = self.flops + formula(*args, **kwargs, out_val=result) if is_plain else None
            except Exception as error:
                log_swallowed(f"the FLOPs of {op} cannot be counted", error)
                self.flops = None
