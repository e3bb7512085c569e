"""Whether an optimizer, and a group as it is now, suit kernels that walk all tensors as flat memory."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import SGD, Adam, AdamW, Optimizer

from lightning_fastpath.core.reasons import Code, Reason

Dtypes = Mapping[str, Sequence[torch.dtype]]  # those that have kernels, by kind of device

_MOMENTS = ("exp_avg", "exp_avg_sq", "max_exp_avg_sq", "momentum_buffer")


def why_not_fusable(optimizer: Any) -> Reason | None:
    if any(cls.__module__.partition(".")[0] == "apex" for cls in type(optimizer).__mro__):
        return Code.ALREADY_FUSED()
    if type(optimizer) not in (Adam, AdamW, SGD):
        return Code.UNKNOWN_OPTIMIZER(type(optimizer).__name__)
    for group in optimizer.param_groups:
        if group["fused"] is not None:
            return Code.ALREADY_FUSED() if group["fused"] else Code.FUSED_FALSE()
        if group["differentiable"]:
            return Code.DIFFERENTIABLE()
    return None


def obstacle(optimizer: Optimizer, group: dict[str, Any], dtypes: Dtypes) -> Reason | None:
    if any(isinstance(each, Tensor) for each in (group["lr"], *group.get("betas", ()))) or group["differentiable"]:
        return Code.TENSOR_SETTINGS()
    weights = [weight for weight in group["params"] if weight.grad is not None]
    for weight in weights:
        if not has_kernel(weight, dtypes):
            return Code.NO_OPTIMIZER_KERNEL()
        if not all(same_memory_order(tensor, weight) for tensor in companions(optimizer, weight)):
            return Code.MIXED_LAYOUTS()
    return Code.LISTED_TWICE() if overlapping(weights) else None


def has_kernel(weight: Tensor, dtypes: Dtypes) -> bool:
    is_plain = type(weight) is nn.Parameter and weight.grad is not None and not weight.grad.is_sparse
    return is_plain and weight.dtype in dtypes.get(weight.device.type, ())


def companions(optimizer: Optimizer, weight: Tensor) -> list[Any]:
    """Its gradient and its moments."""
    state = optimizer.state.get(weight, {})
    return [weight.grad, *(state[name] for name in _MOMENTS if state.get(name) is not None)]


def overlapping(weights: Iterable[Tensor]) -> set[int]:
    """The ids of those that share memory with another. Torch updates them in turn, and one launch would race."""
    found: set[int] = set()
    reach, furthest = 0, 0
    for start, size, key in sorted((each.data_ptr(), each.nbytes, id(each)) for each in weights if each.numel()):
        if start < reach:
            found |= {key, furthest}
        if start + size > reach:
            reach, furthest = start + size, key
    return found


class OverlapCheck:
    """For tensors that are asked about in each step, and seldom move."""

    def __init__(self) -> None:
        self._addresses: list[int] = []
        self._are_apart = True

    def are_apart(self, tensors: Sequence[Tensor]) -> bool:
        if (addresses := list(map(Tensor.data_ptr, tensors))) != self._addresses:
            self._addresses, self._are_apart = addresses, not overlapping(tensors)
        return self._are_apart


def same_memory_order(tensor: Any, parameter: Tensor) -> bool:
    if not isinstance(tensor, Tensor) or not all(
        getattr(tensor, name) == getattr(parameter, name) for name in ("dtype", "shape", "device")
    ):
        return False
    if parameter.is_contiguous():
        return tensor.is_contiguous()
    layout = {4: torch.channels_last, 5: torch.channels_last_3d}.get(parameter.dim(), torch.contiguous_format)
    return parameter.is_contiguous(memory_format=layout) and tensor.is_contiguous(memory_format=layout)
