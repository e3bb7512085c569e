"""FastPath for the length of one ``fit``."""

import warnings
from collections import Counter
from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from lightning_fastpath.config import Options
from lightning_fastpath.core.patching import Interceptor, swapped
from lightning_fastpath.errors import ConfigError, FallbackError, FastPathWarning
from lightning_fastpath.integrations.lightning import internals
from lightning_fastpath.integrations.lightning.clipping import FusedClipping
from lightning_fastpath.optim.apex import ApexOptimizer, why_not_on_apex
from lightning_fastpath.optim.eligibility import FUSED_ALREADY, why_not_fusable
from lightning_fastpath.optim.fused import FusedOptimizer
from lightning_fastpath.records import Decision, RewriteRecord
from lightning_fastpath.report import Report
from lightning_fastpath.runtime.engine import Engine
from lightning_fastpath.runtime.tuning import TuningPolicy

_OPTIMIZER, _ALL_REGIONS = "(optimizer)", "(regions)"  # parts that are not one region's path
_MAX_PARTS = 4


class Run:
    def __init__(self, trainer: Any, options: Options, tuning: TuningPolicy) -> None:
        self._trainer, self._options, self._tuning = trainer, options, tuning
        self._optimizers: dict[Any, FusedOptimizer | ApexOptimizer | str] = {}  # or why it is not fused
        self._engine: Engine | None = None
        self._cleanup = ExitStack()
        self._unsupported = internals.unsupported_engine(trainer)
        if self._unsupported:
            message = f"FastPath leaves the model and optimizer untouched: {self._unsupported}"
            if any(each.strict for each in options.region_options):
                raise FallbackError(f"{message}. Set `strict=False` to train all the same.")
            warnings.warn(message, FastPathWarning, stacklevel=1)
            return
        self.adopt_optimizers()
        self._engine = Engine(trainer.lightning_module, options, trainer.strategy.root_device, tuning)
        # Around the strategy's step rather than between hooks, so that other callbacks see the plain model.
        strategy = trainer.strategy
        self._step_method, self._backward_method = strategy.training_step, strategy.backward
        interceptors = (
            Interceptor(strategy, "training_step", partial(self._step, self._engine)),
            Interceptor(strategy, "backward", self._backward),
            *FusedClipping(trainer, self._fused_for).interceptors,
        )
        self._cleanup.enter_context(swapped([interceptor.placed() for interceptor in interceptors]))

    @property
    def warmed_up(self) -> bool:
        stepped = self._trainer.global_step > 0
        return self._engine is None or (self._engine.warmed_up and stepped)

    @property
    def preparations(self) -> int:
        return self._engine.preparations if self._engine else 0

    @property
    def sizes_vary(self) -> bool:
        return self._engine is not None and self._engine.sizes_vary

    @property
    def follows_plan(self) -> bool:
        return self._tuning.is_final

    def parts(self) -> tuple[list[str], frozenset[str]]:
        """What is applied and can be switched off: that which "auto" chose, and that which the user named."""
        applied = self._engine.applied() if self._engine else {}
        if sum(not named for named in applied.values()) > _MAX_PARTS:
            applied = {**{path: True for path, named in applied.items() if named}, _ALL_REGIONS: False}
        if any(fused.fused_steps for fused in self._switchable().values()):
            applied[_OPTIMIZER] = self._options.optimizer != "auto"
        named_parts = frozenset(part for part, named in applied.items() if named)
        return [part for part in applied if part not in named_parts], named_parts

    def switch_off(self, parts: frozenset[str]) -> None:
        if self._engine:
            self._engine.switch_off(self._by_path(dict.fromkeys(parts, "")))
        for fused in self._switchable().values():
            fused.is_off = _OPTIMIZER in parts

    def drop(self, reasons: Mapping[str, str]) -> None:
        for optimizer, fused in self._switchable().items():
            fused.is_off = False
            if _OPTIMIZER in reasons:
                fused.remove()
                self._optimizers[optimizer], self._tuning.fuses_optimizer = reasons[_OPTIMIZER], False
        if self._engine:
            self._engine.drop(self._by_path(reasons))

    def _by_path(self, by_part: Mapping[str, str]) -> dict[str, str]:
        applied = self._engine.applied() if self._engine else {}
        parts = {path: path if named or path in by_part else _ALL_REGIONS for path, named in applied.items()}
        return {path: by_part[part] for path, part in parts.items() if part in by_part}

    def _switchable(self) -> dict[Any, FusedOptimizer]:
        return {key: fused for key, fused in self._optimizers.items() if isinstance(fused, FusedOptimizer)}

    def adopt_optimizers(self) -> None:
        """Also those that a callback has put in since training began."""
        for optimizer in self._trainer.optimizers if self._options.optimizer and not self._unsupported else ():
            if optimizer not in self._optimizers:
                self._optimizers[optimizer] = self._fuse(optimizer)

    def make_room(self) -> None:
        if self._engine:
            self._engine.make_room()

    def close(self) -> None:
        if self._engine:
            self._engine.close()
        self._tuning.close()
        self._cleanup.close()
        for fused in self._optimizers.values():
            if not isinstance(fused, str):
                fused.remove()

    def report(self) -> Report:
        if self._engine is None:
            return Report(skipped=(Decision("", "everything", self._unsupported or ""),))
        report = self._engine.report()
        skipped, counts = [], Counter[str]()
        for optimizer, fused in self._optimizers.items():
            if isinstance(fused, str):
                skipped.append(Decision(type(optimizer).__name__, "fused_optimizer", fused))
                continue
            counts["fused_optimizer"] += fused.fused_steps > 0
            if isinstance(fused, ApexOptimizer):
                counts["fused_optimizer_apex"] += fused.fused_steps > 0
            else:
                counts["folded_clipping"] += fused.adjusted_steps > 0
                if fused.kernel_fault:
                    skipped.append(Decision(type(optimizer).__name__, "our optimizer kernel", fused.kernel_fault))
            if fused.last_obstacle:
                what = "fused_optimizer for some updates" if fused.fused_steps else "fused_optimizer"
                skipped.append(Decision(type(optimizer).__name__, what, fused.last_obstacle))
        rewrites = (*report.rewrites, *(RewriteRecord(*pair) for pair in (+counts).items()))
        return replace(report, rewrites=rewrites, skipped=(*report.skipped, *skipped))

    def _fuse(self, optimizer: Any) -> FusedOptimizer | ApexOptimizer | str:
        choice, reason = self._options.optimizer, why_not_fusable(optimizer)
        if choice == "auto" and not self._tuning.fuses_optimizer:
            return "it was found to gain nothing here"
        if choice == "apex":
            reason = next(filter(None, map(why_not_on_apex, optimizer.param_groups)), reason)
        if reason and reason != FUSED_ALREADY and choice != "auto":
            raise ConfigError(f'`optimizer="{choice}"` cannot be honoured: {reason}. Use `optimizer="auto"`.')
        return reason or (ApexOptimizer(optimizer) if choice == "apex" else FusedOptimizer(optimizer, choice == "auto"))

    def _fused_for(self, optimizer: Any) -> FusedOptimizer | None:
        fused = self._optimizers.get(optimizer)
        return fused if isinstance(fused, FusedOptimizer) else None

    def _step(self, engine: Engine, /, *args: Any, **kwargs: Any) -> Any:
        with engine.step():
            return self._step_method(*args, **kwargs)

    def _backward(self, /, *args: Any, **kwargs: Any) -> Any:
        # With one device for each process, handing the pass to autograd's device thread only costs time.
        with torch.autograd.set_multithreading_enabled(False):
            return self._backward_method(*args, **kwargs)
