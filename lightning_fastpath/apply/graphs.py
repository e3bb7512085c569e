"""A program's forward and backward passes as CUDA graphs.

Inputs are copied in, and outputs and gradients are copied out, so nothing that the user holds is ever overwritten.
"""

import weakref
from collections.abc import Sequence
from itertools import chain, compress

import torch
from torch import Tensor

from lightning_fastpath import kernels
from lightning_fastpath.apply import cuda_capture
from lightning_fastpath.apply.gradients import GradientOutlet
from lightning_fastpath.apply.program import Gradients, Program, copy_in_order
from lightning_fastpath.kernels.convert import Converter
from lightning_fastpath.observe.tree import Spec

MAX_IN_FLIGHT = 4  # calls of one region that wait for their backward pass
_FIRST_CAPTURES = 8
_CALLS_PER_EXTRA_CAPTURE = 50


def why_no_graphs(device_type: str) -> str | None:
    return None if device_type == "cuda" else "they need a CUDA device"


def static_copies(tensors: Sequence[Tensor]) -> list[Tensor]:
    return [tensor.detach().clone().requires_grad_(tensor.requires_grad) for tensor in tensors]


class _Pool:
    """Memory that graphs take turns in. Only a call that waits for its backward pass leaves anything there."""

    def __init__(self) -> None:
        self.handle = cuda_capture.new_pool()
        self.reserved_bytes = 0
        self.flight: weakref.ref[GraphFlight] | None = None

    @property
    def busy(self) -> bool:
        return self.flight is not None and self.flight() is not None


class GraphMemory:
    """The graphs of one run."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.replayers: weakref.WeakSet[Replayer] = weakref.WeakSet()
        self._displaced = False

    def idle_pool(self) -> _Pool:
        idle = [pool for pool in self._pools() if not pool.busy]
        return max(idle, key=lambda pool: pool.reserved_bytes) if idle else _Pool()

    def make_room(self) -> None:
        """Before eager work, which cannot use the pools: give them up if the device could not hold both."""
        for slot in (slot for replayer in self.replayers for slot in replayer.slots if slot.backward_graph):
            slot.outlet.forget()
        held = sum(pool.reserved_bytes for pool in self._pools())
        if held and cuda_capture.spare_bytes(self.device) < held:
            self.release()

    def clear_for_trial(self) -> None:
        """A trial needs as much memory as an eager step, so the graphs of other regions give way."""
        if self._pools():
            self._displace()
            cuda_capture.make_space(self.device)
            self._displaced = True

    def step_begins(self) -> None:
        """After trials, capture everything anew in the step's own order, in which the pools pack as eager does."""
        if self._displaced:
            self._displace()
            self._displaced = False

    def release(self) -> None:
        for replayer in self.replayers:
            replayer.release()

    def _displace(self) -> None:
        for replayer in self.replayers:
            replayer.captures -= len(replayer.slots)  # trials have a limit of their own
            replayer.release()

    def _pools(self) -> set[_Pool]:
        return {slot.pool for replayer in self.replayers for slot in replayer.slots}


class _Slot:
    """One forward graph, its backward graph, and their buffers."""

    def __init__(self, replayer: "Replayer", tensors: Sequence[Tensor], spec: Spec) -> None:
        program, device = replayer.program, replayer.memory.device
        self.inputs = static_copies(tensors)
        self.backward_graph = None
        self.pool = replayer.memory.idle_pool()
        reserved = cuda_capture.make_space(device)
        with cuda_capture.capture_announced(replayer.announce_capture):
            with cuda_capture.recording(device, self.pool.handle) as self.forward_graph:
                flight = program.start(self.inputs, spec, capturing=True)
            self.outputs = [output.detach() for output in flight.outputs]
            self.spec, self.differentiable = flight.spec, flight.differentiable
            if any(replayer.used_outputs):
                used = zip(self.outputs, replayer.used_outputs, strict=True)
                self.output_gradients = [torch.empty_like(output) if flag else None for output, flag in used]
                with cuda_capture.recording(device, self.pool.handle) as self.backward_graph:
                    gradients = flight.raw_backward(self.output_gradients)
                self._present = [gradient is not None for gradient in gradients]
                count = len(self.inputs)
                self._copy_input_gradients = _converter(gradients[:count], self.inputs, device)
                self.outlet = GradientOutlet(
                    list(compress(program.trainable, self._present[count:])),
                    _converter(gradients[count:], program.trainable, device),
                )
        self.pool.reserved_bytes += cuda_capture.make_space(device) - reserved

    def copy_gradients(self) -> list[Tensor | None]:
        copies = chain(self._copy_input_gradients(), self.outlet.deliver())
        return [next(copies) if present else None for present in self._present]


def _converter(gradients: Gradients, owners: Sequence[Tensor], device: torch.device) -> Converter:
    pairs = [(gradient, owner) for gradient, owner in zip(gradients, owners, strict=True) if gradient is not None]
    targets = [torch.empty_like(owner, device="meta") for _, owner in pairs]
    return Converter([gradient for gradient, _ in pairs], targets, use_kernel=kernels.on_gpu(device.type))


class GraphFlight:
    def __init__(self, slot: _Slot, tensors: Sequence[Tensor], orders: Sequence[tuple[int, ...]]) -> None:
        with torch.no_grad():
            for static, tensor in zip(slot.inputs, tensors, strict=True):
                static.copy_(tensor)
        slot.forward_graph.replay()
        self._outputs = list(map(copy_in_order, slot.outputs, orders))
        self.spec, self.differentiable = slot.spec, slot.differentiable
        self._slot = slot if slot.backward_graph else None
        slot.pool.flight = weakref.ref(self) if slot.backward_graph else None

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
        slot.pool.flight = None
        for static, given in zip(slot.output_gradients, output_gradients, strict=True):
            if static is not None and given is not None:
                static.copy_(given)
        slot.backward_graph.replay()
        return slot.copy_gradients()


class Replayer:
    """Runs a program from graphs, with one slot for each call that is in flight."""

    def __init__(
        self, program: Program, memory: GraphMemory, used_outputs: tuple[bool, ...], announce_capture: bool
    ) -> None:
        self.program, self.memory = program, memory
        self.used_outputs, self.announce_capture = used_outputs, announce_capture
        self.slots: list[_Slot] = []
        self.captures = self._calls = 0
        memory.replayers.add(self)

    def start(self, tensors: Sequence[Tensor], spec: Spec) -> GraphFlight | None:
        """None if no graph is free and no more may be captured."""
        self._calls += 1
        slot = next((slot for slot in self.slots if not slot.pool.busy), None)
        if slot is None:
            allowed = _FIRST_CAPTURES + self._calls // _CALLS_PER_EXTRA_CAPTURE
            if len(self.slots) >= MAX_IN_FLIGHT or self.captures >= allowed:
                return None
            self.captures += 1
            slot = _Slot(self, tensors, spec)
            self.slots.append(slot)
        return GraphFlight(slot, tensors, self.program.output_orders)

    def release(self) -> None:
        """A call in flight keeps its slot until its backward pass."""
        self.slots.clear()
