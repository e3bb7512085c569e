"""The turns of the A/B test, which decides by the user's own steps which parts are worth keeping.

Two setups take turns for a few steps each. The functions here are generators: each yields the parts to switch off
for a turn, and is sent that turn's step times.
"""

import statistics
from collections.abc import Generator, Sequence
from dataclasses import dataclass, field

from lightning_fastpath.metrics.timing import StepTime

TIMED_STEPS = 4  # of a turn. One more goes before them, in which graphs are captured again
OPTIMIZER = "(optimizer)"  # a part that is not a region
_ROUNDS = 4
_CLEAR = 1.25  # a lead that needs no second round
_TIE = 1.03
_UNEVEN_TIE = 1.1
_SAME_SPEED = 1.1  # as in an earlier run

Off = frozenset[str]  # the parts that are switched off in a turn


@dataclass
class Comparison:
    """One setup against another. The loader's time is left out, since it would hide any difference."""

    ratios: list[float] = field(default_factory=list)  # the second's time over the first's, in each round
    is_clear: bool = False

    @property
    def ratio(self) -> float:
        return statistics.median(self.ratios)

    @property
    def first_wins(self) -> bool:
        return self.ratio >= _TIE and sum(ratio <= 1 for ratio in self.ratios) <= len(self.ratios) // _ROUNDS

    @property
    def second_wins(self) -> bool:
        return Comparison([1 / ratio for ratio in self.ratios]).first_wins

    @property
    def second_always_wins(self) -> bool:
        return max(self.ratios) < 1 and self.ratio <= 1 / _UNEVEN_TIE


@dataclass(frozen=True)
class Verdict:
    against_eager: Comparison  # with everything on
    dropped: dict[str, float]  # each with the step's speed with it, over that without it


@dataclass(frozen=True)
class SavedVerdict:
    """For later runs. Its times are medians, less the wait for the loader."""

    ratios: tuple[float, ...]  # eager's time over ours, in each round
    dropped: dict[str, float]
    all_on_ms: float
    eager_ms: float

    def __post_init__(self) -> None:
        if not self.ratios or min(*self.ratios, *self.dropped.values(), self.all_on_ms, self.eager_ms) <= 0:
            raise ValueError("its times are not positive")


def schedule(
    droppable: Sequence[str], named: Off, in_step: bool, uneven: bool = False
) -> Generator[Off, list[StepTime], Verdict]:
    """``in_step`` keeps to a schedule that no time can change, so that all ranks run the same setup at once.

    ``uneven`` steps differ in size, which hides all but a large difference. Only a loss in every round then counts.
    """
    nothing: Off = frozenset()
    overall = yield from _compare(nothing, named.union(droppable), may_stop=not (in_step or uneven))
    if uneven:
        lost = dict.fromkeys(droppable if overall.second_always_wins else (), overall.ratio)
        if OPTIMIZER in lost and len(lost) > 1 and not in_step:  # most likely the loss is the regions'
            off = frozenset(lost) - {OPTIMIZER}
            if not (yield from _compare(off, off | {OPTIMIZER}, may_stop=False)).second_always_wins:
                del lost[OPTIMIZER]
        return Verdict(overall, lost)
    lost = dict.fromkeys(() if overall.first_wins else droppable, overall.ratio)
    if in_step or (overall.is_clear and overall.first_wins) or len(droppable) + len(named) < 2:
        return Verdict(overall, lost)
    for part in droppable:
        off = frozenset(lost) - {part}
        comparison = yield from _compare(off, off | {part}, may_stop=True)
        # Where all parts together have won, they may have done so by many gains that are each too small to see.
        if comparison.second_wins or not (comparison.first_wins or overall.first_wins):
            lost[part] = comparison.ratio
        else:
            lost.pop(part, None)
    return Verdict(overall, lost)


def eager_steps(uneven: bool) -> int:
    """The fewest that a schedule takes."""
    return (TIMED_STEPS + 1) * (_ROUNDS if uneven else 1)


def is_as_before(times: Sequence[StepTime], earlier_ms: float) -> bool:
    return 1 / _SAME_SPEED <= own_ms(times) / earlier_ms <= _SAME_SPEED


def own_ms(times: Sequence[StepTime]) -> float:
    return statistics.median(map(_without_loader, times))


def _without_loader(step: StepTime) -> float:
    return max(step.milliseconds - step.data_wait_milliseconds, 1e-6)


def _compare(first: Off, second: Off, may_stop: bool) -> Generator[Off, list[StepTime], Comparison]:
    comparison = Comparison()
    for round_ in range(_ROUNDS):
        times = {}
        for off in (second, first) if round_ % 2 else (first, second):  # so that a drift favours neither
            times[off] = list(map(_without_loader, (yield off)))
        ours, theirs = times[first], times[second]
        comparison.ratios.append(statistics.median(theirs) / statistics.median(ours))
        apart = max(ours) < min(theirs) or max(theirs) < min(ours)
        if may_stop and apart and (min(comparison.ratios) >= _CLEAR or max(comparison.ratios) <= 1 / _CLEAR):
            comparison.is_clear = True
            break
    return comparison
