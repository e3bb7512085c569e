"""What a region's code is told about the device while it is captured, when the device itself cannot be asked."""

from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field
from typing import Any

import torch

from lightning_fastpath._compat.dispatch import READ_SCALAR
from lightning_fastpath._compat.tensors import assert_async
from lightning_fastpath.analysis.constants import Place, asking_place
from lightning_fastpath.analysis.effects import OpEffects
from lightning_fastpath.core.observer import ObserverMode
from lightning_fastpath.core.patching import swapped

_BROKEN = "FastPath: a value that it took for constant has changed. Set `cuda_graphs=False`."


@dataclass(frozen=True)
class CaptureConstants:
    is_capturing: bool = False
    values: Mapping[Place, Any] = field(default_factory=dict)

    def on_capturing(self) -> AbstractContextManager[None]:
        """For the runs before it too, so that the path of the capture is the one that was compiled and verified."""
        return swapped([(vars(torch.cuda), "is_current_stream_capturing", lambda: self.is_capturing)])

    @contextmanager
    def on_values(self) -> Iterator[None]:
        with _ConstantReads(self.values) if self.values else nullcontext():
            yield


def constants_to_try(effects: OpEffects) -> list[CaptureConstants]:
    """Some libraries avoid their reads by another path in a capture. It is often slower, so eager's own goes first."""
    as_in_eager = [] if effects.reads_data else [CaptureConstants(values=effects.constants.answers)]
    return as_in_eager + [CaptureConstants(is_capturing=True)] * effects.reads_values


class _ConstantReads(ObserverMode):
    def __init__(self, values: Mapping[Place, Any]) -> None:
        super().__init__()
        self._values = values

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if op is READ_SCALAR and (value := self._values.get(asking_place())) is not None:
            assert_async(args[0] == value, _BROKEN)  # each replay checks it, without a wait
            return value
        return op(*args, **(kwargs or {}))
