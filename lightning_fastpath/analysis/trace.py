"""The operators that a call issues, with their constants and the flow of data between them."""

from collections.abc import Collection, Sequence
from typing import Any

import torch
from torch import Tensor

from lightning_fastpath._compat.dispatch import DisableTorchFunction, OpOverload, without_modes
from lightning_fastpath._compat.tensors import storage_id
from lightning_fastpath.analysis import host
from lightning_fastpath.core.observer import PLAIN_ARGUMENTS, ObserverMode
from lightning_fastpath.core.pytree import Structure, is_ordinary
from lightning_fastpath.core.reasons import Code, Reason

_NEW_CONSTANT = torch.ops.aten.lift_fresh.default


class Diverged(BaseException):
    """Stops a call before it goes down another path, which might have side effects. No model catches this class."""


class Trace(ObserverMode):
    """It holds no tensor. Two calls with equal traces would be captured as the same graph."""

    def __init__(self, inputs: Sequence[Tensor], outside: Collection[int], captured: "Trace | None" = None) -> None:
        """``outside`` are the storages of the model's tensors."""
        super().__init__()
        self._expected_reads = iter(captured._reads if captured else ())
        self._operators: list[object] = []
        self._hashes: list[int] = []
        self._reads: list[tuple[int, object]] = []  # what the host has learnt, after how many operators
        self._structure: Structure = ()
        self._outside = outside
        self._origins: dict[int, object] = {storage_id(each): f"input {index}" for index, each in enumerate(inputs)}

    def note(self, op: Any, args: Any, kwargs: dict[str, Any], result: Any) -> None:
        with DisableTorchFunction():
            if op is _NEW_CONSTANT:  # a graph would keep the value that `torch.tensor` has just been given
                self._origins[storage_id(result)] = len(self._hashes)
                self._add(op, host.digest(result))
                return
            used: list[int] = []
            arguments = self._describe((args, *kwargs.items()), used)
            if host.copies_to_host(op, args, result):
                self.note_export(result)
            self._add(op, arguments)
            if isinstance(op, OpOverload) and host.reads_back(op, args, kwargs):
                self._note_read(host.fingerprint(result))
            for place, tensor in enumerate(result if isinstance(result, list | tuple) else [result]):
                if isinstance(tensor, Tensor) and is_ordinary(tensor) and (storage := storage_id(tensor)) not in used:
                    self._origins[storage] = len(self._hashes), place

    def note_export(self, tensor: Tensor) -> None:
        with without_modes():
            self._note_read(host.digest(tensor))

    def note_result(self, outputs: Sequence[Tensor], structure: Structure) -> None:
        self._structure = structure
        self._add("its result", self._describe([(each, each.requires_grad) for each in outputs], []))

    def end(self) -> None:
        self._origins = {}

    def difference(self, captured: "Trace") -> Reason | None:
        """After it has read another value, the call may do anything."""
        reads = zip(self._reads, captured._reads, strict=False)
        end = next((now[0] for now, then in reads if now[0] == then[0] and now != then), None)
        if self._hashes[:end] == captured._hashes[:end]:
            if end is not None:
                return Code.OTHER_VALUES()
            return None if self._structure == captured._structure else Code.OTHER_STRUCTURE()
        pairs = zip(self._hashes, captured._hashes, strict=False)
        index = next((index for index, (now, then) in enumerate(pairs) if now != then), -1)
        now, then = str(self._operators[index]), str(captured._operators[index])
        return Code.OTHER_ARGUMENTS(now) if now == then else Code.OTHER_OPERATOR(now, then)

    def _note_read(self, value: object) -> None:
        self._reads.append(read := (len(self._hashes), value))
        if (expected := next(self._expected_reads, read)) != read and expected[0] == read[0]:
            raise Diverged

    def _add(self, op: object, arguments: object) -> None:
        self._operators.append(op)
        self._hashes.append(hash((op, repr(arguments))))  # as text, because -1 and -2 hash alike and NaN is not itself

    def _describe(self, value: Any, used: list[int]) -> object:
        if type(value) in PLAIN_ARGUMENTS:
            return value
        if isinstance(value, list | tuple):
            return [self._describe(each, used) for each in value]
        if isinstance(value, Tensor) and is_ordinary(value):
            used.append(storage := storage_id(value))
            origin = storage if storage in self._outside else self._origins.get(storage)
            return origin, value.storage_offset(), tuple(value.shape), value.stride(), value.dtype
        return type(value).__name__
