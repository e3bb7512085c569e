"""One group's update on torch's fused kernels. The group's own ``fused`` flag is never set."""

from itertools import repeat
from operator import is_
from typing import Any

from torch import Tensor
from torch.optim import SGD, Optimizer
from torch.optim.adam import adam
from torch.optim.sgd import sgd

from lightning_fastpath._compat.optim import gather
from lightning_fastpath.optim.side_effects import finish_update

_ADAM_OPTIONS = ("lr", "weight_decay", "eps", "amsgrad", "maximize", "capturable", "decoupled_weight_decay")
_SGD_OPTIONS = ("lr", "weight_decay", "momentum", "dampening", "nesterov", "maximize")


def update(optimizer: Optimizer, group: dict[str, Any]) -> None:
    """It also makes the state that is missing."""
    is_sgd = isinstance(optimizer, SGD)
    lists: list[Any] = [[] for _ in range(3 if is_sgd else 6)]
    gather(optimizer, {**group, "fused": True}, *lists)
    if not lists[0]:
        return
    if is_sgd:
        _sgd(optimizer, group, *lists)
    else:
        options: dict[str, Any] = {name: group[name] for name in _ADAM_OPTIONS}
        options.update(beta1=group["betas"][0], beta2=group["betas"][1], foreach=False, fused=True)
        adam(*lists, **options)
    finish_update(group, *lists[:5])


def _sgd(
    optimizer: Optimizer, group: dict[str, Any], weights: list[Tensor], gradients: list[Tensor], buffers: list[Any]
) -> None:
    options = {name: group[name] for name in _SGD_OPTIONS}
    if not any(map(is_, buffers, repeat(None))):
        sgd(weights, gradients, buffers, foreach=False, fused=True, **options)
        return
    # One launch either starts the momentum of all its weights, or of none.
    are_new = [buffer is None for buffer in buffers]
    for is_new in sorted(set(are_new)):
        indices = [index for index, each in enumerate(are_new) if each == is_new]
        own: list[Any] = [[tensors[index] for index in indices] for tensors in (weights, gradients, buffers)]
        sgd(own[0], own[1], own[2], foreach=False, fused=True, **options)
        for index, buffer in zip(indices, own[2], strict=True):
            buffers[index] = optimizer.state[weights[index]]["momentum_buffer"] = buffer
