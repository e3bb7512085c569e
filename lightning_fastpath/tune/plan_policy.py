"""Gives each region what a saved plan chose for it."""

import warnings

import torch
from torch import nn

from lightning_fastpath.analysis.call import CallInputs
from lightning_fastpath.compile.builder import CallSpec, ProgramBuilder, check_options
from lightning_fastpath.config import Options, RegionOptions
from lightning_fastpath.core.storage import FilePath
from lightning_fastpath.errors import ConfigError, FastPathWarning
from lightning_fastpath.records import Decision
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
            self._differs("", "the model's parameters have changed")
        here = identity.hardware(device)
        if changes := [
            f"{key} was {plan.hardware.get(key)} and is {now}"
            for key, now in here.items()
            if plan.hardware.get(key) != now
        ]:
            self._differs("", f"the hardware has changed: {', '.join(changes)}")
        elif plan.threads and sets_threads:
            self._set_threads(plan.threads)

    def options_for(
        self, builder: ProgramBuilder, subject: CallSpec, arguments: CallInputs, used: tuple[bool, ...]
    ) -> RegionOptions | None:
        choice, is_first = self._choices.get(subject.path), subject.path not in self._seen
        self._seen.add(subject.path)
        if choice is None:
            if is_first:
                self._differs(subject.path, f"it has no entry for {subject.path}")
            return subject.options
        if is_first and (inputs := identity.inputs_of(arguments)) != choice.inputs:
            self._differs(
                subject.path, f"the shapes have changed: {subject.path} took {choice.inputs} and takes {inputs}"
            )
        if not choice.applied and not subject.options.is_named:
            self.declined[subject.path] = "the plan leaves it to eager"
            return None
        return identity.chosen(subject.options, choice)

    def _differs(self, path: str, how: str) -> None:
        if self.is_final:
            message = f"The plan {self._path} is out of date: {how}. It is used, but `tune=True` may find a better one."
            warnings.warn(message, FastPathWarning, stacklevel=1)
        self.is_final = False
        self.notes.append(Decision(path, "trusting the plan", how))
