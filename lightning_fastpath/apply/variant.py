"""One kind of call of a region, from its first sight to running fast."""

from collections.abc import Callable
from typing import Any

from lightning_fastpath.apply.bridge import Crossing
from lightning_fastpath.apply.program import Flight, Program
from lightning_fastpath.apply.snapshot import Snapshot
from lightning_fastpath.apply.trial import Outcome, run_trial
from lightning_fastpath.apply.workshop import Subject, Workshop
from lightning_fastpath.errors import summarize
from lightning_fastpath.observe.reach import structure_guard
from lightning_fastpath.observe.watch import Arguments

RARE = 20  # a call seen in fewer than one of so many steps, such as a short last batch, stays eager
_LEARNING_STEPS = 3
_TOLERATED_DETOURS = 2


class Variant:
    def __init__(self, workshop: Workshop, subject: Subject, step: int, on_fault: Callable[[str], None]) -> None:
        self.subject = subject
        self.guard = structure_guard(subject.method.module) if subject.dynamic else subject.findings.guard
        self.outcome: Outcome | None = None
        self.first_step = self.last_step = step
        self.fast_calls = self.graph_replays = self.detours = 0
        self.detour_cause: str | None = None
        self.ran_out_of_graphs = False
        self._workshop, self._on_fault = workshop, on_fault
        self._steps = 1
        self._learning_steps = 0
        self._no_graph: str | None = None
        # Which outputs get a gradient. With several candidates, only a real backward pass can tell.
        differentiable = subject.findings.differentiable_outputs
        self._used = differentiable if sum(differentiable) <= 1 else None

    def call(self, arguments: Arguments, step: int, eager: Callable[[], Any]) -> Any:
        new_step = step != self.last_step
        self._steps, self.last_step = self._steps + new_step, step
        self._review()
        if self.outcome is None and self._steps > 1 and self._steps * RARE > step - self.first_step:
            self._learning_steps += new_step
            if self._used is None and self._learning_steps <= _LEARNING_STEPS:
                return self._run(self._workshop.eager(self.subject), arguments, eager)
            self._try_out(arguments)
        if self.outcome is None or self.outcome.program is None:
            return eager()
        return self._run(self.outcome.program, arguments, eager)

    def release_graphs(self) -> None:
        if self.outcome and self.outcome.replayer:
            self.outcome.replayer.release()

    def _review(self) -> None:
        """Give up on a call whose backward pass turns out not to suit the fast path."""
        if self.outcome is not None and self.outcome.program is None:
            return
        too_many = self.detours > _TOLERATED_DETOURS and self.detours * 4 > self.fast_calls
        if cause := self.subject.findings.obstacle or (self.detour_cause if too_many else None):
            self._give_up(cause)

    def _try_out(self, arguments: Arguments) -> None:
        self.subject.findings.guard.refresh()  # a dynamic variant's attributes may have moved since it was watched
        self._workshop.memory.clear_for_trial()
        used = self._used or self.subject.findings.differentiable_outputs
        self.outcome = run_trial(self._workshop, self.subject, arguments, used, self._no_graph)
        if self.outcome.faults:
            self._on_fault("; ".join(self.outcome.faults))

    def _run(self, program: Program, arguments: Arguments, eager: Callable[[], Any]) -> Any:
        findings = self.subject.findings
        replayer = self.outcome.replayer if self.outcome else None
        before = Snapshot(findings.state, self._workshop.device, findings.footprint.draws_random or replayer is None)
        flight: Flight | None
        try:
            program.before_call()
            if replayer is not None:
                flight = replayer.start(arguments.tensors, arguments.spec)
            else:
                flight = self._start_directly(program, arguments)
        except Exception as error:
            cause = summarize(error)
        else:
            if flight is None:
                self.ran_out_of_graphs = True
                return eager()
            self.fast_calls += self.outcome is not None
            self.graph_replays += replayer is not None
            crossing = Crossing(program, flight, arguments.spec, before, self.guard, self._on_backward)
            return crossing.result(arguments.tensors)

        before.restore()
        self.release_graphs()
        result = eager()  # if the exception was the user's own, this raises it as it would have been raised
        if replayer is None:
            self._give_up(f"a call failed ({cause})")
        else:
            self.outcome, self._no_graph = None, f"a later capture failed ({cause})"
        return result

    def _start_directly(self, program: Program, arguments: Arguments) -> Flight:
        """Without a graph the code may take a path that was never watched, so it is checked for side effects."""
        guard = self.subject.findings.guard
        if self.subject.dynamic:
            guard.refresh()
        flight = program.start(arguments.tensors, arguments.spec)
        if not guard.holds():
            raise RuntimeError(f"it changed {guard.changed()}")
        return flight

    def _on_backward(self, used: tuple[bool, ...], detour_cause: str | None) -> None:
        if detour_cause:
            self.detours, self.detour_cause = self.detours + 1, detour_cause
        elif self._used is None:
            self._used = used

    def _give_up(self, cause: str) -> None:
        self.release_graphs()
        self.outcome = Outcome(faults=[f"it is left untouched: {cause}"])
        self._on_fault(self.outcome.faults[0])
