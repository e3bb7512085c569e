"""The summary of a run, and the causes of a slow one that its times show."""

import math
import statistics
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import torch

from lightning_fastpath.metrics.environment import usable_cores
from lightning_fastpath.metrics.timing import StepTime, peak_memory_gib
from lightning_fastpath.records import Decision, Limit, RegionRecord, Summary

_LOADER_LIMITS = 0.2  # of the step
_MEASURABLE_GAIN = 1.02  # a smaller one is the timing's noise, and would pay off at any step at all
_DEVICE_LIMITS = 0.6  # the optimizer and the loss come on top


class Timings(NamedTuple):
    steps: Sequence[StepTime]  # as they run now
    warm_up_ms: Sequence[float]  # of each step with one-off work
    before_steady_ms: Sequence[float]  # those, and the A/B test's
    eager_ms: float | None
    compared_ms: float | None  # the step as it runs now, timed in turns with eager's
    steady_steps: int


class RegionTimes(NamedTuple):
    """What the regions that run fast take in a step."""

    eager_ms: float
    device_ms: float


def summarize_run(
    timings: Timings,
    regions: Iterable[RegionRecord],
    parts: RegionTimes,
    device: torch.device,
    paused_s: Mapping[str, float],
) -> Summary:
    steps, eager, ours = timings.steps, timings.eager_ms, timings.compared_ms
    total = sum(step.milliseconds for step in steps)
    step_ms = statistics.median(step.milliseconds for step in steps) if steps else None
    waiting = sum(step.data_wait_milliseconds for step in steps) / total if total else None
    return Summary(
        step_ms=step_ms,
        eager_step_ms=eager,
        speed_up=eager / ours if eager and ours else None,
        largest_difference=max(
            (each.difference for each in regions if each.verified and each.difference is not None), default=None
        ),
        peak_memory_gib=peak_memory_gib(device),
        warm_up_s=sum(timings.warm_up_ms) / 1e3,
        paid_off_at_step=_paid_off_at(timings.before_steady_ms, eager, ours) if eager and ours else None,
        data_wait_share=waiting,
        validation_s=paused_s.get("validation", 0.0),
        checkpoint_s=paused_s.get("checkpoint", 0.0),
        steps=len(timings.before_steady_ms) + timings.steady_steps,
        saved_s=_saved_ms(timings, eager, ours) / 1e3 if eager and ours else None,
        accelerated_share=min(parts.eager_ms / eager, 1.0) if eager else None,
        limited_by=_limit(step_ms, waiting or 0, parts, device) if step_ms else None,
    )


def causes_in(summary: Summary, device: torch.device, local_ranks: int) -> list[Decision]:
    causes = []
    if (share := summary.data_wait_share or 0) >= _LOADER_LIMITS:
        fix = "Give it more workers, or pin its memory"
        causes.append(Decision("", "data loader", f"it is the limit: {share:.0%} of a step is spent waiting. {fix}"))
    threads, cores = torch.get_num_threads() * local_ranks, usable_cores()
    if device.type == "cpu" and threads > cores:
        fix = f"Set OMP_NUM_THREADS={max(cores // local_ranks, 1)}"
        causes.append(Decision("", "too many threads", f"{threads} threads share {cores} cores. {fix}"))
    return causes


def _limit(step_ms: float, waiting: float, parts: RegionTimes, device: torch.device) -> Limit | None:
    """Without a region, the device's time is not known."""
    if waiting >= _LOADER_LIMITS:
        return "data"
    if device.type == "cpu" and not parts.device_ms:
        return "cpu"
    return "device" if parts.device_ms >= _DEVICE_LIMITS * step_ms else "host" if any(parts) else None


def _saved_ms(timings: Timings, eager: float, ours: float) -> float:
    """By the times of the A/B test, so that a later drift of the machine's speed does not count."""
    return sum(eager - each for each in timings.before_steady_ms) + timings.steady_steps * (eager - ours)


def _paid_off_at(early_ms: Sequence[float], eager: float, ours: float) -> int | None:
    """The first step by whose end eager would have taken as long."""
    if ours * _MEASURABLE_GAIN >= eager:
        return None
    behind = 0.0
    level_at = None
    for step, milliseconds in enumerate(early_ms, 1):
        behind += milliseconds - eager
        level_at = None if behind > 0 else level_at or step
    return level_at or len(early_ms) + math.ceil(behind / (eager - ours))
