"""Turns a job into the user's module and loader, and a Trainer for them."""

import inspect
import sys
from collections.abc import Callable, Iterable
from importlib.machinery import SourceFileLoader
from importlib.util import module_from_spec, spec_from_loader
from pathlib import Path
from types import ModuleType
from typing import Any

import torch

from lightning_fastpath._compat.modules import uncompiled
from lightning_fastpath.bench.jobs import Job
from lightning_fastpath.errors import ConfigError, nearest
from lightning_fastpath.integrations.lightning.namespaces import NAMESPACES

_ENDLESS = 10**6  # steps; finite, because schedulers ask for it


def build(job: Job) -> tuple[Any, Any]:
    if job.device == "cuda" and not torch.cuda.is_available():
        raise ConfigError("torch finds no CUDA device. Use --device cpu, or see `fastpath doctor`.")
    function = load_function(Path(job.file), job.function)
    _check_arguments(function, job)
    NAMESPACES[0].seed_everything(0)  # every variant gets the same weights and batches
    _set_threads(job)
    built = function(**job.arguments)
    _set_threads(job)  # the command line wins over the function
    module, loader = built if isinstance(built, tuple | list) and len(built) == 2 else (None, None)
    namespace = _namespace(module)
    is_data = isinstance(loader, Iterable) or any(isinstance(loader, each.LightningDataModule) for each in NAMESPACES)
    if namespace is None or not is_data:
        parts = built[:4] if isinstance(built, tuple | list) else [built]
        found = ", ".join(type(part).__name__ for part in parts)
        raise ConfigError(f"{job.function}() returned ({found}). Return a LightningModule and a DataLoader.")
    return module, loader


def trainer_for(module: Any, job: Job, folder: str, callbacks: list[Any], plugins: list[Any]) -> Any:
    namespace = _namespace(module)
    assert namespace is not None
    return namespace.Trainer(
        accelerator=job.device if job.device != "auto" else "cuda" if torch.cuda.is_available() else "cpu",
        devices=1,
        precision=job.precision,
        max_epochs=-1,
        max_steps=_ENDLESS,
        limit_val_batches=0,
        num_sanity_val_steps=0,
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
        default_root_dir=folder,
        callbacks=callbacks,
        plugins=plugins,
    )


def _namespace(module: Any) -> ModuleType | None:
    module = uncompiled(module)  # the function may have compiled it
    return next((namespace for namespace in NAMESPACES if isinstance(module, namespace.LightningModule)), None)


def _set_threads(job: Job) -> None:
    if job.threads:
        torch.set_num_threads(job.threads)


def load_function(path: Path, name: str) -> Callable[..., Any]:
    """Loads the file as `python FILE` would find its imports, but not as ``__main__``."""
    sys.path.insert(0, str(path.resolve().parent))
    sys.argv = [str(path)]
    module_name = path.stem if path.stem not in sys.modules else f"_benched_{path.stem}"
    loader = SourceFileLoader(module_name, str(path.resolve()))
    spec = spec_from_loader(module_name, loader)
    assert spec is not None
    module = sys.modules[module_name] = module_from_spec(spec)
    loader.exec_module(module)
    if not callable(function := getattr(module, name, None)):
        own = [key for key, value in vars(module).items() if inspect.isfunction(value) and not key.startswith("_")]
        raise ConfigError(f"{path} has no function {name!r}. {nearest(name, own) or 'Define one.'}")
    return function


def _check_arguments(function: Callable[..., Any], job: Job) -> None:
    signature = inspect.signature(function)
    try:
        signature.bind(**job.arguments)
    except TypeError as error:
        raise ConfigError(
            f"Cannot call {job.function}({', '.join(signature.parameters)}): {error}. "
            "Give it each argument that --set and --vary name, and --set those that have no default."
        ) from None
