"""Runners execute one forward pass and say how it went. They change no entry's state, and never call eager."""

import copy
from typing import NamedTuple, Protocol

from lightning_fastpath._compat.distributed import collectives_so_far
from lightning_fastpath.analysis.call import CallInputs
from lightning_fastpath.analysis.trace import Trace
from lightning_fastpath.compile.program import ForwardResult, Program
from lightning_fastpath.compile.spec import CallSpec
from lightning_fastpath.compile.verified_graphs import UnverifiedGraph
from lightning_fastpath.core.reasons import Code, Reason
from lightning_fastpath.core.snapshot import ReplaySnapshot, Snapshot
from lightning_fastpath.cudagraphs.breaks import OtherValues
from lightning_fastpath.cudagraphs.graphs import CUDAGraphs
from lightning_fastpath.guards.guard import Guard
from lightning_fastpath.runtime import policy
from lightning_fastpath.runtime.audit import Auditor


class Ran(NamedTuple):
    program: Program
    result: ForwardResult
    before: Snapshot  # for a backward pass that has to be recomputed
    guard: Guard  # with the Python state that the pass has found
    replayed: bool = False
    reason: Reason | None = None  # the result stands, but something was amiss


class NotRun(NamedTuple):
    """Buffers, Python state and the random state are as before the call."""

    reason: Reason


class Runner(Protocol):
    def forward(self, spec: CallSpec, inputs: CallInputs) -> Ran | NotRun: ...

    def release(self) -> None:
        """Free its CUDA graphs. It captures them again when it needs them."""


class CUDAGraphRunner:
    """Replays a program's graphs."""

    def __init__(self, graphs: CUDAGraphs, auditor: Auditor) -> None:
        """Its first call must find the state in which the program was verified."""
        self._graphs, self._program, self._auditor = graphs, graphs.program, auditor
        self._captured: Trace | None = None

    def forward(self, spec: CallSpec, inputs: CallInputs) -> Ran | NotRun:
        graphs, program, analysis = self._graphs, self._program, spec.analysis
        # A capture follows the values of its call, which have to lead down the path that was analysed.
        is_due = self._auditor.is_due(spec) or (analysis.effects.reads_data and graphs.idle_entry() is None)
        if is_due and self._captured and (stale := self._auditor.audit(spec, inputs, graphs, self._captured)):
            return NotRun(stale)
        before = ReplaySnapshot(analysis.state, program.device, analysis.effects.draws_random)
        try:
            self._captured = self._captured or self._auditor.trace(spec, inputs, graphs)
            program.before_call()
            graphs.calls += 1
            if (entry := graphs.idle_entry()) is None:
                if not policy.may_capture(len(graphs.entries), graphs.captures, graphs.calls):
                    return NotRun(Code.NO_FREE_GRAPH())
                entry = graphs.capture(inputs.tensors, inputs.structure)
            return Ran(program, entry.replay(inputs.tensors), before, analysis.guard, replayed=True)
        except OtherValues:
            before.restore()
            return NotRun(Code.OTHER_VALUES())
        except Exception as error:
            reason = Code.LATER_CAPTURE_FAILED.caught(error, spec.options.strict)
        before.restore()
        graphs.release()
        return NotRun(reason)

    def release(self) -> None:
        self._graphs.evict()


class DirectRunner:
    """Runs a program's Python, which may take a path that was never analysed. One with side effects is undone."""

    def __init__(self, program: Program) -> None:
        self._program = program

    def forward(self, spec: CallSpec, inputs: CallInputs) -> Ran | NotRun:
        program, guards = self._program, [spec.analysis.guard]
        if spec.may_branch:
            guards.append(spec.analysis.unnamed)
            for guard in guards:
                guard.refresh()
        found = copy.copy(guards[0]) if spec.may_branch else guards[0]
        before, collectives = Snapshot(spec.state, program.device), collectives_so_far()
        reason: Reason | None
        try:
            program.before_call()
            result = program.forward(inputs.tensors, inputs.structure)
        except UnverifiedGraph:
            before.restore()  # its draws from Python's generator come first
            return NotRun(Code.UNVERIFIED_PATH())
        except Exception as error:
            if collectives_so_far() != collectives:
                raise  # a second attempt would wait for the other ranks for ever
            reason = Code.CALL_FAILED.caught(error, spec.options.strict)
        else:
            if collectives_so_far() != collectives:
                return Ran(program, result, before, found, reason=Code.COLLECTIVES())
            if program.ran_one_verified_graph or not (reason := self._side_effect(spec, guards, before)):
                return Ran(program, result, before, found)
            del result
        before.restore()
        for guard in guards:
            guard.roll_back()
        return NotRun(reason)

    def release(self) -> None:
        return

    def _side_effect(self, spec: CallSpec, guards: list[Guard], before: Snapshot) -> Reason | None:
        for guard in guards:
            if not guard.holds():
                return Code.CHANGES_STATE(guard.changed())
        # A mask is drawn in memory order, so on a new path another layout may have put it on other elements.
        program = self._program
        is_new = program.met_unverified_path or not spec.analysis.effects.draws_random
        if is_new and spec.may_branch and program.changes_layout and before.has_drawn():
            program.note_unverified_path()
            return Code.MISPLACED_NOISE()
        return None
