"""Gives each region what a saved plan chose for it."""

import warnings

import torch
from torch import nn

from lightning_fastpath.compile.spec import CallSpec, Sample
from lightning_fastpath.config import Options, RegionOptions
from lightning_fastpath.core.reasons import Code, Reason
from lightning_fastpath.core.storage import FilePath
from lightning_fastpath.errors import ConfigError, FastPathWarning
from lightning_fastpath.runtime.context import Context
from lightning_fastpath.runtime.options import check_options
from lightning_fastpath.runtime.tuning import TuningPolicy
from lightning_fastpath.tune import identity
from lightning_fastpath.tune.plans import SavedPlan


def check_plan(plan: SavedPlan, options: Options, device_type: str | None) -> None:
    for choice in plan.regions:
        try:
            check_options(Options(identity.chosen(options.defaults, choice)), device_type)
        except ConfigError as error:
            raise ConfigError(
                f"The plan for {choice.path} cannot run here. Search again with `tune=True`. {error}"
            ) from error


class PlanPolicy(TuningPolicy):
    def __init__(self, root: nn.Module, device: torch.device, path: FilePath, sets_threads: bool) -> None:
        super().__init__()
        plan = SavedPlan.load(path)
        self._path, self._choices = path, {choice.path: choice for choice in plan.regions}
        self._seen: set[str] = set()
        self.is_final, self.fuses_optimizer = True, plan.fused_optimizer
        if plan.model != identity.model_hash(root):
            self._differs("", Code.PLAN_OTHER_MODEL())
        here, there = identity.hardware(device), plan.hardware
        if changes := [
            f"{key} was {there.get(key)} and is {now}" for key, now in here.items() if there.get(key) != now
        ]:
            self._differs("", Code.PLAN_OTHER_HARDWARE(", ".join(changes)))
        elif plan.threads and sets_threads:
            self._set_threads(plan.threads)

    def options_for(self, context: Context, spec: CallSpec, sample: Sample) -> RegionOptions | None:
        choice, is_first = self._choices.get(spec.path), spec.path not in self._seen
        self._seen.add(spec.path)
        if choice is None:
            if is_first:
                self._differs(spec.path, Code.PLAN_LACKS_REGION(spec.path))
            return spec.options
        if is_first and (inputs := identity.inputs_of(sample.inputs)) != choice.inputs:
            self._differs(spec.path, Code.PLAN_OTHER_SHAPES(spec.path, choice.inputs, inputs))
        if not choice.applied and not spec.options.is_named:
            self._declined[spec.path] = Code.PLAN_CHOSE_EAGER()
            return None
        return identity.chosen(spec.options, choice)

    def _differs(self, path: str, how: Reason) -> None:
        if self.is_final:
            message = f"The plan {self._path} is out of date: {how}. It is used, but `tune=True` may find a better one."
            warnings.warn(message, FastPathWarning, stacklevel=1)
        self.is_final = False
        self.notes.append(how.decision(path, "trusting the plan"))
