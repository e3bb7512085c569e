"""One kind of call of a region, from its first sight to running fast."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

from lightning_fastpath._compat.distributed import collectives_so_far
from lightning_fastpath.analysis.call import CallAnalysis, CallInputs, analyze_call
from lightning_fastpath.compile.builder import FULLGRAPH, CallSpec, CompileConfig, ProgramBuilder
from lightning_fastpath.compile.program import ForwardResult, Program
from lightning_fastpath.compile.verified_graphs import UnverifiedGraph
from lightning_fastpath.core.snapshot import Snapshot
from lightning_fastpath.cudagraphs.graphs import Replayer
from lightning_fastpath.errors import summarize
from lightning_fastpath.guards.builder import structure_guard
from lightning_fastpath.runtime.function import BackwardState
from lightning_fastpath.runtime.prepare import Outcome, run_trial
from lightning_fastpath.runtime.recurring import RecurringSizes
from lightning_fastpath.runtime.tuning import TuningPolicy

RARE = 20  # a call seen in fewer than one of so many steps, such as a short last batch, stays eager
_SIGHTINGS = 3  # where sizes keep changing, so many of one size may be chance
_COMMON = 6  # and code of its own pays only for a size that comes in one of so many steps
_DOMINANT = 2  # or so many, if it is replayed from a graph already
_LEARNING_STEPS = 3
_TOLERATED_DETOURS = 2
_VERIFIED_SIZES = 3  # of a variant that takes any size
_MAX_TRIALS = 16


class CacheEntry:
    def __init__(
        self,
        builder: ProgramBuilder,
        tuning: TuningPolicy,
        subject: CallSpec,
        step: int,
        on_fault: Callable[[str], None],
    ) -> None:
        self.subject = subject
        method = subject.method
        self.guard = (
            structure_guard(method.module, bool(method.unsharded)) if subject.dynamic else subject.analysis.guard
        )
        self.outcome: Outcome | None = None
        self.first_step = self.last_step = step
        self.fast_calls = self.graph_replays = self.detours = 0
        self.detour_cause: str | None = None
        self.ran_out_of_graphs = False
        self._builder, self._tuning, self._on_fault = builder, tuning, on_fault
        self.recurring = RecurringSizes(builder.memory)
        self._steps = 1
        self._learning_steps = 0
        self._no_graph: str | None = None
        self._failures: dict[CompileConfig, str] = {}
        self._verified_sizes: set[tuple[Any, ...]] = set()
        self._trials = self._unsettled = 0
        # Which outputs get a gradient. With several candidates, only a real backward pass can tell.
        differentiable = subject.analysis.differentiable_outputs
        self._used = differentiable if sum(differentiable) <= 1 else None

    def call(
        self, arguments: CallInputs, step: int, eager: Callable[[], Any], general: "CacheEntry | None" = None
    ) -> Any:
        """``general`` takes any size, and serves the call until this kind has proved common."""
        new_step = step != self.last_step
        self._steps, self.last_step = self._steps + new_step, step
        self._review()
        if self.outcome is None:
            common = _DOMINANT if general and general.may_replay_sizes else _COMMON
            sightings, interval = (_SIGHTINGS, common) if general else (1, RARE)
            if self._steps <= sightings or self._steps * interval <= step - self.first_step:
                return general.call(arguments, step, eager) if general else eager()
            self._learning_steps += new_step
            if self._used is None and self._learning_steps <= _LEARNING_STEPS:
                self._builder.preparations += 1
                return self._run(self._builder.eager(self.subject), arguments, eager)
            return self._try_out(arguments, eager)
        if self._is_due_another_trial(arguments):
            return self._try_out(arguments, eager)
        return self._run_best(arguments, eager)

    @property
    def may_replay_sizes(self) -> bool:
        return self.outcome is not None and self.outcome.replayable_piece is not None

    def release_graphs(self) -> None:
        self.recurring.release()
        if self.outcome and self.outcome.replayer:
            self.outcome.replayer.release()

    def _review(self) -> None:
        """Give up on a call whose backward pass turns out not to suit the fast path."""
        if self.outcome is not None and self.outcome.program is None:
            return
        too_many = self.detours > _TOLERATED_DETOURS and self.detours * 4 > self.fast_calls
        if cause := self.subject.analysis.obstacle or (self.detour_cause if too_many else None):
            self._give_up(cause)

    def _is_due_another_trial(self, arguments: CallInputs) -> bool:
        if self.outcome is None or self.outcome.program is None or self._trials >= _MAX_TRIALS:
            return False
        few_sizes = self.subject.dynamic and self.subject.options.verify and len(self._verified_sizes) < _VERIFIED_SIZES
        return self.outcome.program.ledger.met_untried or (few_sizes and _sizes(arguments) not in self._verified_sizes)

    def _try_out(self, arguments: CallInputs, eager: Callable[[], Any]) -> Any:
        self._trials += 1
        self._builder.preparations += 1
        self.recurring.release()
        self._builder.memory.clear_for_trial()
        if self.subject.may_branch:  # a trial repeats the call, so this very call must be shown to be repeatable
            before, method = Snapshot(self.subject.state, self._builder.device), self.subject.method
            result, analysis = analyze_call(method.module, method.name, self.subject.label, arguments, method.unsharded)
            if not self._adopt(analysis) or not before.covers(analysis.state):
                return result
            del result
            before.restore()
        earlier = self.outcome.program if self.outcome else None
        used = self._used or self.subject.analysis.differentiable_outputs
        if (options := self._tuning.options_for(self._builder, self.subject, arguments, used)) is None:
            return eager()
        self.subject = replace(self.subject, options=options)
        self.outcome = run_trial(self._builder, self.subject, arguments, used, self._no_graph, self._failures)
        self._verified_sizes.add(_sizes(arguments))
        if self.outcome.replayable_piece is not None:
            self.recurring.cover(self.outcome.replayable_piece, self.subject.analysis)
        if earlier and self.outcome.program:
            ledger = self.outcome.program.ledger
            ledger.tried = earlier.ledger.tried | ledger.tried
        if self.outcome.faults:
            self._on_fault("; ".join(self.outcome.faults))
        return self._run_best(arguments, eager)

    def _adopt(self, analysis: CallAnalysis) -> bool:
        if analysis.obstacle:
            self._unsettled += 1
            if not analysis.may_settle or self._unsettled > 1:
                self._give_up(analysis.obstacle)
            return False
        self._unsettled = 0
        analysis.effects.reads_values |= self.subject.analysis.effects.reads_values
        analysis.effects.draws_random_maps |= self.subject.analysis.effects.draws_random_maps
        self.subject = replace(self.subject, analysis=analysis)
        if not self.subject.dynamic:
            self.guard = analysis.guard
        return True

    def _run_best(self, arguments: CallInputs, eager: Callable[[], Any]) -> Any:
        if self.outcome is None or self.outcome.program is None:
            return eager()
        program = self.outcome.program
        if self.outcome.replayer:
            return self._replay(self.outcome.replayer, self.subject.analysis, arguments, eager)
        if not self.may_replay_sizes:
            return self._run(program, arguments, eager)
        if found := self.recurring.find(program, arguments, self.subject.state):
            return self._replay(*found, arguments, partial(self._run, program, arguments, eager))
        if self.graph_replays:
            self._builder.memory.make_room()
        result = self._run(program, arguments, eager)
        self.recurring.ran_directly(program.ledger.last_piece)
        return result

    def _replay(
        self, replayer: Replayer, analysis: CallAnalysis, arguments: CallInputs, eager: Callable[[], Any]
    ) -> Any:
        before = Snapshot(analysis.state, self._builder.device, analysis.effects.draws_random)
        try:
            replayer.program.before_call()
            flight = replayer.start(arguments.tensors, arguments.spec)
        except Exception as error:
            cause = summarize(error)
        else:
            if flight is None:
                self.ran_out_of_graphs = True
                return eager()
            self.graph_replays += 1
            return self._cross(replayer.program, flight, arguments, before)
        before.restore()
        self.release_graphs()
        self.outcome, self._no_graph = None, f"a later capture failed ({cause})"
        return eager()

    def _run(self, program: Program, arguments: CallInputs, eager: Callable[[], Any]) -> Any:
        """Without a graph the code may take a path that was never watched. A call with side effects is taken back."""
        analysis = self.subject.analysis
        guards = [analysis.guard, analysis.unnamed] if self.subject.may_branch else [analysis.guard]
        for guard in guards if self.subject.may_branch else ():
            guard.refresh()
        before, collectives = Snapshot(self.subject.state, self._builder.device), collectives_so_far()
        cause: str | None
        try:
            program.before_call()
            flight = program.start(arguments.tensors, arguments.spec)
        except UnverifiedGraph:
            before.restore()  # its draws from Python's generator come first
            if self._trials < _MAX_TRIALS:
                return self._try_out(arguments, eager)
            program.ledger.met_untried = True
            return eager()
        except Exception as error:
            if collectives_so_far() != collectives:
                raise  # a second attempt would wait for the other ranks for ever
            cause, failed = f"a call failed ({summarize(error)})", True
        else:
            if collectives_so_far() != collectives:
                self._give_up("it communicates with other ranks")
                return self._cross(program, flight, arguments, before)
            if program.ran_one_tried_piece:
                return self._cross(program, flight, arguments, before)
            if not (changed := next((guard.changed() for guard in guards if not guard.holds()), None)):
                if not self._may_have_misplaced_noise(program, before):
                    return self._cross(program, flight, arguments, before)
                program.ledger.met_untried = True
            cause, failed = changed and f"it changes {changed}", False
            del flight

        before.restore()
        for guard in guards:
            guard.roll_back()
        result = eager()  # if the exception was the user's own, this raises it as it would have been raised
        if cause and failed and program.is_fullgraph:  # a new path may need several pieces
            self.outcome, self._failures[FULLGRAPH] = None, cause
        elif cause:
            self._give_up(cause)
        return result

    def _may_have_misplaced_noise(self, program: Program, before: Snapshot) -> bool:
        """A mask is drawn in memory order, so on a new path channels-last may have put it on other elements."""
        is_new = program.ledger.met_untried or not self.subject.analysis.effects.draws_random
        return is_new and self.subject.may_branch and "channels_last" in program.counts and before.has_drawn()

    def _cross(self, program: Program, flight: ForwardResult, arguments: CallInputs, before: Snapshot) -> Any:
        self.fast_calls += self.outcome is not None
        crossing = BackwardState(program, flight, arguments.spec, before, self.guard, self._on_backward)
        return crossing.result(arguments.tensors)

    def _on_backward(self, used: tuple[bool, ...], detour_cause: str | None) -> None:
        if detour_cause:
            self.detours, self.detour_cause = self.detours + 1, detour_cause
        elif self._used is None:
            self._used = used

    def _give_up(self, cause: str) -> None:
        self.release_graphs()
        self.outcome = Outcome(faults=[f"it is left untouched: {cause}"])
        self._on_fault(self.outcome.faults[0])


def _sizes(arguments: CallInputs) -> tuple[Any, ...]:
    return tuple(tensor.shape for tensor in arguments.tensors)
