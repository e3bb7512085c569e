"""Ties together, for one ``fit``, what is applied, the clock, and the race against eager."""

from functools import partial
from pathlib import Path
from typing import Any

from lightning_fastpath.config import Options
from lightning_fastpath.integrations.lightning.ab_test import ABTest
from lightning_fastpath.integrations.lightning.loggers import folder_of
from lightning_fastpath.integrations.lightning.meter import StepMeter
from lightning_fastpath.integrations.lightning.run import Run
from lightning_fastpath.integrations.lightning.run_record import with_summary
from lightning_fastpath.report import Report
from lightning_fastpath.tune import create_policy


class Fit:
    def __init__(self, trainer: Any, options: Options, meter: StepMeter) -> None:
        self._trainer, self.meter = trainer, meter
        module, device = trainer.lightning_module, trainer.strategy.root_device
        saves = trainer.is_global_zero and options.tune_seconds is not None
        folder = (folder_of(trainer) or Path(trainer.default_root_dir)) if saves else None
        tuning = create_policy(module, options, device, folder, sets_threads=True)
        try:
            self.run = Run(trainer, options, tuning)
        except BaseException:
            tuning.close()
            raise
        self.ab_test = ABTest(self.run, trainer.world_size, partial(meter._collect, trainer, wait=True))
        meter.on_train_start(trainer, module)
        assert meter._clock is not None
        meter._listener, self._clock = self.ab_test.on_time, meter._clock

    def batch_ended(self) -> None:
        if self._clock.ended_steps > self.ab_test.steps:
            self.ab_test.step_ended(is_timed=not self._clock.is_behind)

    def report(self) -> Report:
        return with_summary(self.run.report(), self._trainer, self.ab_test, self._clock.paused_seconds)

    def stop_timing(self) -> None:
        self.meter._collect(self._trainer)
        self.meter.teardown(self._trainer, self._trainer.lightning_module, "fit")

    def close(self) -> None:
        self.meter.teardown(self._trainer, self._trainer.lightning_module, "fit")
        self.run.close()
