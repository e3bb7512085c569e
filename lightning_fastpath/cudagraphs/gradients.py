"""Hands the parameters' gradients from a graph's buffers to the user."""

import sys
import weakref
from collections.abc import Hashable, Sequence
from itertools import repeat
from operator import attrgetter, is_
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import get_gradient_edge

from lightning_fastpath import kernels
from lightning_fastpath._compat.autograd import gradient_hooks, in_accumulating_backward, post_accumulate_hooks
from lightning_fastpath._compat.distributed import is_distributed
from lightning_fastpath._compat.tensors import foreach_add_, storage_use_count, use_count
from lightning_fastpath.kernels.convert import Converter

_gradient, _needs_gradient = attrgetter("grad"), attrgetter("requires_grad")
_hooks = (gradient_hooks, post_accumulate_hooks)


def converter(pairs: Sequence[tuple[Tensor, Tensor]]) -> Converter:
    """From each gradient in a graph's memory to a new one in the dtype and layout of its owner."""
    targets = [torch.empty_like(owner, device="meta") for _, owner in pairs]
    use_kernel = all(kernels.on_gpu(owner.device.type) for _, owner in pairs[:1])
    return Converter([gradient for gradient, _ in pairs], targets, use_kernel)


class _Accumulators:
    """The nodes that add to ``.grad``. Torch lists no node's hooks, but puts later ones in the first one's table."""

    def __init__(self, parameters: Sequence[Tensor]) -> None:
        self._nodes = [get_gradient_edge(parameter).node for parameter in parameters]
        self._tables = []
        for node in self._nodes:
            for register in (node.register_hook, node.register_prehook):
                with register(print) as handle:
                    self._tables.append(handle.hooks_dict_ref())

    def are_hooked(self) -> bool:
        return any(self._tables)


class _Gradients:
    """The tensors that were last put in ``.grad``."""

    def __init__(self) -> None:
        self._buffers: list[Tensor] = []
        self._tensors: list[Tensor] = []
        self._idle: list[Any] = []  # their holders when only we held them

    def filled_by(self, convert: Converter) -> list[Tensor]:
        """The same ones, if nobody else still holds them."""
        if not self._tensors or self._holders() != self._idle:
            self.release()
            self._buffers = convert.allocate()
            self._tensors = convert.results(self._buffers)
            self._idle = self._holders()
        convert.refill(self._buffers)
        return self._tensors

    def release(self) -> None:
        self._buffers, self._tensors, self._idle = [], [], []

    def _holders(self) -> list[Any]:
        """Who refers to them from Python, from C++ and through views, and where their memory is."""
        return [
            *map(sys.getrefcount, self._tensors),
            *map(use_count, self._tensors),
            *map(Tensor.data_ptr, self._tensors),
            *map(storage_use_count, self._buffers),
        ]


# By the parameters and their layout, so that the graphs of all sizes keep one set between them.
_shared: weakref.WeakValueDictionary[Hashable, _Gradients] = weakref.WeakValueDictionary()


class GradientWriter:
    """In the usual case it sets ``.grad`` itself, to the same tensors as last time if nobody still holds them.

    For a small model, making hundreds of tensors and passing each through autograd is a quarter of the host's work.
    """

    def __init__(self, pairs: Sequence[tuple[Tensor, Tensor]]) -> None:
        self._parameters, self._convert = [parameter for _, parameter in pairs], converter(pairs)
        self._accumulators = None if is_distributed() else _Accumulators(self._parameters)
        self._gradients = _shared.setdefault((*map(id, self._parameters), self._convert.layout), _Gradients())

    def deliver(self) -> Sequence[Tensor | None]:
        """What autograd still has to be given for each parameter."""
        if not self._may_bypass_autograd():
            return self._convert()
        present = list(map(_gradient, self._parameters))
        if not all(map(is_, present, repeat(None))):
            return self._add_to(present)
        for parameter, gradient in zip(self._parameters, self._gradients.filled_by(self._convert), strict=True):
            parameter.grad = gradient
        return [None] * len(self._parameters)

    def release(self) -> None:
        self._gradients.release()

    def _add_to(self, present: list[Any]) -> Sequence[Tensor | None]:
        """After another call's backward pass, or an earlier batch's. Autograd would launch one kernel for each."""
        gradients = self._convert()
        if not all(
            type(each) is Tensor and each.layout is torch.strided and not each.requires_grad for each in present
        ):
            return gradients
        foreach_add_(present, gradients)
        return [None] * len(gradients)

    def _may_bypass_autograd(self) -> bool:
        if self._accumulators and self._accumulators.are_hooked():
            self._accumulators = None  # for good: held, they would keep a hook that in eager ends with its step
        return (
            self._accumulators is not None
            and in_accumulating_backward()
            and not is_distributed()
            and all(map(_needs_gradient, self._parameters))  # one may have been frozen since the forward pass
            and not any(any(map(hooks, self._parameters)) for hooks in _hooks)
        )
