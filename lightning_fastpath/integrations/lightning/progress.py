"""What a ``fit`` shows of the warm-up, and what it knows of the steps ahead."""

import math
import sys
from typing import Any

from lightning_fastpath.session import Phase

_KEY = "fastpath"
_BATCHES = {Phase.VALIDATE: "num_val_batches", Phase.TEST: "num_test_batches", Phase.PREDICT: "num_predict_batches"}


def batches_in(trainer: Any, phase: Phase) -> float:
    """Of one pass over all its loaders. It is infinite if one has no length."""
    return float(sum(getattr(trainer, _BATCHES[phase])))


class Progress:
    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer
        self._shown: dict[str, Any] = {}  # the bar's metrics. Asking the Trainer for them waits for the device

    def show(self, text: str | None) -> None:
        if text is None:
            self._shown.pop(_KEY, None)
        elif text != self._shown.get(_KEY) and self._trainer.progress_bar_callback:
            self._shown = self._trainer.progress_bar_metrics
            self._shown[_KEY] = text

    def say(self, text: str) -> None:
        """The bar stands still during a step, so this is a line with or without one."""
        self._trainer.lightning_module.print(text)
        sys.stdout.flush()

    def batches_left(self) -> int | None:
        """At most. Early stopping and ``max_time`` may end the run sooner."""
        trainer, limits = self._trainer, []
        if trainer.max_steps >= 0:
            limits.append((trainer.max_steps - trainer.global_step) * trainer.accumulate_grad_batches)
        if trainer.max_epochs not in (None, -1) and math.isfinite(batches := trainer.num_training_batches):
            epochs = trainer.max_epochs - trainer.current_epoch
            limits.append(int(epochs * batches) - trainer.fit_loop.epoch_loop.batch_idx)
        return min(limits, default=None)
