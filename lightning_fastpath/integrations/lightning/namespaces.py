"""Base classes that are valid in both ``lightning.pytorch`` and ``pytorch_lightning``, whichever are present."""

from importlib import import_module
from types import ModuleType
from typing import TYPE_CHECKING, Any

from lightning_fastpath.core.log import log_swallowed
from lightning_fastpath.core.versions import too_old


def _import_all() -> list[ModuleType]:
    found, errors = [], []
    for name in ("lightning.pytorch", "pytorch_lightning"):
        try:
            found.append(import_module(name))
        except Exception as error:  # one that was left behind may fail in any way beside newer packages
            log_swallowed(f"{name} cannot be imported", error)
            errors.append(f"{name}: {error}")
    if not found:
        raise ImportError(f"FastPath needs Lightning. Run `pip install lightning`. ({'; '.join(errors)})")
    return found


NAMESPACES = _import_all()  # a Trainer of any of them accepts FastPath
SUPPORTED = [namespace for namespace in NAMESPACES if not too_old("Lightning", namespace.__version__)]

if TYPE_CHECKING:
    from lightning.pytorch import Callback
else:

    class Callback(*dict.fromkeys(namespace.Callback for namespace in NAMESPACES)):
        if any(namespace.__version__.startswith("1.") for namespace in NAMESPACES):

            def on_before_optimizer_step(self, *args, **kwargs):
                """Lightning 1 passes one argument more than the other namespace's hook takes."""


def version_of(trainer: Any) -> str:
    """The two namespaces may be of different releases."""
    return str(next((each for each in NAMESPACES if isinstance(trainer, each.Trainer)), NAMESPACES[0]).__version__)


def sync_batchnorm_class(namespace: ModuleType) -> Any:
    """Lightning 2.0 renamed it."""
    return getattr(namespace.plugins, "TorchSyncBatchNorm", None) or namespace.plugins.NativeSyncBatchNorm


def register_as_plugin(cls: type) -> None:
    """``plugins=`` admits four kinds of object. Of these, only a layer sync can stand beside every flag."""
    for namespace in NAMESPACES:
        sync_batchnorm_class(namespace).register(cls)


def register_as_strategy(cls: type) -> None:
    for namespace in NAMESPACES:
        namespace.strategies.Strategy.register(cls)
