"""Logs the time of every optimizer step."""

from collections.abc import Mapping
from contextlib import ExitStack
from typing import Any

from torch import Tensor

from lightning_fastpath.integrations import internals
from lightning_fastpath.integrations.namespaces import Callback
from lightning_fastpath.measure.timing import StepClock, peak_memory_gib


class ThroughputLogger(Callback):
    """Sends step time, samples a second, data wait and peak memory to the Trainer's loggers.

    It never waits for the device. Validation and checkpoints are not counted. Use it alone to time a baseline.
    """

    def __init__(self) -> None:
        self._clock: StepClock | None = None
        self._cleanup = ExitStack()
        self._updates = 0

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_clock": None, "_cleanup": ExitStack()}

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        self._stop()
        if trainer.loggers and trainer.is_global_zero:
            self._clock, self._updates = StepClock(trainer.strategy.root_device), trainer.global_step
            self._cleanup.enter_context(internals.calling_before_fetch(trainer, self._fetch_begins))

    def on_train_batch_start(self, trainer: Any, pl_module: Any, batch: Any, batch_idx: int) -> None:
        if self._clock:
            self._clock.batch_begins()

    def on_train_batch_end(self, trainer: Any, pl_module: Any, outputs: Any, batch: Any, batch_idx: int) -> None:
        if self._clock and batch is not None:
            self._clock.batch_ends(batch_size(batch))
            # Under manual optimization only the count of updates shows a step, unless the module keeps none.
            updated, self._updates = trainer.global_step != self._updates, trainer.global_step
            manual = not pl_module.automatic_optimization and trainer.global_step > 0
            if updated if manual else internals.step_is_complete(trainer):
                self._clock.step_ends(internals.logging_step(trainer))
            self._log(trainer)

    def on_validation_start(self, trainer: Any, pl_module: Any) -> None:
        self._pause()

    def on_save_checkpoint(self, trainer: Any, pl_module: Any, checkpoint: dict[str, Any]) -> None:
        self._pause()

    def on_train_epoch_end(self, trainer: Any, pl_module: Any) -> None:
        self._pause()

    def on_train_end(self, trainer: Any, pl_module: Any) -> None:
        self._log(trainer, wait=True)
        self._stop()

    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        self._stop()

    def teardown(self, trainer: Any, pl_module: Any, stage: str) -> None:
        self._stop()

    def _fetch_begins(self) -> None:
        if self._clock:
            self._clock.fetch_begins()

    def _pause(self) -> None:
        if self._clock:
            self._clock.pause()

    def _stop(self) -> None:
        self._cleanup.close()
        self._clock = None

    def _log(self, trainer: Any, wait: bool = False) -> None:
        for time in self._clock.finished(wait) if self._clock else ():
            metrics = {
                "fastpath/step_time_ms": time.milliseconds,
                "fastpath/data_wait_ms": time.data_wait_milliseconds,
            }
            if time.samples is not None and time.milliseconds > 0:
                metrics["fastpath/samples_per_sec"] = time.samples * trainer.world_size * 1e3 / time.milliseconds
            if (memory := peak_memory_gib(trainer.strategy.root_device)) is not None:
                metrics["fastpath/peak_memory_gib"] = memory
            for logger in trainer.loggers:
                internals.log_scalars(logger, metrics, time.step)


def batch_size(batch: Any, depth: int = 0) -> int | None:
    """The length of the first tensor, array or list of texts in the batch."""
    if isinstance(batch, Tensor) or hasattr(batch, "__array__"):
        return len(batch) if getattr(batch, "ndim", 0) else None
    if isinstance(batch, list | tuple) and batch and all(isinstance(item, str) for item in batch):
        return len(batch)
    if isinstance(batch, Mapping):
        parts = batch.values()
    else:
        parts = batch if isinstance(batch, list | tuple) else getattr(batch, "__dict__", {}).values()  # type: ignore[assignment]
    sizes = (batch_size(part, depth + 1) for part in parts) if depth < 4 else ()
    return next((size for size in sizes if size is not None), None)
