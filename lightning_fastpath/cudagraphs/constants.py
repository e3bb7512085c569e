"""What a region's code is told about the device while it is captured, when the device itself cannot be asked."""

import sys
import threading
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field
from typing import Any

import torch

from lightning_fastpath._compat.dispatch import LINALG_CHECK, READ_SCALAR, TO_COPY
from lightning_fastpath._compat.tensors import assert_async
from lightning_fastpath.analysis.constants import Place, asking_place
from lightning_fastpath.analysis.effects import OpEffects
from lightning_fastpath.core.observer import ObserverMode, tensors_in
from lightning_fastpath.core.patching import swapped

aten = torch.ops.aten
_WAITING = (aten.nonzero.default, aten.masked_select.default, aten.equal.default, aten.lift_fresh.default, LINALG_CHECK)
_BROKEN = "FastPath: a value that it took for constant has changed. Set `cuda_graphs=False`."


@dataclass(frozen=True)
class CaptureConstants:
    is_capturing: bool = False
    values: Mapping[Place, Any] = field(default_factory=dict)

    def on_capturing(self) -> AbstractContextManager[None]:
        """For the runs before it too, so that the path of the capture is the one that was compiled and verified."""
        told, thread, real = self.is_capturing, threading.get_ident(), torch.cuda.is_current_stream_capturing

        def is_current_stream_capturing() -> bool:
            if torch.compiler.is_dynamo_compiling():
                return told
            # Torch itself is told the truth. Dynamo, for one, refuses to compile during a capture.
            is_torch = sys._getframe(1).f_globals.get("__name__", "").startswith("torch.")
            return torch.cuda.is_initialized() and real() if is_torch or threading.get_ident() != thread else told

        return swapped([(vars(torch.cuda), "is_current_stream_capturing", is_current_stream_capturing)])

    @contextmanager
    def on_values(self) -> Iterator[None]:
        with _ConstantReads(self.values) if self.values else nullcontext():
            yield


def constants_to_try(effects: OpEffects) -> list[CaptureConstants]:
    """Some libraries avoid their reads by another path in a capture. It is often slower, so eager's own goes first."""
    as_in_eager = [] if effects.reads_data else [CaptureConstants(values=effects.constants.answers)]
    return as_in_eager + [CaptureConstants(is_capturing=True)] * effects.reads_values


class WaitProbe(ObserverMode):
    """Notes an operator that would wait for the device. In a capture CUDA refuses that by spoiling the capture."""

    def __init__(self, constants: CaptureConstants) -> None:
        super().__init__()
        self.waits, self._values = False, constants.values

    def note(self, op: Any, args: Any, kwargs: dict[str, Any], result: Any) -> None:
        if op is READ_SCALAR:
            self.waits |= args[0].is_cuda and self._values.get(asking_place()) is None
        elif op in _WAITING:
            self.waits |= args[0].is_cuda
        elif op in (TO_COPY, aten.copy_.default) and not kwargs.get("non_blocking") and not any(args[2:]):
            self.waits |= {tensor.is_cuda for tensor in (*tensors_in(args), result)} == {True, False}


class _ConstantReads(ObserverMode):
    def __init__(self, values: Mapping[Place, Any]) -> None:
        super().__init__()
        self._values = values

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if op is READ_SCALAR and (value := self._values.get(asking_place())) is not None:
            assert_async(args[0] == value, _BROKEN)  # each replay checks it, without a wait
            return value
        return op(*args, **(kwargs or {}))
