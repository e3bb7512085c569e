"""Whether an optimizer, and a group as it is now, suit kernels that walk all tensors as flat memory."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import SGD, Adam, AdamW, Optimizer

FUSED_ALREADY = "it is fused already"


def why_not_fusable(optimizer: Any) -> str | None:
    if any(cls.__module__.partition(".")[0] == "apex" for cls in type(optimizer).__mro__):
        return FUSED_ALREADY
    if type(optimizer) not in (Adam, AdamW, SGD):
        return f"only torch's own Adam, AdamW and SGD are fused, and this is {type(optimizer).__name__}"
    for group in optimizer.param_groups:
        if group["fused"] is not None:
            return FUSED_ALREADY if group["fused"] else "it was made with fused=False"
        if group["differentiable"]:
            return "it is differentiable"
    return None


def obstacle(optimizer: Optimizer, group: dict[str, Any], dtypes: Mapping[str, Sequence[torch.dtype]]) -> str | None:
    """``dtypes`` are those that have kernels, by kind of device."""
    if any(isinstance(each, Tensor) for each in (group["lr"], *group.get("betas", ()))) or group["differentiable"]:
        return "its learning rate or a beta is a tensor, or it is differentiable"
    for parameter in group["params"]:
        if (grad := parameter.grad) is None:
            continue
        has_kernel = parameter.dtype in dtypes.get(parameter.device.type, ())
        if type(parameter) is not nn.Parameter or grad.is_sparse or not has_kernel:
            return "its weights are sharded or sparse, or of a type for which there is no fused kernel here"
        state = optimizer.state.get(parameter, {})
        for tensor in (grad, *(value for key, value in state.items() if key != "step" and value is not None)):
            if not _same_memory_order(tensor, parameter):
                return "a gradient or moment is laid out differently from its weight"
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
