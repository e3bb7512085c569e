"""The one line."""

import os
from collections.abc import Callable, Mapping, Sequence
from contextlib import closing
from dataclasses import replace
from functools import partial
from typing import Any

from lightning_fastpath import loading
from lightning_fastpath.config import parse_choice
from lightning_fastpath.config_file import build_from_config
from lightning_fastpath.core.reasons import Code, Reason
from lightning_fastpath.core.refusal import refuse
from lightning_fastpath.integrations.lightning import internals
from lightning_fastpath.integrations.lightning.meter import StepMeter
from lightning_fastpath.integrations.lightning.namespaces import Callback, register_as_plugin
from lightning_fastpath.integrations.lightning.support import mention_untried, why_unsupported
from lightning_fastpath.integrations.throughput import ThroughputLogger
from lightning_fastpath.option_text import is_enabled
from lightning_fastpath.report import Report

if not loading.obstacle():
    from lightning_fastpath.integrations import fabric as in_fabric
    from lightning_fastpath.integrations.lightning.evaluation import EvaluationRun
    from lightning_fastpath.integrations.lightning.fit import Fit, adopt_optimizers, attach
    from lightning_fastpath.integrations.lightning.progress import batches_in
    from lightning_fastpath.integrations.lightning.run_record import publish
    from lightning_fastpath.plain_loop.accelerated import Accelerated
    from lightning_fastpath.runtime.evaluation import can_have_graphs
    from lightning_fastpath.runtime.options import check_options
    from lightning_fastpath.session import Phase, check
    from lightning_fastpath.tune import check_files


class FastPath(Callback, internals.PluginStandIn):
    """Makes training steps faster with the same results. Give it to a Trainer or to Fabric.

    Args:
        regions: "auto", or dotted paths and globs of modules and methods. An entry may be a mapping
            with ``path`` and its own options.
        exclude: Paths and globs to leave untouched.
        backend: "auto", "inductor", "thunder", "eager" for no compiler, or any torch.compile backend.
        backend_options: Handed to the backend.
        cuda_graphs: "auto", True or False.
        channels_last: "auto", True or False.
        group_norm: "auto", "triton", "apex" or False.
        optimizer: "auto", "torch", "apex" or False.
        verify: Compare each region with eager on a real batch before it goes live.
        strict: Raise where a region would otherwise fall back with a warning.
        tune: Search for each region's fastest options and save them as a plan. A number limits it to so many seconds.
        plan: The file of a plan to replay, or with ``tune`` to save to.
        wait_for_compiler: Compile in the third step, where blocks would compile in the background while graphs train.
        enabled: False leaves the run as it would be without FastPath, and so does FASTPATH=0 in the environment.
        throughput: True, False, or a ThroughputLogger.
    """

    _in_fabric: "Accelerated | None" = None  # the first module that Fabric has set up
    _has_met_fabric = False
    _evaluating: "EvaluationRun | None" = None

    def __init__(
        self,
        regions: str | Sequence[str | Mapping[str, Any]] = "auto",
        *,
        exclude: str | Sequence[str] = (),
        backend: str | Callable[..., Any] = "auto",
        backend_options: Mapping[str, Any] | None = None,
        cuda_graphs: bool | str = "auto",
        channels_last: bool | str = "auto",
        group_norm: bool | str = "auto",
        optimizer: bool | str = "auto",
        verify: bool = True,
        strict: bool = False,
        tune: bool | float = False,
        plan: str | os.PathLike[str] | None = None,
        wait_for_compiler: bool = False,
        enabled: bool = True,
        throughput: bool | ThroughputLogger = True,
        **unknown: Any,
    ) -> None:
        given = {
            "regions": regions,
            "exclude": exclude,
            "backend": backend,
            "backend_options": backend_options,
            "cuda_graphs": cuda_graphs,
            "optimizer": optimizer,
            "verify": verify,
            "strict": strict,
            "tune": tune,
            "plan": plan,
            "wait_for_compiler": wait_for_compiler,
            "enabled": enabled,
        }
        # Rewrites declare their own options. These two are named here as well, as they were released.
        of_rewrites = {"channels_last": channels_last, "group_norm": group_norm}
        given |= {name: value for name, value in of_rewrites.items() if value != "auto"}
        self._options = loading.parse_options({**given, **unknown}, ["throughput"])
        if is_enabled(self._options) and not loading.obstacle():
            check_options(self._options, device_type=None)
            check_files(self._options, device_type=None)
        if not isinstance(throughput, ThroughputLogger):
            throughput = parse_choice("throughput", throughput, (True, False)) and ThroughputLogger()
        self._throughput = throughput or None
        self._fit: Fit | None = None
        self._announced = False
        self._report = Report.of_nothing(Code.NO_STEP_IN_PROCESS())

    @classmethod
    def from_config(cls, source: Mapping[str, Any] | str | os.PathLike[str]) -> "FastPath":
        """From a mapping or a YAML file, with the options at its top or under ``fastpath`` or ``model.fastpath``."""
        return build_from_config(source, cls)

    def report(self) -> Report:
        """What is applied in the current ``fit``, or was in the last one. It prints as a table."""
        running = self._fit or self._in_fabric
        return running.report() if running else self._report

    @property
    def warmed_up(self) -> bool:
        """Whether the current ``fit`` has compiled, has been timed against eager, and runs its steady steps."""
        running = self._fit.session if self._fit else self._in_fabric
        return running is not None and running.warmed_up

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_fit": None, "_in_fabric": None, "_evaluating": None}

    def on_after_setup(self, fabric: Any, module: Any) -> None:
        """Fabric's hook. The others are a Trainer's, and a loop of the user's may call them with any arguments."""
        internals.leave_fabric(fabric, self)
        self._has_met_fabric = True
        if self._may_run(is_enabled(self._options), lambda: loading.obstacle() or in_fabric.why_unsupported(fabric)):
            attached = in_fabric.attach(fabric, module, self._options, logs=self._throughput is not None)
            self._in_fabric = self._in_fabric or attached

    def on_after_optimizer_step(self, strategy: Any, optimizer: Any) -> None:
        if not self._has_met_fabric:
            self._has_met_fabric = True
            self._may_run(is_enabled(self._options), lambda: Code.NO_FABRIC_MODULE())

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        if stage == "fit" or self._fit or not self._takes_part(trainer):
            return
        if can_have_graphs(pl_module, self._options, trainer.strategy.root_device):
            self._evaluating = EvaluationRun(trainer, self._options, Phase(stage))

    def on_fit_start(self, trainer: Any, pl_module: Any) -> None:
        if self._takes_part(trainer):
            check(pl_module, self._options, trainer.strategy.root_device)

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        self._stop()
        if not self._may_run(self._is_enabled(trainer), partial(why_unsupported, trainer)):
            return
        mention_untried(trainer)
        has_own_logger = any(isinstance(callback, ThroughputLogger) for callback in trainer.callbacks)
        meter = StepMeter() if has_own_logger or self._throughput is None else self._throughput
        self._fit, self._announced = attach(trainer, self._options, meter), False

    def on_train_epoch_start(self, trainer: Any, pl_module: Any) -> None:
        if self._fit:
            self._fit.session.epoch_begins()

    def on_train_batch_start(self, trainer: Any, pl_module: Any, batch: Any, batch_idx: int) -> None:
        if self._fit:
            self._fit.meter.on_train_batch_start(trainer, pl_module, batch, batch_idx)
            if not self._announced:
                self._fit.session.note_batch(batch)
            adopt_optimizers(trainer, self._fit.session)
            self._fit.logged_values.adopt_new()

    def on_train_batch_end(self, trainer: Any, pl_module: Any, outputs: Any, batch: Any, batch_idx: int) -> None:
        if self._fit:
            self._fit.meter.on_train_batch_end(trainer, pl_module, outputs, batch, batch_idx)
            self._fit.session.step_ended(has_updated=self._announced or trainer.global_step > 0)
            if not self._announced:
                self._fit.session.note_batch(None)
                self._fit.progress.show(self._fit.session.progress)
            if not self._announced and self.warmed_up:
                self._announced = True
                pl_module.print(self.report().opening())
                if self._throughput is None:
                    self._fit.meter.stop_early()

    def on_validation_start(self, trainer: Any, pl_module: Any) -> None:
        if self._fit:
            self._fit.meter.on_validation_start(trainer, pl_module)
            self._fit.session.begin(Phase.VALIDATE, batches_in(trainer, Phase.VALIDATE))
        self.on_test_start(trainer, pl_module)

    def on_test_start(self, trainer: Any, pl_module: Any) -> None:
        if self._evaluating:
            self._evaluating.begin()

    on_predict_start = on_test_start

    def on_validation_batch_start(self, *args: Any, **kwargs: Any) -> None:
        if running := self._fit or self._evaluating:
            running.logged_values.adopt_new()

    on_test_batch_start = on_validation_batch_start

    def on_train_epoch_end(self, trainer: Any, pl_module: Any) -> None:
        if self._fit:
            self._fit.meter.on_train_epoch_end(trainer, pl_module)

    def on_train_end(self, trainer: Any, pl_module: Any) -> None:
        if self._fit:
            self._fit.meter.on_train_end(trainer, pl_module)
            report = self.report()
            pl_module.print(report.closing() if self._announced else report)
            if trainer.is_global_zero:
                publish(report, self._fit.session.steady_steps(), trainer)
        self._stop()

    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        if self._fit:
            self._fit.meter.on_exception(trainer, pl_module, exception)
        self._stop()

    def teardown(self, trainer: Any, pl_module: Any, stage: str) -> None:
        self._stop()

    def _is_enabled(self, trainer: Any) -> bool:
        return is_enabled(self._options)

    def _takes_part(self, trainer: Any) -> bool:
        return self._is_enabled(trainer) and not (why_unsupported(trainer) or internals.unsupported_engine(trainer))

    def _may_run(self, is_wanted: bool, find_obstacle: Callable[[], Reason | None]) -> bool:
        obstacle = find_obstacle() if is_wanted else Code.SWITCHED_OFF()
        if obstacle:
            self._report = Report.of_nothing(obstacle)
            if is_wanted:
                refuse(obstacle, self._options.is_strict)
        return obstacle is None

    def _stop(self) -> None:
        fit, self._fit = self._fit, None
        if fit:
            with fit.cleanup:
                self._report = fit.report()
        evaluating, self._evaluating = self._evaluating, None
        if evaluating:
            with closing(evaluating):
                rows = evaluating.records()
            kept = (row for row in self._report.evaluation if row.phase not in {each.phase for each in rows})
            is_first = rows and self._report == Report.of_nothing(Code.NO_STEP_IN_PROCESS())
            self._report = replace(Report() if is_first else self._report, evaluation=(*kept, *rows))


register_as_plugin(FastPath)
