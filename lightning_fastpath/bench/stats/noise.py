"""Confidence intervals, and whether a difference is more than noise.

Noise has three scales. Neighbouring steps are alike, so they are averaged in blocks. A process is a little faster or
slower than the next for all its life. And between two runs, the machine itself may have changed pace.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from statistics import fmean, variance
from typing import Literal

from lightning_fastpath.runs import Measurement

MIN_TIMES = 3
_BLOCKS = 10
_ENOUGH_PROCESSES = 3  # with fewer, their spread says too little
_PROCESS_ALLOWANCE = 0.02  # one process against another, which the rounds inside them cannot show
_TINY = 1e-9
_STUDENT_95 = (12.706, 4.303, 3.182, 2.776, 2.571)


@dataclass(frozen=True)
class Estimate:
    mean: float
    margin: float | None  # half the 95% interval, if there are enough values


@dataclass(frozen=True)
class Change:
    """The new time over the old, with the range that noise leaves open."""

    ratio: float
    low: float
    high: float

    @property
    def verdict(self) -> Literal["faster", "slower", "within noise"]:
        return "slower" if self.low > 1 else "faster" if self.high < 1 else "within noise"

    @property
    def percent(self) -> float:
        return (self.ratio - 1) * 100

    def is_slower_by(self, percent: float) -> bool:
        return self.verdict == "slower" and self.percent > percent

    def scaled(self, factor: float) -> "Change":
        return Change(self.ratio * factor, self.low * factor, self.high * factor)


def estimate(series: Sequence[float], processes: int = 1) -> Estimate:
    if len(series) < MIN_TIMES:
        return Estimate(fmean(series), None)
    return Estimate(fmean(series), _margin(_units(series, processes)))


def change(before: Measurement, after: Measurement, *, same_run: bool, same_host: bool = True) -> Change | None:
    """None if either has too few times. ``same_host`` says that the two ``host_ms`` can be compared."""
    if min(len(before.step_ms), len(after.step_ms)) < MIN_TIMES:
        return None
    old, new = (_logs(_units(each.step_ms, each.processes)) for each in (before, after))
    processes = min(before.processes, after.processes)
    allowance = _PROCESS_ALLOWANCE / math.sqrt(processes)
    if same_run and before.group is not None and before.group == after.group and len(old) == len(new):
        margin, pace = _margin([b - a for a, b in zip(old, new, strict=True)]), 1.0  # what both felt cancels
    else:
        margin = math.hypot(_lasting_margin(old, before), _lasting_margin(new, after))
        pace = host_ratio(before, after) if same_host else 1.0
    ratio = max(fmean(after.step_ms), _TINY) / max(fmean(before.step_ms), _TINY)
    spread = math.exp(min(margin + allowance, 50))
    # A slower machine may explain a slower step, but not a faster one.
    return Change(ratio, ratio / spread / max(pace, 1), ratio * spread / min(pace, 1))


def host_ratio(before: Measurement, after: Measurement) -> float:
    """How much slower the machine ran the same Python loop, or 1 if that is unknown."""
    if not before.host_ms or not after.host_ms:
        return 1.0
    return max(fmean(after.host_ms), _TINY) / max(fmean(before.host_ms), _TINY)


def block_means(series: Sequence[float], blocks: int) -> list[float]:
    blocks = min(blocks, len(series))
    edges = [len(series) * index // blocks for index in range(blocks + 1)]
    return [fmean(series[start:end]) for start, end in pairwise(edges)]


def _units(series: Sequence[float], processes: int) -> list[float]:
    """Means that are about independent."""
    return block_means(series, processes if processes >= _ENOUGH_PROCESSES else _BLOCKS)


def _logs(values: Sequence[float]) -> list[float]:
    return [math.log(max(value, _TINY)) for value in values]


def _margin(units: Sequence[float]) -> float:
    freedom = len(units) - 1
    student = _STUDENT_95[freedom - 1] if freedom <= len(_STUDENT_95) else 1.96 + 2.4 / freedom + 3.1 / freedom**2
    return student * math.sqrt(variance(units) / len(units))


def _lasting_margin(units: Sequence[float], measurement: Measurement) -> float:
    """A slow drift does not average out within one process, so its blocks count as no more than two."""
    if measurement.processes >= _ENOUGH_PROCESSES:
        return _margin(units)
    return _margin(units) * math.sqrt(len(units) / 2)
