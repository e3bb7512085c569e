"""What a ``fit`` leaves behind: the summary, its text in TensorBoard, and the run record."""

import math
import statistics
import warnings
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch

from lightning_fastpath import runs
from lightning_fastpath.errors import FastPathWarning, summarize
from lightning_fastpath.integrations.lightning import internals, loggers
from lightning_fastpath.integrations.lightning.ab_test import ABTest
from lightning_fastpath.metrics.environment import environment, usable_cores
from lightning_fastpath.metrics.timing import peak_memory_gib
from lightning_fastpath.records import Decision, Summary
from lightning_fastpath.report import Report

_LOADER_LIMITS = 0.2  # of the step


def with_summary(report: Report, trainer: Any, ab_test: ABTest, paused_s: Mapping[str, float]) -> Report:
    steps, eager, ours = ab_test.fast_steps, ab_test.eager_ms, ab_test.raced_ms
    total = sum(step.milliseconds for step in steps)
    differences = [region.difference for region in report.regions if region.difference is not None]
    summary = Summary(
        step_ms=statistics.median(step.milliseconds for step in steps) if steps else None,
        eager_step_ms=eager,
        speed_up=eager / ours if eager and ours else None,
        largest_difference=max(differences, default=None),
        peak_memory_gib=peak_memory_gib(trainer.strategy.root_device),
        warm_up_s=sum(ab_test.warm_up) / 1e3,
        paid_off_at_step=_paid_off_at(ab_test.before_steady, eager, ours) if eager and ours else None,
        data_wait_share=sum(step.data_wait_milliseconds for step in steps) / total if total else None,
        validation_s=paused_s.get("validation", 0.0),
        checkpoint_s=paused_s.get("checkpoint", 0.0),
    )
    no_race = [Decision("", "timing against eager", ab_test.why_no_race)] if ab_test.why_no_race and not eager else []
    causes = (*report.causes, *_causes(trainer, summary))
    return replace(report, summary=summary, causes=causes, skipped=(*report.skipped, *no_race))


def _paid_off_at(early_ms: list[float], eager: float, ours: float) -> int | None:
    """The first step by whose end eager would have taken as long."""
    if ours >= eager:
        return None
    behind = 0.0
    level_at = None
    for step, milliseconds in enumerate(early_ms, 1):
        behind += milliseconds - eager
        level_at = None if behind > 0 else level_at or step
    return level_at or len(early_ms) + math.ceil(behind / (eager - ours))


def _causes(trainer: Any, summary: Summary) -> list[Decision]:
    causes = []
    if (share := summary.data_wait_share or 0) >= _LOADER_LIMITS:
        fix = "Give it more workers, or pin its memory"
        causes.append(Decision("", "data loader", f"it is the limit: {share:.0%} of a step is spent waiting. {fix}"))
    threads, cores = torch.get_num_threads() * trainer.num_devices, usable_cores()
    if trainer.strategy.root_device.type == "cpu" and threads > cores:
        fix = f"Set OMP_NUM_THREADS={max(cores // trainer.num_devices, 1)}"
        causes.append(Decision("", "too many threads", f"{threads} threads share {cores} cores. {fix}"))
    return causes


def publish(report: Report, trainer: Any, ab_test: ABTest) -> None:
    """Training is done by now, and must not be lost to a full disk."""
    try:
        for logger in trainer.loggers:
            loggers.log_text(logger, "fastpath/report", str(report), internals.logging_step(trainer))
        if folder := loggers.folder_of(trainer):
            _record(report, trainer, ab_test).save(folder / runs.FILE_NAME)
    except Exception as error:
        warnings.warn(f"FastPath could not save its report ({summarize(error)})", FastPathWarning, stacklevel=1)


def _record(report: Report, trainer: Any, ab_test: ABTest) -> runs.Run:
    steps, summary = ab_test.fast_steps, report.summary or Summary()
    samples = [step.samples * internals.data_parallel_size(trainer) for step in steps if step.samples]
    measurement = runs.Measurement(
        name="fastpath",
        step_ms=tuple(step.milliseconds for step in steps),
        samples_per_step=statistics.mean(samples) if samples else None,
        peak_memory_gib=summary.peak_memory_gib,
        warm_up_s=summary.warm_up_s,
        phases_ms={"data_wait": tuple(step.data_wait_milliseconds for step in steps)},
        report=report.to_dict(),
    )
    name, settings = type(trainer.lightning_module).__name__, {"precision": str(trainer.precision)}
    return runs.Run("fit", name, runs.timestamp(), environment(trainer.strategy.root_device), (measurement,), settings)
