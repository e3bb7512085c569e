"""One way to run a region: its edits and compiled blocks, in force only while it runs.

A program computes on aliases of the parameters. So its autograd graph is private: it can be tried out,
captured or thrown away without touching a gradient or firing a hook, DDP's included.
"""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace
from functools import cache
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from lightning_fastpath.apply.blocks import BlockCompiler, has_own_method
from lightning_fastpath.observe.intercept import Swap, swapped
from lightning_fastpath.observe.tree import Spec, flatten, unflatten
from lightning_fastpath.precision import Ambient
from lightning_fastpath.rewrites.protocol import Edit, resolve, tallied

Gradients = Sequence[Tensor | None]


@dataclass(frozen=True)
class Method:
    module: nn.Module
    name: str

    def __call__(self, tensors: Sequence[Tensor], spec: Spec) -> Any:
        args, kwargs = unflatten(tensors, spec)
        return getattr(self.module, self.name)(*args, **kwargs)

    def parameter_swaps(self, substitutes: Mapping[int, Tensor]) -> list[Swap]:
        """Puts each substitute wherever the parameter with that id is registered."""
        return [
            (member._parameters, name, substitutes[id(parameter)])
            for member in self.module.modules()
            for name, parameter in member._parameters.items()
            if id(parameter) in substitutes
        ]


class Flight(Protocol):
    """A forward pass that has run, and whose backward pass may follow."""

    spec: Spec
    differentiable: tuple[bool, ...]

    def take_outputs(self) -> list[Tensor]:
        """Detached, and the caller's to keep."""

    def can_differentiate(self, output_gradients: Gradients) -> bool: ...

    def backward(self, output_gradients: Gradients) -> list[Tensor | None]:
        """The gradients of the inputs, then of the trainable parameters."""


class Program:
    def __init__(
        self,
        method: Method,
        ambient: Ambient,
        parameters: Sequence[nn.Parameter],
        output_orders: Sequence[tuple[int, ...]],
        edits: Sequence[Edit] = (),
        compiler: BlockCompiler | None = None,
        blocks: Sequence[Method] = (),
    ) -> None:
        self.method, self.ambient, self.output_orders = method, ambient, output_orders
        self.trainable = [parameter for parameter in parameters if parameter.requires_grad and ambient.grad_enabled]
        self.counts: Counter[str] = Counter()  # of what really ran in the last forward pass
        self._edits, self._compiler = edits, compiler
        self._stand_ins: list[Swap] = [
            (vars(block.module), block.name, compiler.stand_in(block.module, block.name, ambient.device_type))
            for block in blocks
            if compiler and has_own_method(block.module, block.name)
        ]
        mixins: dict[nn.Module, tuple[type, ...]] = {}
        for module, mixin in (pair for edit in edits for pair in edit.mixins):
            mixins[module] = (*mixins.get(module, ()), mixin)
        originals: dict[nn.Module, type] = {module: type(module) for module in mixins}
        self._classes = [(module, cls, _mixed(cls, mixins[module])) for module, cls in originals.items()]
        self.renew_aliases()

    def renew_aliases(self) -> None:
        """Autograd ties a leaf to the stream on which it was first used, so a capture needs new ones."""
        substitutes = {id(parameter): weight for edit in self._edits for parameter, weight in edit.weights}
        self._aliases = []
        for parameter in self.trainable:
            alias = substitutes[id(parameter)] = nn.Parameter(substitutes.get(id(parameter), parameter).detach())
            vars(alias).update(vars(parameter))
            self._aliases.append(alias)
        self._swaps = self.method.parameter_swaps(substitutes) + self._stand_ins

    def before_call(self) -> None:
        for edit in self._edits:
            if edit.before_call:
                edit.before_call()

    def start(self, tensors: Sequence[Tensor], spec: Spec) -> "DirectFlight":
        tracked = self.ambient.grad_enabled
        inputs = [tensor.detach().requires_grad_(tensor.requires_grad and tracked) for tensor in tensors]
        with self._in_force(self.ambient), tallied() as counts:
            outputs, output_spec = flatten(self.method(inputs, spec), resolve)
        if [output.dim() for output in outputs] != list(map(len, self.output_orders)):
            raise RuntimeError("it returned other tensors than on the call that was watched")
        self.counts = sum((Counter(edit.counts) for edit in self._edits), counts)
        return DirectFlight(self, [*inputs, *self._aliases], outputs, output_spec)

    def differentiate(
        self, outputs: Sequence[Tensor], gradients: Gradients, leaves: list[Tensor]
    ) -> list[Tensor | None]:
        pairs = [pair for pair in zip(outputs, gradients, strict=True) if pair[1] is not None]
        try:
            # The edits hold here too, because activation checkpointing runs parts of the forward pass again.
            with self._in_force(replace(self.ambient, autocast=None)):
                torch.autograd.backward([output for output, _ in pairs], [gradient for _, gradient in pairs])
            return [_with_strides_of(leaf, leaf.grad) for leaf in leaves]
        finally:
            for leaf in leaves:
                leaf.grad = None

    @contextmanager
    def _in_force(self, ambient: Ambient) -> Iterator[None]:
        with ambient.restored(), swapped(self._swaps), self._compiler.settings() if self._compiler else nullcontext():
            try:
                for module, _, mixed in self._classes:
                    object.__setattr__(module, "__class__", mixed)
                yield
            finally:
                for module, original, _ in self._classes:
                    object.__setattr__(module, "__class__", original)


class DirectFlight:
    """A pass that launches its kernels itself."""

    def __init__(self, program: Program, leaves: list[Tensor], outputs: list[Tensor], spec: Spec) -> None:
        self._program, self._leaves = program, leaves
        self.outputs, self.spec = outputs, spec
        self.differentiable = tuple(output.requires_grad and program.ambient.grad_enabled for output in outputs)

    def take_outputs(self) -> list[Tensor]:
        orders = self._program.output_orders
        return [
            output.detach() if output.permute(order).is_contiguous() else copy_in_order(output, order)
            for output, order in zip(self.outputs, orders, strict=True)
        ]

    def can_differentiate(self, output_gradients: Gradients) -> bool:
        return bool(self.outputs)

    def backward(self, output_gradients: Gradients) -> list[Tensor | None]:
        outputs, leaves = self.outputs, self._leaves
        self.outputs, self._leaves = [], []
        return self._program.differentiate(outputs, output_gradients, leaves)


def copy_in_order(tensor: Tensor, order: tuple[int, ...]) -> Tensor:
    """A copy in eager's layout, so that a ``view`` of it works as before."""
    return torch.empty_permuted(tensor.shape, order, dtype=tensor.dtype, device=tensor.device).copy_(tensor.detach())


def _with_strides_of(leaf: Tensor, gradient: Tensor | None) -> Tensor | None:
    """A 1x1 filter's gradient can be contiguous under other strides, about which DDP warns."""
    if (
        gradient is not None
        and gradient.stride() != leaf.stride()
        and gradient.is_contiguous()
        and leaf.is_contiguous()
    ):
        return gradient.as_strided(leaf.shape, leaf.stride())
    return gradient


@cache
def _mixed(cls: type, mixins: tuple[type, ...]) -> type:
    return type(cls.__name__, (*mixins, cls), {})
