"""``tune=True`` searches for each region's fastest options, and ``plan=`` replays what it found."""

import os
from pathlib import Path

import torch
from torch import nn

from lightning_fastpath.config import Options
from lightning_fastpath.core import storage
from lightning_fastpath.runtime.tuning import TuningPolicy
from lightning_fastpath.tune import plans
from lightning_fastpath.tune.plan_policy import PlanPolicy, check_plan
from lightning_fastpath.tune.search import SearchPolicy


def check_files(options: Options, device_type: str | None) -> None:
    """Before any work. A search writes over nothing but a plan."""
    if options.plan is None:
        return
    if options.tune_seconds is None:
        check_plan(plans.SavedPlan.load(options.plan), options, device_type)
    elif os.path.exists(storage.writable(options.plan)):
        plans.SavedPlan.load(options.plan)


def create_policy(
    root: nn.Module, options: Options, device: torch.device, folder: Path | None, sets_threads: bool
) -> TuningPolicy:
    """A search saves its plan in ``folder`` unless the options name a file, and nowhere if ``folder`` is None."""
    if options.tune_seconds is not None:
        path = folder and (options.plan or folder / plans.FILE_NAME)
        return SearchPolicy(root, device, options.tune_seconds, path, sets_threads)
    return PlanPolicy(root, device, options.plan, sets_threads) if options.plan else TuningPolicy()
