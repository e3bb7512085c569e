"""The inside of Lightning Fabric's wrapper around a module."""

from torch import nn


def unwrapped(module: nn.Module) -> nn.Module:
    """The user's own module, if ``module`` is what ``fabric.setup`` has returned."""
    return vars(module)["_modules"].get("_original_module", module) if isinstance(module, nn.Module) else module


def is_fabric_hook(hook: object) -> bool:
    """Fabric puts one on each output. It only checks that the pass has been started by ``fabric.backward``."""
    function = getattr(hook, "func", None)
    return getattr(function, "__name__", "") == "_backward_hook" and function.__module__.endswith("fabric.wrappers")
