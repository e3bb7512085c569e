"""Captures a program's forward and backward pass, once for each call that waits for its backward pass."""

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from lightning_fastpath._compat.cuda import other_allocator
from lightning_fastpath._compat.distributed import is_distributed
from lightning_fastpath._compat.profiler import named_range
from lightning_fastpath.compile.program import DirectResult, Gradients, Program
from lightning_fastpath.compile.spec import CallSpec, Sample
from lightning_fastpath.core.allocation import reserve_in_one_piece
from lightning_fastpath.core.pytree import Structure
from lightning_fastpath.core.reasons import Code, Reason
from lightning_fastpath.core.snapshot import Snapshot
from lightning_fastpath.cudagraphs import capture
from lightning_fastpath.cudagraphs.buffers import static_copies, weak_ref_tensor, weak_ref_tensors
from lightning_fastpath.cudagraphs.constants import CaptureConstants
from lightning_fastpath.cudagraphs.entry import BackwardGraph, CUDAGraphEntry, ReplayResult
from lightning_fastpath.cudagraphs.gradients import GradientWriter, converter
from lightning_fastpath.cudagraphs.pools import GraphMemory, Pool
from lightning_fastpath.cudagraphs.stages import cutting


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
        memory.add_owner(self)

    def idle_entry(self) -> CUDAGraphEntry | None:
        """For a new call."""
        self.calls += 1
        for entry in self.entries:
            if not entry.pool.busy:
                return entry
        return None

    def capture(self, tensors: Sequence[Tensor], structure: Structure) -> CUDAGraphEntry:
        """It computes nothing. The program must have run at this shape, so that nothing is left to compile."""
        self.captures += 1
        pool, device = self._memory.pool_for_capture(), self._memory.device
        reserved = capture.make_space(device)
        with named_range("capture"), self.constants.on_capturing():
            entry = self._record(pool, tensors, structure)
        pool.grow(capture.make_space(device) - reserved)
        self._memory.add_graphs(entry)
        self.entries.append(entry)
        return entry

    def replay(self, tensors: Sequence[Tensor], structure: Structure) -> ReplayResult:
        """With no limit on captures."""
        return (self.idle_entry() or self.capture(tensors, structure)).replay(tensors)

    def pools(self) -> Iterable[Pool]:
        return (entry.pool for entry in self.entries)

    def release(self) -> None:
        """A call that waits for its backward pass keeps its entry until then."""
        self.entries.clear()

    def evict(self) -> None:
        self.captures -= len(self.entries)
        self.release()

    def _record(self, pool: Pool, tensors: Sequence[Tensor], structure: Structure) -> CUDAGraphEntry:
        program, has_backward = self.program, any(self.used_outputs)
        with capture.recording(program.device, pool.handle) as recorder:
            reserve_in_one_piece(program.device, program.kept_bytes - pool.reserved_bytes)
            inputs = static_copies(tensors)
            recorder.cut()
            with self.constants.on_values():
                result = program.forward(inputs, structure, capturing=True)
            recorder.cut()
            used = zip(result.outputs, self.used_outputs, strict=has_backward)
            gradients = [torch.empty_like(output) if flag else None for output, flag in used]
        input_buffers, output_buffers = list(map(weak_ref_tensor, inputs)), list(map(weak_ref_tensor, result.outputs))
        return CUDAGraphEntry(
            pool=pool,
            forward_graph=recorder.graphs.pop(1),
            backward_graphs=self._record_backward(pool, result, input_buffers, gradients) if has_backward else [],
            allocating_graphs=recorder.graphs,
            inputs=input_buffers,
            outputs=output_buffers,
            output_gradients=weak_ref_tensors(gradients) if has_backward else [],
            output_orders=program.output_orders,
            structure=result.structure,
            differentiable=result.differentiable,
        )

    def _record_backward(
        self, pool: Pool, result: DirectResult, inputs: list[Tensor], output_gradients: Gradients
    ) -> list[BackwardGraph]:
        trainable = self.program.trainable
        sizes = [parameter.nbytes for parameter in trainable]
        with (
            capture.recording(self.program.device, pool.handle) as recorder,
            cutting(result.aliases if is_distributed() else [], sizes, recorder.cut) as stage_of,
        ):
            found = result.raw_backward(output_gradients)
        gradients, owners = weak_ref_tensors(found), [*inputs, *trainable]
        stages: list[list[int]] = [[] for _ in recorder.graphs]
        for index in range(len(gradients)):
            stages[stage_of.get(index - len(inputs), -1)].append(index)

        def stage(graph: Any, indices: list[int]) -> BackwardGraph:
            pairs = [(index, gradient) for index in indices if (gradient := gradients[index]) is not None]
            of_inputs = [(gradient, owners[index]) for index, gradient in pairs if index < len(inputs)]
            of_parameters = [(gradient, owners[index]) for index, gradient in pairs if index >= len(inputs)]
            # A fullgraph program has graphs for many shapes, and each would keep its own set of gradients.
            writer = GradientWriter(of_parameters, reuses=not self.program.is_fullgraph)
            present = [gradients[index] is not None for index in indices]
            return BackwardGraph(graph, indices, present, converter(of_inputs), writer)

        return [stage(*pair) for pair in zip(recorder.graphs, stages, strict=True)]


def capture_program(
    program: Program, spec: CallSpec, sample: Sample, memory: GraphMemory, constants: CaptureConstants
) -> CUDAGraphs:
    """Its first graphs. Nothing is compared, and the model and the random state are left as they were."""
    graphs, before = CUDAGraphs(program, memory, sample.used_outputs, constants), Snapshot(spec.state, program.device)
    try:
        program.before_call()
        graphs.capture(sample.inputs.tensors, sample.inputs.structure)
    finally:
        before.restore()
    return graphs
