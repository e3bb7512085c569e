"""Times a run against eager once it has warmed up, and files each step's time by what ran in it."""

import statistics
import warnings
from collections import defaultdict, deque
from collections.abc import Callable, Generator
from dataclasses import dataclass
from typing import NamedTuple

import torch

from lightning_fastpath.core import earlier_runs
from lightning_fastpath.core.log import StateMachine
from lightning_fastpath.core.ranks import gathered, world_size
from lightning_fastpath.core.reasons import Code, Reason
from lightning_fastpath.errors import FastPathWarning
from lightning_fastpath.metrics.summary import Timings
from lightning_fastpath.metrics.timing import StepTime
from lightning_fastpath.runtime.policy import MAX_WARM_UP_STEPS
from lightning_fastpath.tune.ab_schedule import (
    TIMED_STEPS,
    Comparison,
    Off,
    SavedVerdict,
    Verdict,
    eager_steps,
    is_as_before,
    own_ms,
    schedule,
)
from lightning_fastpath.tune.parts import Parts

_KEPT_STEPS = 2000
_NOTHING: Off = frozenset()

Turns = Generator[Off, list[StepTime], Verdict | Reason]  # they end in a reason if they have not timed eager


@dataclass(frozen=True)
class WarmingUp:
    """Also stands for any later step that has done one-off work."""


@dataclass(frozen=True)
class FirstTier:
    """Stands for a step that runs fast while blocks compile. The test waits for those."""


@dataclass(frozen=True)
class Switching:
    """The untimed step at the start of a turn."""

    off: Off


@dataclass(frozen=True)
class Timing:
    off: Off


@dataclass(frozen=True)
class Steady:
    dropped: Off = _NOTHING


TestState = WarmingUp | FirstTier | Switching | Timing | Steady


class StepFacts(NamedTuple):
    """What the session knows at the end of a step."""

    one_off_work: int  # so far
    is_warmed_up: bool
    shapes_vary: bool
    follows_plan: bool
    audits: int = 0  # so far
    is_compiling: bool = False  # in the background, while a first tier runs


class ABTest:
    _schedule: Turns

    def __init__(self, parts: Parts, ranks: int, collect: Callable[[], None]) -> None:
        """``collect`` waits for the steps that have ended, and hands them to ``on_times``."""
        self.steps = 0
        self.why_untimed: Reason | None = Code.ENDED_EARLY()
        self._parts, self._ranks, self._collect = parts, ranks, collect
        self._machine: StateMachine[TestState] = StateMachine("A/B test", WarmingUp())
        self._untimed: deque[TestState] = deque()  # the states of the steps whose times are still to come
        self._early: list[StepTime] = []  # those that came before their step's end was reported
        self._warm_up: list[float] = []
        self._before_steady: list[float] = []
        self._steady: deque[StepTime] = deque(maxlen=_KEPT_STEPS)
        self._first_tier: deque[StepTime] = deque(maxlen=_KEPT_STEPS)
        self._turns: dict[Off, list[StepTime]] = defaultdict(list)
        self._everything = _NOTHING  # what is off in eager's turns
        self._steady_steps = self._left = self._one_off_work = self._audits = 0
        self._spare_steps = 0  # with an audit, that this turn can still take as they come
        self._are_comparable = True  # the times of the turns
        self.reused: SavedVerdict | None = None

    @property
    def is_over(self) -> bool:
        return isinstance(self._machine.state, Steady)

    @property
    def has_begun(self) -> bool:
        return not isinstance(self._machine.state, WarmingUp)

    def timings(self) -> Timings:
        state = self._machine.state
        ours = self._turns.get(state.dropped if isinstance(state, Steady) else _NOTHING, [])
        eager = self._turns.get(self._everything) if self._everything and self._are_comparable else None
        steady = list(self._steady)
        steps = steady or ours or list(self._first_tier)
        eager_ms = _median(eager)
        if self.reused and self._are_comparable:  # the loader may be another one
            waits = (step.data_wait_milliseconds for step in self._turns[_NOTHING])
            eager_ms = self.reused.eager_ms + statistics.median(waits)
        return Timings(steps, self._warm_up, self._before_steady, eager_ms, _median(ours or steady), self._steady_steps)

    def fastest_step_ms(self) -> float | None:
        return min((step.milliseconds for step in self._steady or self._first_tier), default=None)

    def on_times(self, times: list[StepTime]) -> None:
        for time in times:
            if self._untimed:
                self._file(time, self._untimed.popleft())
            else:
                self._early.append(time)

    def step_ended(self, facts: StepFacts) -> None:
        self.steps += 1
        state = self._machine.state
        # A step of a turn that has met a new shape, and compiled or captured for it, says nothing of later steps.
        is_one_off = isinstance(state, Timing) and facts.one_off_work != self._one_off_work
        if isinstance(state, Timing) and facts.audits != self._audits:
            is_one_off, self._spare_steps = is_one_off or self._spare_steps <= 0, self._spare_steps - 1
        is_plain = (facts.one_off_work, facts.audits) == (self._one_off_work, self._audits)
        is_first_tier = isinstance(state, WarmingUp) and facts.is_compiling and is_plain
        self._one_off_work, self._audits = facts.one_off_work, facts.audits
        self._untimed.append(FirstTier() if is_first_tier else WarmingUp() if is_one_off else state)
        if self._early:
            self.on_times([self._early.pop()])
        if isinstance(state, WarmingUp):
            if self._may_start(facts):
                self._start(facts)
        elif isinstance(state, Switching):
            # Among ranks a turn cannot be lengthened, but its median ignores one slow step.
            self._left, self._spare_steps = TIMED_STEPS, int(self._ranks > 1)
            self._machine.move(Timing(state.off), f"without {sorted(state.off)}")
        elif is_one_off and self._ranks > 1:  # one rank cannot lengthen its turn
            self._everything = _NOTHING
            self._parts.switch_off(_NOTHING)
            self._end_untimed(Code.STILL_PREPARING())
        elif isinstance(state, Timing) and not is_one_off:
            self._left -= 1
            if not self._left:
                self._collect()
                self._next_turn(self._turns[state.off][-TIMED_STEPS:])

    def _may_start(self, facts: StepFacts) -> bool:
        """Ranks start in one step, so at fixed steps they ask each other."""
        is_busy = facts.is_compiling or not facts.is_warmed_up
        if self._ranks == 1:
            return not is_busy
        if self.steps % MAX_WARM_UP_STEPS:
            return False
        return not any(gathered(is_busy) if world_size() == self._ranks else [is_busy])

    def _file(self, time: StepTime, state: TestState) -> None:
        if isinstance(state, Steady):
            self._steady.append(time)
            self._steady_steps += 1
            return
        self._before_steady.append(time.milliseconds)
        if isinstance(state, WarmingUp):
            self._warm_up.append(time.milliseconds)
        elif isinstance(state, FirstTier):
            self._first_tier.append(time)
        elif isinstance(state, Timing):
            self._turns[state.off].append(time)

    def _start(self, facts: StepFacts) -> None:
        droppable, named = self._parts.applied()
        self._everything = named.union(droppable)
        if self._parts.why_untimed:
            self._end_untimed(self._parts.why_untimed)
        elif facts.follows_plan:
            self._end_untimed(Code.PLAN_DECIDED())
        elif torch.are_deterministic_algorithms_enabled():
            self._end_untimed(Code.DETERMINISTIC())
        elif not self._everything:
            self._end_untimed(Code.NOTHING_APPLIED())
        else:
            self._are_comparable = not facts.shapes_vary
            if self._ranks == 1:
                self._schedule = self._alone(droppable, named, facts.shapes_vary)
            else:
                self._schedule = schedule(droppable, named, in_step=True, uneven=facts.shapes_vary)
            self._next_turn(None)

    def _alone(self, droppable: list[str], named: Off, uneven: bool) -> Turns:
        """A single process may spare itself eager's turns. Among ranks, each would go by its own clock."""
        setup = self._parts.setup()
        if (saved := earlier_runs.load(SavedVerdict, setup)) and is_as_before((yield _NOTHING), saved.all_on_ms):
            self.reused = saved
            return Verdict(Comparison(list(saved.ratios)), saved.dropped)
        if reason := self._parts.why_not_test(eager_steps(uneven)):
            return reason
        verdict = yield from schedule(droppable, named, in_step=False, uneven=uneven)
        ours, eager = (own_ms(self._turns[off]) for off in (_NOTHING, self._everything))
        earlier_runs.save(SavedVerdict(tuple(verdict.against_eager.ratios), verdict.dropped, ours, eager), setup)
        return verdict

    def _next_turn(self, times: list[StepTime] | None) -> None:
        try:
            off = next(self._schedule) if times is None else self._schedule.send(times)
        except StopIteration as end:
            self._conclude(end.value) if isinstance(end.value, Verdict) else self._end_untimed(end.value)
        else:
            self._switch(off)

    def _switch(self, off: Off) -> None:
        self._machine.move(Switching(off), f"without {sorted(off)}")
        self._parts.switch_off(off)

    def _end_untimed(self, reason: Reason) -> None:
        self.why_untimed = reason
        self._machine.move(Steady(), reason)

    def _conclude(self, verdict: Verdict) -> None:
        why = f"{verdict.against_eager.ratio:.2f}x eager, dropping {sorted(verdict.dropped)}"
        self._machine.move(Steady(frozenset(verdict.dropped)), why)
        self._are_comparable |= verdict.against_eager.second_always_wins
        self.why_untimed = None if self._are_comparable else Code.UNEVEN_STEPS()
        self._parts.drop({part: Code.NO_GAIN(ratio) for part, ratio in verdict.dropped.items()})
        timings, has_named_parts = self.timings(), bool(self._parts.applied()[1])
        eager, ours = timings.eager_ms, timings.compared_ms
        if has_named_parts and verdict.against_eager.second_wins and eager and ours and ours > eager:
            message = f"FastPath's step runs at {eager / ours:.2f}x the speed of eager."
            warnings.warn(f'{message} With "auto" it would step aside.', FastPathWarning, stacklevel=1)


def _median(times: list[StepTime] | None) -> float | None:
    return statistics.median(time.milliseconds for time in times) if times and len(times) >= TIMED_STEPS else None
