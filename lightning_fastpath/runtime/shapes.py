"""CUDA graphs for a program with dynamic shapes: one for each shape, once shapes keep coming back.

No shape is analysed on its own. The program is a single compiled graph, so a call that runs the same subgraph as a
verified call did takes that call's path, and is covered by its guard.
"""

import copy
from collections import OrderedDict, deque
from collections.abc import Hashable
from dataclasses import dataclass, replace

import torch

from lightning_fastpath.analysis.call import CallInputs
from lightning_fastpath.compile.program import Program
from lightning_fastpath.compile.spec import CallSpec
from lightning_fastpath.core.reasons import Code
from lightning_fastpath.core.snapshot import Snapshot
from lightning_fastpath.cudagraphs import capture
from lightning_fastpath.cudagraphs.buffers import static_copies
from lightning_fastpath.cudagraphs.constants import CaptureConstants
from lightning_fastpath.cudagraphs.graphs import CUDAGraphs
from lightning_fastpath.cudagraphs.pools import GraphMemory
from lightning_fastpath.runtime import policy
from lightning_fastpath.runtime.audit import Auditor
from lightning_fastpath.runtime.runners import CUDAGraphRunner, DirectRunner, NotRun, Ran


@dataclass
class _Shape:
    subgraph: int | None = None  # the compiled code that its last direct call ran
    runner: CUDAGraphRunner | None = None
    refused: bool = False


class ShapeGraphRunner:
    """Replays a shape that has a graph, and runs any other directly. It outlives each program that it is given."""

    _program: Program
    _direct: DirectRunner

    def __init__(self, memory: GraphMemory, auditor: Auditor) -> None:
        self.why_no_graph = Code.SHAPES_SELDOM_RECUR()
        self._memory, self._auditor = memory, auditor
        self._shapes: OrderedDict[Hashable, _Shape] = OrderedDict()
        self._repeats: deque[bool] = deque(maxlen=policy.SHAPE_WINDOW)
        self._capturable: dict[int | None, CallSpec] = {}  # by subgraph
        self._calls = self._captured = 0
        self._has_replayed = False

    def use(self, program: Program, subgraph: int, spec: CallSpec) -> None:
        """The program's ``subgraph`` has been verified from a CUDA graph, in the state that the guard holds now."""
        self._program, self._direct = program, DirectRunner(program)
        analysis = replace(spec.analysis, guard=copy.copy(spec.analysis.guard))
        self._capturable[subgraph] = replace(spec, analysis=analysis)

    def forward(self, spec: CallSpec, inputs: CallInputs) -> Ran | NotRun:
        shape = self._meet((inputs.structure, *[(t.shape, t.stride()) for t in inputs.tensors]))
        verified = self._capturable.get(shape.subgraph)
        runner = verified and self._graph_runner(shape, spec, verified, inputs)
        if not (verified and runner):
            return self._run_directly(shape, spec, inputs)
        outcome = runner.forward(verified, inputs)
        if isinstance(outcome, Ran):
            self._has_replayed = True
        elif outcome.reason.code is Code.NO_FREE_GRAPH:
            direct = self._direct.forward(spec, inputs)
            return direct if direct.reason else direct._replace(reason=outcome.reason)
        else:
            self.release()
        return outcome

    def release(self) -> None:
        for shape in self._shapes.values():
            self._captured -= shape.runner is not None
            shape.runner = None

    def _meet(self, key: Hashable) -> _Shape:
        self._calls += 1
        self._repeats.append(key in self._shapes)
        shape = self._shapes.setdefault(key, _Shape())
        self._shapes.move_to_end(key)
        if len(self._shapes) > policy.MAX_SHAPES:
            self._shapes.popitem(last=False)
        return shape

    def _run_directly(self, shape: _Shape, spec: CallSpec, inputs: CallInputs) -> Ran | NotRun:
        if self._has_replayed:
            self._memory.make_room()
        outcome = self._direct.forward(spec, inputs)
        if shape.runner is None:
            shape.subgraph = self._program.last_subgraph
        return outcome

    def _graph_runner(
        self, shape: _Shape, spec: CallSpec, verified: CallSpec, inputs: CallInputs
    ) -> CUDAGraphRunner | None:
        if shape.runner is not None:
            return shape.runner if verified.analysis.holds() else None
        is_due = not shape.refused and policy.may_capture_shape(sum(self._repeats), self._captured, self._calls)
        if is_due and verified.analysis.holds():
            self._captured += 1
            shape.refused = not self._can_be_captured(shape, spec, verified, inputs)
            if not shape.refused:
                graphs = CUDAGraphs(self._program, self._memory, self._program.used_outputs or (), CaptureConstants())
                shape.runner = CUDAGraphRunner(graphs, self._auditor)
        return shape.runner

    def _can_be_captured(self, shape: _Shape, spec: CallSpec, verified: CallSpec, inputs: CallInputs) -> bool:
        program, guard = self._program, verified.analysis.guard
        if not policy.has_room_for_shapes(capture.usable_bytes(program.device), program.kept_bytes):
            self.why_no_graph = Code.NO_ROOM_FOR_SHAPES()
            return False
        before = Snapshot(spec.state, program.device)  # all that any path may update
        try:
            _warm_up(program, inputs)
            return program.last_subgraph == shape.subgraph and guard.holds()
        except Exception as error:
            self.why_no_graph = Code.SHAPE_WARM_UP_FAILED.caught(error)
            return False
        finally:
            before.restore()
            guard.roll_back()


def _warm_up(program: Program, inputs: CallInputs) -> None:
    """On inputs like a graph's own and on this thread, since cuDNN keeps its plans for each thread."""
    with torch.compiler.set_stance("fail_on_recompile"):
        result = program.forward(static_copies(inputs.tensors), inputs.structure)
    used = program.used_outputs or ()
    if any(used):
        with torch.autograd.set_multithreading_enabled(False):
            pairs = zip(result.outputs, used, strict=True)
            result.raw_backward([torch.zeros_like(output) if flag else None for output, flag in pairs])
