"""Captures a program's forward and backward pass, once for each call that waits for its backward pass."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor
from torch.autograd.graph import get_gradient_edge

from lightning_fastpath._compat.cuda import is_refused_synchronization, other_allocator
from lightning_fastpath._compat.distributed import is_distributed
from lightning_fastpath._compat.profiler import named_range
from lightning_fastpath.compile.program import DirectResult, Gradients, Program
from lightning_fastpath.compile.spec import Sample
from lightning_fastpath.core.allocation import reserve_in_one_piece
from lightning_fastpath.core.log import log_swallowed
from lightning_fastpath.core.pytree import Structure
from lightning_fastpath.core.reasons import Code, Reason
from lightning_fastpath.core.snapshot import Snapshot
from lightning_fastpath.cudagraphs import capture
from lightning_fastpath.cudagraphs.breaks import FOUND_TO_WAIT, GraphBreaks
from lightning_fastpath.cudagraphs.buffers import static_copies, weak_ref_tensor, weak_ref_tensors
from lightning_fastpath.cudagraphs.constants import CaptureConstants
from lightning_fastpath.cudagraphs.entry import BackwardGraph, CUDAGraphEntry, ReplayResult
from lightning_fastpath.cudagraphs.gradients import GradientWriter, converter
from lightning_fastpath.cudagraphs.pools import GraphMemory, Pool, StackedPool
from lightning_fastpath.cudagraphs.stages import cutting
from lightning_fastpath.cudagraphs.steps import Replayable, StepRecorder, joined

_PEAK_FOR_KEPT = 1.08  # without room for temporaries, a last large map such as logits gets a segment of its own


def why_no_graphs(device_type: str) -> Reason | None:
    if device_type != "cuda":
        return Code.NEEDS_CUDA()
    allocator = other_allocator() if torch.backends.cuda.is_built() else None  # type: ignore[no-untyped-call]
    return Code.OTHER_ALLOCATOR(allocator) if allocator else None


class CUDAGraphs:
    """The entries of one program at one shape. Whoever runs it decides how many to capture."""

    def __init__(
        self, program: Program, memory: GraphMemory, used_outputs: tuple[bool, ...], constants: CaptureConstants
    ) -> None:
        self.program, self.constants = program, constants
        self.entries: list[CUDAGraphEntry] = []
        self.captures = self.calls = 0
        self._memory, self.used_outputs = memory, used_outputs
        self._may_stack: bool | None = None  # the first capture shows it
        memory.add_owner(self)

    def idle_entry(self) -> CUDAGraphEntry | None:
        for entry in self.entries:
            if not entry.pool.busy:
                return entry
        return None

    def capture(self, tensors: Sequence[Tensor], structure: Structure) -> CUDAGraphEntry:
        """The program must have run at this shape, so that nothing is left to compile. No state is changed."""
        self.captures += 1
        while True:
            known, work = len(FOUND_TO_WAIT), self.constants.host
            try:
                return self._capture_once(tensors, structure)
            except RuntimeError as error:
                if not is_refused_synchronization(error) or (work.is_present and len(FOUND_TO_WAIT) == known):
                    raise
                log_swallowed("an operator waits for the device, so the graph is captured again around it", error)
            self.constants = replace(self.constants, host=replace(work, is_present=True))

    def replay(self, tensors: Sequence[Tensor], structure: Structure) -> ReplayResult:
        """With no limit on captures."""
        return (self.idle_entry() or self.capture(tensors, structure)).replay(tensors)

    def pools(self) -> Iterable[Pool]:
        return (pool for entry in self.entries for pool in (entry.pool, entry.backward_pool))

    def release(self) -> None:
        """A call that waits for its backward pass keeps its entry until then."""
        self.entries.clear()

    def evict(self) -> None:
        self.captures -= len(self.entries)
        self.release()

    def _capture_once(self, tensors: Sequence[Tensor], structure: Structure) -> CUDAGraphEntry:
        pool = self._memory.pool_for_capture(bool(self._may_stack) and not is_distributed())
        device = self._memory.device
        before, reserved = Snapshot(self.program.state, device), capture.make_space(device)
        try:
            with named_range("capture"), self.constants.on_capturing():
                entry = self._record(pool, tensors, structure)
            pool.grow(capture.make_space(device) - reserved)
        finally:
            before.restore()  # all before a break has really run
        self._memory.add_graphs(entry)
        self.entries.append(entry)
        return entry

    def _record(self, pool: Pool, tensors: Sequence[Tensor], structure: Structure) -> CUDAGraphEntry:
        program, has_backward, work = self.program, any(self.used_outputs), self.constants.host
        recorder, is_stacked = StepRecorder(program.device), isinstance(pool, StackedPool)
        breaks = GraphBreaks(recorder, work)
        breaking = breaks.in_force if work.is_present else nullcontext
        with recorder.capturing(pool.handle):
            needed = 0 if is_stacked else int(_PEAK_FOR_KEPT * program.kept_bytes)
            reserve_in_one_piece(program.device, needed - pool.reserved_bytes)
            inputs = static_copies(tensors)
            allocating = [recorder.cut()]
            breaks.expect_same_host_tensors(inputs)
            with breaking(), self.constants.on_values():
                result = program.forward(inputs, structure, capturing=True)
            forward = recorder.cut()
            used = zip(result.outputs, self.used_outputs, strict=has_backward)
            gradients = [torch.zeros_like(output) if flag else None for output, flag in used]
            allocating.append(recorder.end())
        input_buffers, output_buffers = _buffers(inputs, program.device), _buffers(result.outputs, program.device)
        # Stages of several calls could take turns.
        later = self._memory.pool_for_backward(pool) if has_backward and not is_distributed() else pool
        if self._may_stack is None:  # each of a dynamic program's shapes would keep memory of its own
            self._may_stack = has_backward and not program.is_dynamic and not result.runs_python_in_backward
        # An edge keeps its autograd graph alive. On torch 2.11, a custom function's `grad_fn` does not.
        edges = [get_gradient_edge(output) for output in result.outputs if is_stacked and output.requires_grad]
        saved = [*edges, *gradients] if is_stacked else []
        backward = []
        if has_backward:
            differentiate = partial(result.raw_backward, gradients, retain=is_stacked)
            backward = self._record_backward(recorder, later, breaking, differentiate, result, input_buffers)
        return CUDAGraphEntry(
            pool=pool,
            backward_pool=later,
            forward_graph=forward,
            backward_graphs=backward,
            allocations=[*allocating, *saved],
            inputs=input_buffers,
            outputs=output_buffers,
            output_gradients=weak_ref_tensors(gradients) if has_backward else [],
            output_orders=program.output_orders,
            structure=result.structure,
            differentiable=result.differentiable,
            idle_inputs=result.idle_inputs,
        )

    def _record_backward(
        self,
        recorder: StepRecorder,
        pool: Pool,
        breaking: Callable[[], AbstractContextManager[None]],
        differentiate: Callable[[], Gradients],
        result: DirectResult,
        inputs: list[Tensor],
    ) -> list[BackwardGraph]:
        trainable, graphs = self.program.trainable, list[Replayable]()
        sizes, aliases = [parameter.nbytes for parameter in trainable], result.aliases if is_distributed() else []
        checks = recorder.checks
        with recorder.capturing(pool.handle):
            with cutting(aliases, sizes, lambda: graphs.append(recorder.cut())) as stage_of, breaking():
                found = differentiate()
            graphs.append(recorder.end())
        if recorder.checks > checks and len(graphs) > 1:  # once a stage is handed over, the pass cannot be recomputed
            graphs, stage_of = [joined(graphs, self.program.device.type)], {}
        gradients, owners = weak_ref_tensors(found), [*inputs, *trainable]
        stages: list[list[int]] = [[] for _ in graphs]
        for index in range(len(gradients)):
            stages[stage_of.get(index - len(inputs), -1)].append(index)

        def stage(graph: Replayable, indices: list[int]) -> BackwardGraph:
            pairs = [(index, gradient) for index in indices if (gradient := gradients[index]) is not None]
            of_inputs = [(gradient, owners[index]) for index, gradient in pairs if index < len(inputs)]
            of_parameters = [(gradient, owners[index]) for index, gradient in pairs if index >= len(inputs)]
            present = [gradients[index] is not None for index in indices]
            return BackwardGraph(graph, indices, present, converter(of_inputs), GradientWriter(of_parameters))

        return [stage(*pair) for pair in zip(graphs, stages, strict=True)]


def _buffers(tensors: Sequence[Tensor], device: torch.device) -> list[Tensor]:
    """One on the host is in no pool, so it is held."""
    return [weak_ref_tensor(each) if each.device.type == device.type else each.detach() for each in tensors]


def capture_program(program: Program, sample: Sample, memory: GraphMemory, constants: CaptureConstants) -> CUDAGraphs:
    """Its first graphs. Nothing is compared, and the model and the random state are left as they were."""
    graphs = CUDAGraphs(program, memory, sample.used_outputs, constants)
    program.before_call()
    graphs.capture(sample.inputs.tensors, sample.inputs.structure)
    return graphs
