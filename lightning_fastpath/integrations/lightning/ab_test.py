"""Races a run against eager once it has warmed up, and files each step's time by what ran in it."""

import statistics
import warnings
from collections import defaultdict, deque
from collections.abc import Callable
from typing import Any

import torch

from lightning_fastpath.errors import FastPathWarning
from lightning_fastpath.integrations.lightning.run import Run
from lightning_fastpath.metrics.timing import StepTime
from lightning_fastpath.runtime.engine import MAX_WARM_UP_STEPS
from lightning_fastpath.tune import ab_schedule

_KEPT_STEPS = 2000
_WARM_UP, _SWITCH, _STEADY = "warm-up", "switch", "steady"
_UNEVEN = "its steps differ in size, so it has only ruled out a clear loss. `fastpath bench` compares the same batches"


class ABTest:
    def __init__(self, run: Run, ranks: int, collect: Callable[[], None]) -> None:
        """``collect`` waits for the steps that have ended, and hands each to ``on_time``."""
        self._run, self._ranks, self._collect = run, ranks, collect
        self.steps = 0
        self.warm_up: list[float] = []  # each step's milliseconds
        self.before_steady: list[float] = []  # those, and the race's
        self.steady: deque[StepTime] = deque(maxlen=_KEPT_STEPS)
        self.why_no_race: str | None = "the run ended before it had been timed against eager"
        self._stage: Any = _WARM_UP  # or the parts that are switched off
        self._stages: deque[Any] = deque()  # of the steps whose times are still to come
        self._turns: dict[ab_schedule.Parts, list[StepTime]] = defaultdict(list)
        self._schedule: Any = None
        self._off = self._everything = ab_schedule.Parts()
        self._left = self._preparations = 0
        self._are_comparable = True  # the times of the turns

    @property
    def is_over(self) -> bool:
        return bool(self._stage == _STEADY)

    @property
    def eager_ms(self) -> float | None:
        return _median(self._turns.get(self._everything)) if self._everything and self._are_comparable else None

    @property
    def raced_ms(self) -> float | None:
        """The step as it runs now, timed in turns with eager's."""
        return _median(self._turns.get(self._off if self.is_over else ab_schedule.Parts()) or list(self.steady))

    @property
    def fast_steps(self) -> list[StepTime]:
        return list(self.steady) or self._turns.get(self._off if self.is_over else ab_schedule.Parts(), [])

    def on_time(self, time: StepTime) -> None:
        stage = self._stages.popleft() if self._stages else self._stage_of_step()
        if stage == _STEADY:
            self.steady.append(time)
            return
        self.before_steady.append(time.milliseconds)
        if stage == _WARM_UP:
            self.warm_up.append(time.milliseconds)
        elif stage != _SWITCH:
            self._turns[stage].append(time)

    def step_ended(self, is_timed: bool) -> None:
        """``is_timed`` says whether its time has come already."""
        self.steps += 1
        stage, self._preparations = self._stage_of_step(), self._run.preparations
        if not is_timed:
            self._stages.append(stage)
        if self._stage == _WARM_UP:
            if self._run.warmed_up and (self._ranks == 1 or self.steps >= MAX_WARM_UP_STEPS):
                self._start()
        elif self._stage == _SWITCH:
            self._stage, self._left = self._off, ab_schedule.TIMED_STEPS
        elif stage == _WARM_UP and self._ranks > 1:  # one rank cannot lengthen its turn
            self._stage, self.why_no_race = _STEADY, "new kinds of call were still being prepared"
            self._off = self._everything = ab_schedule.Parts()
            self._run.switch_off(self._off)
        elif stage not in (_STEADY, _WARM_UP):
            self._left -= 1
            if not self._left:
                self._collect()
                self._advance(self._turns[self._off][-ab_schedule.TIMED_STEPS :])

    def _stage_of_step(self) -> Any:
        """A step of a turn that has met a new size, and compiled or captured for it, says nothing of later steps."""
        has_prepared = self._run.preparations != self._preparations
        return _WARM_UP if has_prepared and self._stage not in (_SWITCH, _STEADY) else self._stage

    def _start(self) -> None:
        droppable, named = self._run.parts()
        self._stage, self._everything = _STEADY, ab_schedule.Parts(droppable) | named
        if self._run.follows_plan:
            self.why_no_race = "the plan has decided"
        elif torch.are_deterministic_algorithms_enabled():
            self.why_no_race = "the run is to be deterministic, and a choice by the clock is not"
        elif not self._everything:
            self.why_no_race = "nothing is applied"
        else:
            self._are_comparable = not self._run.sizes_vary
            self._schedule = ab_schedule.schedule(
                droppable, named, in_step=self._ranks > 1, uneven=self._run.sizes_vary
            )
            self._advance(None)

    def _advance(self, times: list[StepTime] | None) -> None:
        try:
            self._off, self._stage = self._schedule.send(times), _SWITCH
            self._run.switch_off(self._off)
        except StopIteration as end:
            self._conclude(end.value)

    def _conclude(self, verdict: ab_schedule.Verdict) -> None:
        self._off, self._stage = ab_schedule.Parts(verdict.dropped), _STEADY
        self._are_comparable |= verdict.against_eager.second_always_wins
        self.why_no_race = None if self._are_comparable else _UNEVEN
        reasons = {
            part: f"it gains nothing here: with it the step ran at {ratio:.2f}x the speed"
            for part, ratio in verdict.dropped.items()
        }
        self._run.drop(reasons)
        eager, ours = self.eager_ms, self.raced_ms
        if self._run.parts()[1] and verdict.against_eager.second_wins and eager and ours and ours > eager:
            message = (
                f'FastPath\'s step runs at {eager / ours:.2f}x the speed of eager. With "auto" it would step aside.'
            )
            warnings.warn(message, FastPathWarning, stacklevel=1)


def _median(times: list[StepTime] | None) -> float | None:
    return (
        statistics.median(time.milliseconds for time in times)
        if times and len(times) >= ab_schedule.TIMED_STEPS
        else None
    )
