"""The inside of torch's optimizers and its gradient scaler."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.optim import optimizer as torch_optimizer


def gather(optimizer: Optimizer, group: dict[str, Any], *lists: Any) -> Any:
    """What ``step`` does first for each group: make its state, and list the tensors that it then updates."""
    return type(optimizer)._init_group(optimizer, group, *lists)  # type: ignore[attr-defined]


def replace_gather(optimizer: Optimizer, function: Callable[..., Any]) -> None:
    """On the instance, where an optimizer neither pickles nor saves it."""

    def unless_traced(group: dict[str, Any], *lists: Any) -> Any:
        # Dynamo calls it once while it traces a step that the user compiles, and keeps the lists.
        if torch.compiler.is_dynamo_compiling() or torch._guards.TracingContext.try_get():
            return gather(optimizer, group, *lists)
        return function(group, *lists)

    vars(optimizer)["_init_group"] = unless_traced


def restore_gather(optimizer: Optimizer) -> None:
    vars(optimizer).pop("_init_group", None)


def fused_adam(decoupled_weight_decay: bool) -> Callable[..., None]:
    return torch._fused_adamw_ if decoupled_weight_decay else torch._fused_adam_


def step_hook_count(optimizer: Optimizer) -> int:
    """Its own and the global ones, less FastPath's, which look at no gradient."""
    own = optimizer._optimizer_step_pre_hooks, optimizer._optimizer_step_post_hooks
    tables = *own, torch_optimizer._global_optimizer_pre_hooks, torch_optimizer._global_optimizer_post_hooks
    homes = (getattr(hook, "__module__", None) or "" for table in tables for hook in table.values())
    return sum(not home.startswith("lightning_fastpath.") for home in homes)


def loss_scale(scaler: Any) -> Tensor:
    """On the device, so that reading it needs no wait."""
    return scaler._scale


def found_inf_by_device(scaler: Any, optimizer: Optimizer) -> dict[torch.device, Tensor]:
    """The scaler's own table, which its ``update`` reads."""
    return scaler._per_optimizer_states[id(optimizer)]["found_inf_per_device"]
