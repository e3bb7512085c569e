"""Times every optimizer step of a ``fit``."""

import time
from contextlib import AbstractContextManager, ExitStack, nullcontext
from typing import Any

from lightning_fastpath.core.log import swallowing
from lightning_fastpath.core.patching import inside, swapped
from lightning_fastpath.integrations.lightning import internals
from lightning_fastpath.integrations.lightning.namespaces import Callback
from lightning_fastpath.metrics.batches import Load, load_of
from lightning_fastpath.metrics.timing import SECONDS_BETWEEN_READINGS, StepClock, StepTime


class StepMeter(Callback):
    clock: StepClock | None = None  # during a fit

    def __init__(self) -> None:
        self._cleanup = ExitStack()
        self._updates, self._next_reading = 0, 0.0

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "clock": None, "_cleanup": ExitStack()}

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        self._stop()
        self.clock, self._updates = StepClock(trainer.strategy.root_device), trainer.global_step
        self.clock.subscribe(self._postpone_reading)
        self._cleanup.enter_context(internals.calling_before_fetch(trainer, self.clock.fetch_begins))
        # No hook tells of a checkpoint that has only weights.
        self._cleanup.enter_context(swapped([inside(self._saving, trainer, "save_checkpoint").placed()]))

    def on_train_batch_start(self, trainer: Any, pl_module: Any, batch: Any, batch_idx: int) -> None:
        if self.clock:
            self.clock.batch_begins()

    def on_train_batch_end(self, trainer: Any, pl_module: Any, outputs: Any, batch: Any, batch_idx: int) -> None:
        if self.clock and batch is not None:
            self.clock.batch_ends(load := load_of(batch), self._flops_of(load))
            if self._has_stepped(trainer, pl_module):
                self.clock.step_ends(internals.logging_step(trainer))
            if time.monotonic() >= self._next_reading:
                self._collect()

    def on_validation_start(self, trainer: Any, pl_module: Any) -> None:
        self._pause("validation")

    def on_train_epoch_end(self, trainer: Any, pl_module: Any) -> None:
        self._pause("epoch")

    def on_train_end(self, trainer: Any, pl_module: Any) -> None:
        self._pause("end")
        self._collect(wait=True)
        self._stop()

    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        with swallowing(RuntimeError, "the last steps cannot be timed"):  # the device may be what has failed
            self._collect()
        self._stop()

    def teardown(self, trainer: Any, pl_module: Any, stage: str) -> None:
        self._stop()

    def stop_early(self) -> None:
        self._collect()
        self._stop()

    def _has_stepped(self, trainer: Any, pl_module: Any) -> bool:
        # Under manual optimization only the count of updates shows a step, unless the module keeps none.
        if pl_module.automatic_optimization or not (updates := trainer.global_step):
            return internals.step_is_complete(trainer)
        before, self._updates = self._updates, updates
        return bool(updates != before)

    def _flops_of(self, load: Load) -> float | None:
        return None

    def _collect(self, wait: bool = False) -> None:
        if self.clock:
            self.clock.collect(wait)

    def _postpone_reading(self, _: list[StepTime]) -> None:
        self._next_reading = time.monotonic() + SECONDS_BETWEEN_READINGS

    def _saving(self) -> AbstractContextManager[None]:
        self._pause("checkpoint")
        return nullcontext()

    def _pause(self, cause: str) -> None:
        if self.clock:
            self.clock.pause(cause)

    def _stop(self) -> None:
        self._cleanup.close()
        self.clock = None
