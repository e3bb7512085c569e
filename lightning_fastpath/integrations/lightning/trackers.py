"""Scalars for W&B and MLflow, carried by the calls that the user's own logging makes.

A call of ours would block on MLflow's server. At W&B it would advance the step, and the user's next rows would be lost.
"""

import threading
from collections.abc import Callable, Iterable, Mapping
from contextlib import AbstractContextManager
from typing import Any

from lightning_fastpath.core.patching import Interceptor, swapped
from lightning_fastpath.integrations.lightning import internals
from lightning_fastpath.integrations.lightning.namespaces import NAMESPACES
from lightning_fastpath.metrics.timing import StepTime, StepTotals


def is_tracker(logger: Any) -> bool:
    return _is_wandb(logger) or any(isinstance(logger, each.loggers.MLFlowLogger) for each in NAMESPACES)


def _is_wandb(logger: Any) -> bool:
    return any(isinstance(logger, each.loggers.WandbLogger) for each in NAMESPACES)


class Tracker:
    """Adds the means of the steps since the last such call to each call that logs training metrics."""

    def __init__(
        self, logger: Any, trainer: Any, collect: Callable[[], None], scalars_of: Callable[[StepTime], dict[str, float]]
    ) -> None:
        """``collect`` has the steps that have finished handed to ``add``."""
        self.logger, self._trainer, self._collect, self._scalars_of = logger, trainer, collect, scalars_of
        self._thread = threading.get_ident()
        self._waiting, self._has_sent = StepTotals(), False

    def add(self, steps: Iterable[StepTime]) -> None:
        for step in steps:
            self._waiting.add(step)

    def listening(self) -> AbstractContextManager[None]:
        log_metrics = self.logger.log_metrics

        def log_with_ours(metrics: Any, *args: Any, **kwargs: Any) -> Any:
            step = args[0] if args else kwargs.get("step")
            # Validation numbers its batches on an axis of its own.
            fits = step is not None and (self._trainer.training or step == internals.logging_step(self._trainer))
            return log_metrics({**metrics, **ours} if fits and (ours := self._take()) else metrics, *args, **kwargs)

        interceptors = [Interceptor(self.logger, "log_metrics", log_with_ours)]
        if _is_wandb(self.logger):
            interceptors.append(self._on_wandb_run(self.logger.experiment))
        return swapped([interceptor.placed() for interceptor in interceptors])

    def finish(self) -> None:
        """A run that has logged nothing gets one call."""
        if self._has_sent or not (scalars := self._take()):
            return
        if _is_wandb(self.logger):
            self.logger.experiment.log(internals.prefixed(self.logger, scalars), commit=False)
        else:
            self.logger.log_metrics(scalars, step=internals.logging_step(self._trainer) - 1)

    def _on_wandb_run(self, run: Any) -> Interceptor:
        log = run.log

        def log_with_ours(data: Any, *args: Any, **kwargs: Any) -> Any:
            if self._trainer.training and isinstance(data, Mapping) and (ours := self._take()):
                data = {**data, **internals.prefixed(self.logger, ours)}
            return log(data, *args, **kwargs)

        return Interceptor(run, "log", log_with_ours)

    def _take(self) -> dict[str, float]:
        if threading.get_ident() != self._thread:  # the clock belongs to the training thread
            return {}
        self._collect()
        if (mean := self._waiting.mean()) is None:
            return {}
        self._waiting, self._has_sent = StepTotals(), True
        return self._scalars_of(mean)
