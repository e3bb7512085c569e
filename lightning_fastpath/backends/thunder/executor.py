"""Gives Thunder our kernels with their backward passes, and torch's backward pass for convolutions."""

from collections.abc import Callable
from typing import Any

import torch
from thunder.core import devices, dtypes, prims
from thunder.core.proxies import NumberProxy, TensorProxy
from thunder.core.transforms import get_grad, put_grads
from thunder.extend import OperatorExecutor
from torch import Tensor

from lightning_fastpath import __version__
from lightning_fastpath._compat.dispatch import tree_map, tree_map_only
from lightning_fastpath.kernels import apex_group_norm, gate, transpose
from lightning_fastpath.kernels.group_norm import op as group_norm

EXECUTOR = OperatorExecutor("fastpath", version=__version__)
KERNELS: set[Any] = set()  # the targets in Dynamo's graphs that it runs


def _operator(name: str, function: Callable[..., Any], **options: Any) -> Any:
    """Its result's shapes and dtypes are found by running it on the meta device."""

    def meta(*args: Any) -> Any:
        device = next(each.device for each in args if isinstance(each, TensorProxy))
        results = function(*tree_map(_without_data, args))
        return tree_map_only(Tensor, lambda result: _proxy(result, device), results)

    return EXECUTOR.register_operator(f"fastpath_{name}", meta=meta, fn=function, **options)


def _without_data(value: Any) -> Any:
    if isinstance(value, TensorProxy):
        return torch.empty(value.shape, dtype=dtypes.to_torch_dtype(value.dtype), device="meta")
    return value.value if isinstance(value, NumberProxy) else value


def _proxy(tensor: Tensor, device: devices.Device) -> TensorProxy:
    return TensorProxy(shape=tuple(tensor.shape), dtype=dtypes.to_dtype(tensor.dtype), device=device)


def _differentiable(name: str, forward: Callable[..., Any], backward: Callable[..., Any], symbol: Any) -> None:
    """``forward`` gives the result and what to save. ``backward`` takes the result's gradient, those, and the
    arguments, and gives a gradient for each of the first arguments."""
    run_forward, run_backward = _operator(f"{name}_forward", forward), _operator(f"{name}_backward", backward)

    def with_gradients(*args: Any) -> Any:
        result, *saved = run_forward(*args)
        for argument, gradient in zip(args, run_backward(get_grad(result), *saved, *args), strict=False):
            if argument is not None and gradient is not None:
                put_grads([argument], [gradient])
        return result

    EXECUTOR.register_implementation(
        symbol, execution_transform=lambda *args: run_forward(*args)[0], grad_transform=with_gradients
    )


def _kernel(name: str, forward: Callable[..., Any], backward: Callable[..., Any]) -> None:
    op = getattr(torch.ops.fastpath, name).default
    KERNELS.add(op)
    _differentiable(name, forward, backward, _operator(name, lambda *args: forward(*args)[0], replaces=op))


def _convolution_backward(dy: Tensor, x: Tensor, weight: Tensor, bias: Tensor | None, *settings: Any) -> Any:
    """Thunder's own is made of pads, flips and forward convolutions."""
    sizes = None if bias is None else bias.shape
    return torch.ops.aten.convolution_backward(dy, x, weight, sizes, *settings, [True, True, bias is not None])


_kernel("group_norm", group_norm.forward_pass, group_norm.backward_pass)
_kernel("apex_group_norm", apex_group_norm.forward_pass, apex_group_norm.backward_pass)
_kernel("gate", lambda *args: (gate.gate(*args),), lambda *args: (gate.gate_backward(*args),))
_kernel(
    "transpose_cast",
    lambda x, dtype: (transpose.transpose_cast(x, dtype),),
    lambda dy, x, _: (transpose.transpose_cast(dy, x.dtype),),
)
_differentiable("convolution", lambda *args: (torch.convolution(*args),), _convolution_backward, prims.convolution)
