"""Values that a call reads from the device although they follow from its sizes alone.

transformers, for one, counts out the positions of a batch and then asks whether they restart. A CUDA graph cannot
ask, but it can be told the answer.
"""

import sys
from collections.abc import Iterable, Sequence
from types import CodeType, FrameType
from typing import Any

import torch
from torch import Tensor
from torch.multiprocessing.reductions import StorageWeakRef

from lightning_fastpath._compat.tensors import DLPACK_EXPORTS, storage_id
from lightning_fastpath.guards.libraries import is_library

Place = tuple[CodeType, int] | None

_LEAVES_VALUES_OPEN = ("empty", "resize", "set_", "lift_fresh")
_HANDS_OUT_MEMORY = ("data_ptr", "numpy", *DLPACK_EXPORTS)


class Constants:
    """Follows the whole numbers that torch's own operators make from no other tensor."""

    def __init__(self) -> None:
        self.answers: dict[Place, Any] = {}  # None for a line that also reads other values
        self._storages: dict[int, StorageWeakRef] = {}  # the reference keeps the id from being used again

    def __contains__(self, tensor: Tensor) -> bool:
        return storage_id(tensor) in self._storages

    def note_operator(self, op: Any, inputs: Sequence[Tensor], results: Iterable[Tensor]) -> None:
        """``results`` are all tensors that it returned or wrote to."""
        if op.namespace != "aten":  # it may write to more than it declares
            self._storages.clear()
            return
        is_constant = (
            torch.Tag.nondeterministic_seeded not in op.tags
            and not any(word in op.name() for word in _LEAVES_VALUES_OPEN)
            and all(tensor in self for tensor in inputs)
        )
        for tensor in results:
            if is_constant and not (tensor.is_floating_point() or tensor.is_complex()):
                self._storages[storage_id(tensor)] = StorageWeakRef(tensor.untyped_storage())
            else:
                self._storages.pop(storage_id(tensor), None)

    def note_native_call(self, name: str, home: str | None, is_extension: bool) -> None:
        """A Triton kernel or a C extension writes unseen."""
        if name in _HANDS_OUT_MEMORY or is_extension or str(home).startswith("triton"):
            self._storages.clear()

    def settles(self, tensor: Tensor, value: Any) -> bool:
        """Whether this line of code will read the same value in every call."""
        place = asking_place()
        if tensor not in self or self.answers.setdefault(place, value) != value:
            self.answers[place] = None
        return self.answers[place] is not None


def asking_place() -> Place:
    frame: FrameType | None = sys._getframe()
    while frame and is_library(frame.f_globals.get("__name__")):
        frame = frame.f_back
    return (frame.f_code, frame.f_lineno) if frame else None
