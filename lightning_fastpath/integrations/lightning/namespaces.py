"""Base classes that are valid in both ``lightning.pytorch`` and ``pytorch_lightning``, whichever are present."""

from importlib import import_module
from types import ModuleType
from typing import TYPE_CHECKING

from lightning_fastpath.core.log import log_swallowed


def _import_all() -> list[ModuleType]:
    found, errors = [], []
    for name in ("lightning.pytorch", "pytorch_lightning"):
        try:
            found.append(import_module(name))
        except ImportError as error:
            log_swallowed(f"{name} cannot be imported", error)
            errors.append(f"{name}: {error}")
    if not found:
        raise ImportError(f"FastPath needs Lightning. Run `pip install lightning`. ({'; '.join(errors)})")
    return found


NAMESPACES = _import_all()

if TYPE_CHECKING:
    from lightning.pytorch import Callback
else:

    class Callback(*dict.fromkeys(namespace.Callback for namespace in NAMESPACES)):
        pass


def register_as_plugin(cls: type) -> None:
    """``plugins=`` admits four kinds of object. Of these, only a layer sync can stand beside every flag."""
    for namespace in NAMESPACES:
        namespace.plugins.TorchSyncBatchNorm.register(cls)


def register_as_strategy(cls: type) -> None:
    for namespace in NAMESPACES:
        namespace.strategies.Strategy.register(cls)


__all__ = ["NAMESPACES", "Callback", "register_as_plugin", "register_as_strategy"]
