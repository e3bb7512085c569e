"""What a region's code is told about the device while it is captured, when the device itself cannot be asked."""

import sys
import threading
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from lightning_fastpath._compat.dispatch import READ_SCALAR, OpOverload
from lightning_fastpath._compat.tensors import assert_async
from lightning_fastpath.analysis import host
from lightning_fastpath.analysis.constants import Place, asking_place
from lightning_fastpath.analysis.effects import OpEffects
from lightning_fastpath.analysis.host import HostWork
from lightning_fastpath.core.observer import ObserverMode
from lightning_fastpath.core.patching import swapped

_BROKEN = "FastPath: a value that it took for constant has changed. Set `cuda_graphs=False`."


@dataclass(frozen=True)
class CaptureConstants:
    is_capturing: bool = False
    values: Mapping[Place, Any] = field(default_factory=dict)
    host: HostWork = field(default_factory=HostWork)

    @classmethod
    def as_in_eager(cls, effects: OpEffects) -> "CaptureConstants":
        work = replace(effects.host, is_present=effects.host.is_present or effects.reads_data)
        return cls(False, effects.constants.answers, work)

    @classmethod
    def in_a_capture(cls, effects: OpEffects) -> "CaptureConstants":
        """Some libraries then avoid their reads by another path."""
        return cls(True, effects.constants.answers, effects.host)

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


class ReadProbe(ObserverMode):
    """Notes whether the host reads anything but the capture constants."""

    def __init__(self) -> None:
        super().__init__()
        self.reads = False

    def note(self, op: Any, args: Any, kwargs: dict[str, Any], result: Any) -> None:
        if isinstance(op, OpOverload):
            self.reads |= host.reads_back(op, args, kwargs) or host.copies_to_host(op, args, result)

    def note_export(self, _: Tensor) -> None:
        self.reads = True


class _ConstantReads(ObserverMode):
    def __init__(self, values: Mapping[Place, Any]) -> None:
        super().__init__()
        self._values = values

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if op is READ_SCALAR and (value := self._values.get(asking_place())) is not None:
            assert_async(args[0] == value, _BROKEN)  # each replay checks it, without a wait
            return value
        return op(*args, **(kwargs or {}))
