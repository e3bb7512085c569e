"""CUDA graphs for a program that can branch: one for each shape that comes back, and each path that values choose.

Each has an analysis and a guard of its own. It needs no verification of its own if it runs the operators and the
compiled code of a call that has been verified from a graph.
"""

from collections import OrderedDict, deque
from collections.abc import Hashable
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from lightning_fastpath.analysis.call import CallAnalysis, CallInputs
from lightning_fastpath.compile.program import Program
from lightning_fastpath.compile.spec import CallSpec
from lightning_fastpath.core.calls import Profile
from lightning_fastpath.core.reasons import Code, Reason
from lightning_fastpath.core.snapshot import Snapshot
from lightning_fastpath.cudagraphs import capture
from lightning_fastpath.cudagraphs.buffers import static_copies, with_static_strides
from lightning_fastpath.cudagraphs.constants import CaptureConstants
from lightning_fastpath.cudagraphs.graphs import CUDAGraphs
from lightning_fastpath.cudagraphs.pools import GraphMemory
from lightning_fastpath.runtime import padding, policy
from lightning_fastpath.runtime.audit import Auditor
from lightning_fastpath.runtime.prepare import LaterGraphs
from lightning_fastpath.runtime.runners import CUDAGraphRunner, DirectRunner, NotRun, Ran


@dataclass
class _Shape:
    elements: int  # of its inputs
    paths: list[tuple[CallSpec, CUDAGraphRunner]] = field(default_factory=list)  # the last one that fitted is first
    refused: bool = False


class ShapeGraphRunner:
    """Replays a call that a graph fits, and runs any other directly. It outlives each program that it is given."""

    _program: Program
    _direct: DirectRunner
    _later: LaterGraphs

    def __init__(self, memory: GraphMemory, auditor: Auditor) -> None:
        self.diverging: list[tuple[Profile, Profile]] = []  # two calls, once graphs are given up for their reads
        self._memory, self._auditor = memory, auditor
        self._shapes: OrderedDict[Any, _Shape] = OrderedDict()
        self._repeats: deque[bool] = deque(maxlen=policy.SHAPE_WINDOW)
        self._misses: deque[bool] = deque(maxlen=policy.SHAPE_WINDOW)  # of the calls whose shape had a graph
        self._profiles: deque[Profile] = deque(maxlen=2)
        self._verified: set[Hashable] = set()
        self._obstacle: Reason | None = None
        self._calls = self._captured = self._most_elements = 0
        self._has_replayed = False

    @property
    def why_no_graph(self) -> Reason:
        seen = {tuple(shape for shape, _ in key[1:]) for key in self._shapes}
        return self._obstacle or padding.advice(seen, self._later.direct_ms, self._later.graph_ms)

    @property
    def has_given_up(self) -> bool:
        return self._obstacle == Code.VALUES_VARY()

    def use(self, program: Program, later: LaterGraphs) -> None:
        self._program, self._direct, self._later = program, DirectRunner(program), later
        self._verified.add(later.verified)

    def forward(self, spec: CallSpec, inputs: CallInputs) -> Ran | NotRun:
        """With ``NEEDS_ANALYSIS``, it asks for ``add``."""
        is_known, shape = self._meet(inputs)
        if spec.dynamic and shape.paths and shape.elements >= self._most_elements:
            self._memory.largest_shape_comes()
        has_missed = False
        for index, (own, runner) in enumerate(shape.paths):
            if own.analysis.holds():
                outcome = runner.forward(own, inputs)
                if not (has_missed := outcome.reason == Code.OTHER_VALUES()):
                    shape.paths.insert(0, shape.paths.pop(index))
                    self._repeats.append(True)
                    self._misses.append(False)
                    return self._after_graph(outcome, spec, inputs)
        cached = [path for path in shape.paths if path[0].analysis.caches_hold()]
        # The guard has the state of the last direct call. One that changes in each call is as good as a new shape.
        self._repeats.append(is_known and spec.analysis.guard.holds() and len(cached) == len(shape.paths))
        shape.paths = cached
        if has_missed:
            self._note_miss()
        if self._is_due(shape, spec):
            shape.refused, self._captured = True, self._captured + 1  # until `add` has succeeded
            return NotRun(Code.NEEDS_ANALYSIS())
        return self._run_directly(spec, inputs)

    def add(self, spec: CallSpec, analysis: CallAnalysis, inputs: CallInputs) -> Ran | NotRun:
        """Gives a graph to the call that has just been analysed and undone, and runs it."""
        own, shape = replace(spec, analysis=analysis), self._shapes[_key(inputs)]
        if obstacle := analysis.graph_obstacle or self._warm_up(own, inputs):
            self._obstacle = obstacle
            return self._run_directly(spec, inputs)
        if (analysis.profile.path, self._program.last_subgraph) not in self._verified:
            return NotRun(Code.UNVERIFIED_PATH())
        constants = CaptureConstants.as_in_eager(analysis.effects)
        runner = CUDAGraphRunner(CUDAGraphs(self._program, self._memory, self._later.used, constants), self._auditor)
        shape.paths, shape.refused = [(own, runner), *shape.paths[: policy.MAX_PATHS - 1]], False
        self._profiles.append(analysis.profile)
        return self._after_graph(runner.forward(own, inputs), spec, inputs)

    def release(self) -> None:
        for shape in self._shapes.values():
            self._captured -= len(shape.paths)
            shape.paths, shape.refused = [], False

    def _meet(self, inputs: CallInputs) -> tuple[bool, _Shape]:
        self._calls += 1
        is_known = (key := _key(inputs)) in self._shapes
        shape = self._shapes.setdefault(key, _Shape(sum(map(torch.Tensor.numel, inputs.tensors))))
        self._most_elements = max(self._most_elements, shape.elements)
        self._shapes.move_to_end(key)
        if len(self._shapes) > policy.MAX_SHAPES:
            self._shapes.popitem(last=False)
        return is_known, shape

    def _note_miss(self) -> None:
        self._misses.append(True)
        if policy.misses_too_often(sum(self._misses)):
            self.release()
            self._obstacle = Code.VALUES_VARY()
            self.diverging.append((self._profiles[0], self._profiles[-1]))

    def _is_due(self, shape: _Shape, spec: CallSpec) -> bool:
        if shape.refused or self.has_given_up:
            return False
        if spec.dynamic:
            is_due = self._repeats[-1] and policy.may_capture_shape(sum(self._repeats), self._captured, self._calls)
        else:
            is_due = policy.may_capture_path(self._captured, self._calls)
        program = self._program
        if is_due and not policy.has_room_for_shapes(capture.usable_bytes(program.device), program.kept_bytes):
            shape.refused, self._obstacle = True, Code.NO_ROOM_FOR_SHAPES()
        return is_due and not shape.refused

    def _after_graph(self, outcome: Ran | NotRun, spec: CallSpec, inputs: CallInputs) -> Ran | NotRun:
        if isinstance(outcome, Ran):
            self._has_replayed = True
        elif outcome.reason.code in (Code.NO_FREE_GRAPH, Code.OTHER_VALUES):
            direct = self._run_directly(spec, inputs)
            return direct if direct.reason else direct._replace(reason=outcome.reason)
        else:
            self.release()
        return outcome

    def _run_directly(self, spec: CallSpec, inputs: CallInputs) -> Ran | NotRun:
        if self._has_replayed:
            self._memory.make_room()
        return self._direct.forward(spec, replace(inputs, tensors=with_static_strides(inputs.tensors)))

    def _warm_up(self, spec: CallSpec, inputs: CallInputs) -> Reason | None:
        """On inputs like a graph's own and on this thread, since cuDNN keeps its plans for each thread."""
        program, used, guard = self._program, self._later.used, spec.analysis.guard
        before = Snapshot(spec.state, program.device)
        try:
            program.before_call()
            program.forward(static_copies(inputs.tensors), inputs.structure).dry_backward(used)
            return Code.CHANGES_STATE(changed) if (changed := guard.changed()) else None
        except Exception as error:
            return Code.SHAPE_WARM_UP_FAILED.caught(error)
        finally:
            before.restore()
            guard.roll_back()


def _key(inputs: CallInputs) -> Hashable:
    return (inputs.structure, *[(tensor.shape, tensor.stride()) for tensor in inputs.tensors])
