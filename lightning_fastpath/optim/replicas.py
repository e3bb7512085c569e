"""Keeps the ranks' copies of a weight bitwise equal. Kernels round differently, and DDP never sends weights again.

The ranks agree once on whether to fuse an optimizer. No step asks them again, so from then on a weight's kernel must
follow from what all its copies have in common: not from a clock, a hook, a layout, or the other weights of its group.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from lightning_fastpath.core.ranks import gathered, world_size
from lightning_fastpath.optim.eligibility import Dtypes, companions, has_kernel, overlapping, same_memory_order


def all_choose(kernel: str | None, ranks: int) -> bool:
    """A collective, which each rank runs whatever it has chosen. False if the ranks cannot be asked."""
    return world_size() == ranks and len(set(gathered(kernel))) == 1


def update_those_that_suit(
    optimizer: Optimizer, group: dict[str, Any], dtypes: Dtypes, update: Callable[[dict[str, Any]], None]
) -> dict[str, Any]:
    """For a group with an obstacle that other ranks may not have. Returns the group of the weights that are left."""
    numbers = (group["lr"], *group.get("betas", ()))
    if group["differentiable"] or any(isinstance(each, Tensor) and not each.is_cpu for each in numbers):
        return group
    candidates = [weight for weight in group["params"] if has_kernel(weight, dtypes)]
    tied = overlapping(candidates)
    if weights := [each for each in candidates if id(each) not in tied and _has_like_companions(optimizer, each)]:
        rate, *betas = map(float, numbers)
        with _in_one_order(optimizer, weights):
            update({**group, "params": weights, "lr": rate, "betas": betas})
    done = set(map(id, weights))
    return {**group, "params": [weight for weight in group["params"] if id(weight) not in done]}


def _has_like_companions(optimizer: Optimizer, weight: Tensor) -> bool:
    """Apart from their layout."""
    facts = (weight.dtype, weight.shape, weight.device)
    return all((each.dtype, each.shape, each.device) == facts for each in companions(optimizer, weight))


@contextmanager
def _in_one_order(optimizer: Optimizer, weights: list[Tensor]) -> Iterator[None]:
    """Each tensor that a kernel could not walk beside its weight holds a copy meanwhile."""
    originals = []
    try:
        for weight in weights:
            if not same_memory_order(weight, weight):
                originals.append((weight, weight.data))
                weight.data = weight.data.contiguous()
            for tensor in companions(optimizer, weight):
                if not same_memory_order(tensor, weight):
                    originals.append((tensor, tensor.data))
                    tensor.data = torch.empty_like(weight).copy_(tensor)
        yield
    finally:
        for tensor, original in originals:
            tensor.data = original.copy_(tensor.data)
