"""Models under FSDP: their modules by the user's own paths, and the parameters that FSDP unshards for each call."""

import sys
from collections.abc import Iterator
from typing import Any

from torch import nn

Slot = tuple[dict[str, Any], str]  # where a module keeps a weight

_WRAPPED = "_fsdp_wrapped_module"


def unwrapped(module: nn.Module) -> nn.Module:
    inner = module._modules.get(_WRAPPED)
    return module if inner is None else unwrapped(inner)


def named_children(module: nn.Module) -> Iterator[tuple[str, nn.Module]]:
    return ((name, unwrapped(child)) for name, child in unwrapped(module).named_children())


def modules_by_path(root: nn.Module) -> dict[str, nn.Module]:
    """A module that is registered twice appears under both paths."""
    return {
        ".".join(part for part in path.split(".") if part != _WRAPPED): module  # after its wrapper, so it wins
        for path, module in root.named_modules(remove_duplicate=False)
    }


def submodule(root: nn.Module, path: str) -> nn.Module:
    return unwrapped(root.get_submodule(path))


def find_submodule(root: nn.Module, path: str) -> nn.Module | None:
    try:
        return submodule(root, path)
    except AttributeError:
        return None


def holds_units(module: nn.Module) -> bool:
    """Whether FSDP gathers the weights of some part in the middle of the module's call."""
    unit = getattr(sys.modules.get("torch.distributed.fsdp"), "FSDPModule", ())
    parts = (part for child in module.children() for part in child.modules())
    return any(_WRAPPED in part._modules or isinstance(part, unit) for part in parts)


def has_flat_parameters(root: nn.Module) -> bool:
    """Whether FSDP has replaced the user's parameters, as it does without ``use_orig_params``."""
    return any(vars(member).get("_fsdp_use_orig_params") is False for member in root.modules())


def is_fsdp_hook(hook: Any) -> bool:
    return str(getattr(getattr(hook, "func", hook), "__module__", "")).startswith("torch.distributed.fsdp")


def is_sharded(module: nn.Module) -> bool:
    return any(vars(member).get("_is_fsdp_managed_module") for member in module.modules())


def weight_slots(module: nn.Module) -> tuple[Slot, ...]:
    """Valid during a call. The first FSDP then keeps each weight among the attributes too."""
    return tuple(
        (holder, name)
        for member in module.modules()
        for name, weight in member._parameters.items()
        for holder in (member._parameters, vars(member))
        if weight is not None and name in holder
    )
