"""What a ``fit`` leaves behind: the report's text in TensorBoard, and the run record."""

import statistics
import warnings
from collections.abc import Sequence
from typing import Any

from lightning_fastpath import runs
from lightning_fastpath.core.reasons import Code
from lightning_fastpath.errors import FastPathWarning
from lightning_fastpath.integrations.lightning import internals, loggers
from lightning_fastpath.metrics.environment import environment
from lightning_fastpath.metrics.timing import StepTime
from lightning_fastpath.records import Summary
from lightning_fastpath.report import Report


def publish(report: Report, steps: Sequence[StepTime], trainer: Any) -> None:
    """Training is done by now, and must not be lost to a full disk."""
    try:
        for logger in trainer.loggers:
            loggers.log_text(logger, "fastpath/report", str(report), internals.logging_step(trainer))
        if folder := loggers.folder_of(trainer):
            _record(report, steps, trainer).save(folder / runs.FILE_NAME)
    except Exception as error:
        message = f"FastPath could not save its report ({Code.ERROR.caught(error)})"
        warnings.warn(message, FastPathWarning, stacklevel=1)


def _record(report: Report, steps: Sequence[StepTime], trainer: Any) -> runs.Run:
    summary = report.summary or Summary()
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
