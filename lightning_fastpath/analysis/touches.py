"""Which tensors a call hands to torch, be it only for their shape."""

from typing import Any

from torch.overrides import TorchFunctionMode

from lightning_fastpath.core.observer import tensors_in


class TouchProbe(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self.ids: set[int] = set()  # they tell only of tensors that have lived throughout the call

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.ids.update(map(id, tensors_in((args, kwargs))))
        return func(*args, **(kwargs or {}))
