"""Fusion in a graph that Dynamo has traced."""

import operator
from collections import Counter
from typing import Any

import torch
from torch import fx
from torch.nn import functional as F

from lightning_fastpath import kernels
from lightning_fastpath._compat.dispatch import NATIVE_SILUS
from lightning_fastpath.kernels.group_norm.op import is_channels_last
from lightning_fastpath.rewrites.group_norm.kernel_choice import NormKernel
from lightning_fastpath.rewrites.nodes import dtype_of, fuse, only_user

_CONVOLUTIONS = (torch.conv1d, torch.conv2d, torch.conv3d)
AUTOCAST_READERS = (*_CONVOLUTIONS, F.linear)
DROPOUTS = (F.dropout, F.dropout1d, F.dropout2d, F.dropout3d)
_SILUS = (F.silu, *NATIVE_SILUS)
_SIGMOIDS = (torch.sigmoid, F.sigmoid, "sigmoid")
_PRODUCTS = (operator.mul, torch.mul, "mul")
_CASTS = ("to", "type", "type_as", "float", "half", "bfloat16")
_MOVES = ("permute", "transpose", "reshape", "view", "flatten", "contiguous", "rearrange")


def fuse_group_norms(kernel: NormKernel, module: fx.GraphModule) -> Counter[str]:
    counts: Counter[str] = Counter()
    for norm in list(module.graph.nodes):
        if norm.target is kernel.op:  # from a norm that has its own activation
            x, groups, weight, bias, eps, silu, _ = norm.args
            chain = [norm]
        elif arguments := _as_group_norm(norm):
            x, groups, weight, bias, eps = arguments
            if dtype_of(x) not in kernels.DTYPES or not isinstance(groups, int) or not isinstance(eps, float):
                continue
            channels = (weight or x).meta["example_value"].shape[0 if weight else 1]
            if not kernel.takes(groups, channels, weight is not None and bias is not None):
                continue
            chain = [norm]
            if (cast := only_user(norm)) and cast.target in _CASTS and _is_pure_cast(cast):
                chain.append(cast)
            activation = _silu_after(chain[-1])
            chain, silu = chain + activation, bool(activation)
        else:
            continue
        dtype = _dtype_read(chain[-1]) or dtype_of(chain[-1])
        shift = _take_bias(x) if kernel.takes_shift and not norm.meta["example_value"].requires_grad else None
        fuse(chain, kernel.op, (x, groups, weight, bias, eps, silu, dtype, *filter(None, [shift])))
        counts.update(kernel.counts(silu))
    module.recompile()
    return counts


def dropout_is_off(input: Any, p: Any = 0.5, training: Any = True, inplace: Any = False) -> bool:
    return p == 0 or training is False


def _as_group_norm(node: Any) -> tuple[Any, ...] | None:
    if node.target in (F.group_norm, torch.group_norm):
        return _norm_arguments(*node.args, **node.kwargs)
    return _instance_norm_arguments(*node.args, **node.kwargs) if node.target is F.instance_norm else None


def _instance_norm_arguments(
    input: Any,
    running_mean: Any = None,
    running_var: Any = None,
    weight: Any = None,
    bias: Any = None,
    use_input_stats: Any = True,
    momentum: Any = 0.1,
    eps: Any = 1e-5,
) -> tuple[Any, ...] | None:
    """With a group for each channel. Torch's own would copy a channels-last map to the other layout."""
    value = input.meta["example_value"]
    is_plain = running_mean is None and running_var is None and use_input_stats is True
    return (input, value.shape[1], weight, bias, eps) if is_plain and is_channels_last(value) else None


def _norm_arguments(
    input: Any, num_groups: Any, weight: Any = None, bias: Any = None, eps: Any = 1e-5, cudnn_enabled: bool = True
) -> tuple[Any, ...]:
    return input, num_groups, weight, bias, eps


def _take_bias(convolution: Any) -> fx.Node | None:
    """Take the bias from a convolution that only the norm reads. Adding it would be a pass over memory of its own."""
    if convolution.target not in _CONVOLUTIONS or len(convolution.users) > 1 or len(convolution.args) < 3:
        return None
    weight, bias = convolution.args[1:3]
    is_batch = convolution.meta["example_value"].dim() == weight.meta["example_value"].dim()
    if bias is None or len(bias.users) > 1 or not is_batch:
        return None
    convolution.update_arg(2, None)
    return bias


def _is_pure_cast(cast: fx.Node) -> bool:
    source: Any = cast.args[0]
    return (
        dtype_of(cast) in kernels.DTYPES
        and cast.meta["example_value"].device == source.meta["example_value"].device
        and "memory_format" not in cast.kwargs
    )


def _silu_after(node: fx.Node) -> list[fx.Node]:
    """The nodes that compute ``silu(node)`` or ``node * sigmoid(node)``, if nothing else reads ``node``."""
    if (user := only_user(node)) and user.target in _SILUS:
        return [user]
    if len(node.users) == 2:
        gate, product = sorted(node.users)
        is_pair = gate.target in _SIGMOIDS and product.target in _PRODUCTS and not gate.kwargs and not product.kwargs
        if is_pair and list(gate.users) == [product] and product.args in ((node, gate), (gate, node)):
            return [gate, product]
    return []


def _dtype_read(node: fx.Node) -> torch.dtype | None:
    """The dtype that autocast turns ``node`` into, if every reader gets that one."""
    dtypes = set()
    for user in node.users:
        name = getattr(user.target, "__name__", user.target)
        if name == "size":
            continue
        if user.args[:1] != (node,) or node in user.args[1:]:
            return None
        if user.target in AUTOCAST_READERS:
            dtypes.add(dtype_of(user))
        elif name in _MOVES or (user.target in DROPOUTS and dropout_is_off(*user.args, **user.kwargs)):
            dtypes.add(_dtype_read(user) if dtype_of(user) == dtype_of(node) else None)
        else:
            return None
    return dtypes.pop() if len(dtypes) == 1 else None
