"""A program's forward and backward passes as CUDA graphs.

Inputs are copied in, and outputs and gradients are copied out, so nothing that the user holds is ever overwritten.
"""

import weakref
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from lightning_fastpath.apply import cuda_capture
from lightning_fastpath.apply.program import Gradients, Program, copy_in_order
from lightning_fastpath.observe.tree import Spec

MAX_IN_FLIGHT = 4  # calls of one region that wait for their backward pass
_FIRST_CAPTURES = 8
_CALLS_PER_EXTRA_CAPTURE = 50


def why_no_graphs(device_type: str) -> str | None:
    return None if device_type == "cuda" else "they need a CUDA device"


def static_copies(tensors: Sequence[Tensor]) -> list[Tensor]:
    return [tensor.detach().clone().requires_grad_(tensor.requires_grad) for tensor in tensors]


class GraphMemory:
    """The graphs of one run."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.replayers: weakref.WeakSet[Replayer] = weakref.WeakSet()

    def pool(self, keeps_activations: bool) -> Any:
        """Graphs without a backward pass leave nothing behind in their pool, so they can share one."""
        slots = (slot for replayer in self.replayers for slot in replayer.slots)
        shared = next((slot.pool for slot in slots if slot.backward_graph is None), None)
        return cuda_capture.new_pool() if keeps_activations or shared is None else shared

    def make_room(self) -> None:
        """Before eager work, which cannot use the pools: give them up if the device could not hold both."""
        held = sum(slot.reserved_bytes for replayer in self.replayers for slot in replayer.slots)
        if held and cuda_capture.spare_bytes(self.device) < held:
            self.release()

    def release(self) -> None:
        for replayer in self.replayers:
            replayer.release()


class _Slot:
    """One forward graph, its backward graph, and their buffers."""

    def __init__(self, replayer: "Replayer", tensors: Sequence[Tensor], spec: Spec) -> None:
        program, device = replayer.program, replayer.memory.device
        self.inputs = static_copies(tensors)
        self.flight: weakref.ref[GraphFlight] | None = None
        self.backward_graph = None
        self.pool = replayer.memory.pool(keeps_activations=any(replayer.used_outputs))
        program.renew_aliases()
        reserved = cuda_capture.make_space(device)
        with cuda_capture.capture_announced(replayer.announce_capture):
            with cuda_capture.recording(device, self.pool) as self.forward_graph:
                flight = program.start(self.inputs, spec)
            self.outputs = [output.detach() for output in flight.outputs]
            self.spec, self.differentiable = flight.spec, flight.differentiable
            if any(replayer.used_outputs):
                used = zip(self.outputs, replayer.used_outputs, strict=True)
                self.output_gradients = [torch.empty_like(output) if flag else None for output, flag in used]
                with cuda_capture.recording(device, self.pool) as self.backward_graph:
                    self.gradients = flight.backward(self.output_gradients)
        program.renew_aliases()
        self.reserved_bytes = cuda_capture.make_space(device) - reserved

    @property
    def busy(self) -> bool:
        return self.flight is not None and self.flight() is not None


class GraphFlight:
    def __init__(self, slot: _Slot, tensors: Sequence[Tensor], orders: Sequence[tuple[int, ...]]) -> None:
        with torch.no_grad():
            for static, tensor in zip(slot.inputs, tensors, strict=True):
                static.copy_(tensor)
        slot.forward_graph.replay()
        self._outputs = list(map(copy_in_order, slot.outputs, orders))
        self.spec, self.differentiable = slot.spec, slot.differentiable
        self._slot = slot if slot.backward_graph else None
        slot.flight = weakref.ref(self) if slot.backward_graph else None

    def take_outputs(self) -> list[Tensor]:
        outputs, self._outputs = self._outputs, []
        return outputs

    def can_differentiate(self, output_gradients: Gradients) -> bool:
        # A missing gradient is not a zero: it leaves some parameters out of the optimizer's step.
        return self._slot is not None and all(
            (given is None) == (static is None)
            for given, static in zip(output_gradients, self._slot.output_gradients, strict=True)
        )

    def backward(self, output_gradients: Gradients) -> list[Tensor | None]:
        slot, self._slot = self._slot, None
        assert slot is not None and slot.backward_graph is not None
        slot.flight = None
        for static, given in zip(slot.output_gradients, output_gradients, strict=True):
            if static is not None and given is not None:
                static.copy_(given)
        slot.backward_graph.replay()
        count = len(slot.inputs)
        return _copies(slot.gradients[:count]) + _copies(slot.gradients[count:])


class Replayer:
    """Runs a program from graphs, with one slot for each call that is in flight."""

    def __init__(
        self, program: Program, memory: GraphMemory, used_outputs: tuple[bool, ...], announce_capture: bool
    ) -> None:
        self.program, self.memory = program, memory
        self.used_outputs, self.announce_capture = used_outputs, announce_capture
        self.slots: list[_Slot] = []
        self._captures = self._calls = 0
        memory.replayers.add(self)

    def start(self, tensors: Sequence[Tensor], spec: Spec) -> GraphFlight | None:
        """None if no graph is free and no more may be captured."""
        self._calls += 1
        slot = next((slot for slot in self.slots if not slot.busy), None)
        if slot is None:
            allowed = _FIRST_CAPTURES + self._calls // _CALLS_PER_EXTRA_CAPTURE
            if len(self.slots) >= MAX_IN_FLIGHT or self._captures >= allowed:
                return None
            self._captures += 1
            slot = _Slot(self, tensors, spec)
            self.slots.append(slot)
        return GraphFlight(slot, tensors, self.program.output_orders)

    def release(self) -> None:
        """A call in flight keeps its slot until its backward pass."""
        self.slots.clear()


def _copies(tensors: Gradients) -> list[Tensor | None]:
    present = [tensor for tensor in tensors if tensor is not None]
    copies = iter(torch._foreach_mul(present, 1) if present else ())  # one launch for many tensors
    return [None if tensor is None else next(copies) for tensor in tensors]
