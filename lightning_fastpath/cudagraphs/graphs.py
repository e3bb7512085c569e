"""A program's forward and backward passes as CUDA graphs.

Inputs are copied in, and outputs and gradients are copied out, so nothing that the user holds is ever overwritten.
"""

import weakref
from collections.abc import Iterator, Sequence
from itertools import chain
from typing import Any

import torch
from torch import Tensor

from lightning_fastpath._compat.distributed import is_distributed
from lightning_fastpath.compile.program import DirectResult, Gradients, Program, copy_in_order
from lightning_fastpath.core.allocation import reserve_in_one_piece
from lightning_fastpath.core.pytree import Spec
from lightning_fastpath.cudagraphs import capture
from lightning_fastpath.cudagraphs.buffers import static_copies, weak_ref_tensor, weak_ref_tensors
from lightning_fastpath.cudagraphs.constants import CaptureConstants
from lightning_fastpath.cudagraphs.gradients import GradientWriter, converter
from lightning_fastpath.cudagraphs.stages import cutting

MAX_IN_FLIGHT = 4  # calls of one region that wait for their backward pass
_FIRST_CAPTURES = 8
_CALLS_PER_EXTRA_CAPTURE = 50


def why_no_graphs(device_type: str) -> str | None:
    return None if device_type == "cuda" else "they need a CUDA device"


class _Pool:
    """Memory that graphs take turns in. Only a call that waits for its backward pass leaves anything there."""

    def __init__(self) -> None:
        self.handle = capture.new_pool()
        self.reserved_bytes = 0
        self.flight: weakref.ref[GraphResult] | None = None

    @property
    def busy(self) -> bool:
        return self.flight is not None and self.flight() is not None


class GraphMemory:
    """The graphs of one run."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.replayers: weakref.WeakSet[Replayer] = weakref.WeakSet()
        self.slots: weakref.WeakSet[CUDAGraphEntry] = weakref.WeakSet()  # also those that only a call in flight holds
        self.captures = 0
        self._displaced = False

    def idle_pool(self) -> _Pool:
        idle = [pool for pool in self._pools() if not pool.busy]
        return max(idle, key=lambda pool: pool.reserved_bytes) if idle else _Pool()

    def make_room(self) -> None:
        """Before eager work, which cannot use the pools: give them up if the device could not hold both."""
        for stage in (stage for slot in self.slots for stage in slot.stages):
            stage.outlet.forget()
        held = sum(pool.reserved_bytes for pool in self._pools())
        if held and capture.spare_bytes(self.device) < held:
            self.release()

    def clear_for_trial(self) -> None:
        """A trial needs as much memory as an eager step, so the graphs of other regions give way."""
        self._displaced |= self.give_way()

    def give_way(self) -> bool:
        """Whether there were graphs to give up."""
        had_graphs = bool(self._pools())
        if had_graphs:
            self._displace()
            capture.make_space(self.device)
        return had_graphs

    def step_begins(self) -> None:
        """After trials, capture everything anew in the step's own order, in which the pools pack as eager does."""
        if self._displaced:
            self._displace()
            self._displaced = False

    def release(self) -> None:
        for replayer in self.replayers:
            replayer.release()

    def destroy(self) -> None:
        """Free the graphs even where a kept loss or traceback still refers to a call. Its backward pass is eager."""
        self.release()
        for slot in self.slots:
            slot.empty()

    def _displace(self) -> None:
        for replayer in self.replayers:
            replayer.captures -= len(replayer.slots)  # trials have a limit of their own
            replayer.release()

    def _pools(self) -> set[_Pool]:
        return {slot.pool for replayer in self.replayers for slot in replayer.slots}


class BackwardGraph:
    """A backward graph, and the way out for the gradients that it completes."""

    def __init__(
        self, graph: Any, indices: list[int], gradients: Gradients, owners: list[Tensor], inputs: int, reuses: bool
    ) -> None:
        """With ``reuses``, its outlet keeps the gradients' tensors for the next step."""
        self._graph, self.indices, self._reuses = graph, indices, reuses
        self._present = [gradients[index] is not None for index in indices]
        pairs = [(index, gradient) for index in indices if (gradient := gradients[index]) is not None]
        self._copy_for_inputs = converter([(gradient, owners[index]) for index, gradient in pairs if index < inputs])
        self.outlet = GradientWriter([(gradient, owners[index]) for index, gradient in pairs if index >= inputs])

    def run(self) -> Gradients:
        self._graph.replay()
        copies = chain(self._copy_for_inputs(), self.outlet.deliver())
        if not self._reuses:
            self.outlet.forget()
        return [next(copies) if present else None for present in self._present]


class CUDAGraphEntry:
    """One forward graph, its backward graphs, and their buffers.

    The buffers lie in the pool and are not held: none needs its value beyond the call, so other graphs may reuse them.
    """

    forward_graph: Any
    stages: list[BackwardGraph]
    inputs: list[Tensor]
    outputs: list[Tensor]
    output_gradients: list[Tensor | None]

    def __init__(self, replayer: "Replayer", tensors: Sequence[Tensor], spec: Spec) -> None:
        memory = replayer.memory
        self.empty()
        self.is_new = True
        memory.slots.add(self)
        memory.captures += 1
        self.pool = memory.idle_pool()
        reserved = capture.make_space(memory.device)
        with replayer.answers.on_capturing():
            self._record(replayer, tensors, spec)
        self.pool.reserved_bytes += capture.make_space(memory.device) - reserved

    def empty(self) -> None:
        self.forward_graph, self.stages, self.inputs, self.outputs, self.output_gradients = None, [], [], [], []
        self._allocations: list[Any] = []  # graphs that only made the buffers, and are never replayed

    def _record(self, replayer: "Replayer", tensors: Sequence[Tensor], spec: Spec) -> None:
        program, device = replayer.program, replayer.memory.device
        with capture.recording(device, self.pool.handle) as recorder:
            reserve_in_one_piece(device, program.kept_bytes - self.pool.reserved_bytes)
            inputs = static_copies(tensors)
            recorder.cut()
            with replayer.answers.on_values():
                flight = program.start(inputs, spec, capturing=True)
            recorder.cut()
            used = zip(flight.outputs, replayer.used_outputs, strict=any(replayer.used_outputs))
            output_gradients = [torch.empty_like(output) if flag else None for output, flag in used]
        self.forward_graph, self._allocations = recorder.graphs.pop(1), recorder.graphs
        self.inputs, self.outputs = list(map(weak_ref_tensor, inputs)), list(map(weak_ref_tensor, flight.outputs))
        self.spec, self.differentiable = flight.spec, flight.differentiable
        if any(replayer.used_outputs):
            self.output_gradients = weak_ref_tensors(output_gradients)
            self._record_backward(replayer, flight, output_gradients)

    def _record_backward(self, replayer: "Replayer", flight: DirectResult, output_gradients: Gradients) -> None:
        trainable, inputs = replayer.program.trainable, len(self.inputs)
        sizes = [parameter.nbytes for parameter in trainable]
        with (
            capture.recording(replayer.memory.device, self.pool.handle) as recorder,
            cutting(flight.aliases if is_distributed() else [], sizes, recorder.cut) as stage_of,
        ):
            found = flight.raw_backward(output_gradients)
        gradients = weak_ref_tensors(found)
        indices: list[list[int]] = [[] for _ in recorder.graphs]
        for index in range(len(gradients)):
            indices[stage_of.get(index - inputs, -1)].append(index)
        owners = [*self.inputs, *trainable]
        reuses = not replayer.program.is_fullgraph  # it has graphs for many sizes, and each would keep its own set
        pairs = zip(recorder.graphs, indices, strict=True)
        self.stages = [BackwardGraph(*pair, gradients, owners, inputs, reuses) for pair in pairs]


class GraphResult:
    def __init__(self, slot: CUDAGraphEntry, tensors: Sequence[Tensor], orders: Sequence[tuple[int, ...]]) -> None:
        with torch.no_grad():
            for static, tensor in zip(slot.inputs, tensors, strict=True):
                static.copy_(tensor)
        slot.forward_graph.replay()
        self._outputs = list(map(copy_in_order, slot.outputs, orders))
        self.spec, self.differentiable = slot.spec, slot.differentiable
        self.stages: Sequence[Sequence[int]] = [stage.indices for stage in slot.stages] if len(slot.stages) > 1 else ()
        self._slot = slot if slot.stages else None
        slot.pool.flight = weakref.ref(self) if slot.stages else None

    def take_outputs(self) -> list[Tensor]:
        outputs, self._outputs = self._outputs, []
        return outputs

    def can_differentiate(self, output_gradients: Gradients) -> bool:
        # A missing gradient is not a zero: it leaves some parameters out of the optimizer's step.
        expected = self._slot.output_gradients if self._slot else []
        return [given is None for given in output_gradients] == [static is None for static in expected]

    def backward(self, output_gradients: Gradients) -> list[Tensor | None]:
        gradients = list(chain.from_iterable(self.staged_backward(output_gradients)))
        by_index = dict(zip(chain.from_iterable(self.stages), gradients, strict=False))
        return [by_index.get(index, gradient) for index, gradient in enumerate(gradients)]

    def staged_backward(self, output_gradients: Gradients) -> Iterator[Gradients]:
        slot, self._slot = self._slot, None
        assert slot is not None
        if slot.is_new:  # at the capture, the last step's gradients still held eager's segments
            slot.is_new = False
            torch.cuda.empty_cache()
        for static, given in zip(slot.output_gradients, output_gradients, strict=True):
            if static is not None and given is not None:
                static.copy_(given)
        for stage in slot.stages[:-1]:
            yield stage.run()
        slot.pool.flight = None
        yield slot.stages[-1].run()


class Replayer:
    """Runs a program from graphs, with one slot for each call that is in flight."""

    def __init__(
        self, program: Program, memory: GraphMemory, used_outputs: tuple[bool, ...], answers: CaptureConstants
    ) -> None:
        self.program, self.memory = program, memory
        self.used_outputs, self.answers = used_outputs, answers
        self.slots: list[CUDAGraphEntry] = []
        self.captures = self._calls = 0
        memory.replayers.add(self)

    def start(self, tensors: Sequence[Tensor], spec: Spec) -> GraphResult | None:
        """None if no graph is free and no more may be captured."""
        self._calls += 1
        slot = next((slot for slot in self.slots if not slot.pool.busy), None)
        if slot is None:
            allowed = _FIRST_CAPTURES + self._calls // _CALLS_PER_EXTRA_CAPTURE
            if len(self.slots) >= MAX_IN_FLIGHT or self.captures >= allowed:
                return None
            self.captures += 1
            slot = CUDAGraphEntry(self, tensors, spec)
            self.slots.append(slot)
        return GraphResult(slot, tensors, self.program.output_orders)

    def release(self) -> None:
        """A call in flight keeps its slot until its backward pass."""
        self.slots.clear()
