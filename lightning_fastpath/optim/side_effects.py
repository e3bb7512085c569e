"""What eager's update does besides changing the weights and moments, and a fused kernel leaves out."""

from functools import cache
from itertools import chain
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import increment_version
from torch.optim.sgd import sgd

from lightning_fastpath._compat.tensors import foreach_add_


def finish_update(
    group: dict[str, Any], weights: list[Tensor], gradients: list[Tensor], *moments: list[Tensor]
) -> None:
    """Caches and autograd's check of saved tensors both go by the version counters."""
    increment_version([*weights, *chain(*moments)])
    if stores_nesterov(group, weights[0].device):
        foreach_add_(gradients, moments[0], alpha=group["momentum"])


def stores_nesterov(group: dict[str, Any], device: torch.device) -> bool:
    """Whether eager adds the momentum to ``.grad`` itself, as torch's foreach SGD does unless it has made a copy."""
    if not group.get("nesterov") or not group["momentum"]:
        return False
    return _changes_gradient(device, group["foreach"], bool(group["weight_decay"]), bool(group["maximize"]))


@cache
def _changes_gradient(device: torch.device, foreach: bool | None, decays: bool, maximize: bool) -> bool:
    weight, gradient, buffer = (torch.ones(1, device=device) for _ in range(3))
    numbers: dict[str, Any] = {"weight_decay": float(decays), "momentum": 0.5, "lr": 1.0, "dampening": 0.0}
    sgd([weight], [gradient], [buffer], foreach=foreach, nesterov=True, maximize=maximize, **numbers)
    return gradient.item() != 1
