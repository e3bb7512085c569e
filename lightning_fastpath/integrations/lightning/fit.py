"""Drives a session from a Trainer, for the length of one ``fit``."""

import math
import sys
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack, closing
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from lightning_fastpath.config import Options
from lightning_fastpath.core.patching import Interceptor, swapped
from lightning_fastpath.integrations.lightning import internals
from lightning_fastpath.integrations.lightning.clipping import FusedClipping
from lightning_fastpath.integrations.lightning.logged_values import LoggedValues
from lightning_fastpath.integrations.lightning.loggers import folder_of
from lightning_fastpath.integrations.lightning.meter import StepMeter
from lightning_fastpath.session import Loop, Phase, Session

_BAR_KEY = "fastpath"


class Fit(NamedTuple):
    session: Session
    meter: StepMeter
    logged_values: LoggedValues
    cleanup: ExitStack  # closing it leaves the Trainer as it was


def attach(trainer: Any, options: Options, meter: StepMeter) -> Fit:
    module, strategy = trainer.lightning_module, trainer.strategy
    saves_plan = trainer.is_global_zero and options.tune_seconds is not None
    with ExitStack() as cleanup:
        meter.on_train_start(trainer, module)
        cleanup.callback(meter.teardown, trainer, module, "fit")
        loop = Loop(
            clock=meter.clock,
            ranks=trainer.world_size,
            local_ranks=trainer.num_devices,
            plan_folder=(folder_of(trainer) or Path(trainer.default_root_dir)) if saves_plan else None,
            obstacle=internals.unsupported_engine(trainer),
            steps_left=partial(_batches_left, trainer),
            say=partial(_say, trainer),
        )
        session = Session(module, options, strategy.root_device, loop)
        cleanup.callback(session.close)
        cleanup.callback(show_progress, trainer, None)
        adopt_optimizers(trainer, session)
        if not loop.obstacle:
            # Around the strategy's methods rather than between hooks, so that other callbacks see the plain model.
            interceptors = (
                _inside(session.step, strategy, "training_step"),
                _inside(partial(session.step, Phase.VALIDATE), strategy, "validation_step"),
                _inside(session.backward, strategy, "backward"),
                *FusedClipping(trainer, session.fused).interceptors,
            )
            cleanup.enter_context(swapped([interceptor.placed() for interceptor in interceptors]))
        logged_values = cleanup.enter_context(closing(LoggedValues(trainer)))
        return Fit(session, meter, logged_values, cleanup.pop_all())


def adopt_optimizers(trainer: Any, session: Session) -> None:
    """Also those that a callback has put in since training began."""
    for optimizer in trainer.optimizers:
        session.adopt(optimizer)


def show_progress(trainer: Any, text: str | None) -> None:
    if text and trainer.progress_bar_callback:
        trainer.progress_bar_metrics[_BAR_KEY] = text
    else:
        trainer.progress_bar_metrics.pop(_BAR_KEY, None)


def _batches_left(trainer: Any) -> int | None:
    """At most. Early stopping and ``max_time`` may end the run sooner."""
    limits = []
    if trainer.max_steps >= 0:
        limits.append((trainer.max_steps - trainer.global_step) * trainer.accumulate_grad_batches)
    if trainer.max_epochs not in (None, -1) and math.isfinite(batches := trainer.num_training_batches):
        limits.append(
            int((trainer.max_epochs - trainer.current_epoch) * batches) - trainer.fit_loop.epoch_loop.batch_idx
        )
    return min(limits, default=None)


def _say(trainer: Any, text: str) -> None:
    """The bar stands still during a step, so this is a line with or without one."""
    trainer.lightning_module.print(text)
    sys.stdout.flush()


def _inside(context: Callable[[], AbstractContextManager[None]], owner: Any, name: str) -> Interceptor:
    method = getattr(owner, name)

    def handler(*args: Any, **kwargs: Any) -> Any:
        with context():
            return method(*args, **kwargs)

    return Interceptor(owner, name, handler)
