"""Make an unmodified PyTorch Lightning model train faster: ``Trainer(plugins=[FastPath()])``."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from lightning_fastpath.api import accelerate
    from lightning_fastpath.integrations.plugin import FastPath
    from lightning_fastpath.integrations.strategy import FastPathStrategy
    from lightning_fastpath.integrations.throughput import ThroughputLogger

__version__ = "0.1.0"
__all__ = ["FastPath", "FastPathStrategy", "ThroughputLogger", "accelerate"]

# Loaded on first use, because every Trainer imports this package through its entry point.
_HOMES = {
    "FastPath": "integrations.plugin",
    "FastPathStrategy": "integrations.strategy",
    "ThroughputLogger": "integrations.throughput",
    "accelerate": "api",
}


def __getattr__(name: str) -> Any:
    if name == "nn":
        return import_module(f"{__name__}.nn")
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
