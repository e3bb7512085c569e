"""The summary of a run, and the causes of a slow one that its times show."""

import math
import statistics
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import torch

from lightning_fastpath.metrics.environment import usable_cores
from lightning_fastpath.metrics.timing import StepTime, peak_memory_gib
from lightning_fastpath.records import Decision, RegionRecord, Summary

_LOADER_LIMITS = 0.2  # of the step


class Timings(NamedTuple):
    steps: Sequence[StepTime]  # as they run now
    warm_up_ms: Sequence[float]  # of each step with one-off work
    before_steady_ms: Sequence[float]  # those, and the A/B test's
    eager_ms: float | None
    compared_ms: float | None  # the step as it runs now, timed in turns with eager's


def summarize_run(
    timings: Timings, regions: Iterable[RegionRecord], device: torch.device, paused_s: Mapping[str, float]
) -> Summary:
    steps, eager, ours = timings.steps, timings.eager_ms, timings.compared_ms
    total = sum(step.milliseconds for step in steps)
    return Summary(
        step_ms=statistics.median(step.milliseconds for step in steps) if steps else None,
        eager_step_ms=eager,
        speed_up=eager / ours if eager and ours else None,
        largest_difference=max(
            (each.difference for each in regions if each.verified and each.difference is not None), default=None
        ),
        peak_memory_gib=peak_memory_gib(device),
        warm_up_s=sum(timings.warm_up_ms) / 1e3,
        paid_off_at_step=_paid_off_at(timings.before_steady_ms, eager, ours) if eager and ours else None,
        data_wait_share=sum(step.data_wait_milliseconds for step in steps) / total if total else None,
        validation_s=paused_s.get("validation", 0.0),
        checkpoint_s=paused_s.get("checkpoint", 0.0),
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


def _paid_off_at(early_ms: Sequence[float], eager: float, ours: float) -> int | None:
    """The first step by whose end eager would have taken as long."""
    if ours >= eager:
        return None
    behind = 0.0
    level_at = None
    for step, milliseconds in enumerate(early_ms, 1):
        behind += milliseconds - eager
        level_at = None if behind > 0 else level_at or step
    return level_at or len(early_ms) + math.ceil(behind / (eager - ours))
