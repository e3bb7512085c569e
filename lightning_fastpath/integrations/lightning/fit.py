"""Drives a session from a Trainer, for the length of one ``fit``."""

from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from lightning_fastpath.config import Options
from lightning_fastpath.core.patching import inside, swapped
from lightning_fastpath.integrations.lightning import internals
from lightning_fastpath.integrations.lightning.clipping import FusedClipping
from lightning_fastpath.integrations.lightning.logged_values import LoggedValues
from lightning_fastpath.integrations.lightning.loggers import folder_of
from lightning_fastpath.integrations.lightning.meter import StepMeter
from lightning_fastpath.integrations.lightning.progress import Progress
from lightning_fastpath.report import Report
from lightning_fastpath.session import Loop, Phase, Session


class Fit(NamedTuple):
    session: Session
    meter: StepMeter
    logged_values: LoggedValues
    progress: Progress
    cleanup: ExitStack  # closing it leaves the Trainer as it was

    def report(self) -> Report:
        report = self.session.report()
        return replace(report, causes=(*report.causes, *self.logged_values.waits()))


def attach(trainer: Any, options: Options, meter: StepMeter) -> Fit:
    module, strategy, progress = trainer.lightning_module, trainer.strategy, Progress(trainer)
    saves_plan = trainer.is_global_zero and options.tune_seconds is not None
    with ExitStack() as cleanup:
        meter.on_train_start(trainer, module)
        cleanup.callback(meter.teardown, trainer, module, "fit")
        if meter.clock is None:  # a subclass has left the timing out
            return attach(trainer, options, StepMeter())
        loop = Loop(
            clock=meter.clock,
            ranks=trainer.world_size,
            local_ranks=trainer.num_devices,
            plan_folder=(folder_of(trainer) or Path(trainer.default_root_dir)) if saves_plan else None,
            obstacle=internals.unsupported_engine(trainer),
            steps_left=progress.batches_left,
            say=progress.say,
        )
        session = Session(module, options, strategy.root_device, loop)
        cleanup.callback(session.close)
        cleanup.callback(progress.show, None)
        adopt_optimizers(trainer, session)
        if not loop.obstacle:
            # Around the strategy's methods rather than between hooks, so that other callbacks see the plain model.
            interceptors = (
                inside(session.step, strategy, "training_step"),
                inside(partial(session.step, Phase.VALIDATE), strategy, "validation_step"),
                inside(session.backward, strategy, "backward"),
                *FusedClipping(trainer, session.fused).interceptors,
            )
            cleanup.enter_context(swapped([interceptor.placed() for interceptor in interceptors]))
        logged_values = cleanup.enter_context(LoggedValues(trainer))
        return Fit(session, meter, logged_values, progress, cleanup.pop_all())


def adopt_optimizers(trainer: Any, session: Session) -> None:
    """Also those that a callback has put in since training began."""
    for optimizer in trainer.optimizers:
        session.adopt(optimizer)
