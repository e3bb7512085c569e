"""Logs the time of every optimizer step."""

import warnings
from contextlib import ExitStack
from functools import partial
from typing import Any

from lightning_fastpath import loading
from lightning_fastpath.core.log import handling
from lightning_fastpath.core.reasons import Code
from lightning_fastpath.errors import ConfigError, FastPathWarning
from lightning_fastpath.integrations.lightning import internals, loggers
from lightning_fastpath.integrations.lightning.meter import StepMeter
from lightning_fastpath.integrations.lightning.support import why_unsupported
from lightning_fastpath.integrations.lightning.trackers import Tracker, is_tracker
from lightning_fastpath.metrics.batches import Load
from lightning_fastpath.metrics.scalars import scalars_of
from lightning_fastpath.metrics.timing import StepTime, peak_memory_gib

if not loading.obstacle():
    from lightning_fastpath._compat.modules import is_precompiled
    from lightning_fastpath.metrics import flops


class ThroughputLogger(StepMeter):
    """Sends step time, samples and tokens a second, data wait, peak memory and MFU to the Trainer's loggers.

    It never waits for the device. Validation and checkpoints are not counted. Use it alone to time a baseline.
    W&B and MLflow get means, in the calls that log the user's own metrics. Other loggers get every step.

    Args:
        peak_tflops: What one device can do at best, for MFU. It is known for NVIDIA's data centre cards in 16 bits.
    """

    def __init__(self, peak_tflops: float | None = None) -> None:
        super().__init__()
        if peak_tflops is not None and not (isinstance(peak_tflops, int | float) and peak_tflops > 0):
            raise ConfigError(f"`peak_tflops` is a positive number such as 989, not {peak_tflops!r}.")
        self._given_peak = peak_tflops
        self._counting = ExitStack()
        self._counter: flops.FlopCounter | None = None
        self._trackers: list[Tracker] = []

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_counting": ExitStack(), "_counter": None, "_loggers": [], "_trackers": []}

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        if obstacle := why_unsupported(trainer):
            warnings.warn(f"ThroughputLogger logs nothing: {obstacle}", FastPathWarning, stacklevel=1)
            return
        super().on_train_start(trainer, pl_module)
        self._device = trainer.strategy.root_device
        every = list(trainer.loggers) if trainer.is_global_zero else []
        self._loggers = [logger for logger in every if not is_tracker(logger)]
        self._trackers = [
            Tracker(each, trainer, self._collect, self._scalars_now) for each in filter(is_tracker, every)
        ]
        for tracker in self._trackers:
            with self._refusing(tracker.logger):
                self._cleanup.enter_context(tracker.listening())
        if self.clock:
            self.clock.subscribe(self._log)
        self._replicas = internals.data_parallel_size(trainer)
        in_16_bits = "16" in str(trainer.precision)
        self._peak = self._given_peak or (flops.peak_tflops(trainer.strategy.root_device) if in_16_bits else None)
        self._sample_flops: dict[tuple[int, ...], float] = {}  # by a sample's shape
        hidden = internals.unsupported_engine(trainer) or any(map(is_precompiled, pl_module.modules()))
        self._counter = flops.FlopCounter() if every and self._peak and not hidden else None

    def on_train_batch_start(self, trainer: Any, pl_module: Any, batch: Any, batch_idx: int) -> None:
        super().on_train_batch_start(trainer, pl_module, batch, batch_idx)
        if self._counter:  # for the first batch, which runs in eager under FastPath too
            self._counting.close()
            self._counting.enter_context(self._counter)

    def on_train_end(self, trainer: Any, pl_module: Any) -> None:
        super().on_train_end(trainer, pl_module)
        for tracker in self._trackers:
            with self._refusing(tracker.logger):
                tracker.finish()
        self._trackers = []

    def _flops_of(self, load: Load) -> float | None:
        if self._counter:
            self._counting.close()
            if self._counter.flops and load.samples:
                self._sample_flops[load.sample_shape] = self._counter.flops / load.samples
            self._counter = None
        each = self._sample_flops.get(load.sample_shape)
        return each * load.samples if each and load.samples else None

    def _log(self, steps: list[StepTime]) -> None:
        for tracker in self._trackers:
            tracker.add(steps)
        if not self._loggers:
            return
        memory = peak_memory_gib(self._device)
        rows = [(time.step, scalars_of(time, self._replicas, memory, self._peak)) for time in steps]
        for logger in self._loggers:
            with self._refusing(logger):
                loggers.log_scalars(logger, rows)

    def _refusing(self, logger: Any) -> handling:
        return handling(Exception, partial(self._drop, logger))

    def _drop(self, logger: Any, error: Exception) -> None:
        self._loggers = [each for each in self._loggers if each is not logger]
        message = f"A logger refused the throughput, and gets no more of it ({Code.ERROR.caught(error)})"
        warnings.warn(message, FastPathWarning, stacklevel=1)

    def _scalars_now(self, time: StepTime) -> dict[str, float]:
        return scalars_of(time, self._replicas, peak_memory_gib(self._device), self._peak)

    def _stop(self) -> None:
        self._counting.close()
        super()._stop()
