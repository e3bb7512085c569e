"""Whether an optimizer, and a group as it is now, suit kernels that walk all tensors as flat memory."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import SGD, Adam, AdamW, Optimizer

from lightning_fastpath.core.reasons import Code, Reason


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


def obstacle(optimizer: Optimizer, group: dict[str, Any], dtypes: Mapping[str, Sequence[torch.dtype]]) -> Reason | None:
    """``dtypes`` are those that have kernels, by kind of device."""
    if any(isinstance(each, Tensor) for each in (group["lr"], *group.get("betas", ()))) or group["differentiable"]:
        return Code.TENSOR_SETTINGS()
    for parameter in group["params"]:
        if (grad := parameter.grad) is None:
            continue
        has_kernel = parameter.dtype in dtypes.get(parameter.device.type, ())
        if type(parameter) is not nn.Parameter or grad.is_sparse or not has_kernel:
            return Code.NO_OPTIMIZER_KERNEL()
        state = optimizer.state.get(parameter, {})
        for tensor in (grad, *(value for key, value in state.items() if key != "step" and value is not None)):
            if not _same_memory_order(tensor, parameter):
                return Code.MIXED_LAYOUTS()
    return None


def _same_memory_order(tensor: Any, parameter: Tensor) -> bool:
    if not isinstance(tensor, Tensor) or not all(
        getattr(tensor, name) == getattr(parameter, name) for name in ("dtype", "shape", "device")
    ):
        return False
    if parameter.is_contiguous():
        return tensor.is_contiguous()
    layout = {4: torch.channels_last, 5: torch.channels_last_3d}.get(parameter.dim(), torch.contiguous_format)
    return parameter.is_contiguous(memory_format=layout) and tensor.is_contiguous(memory_format=layout)
