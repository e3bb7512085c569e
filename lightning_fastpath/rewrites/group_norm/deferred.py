"""Fusion in eager code: the norm is computed only once its first reader shows what is wanted."""

from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor
from torch.nn import functional as F

from lightning_fastpath import kernels
from lightning_fastpath._compat import tensors
from lightning_fastpath._compat.dispatch import DisableTorchFunctionSubclass, tree_map_only
from lightning_fastpath.core.precision import autocast_dtype
from lightning_fastpath.rewrites.group_norm.graph import AUTOCAST_READERS, DROPOUTS, dropout_is_off
from lightning_fastpath.rewrites.group_norm.kernel_choice import NormKernel
from lightning_fastpath.rewrites.protocol import Deferred, count, resolve

_METADATA = {Tensor.dim, Tensor.size, Tensor.is_floating_point} | {
    getattr(Tensor, name).__get__ for name in ("shape", "ndim", "dtype", "device")
}


class DeferringGroupNorm:
    fastpath_kernel: NormKernel

    def forward(self: Any, input: Tensor) -> Tensor:
        if torch.compiler.is_compiling() or input.dtype not in kernels.DTYPES or input.dim() < 2:
            return F.group_norm(input, self.num_groups, self.weight, self.bias, self.eps)
        input = resolve(input)
        norm = _Norm(
            self.fastpath_kernel,
            input,
            self.num_groups,
            self.weight,
            self.bias,
            self.eps,
            tensors.version(input),
            torch.is_grad_enabled(),
        )
        upcast = input.is_cuda and autocast_dtype("cuda") is not None
        return _Pending(norm, "norm", torch.float32 if upcast else input.dtype)


@dataclass(eq=False)
class _Norm:
    kernel: NormKernel
    x: Tensor
    groups: int
    weight: Tensor | None
    bias: Tensor | None
    eps: float
    version: int
    grad_enabled: bool

    def compute(self, silu: bool, dtype: torch.dtype) -> Tensor:
        if tensors.version(self.x) != self.version or torch.is_grad_enabled() != self.grad_enabled:
            raise RuntimeError("a GroupNorm's input or the grad mode changed before its result was read")
        count(self.kernel.counts(silu))
        return self.kernel.op(self.x, self.groups, self.weight, self.bias, self.eps, silu, dtype)


class _Pending(Deferred):
    """A norm, or its sigmoid or SiLU. Any use that is not recognised computes it just as eager would have."""

    _norm: _Norm
    _stage: Literal["norm", "sigmoid", "silu"]
    _dtype: torch.dtype
    _value: Tensor | None

    def __new__(cls, norm: _Norm, stage: Literal["norm", "sigmoid", "silu"], dtype: torch.dtype) -> "_Pending":
        x = norm.x
        pending = tensors.make_wrapper_subclass(cls, x.shape, strides=x.stride(), dtype=dtype, device=x.device)
        pending._norm, pending._stage, pending._dtype, pending._value = norm, stage, dtype, None
        return pending

    def resolve(self) -> Tensor:
        if self._value is None:
            value = self._norm.compute(self._stage == "silu", self._dtype)
            self._value = value.sigmoid() if self._stage == "sigmoid" else value
        return self._value

    def _absorb(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """The result of ``func`` without computing the norm in full width, or None."""
        if func is F.silu and self._stage == "norm":
            if kwargs.get("inplace"):
                self._stage = "silu"
                return self
            return _Pending(self._norm, "silu", self._dtype)
        if func in (torch.sigmoid, Tensor.sigmoid) and self._stage == "norm" and not kwargs:
            return _Pending(self._norm, "sigmoid", self._dtype)
        if func in (torch.mul, Tensor.mul, Tensor.__mul__) and not kwargs and isinstance(other := args[1], _Pending):
            is_pair = other._norm is self._norm and {self._stage, other._stage} == {"norm", "sigmoid"}
            return _Pending(self._norm, "silu", self._dtype) if is_pair and other._value is None else None
        if func in DROPOUTS and dropout_is_off(*args, **kwargs):
            return self
        if func is Tensor.contiguous and self._norm.x.is_contiguous(**kwargs):
            return self
        if (
            func in AUTOCAST_READERS
            and self._stage != "sigmoid"
            and (dtype := autocast_dtype(self._norm.x.device.type))
        ):
            rest, named = tree_map_only(Deferred, resolve, (args[1:], kwargs))
            return func(self._norm.compute(self._stage == "silu", dtype), *rest, **named)
        return None

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if args and isinstance(args[0], _Pending) and args[0]._value is None:
            if func in _METADATA:
                with DisableTorchFunctionSubclass():
                    return func(*args, **kwargs)
            if (result := args[0]._absorb(func, args, kwargs)) is not None:
                return result
        args, kwargs = tree_map_only(Deferred, resolve, (args, kwargs))
        return func(*args, **kwargs)

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        raise RuntimeError(f"a GroupNorm's result reached {func} without passing through Python")
