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
from torch.autograd.graph import get_gradient_edge

from lightning_fastpath._compat.fsdp import Slot
from lightning_fastpath._compat.modules import parameter_table
from lightning_fastpath.compile.blocks import BlockCompiler, has_own_method
from lightning_fastpath.compile.verified_graphs import VerifiedGraphs
from lightning_fastpath.core.allocation import allocated_bytes
from lightning_fastpath.core.global_state import GlobalState
from lightning_fastpath.core.patching import Swap, swapped
from lightning_fastpath.core.pytree import Spec, flatten, unflatten
from lightning_fastpath.rewrites.protocol import Edit, resolve, tallied

Gradients = Sequence[Tensor | None]


@dataclass(frozen=True)
class Method:
    """Its calls are flattened from (args, kwargs, lent weights)."""

    module: nn.Module
    name: str
    unsharded: tuple[Slot, ...] = ()  # FSDP's weights come and go with each call, so they are treated as inputs

    def __call__(self, tensors: Sequence[Tensor], spec: Spec) -> Any:
        args, kwargs, _ = unflatten(tensors, spec)
        return getattr(self.module, self.name)(*args, **kwargs)

    def unsharded_parameters(self, tensors: Sequence[Tensor], spec: Spec) -> list[Tensor]:
        return unflatten(tensors, spec)[2] if self.unsharded else []

    def unsharded_swaps(self, tensors: Sequence[Tensor], spec: Spec) -> list[Swap]:
        return [
            (*slot, weight)
            for slot, weight in zip(self.unsharded, self.unsharded_parameters(tensors, spec), strict=True)
        ]

    def parameter_swaps(self, substitutes: Mapping[int, Tensor]) -> list[Swap]:
        """Puts each substitute wherever the parameter with that id is registered."""
        return [
            (parameter_table(member), name, substitutes[id(parameter)])
            for member in self.module.modules()
            for name, parameter in parameter_table(member).items()
            if id(parameter) in substitutes
        ]


class ForwardResult(Protocol):
    """A forward pass that has run, and whose backward pass may follow."""

    spec: Spec
    differentiable: tuple[bool, ...]
    stages: Sequence[Sequence[int]]  # if the backward pass can pause: which of its gradients each stage completes

    def take_outputs(self) -> list[Tensor]:
        """Detached, and the caller's to keep."""

    def can_differentiate(self, output_gradients: Gradients) -> bool: ...

    def backward(self, output_gradients: Gradients) -> list[Tensor | None]:
        """The gradients of the inputs, then of the trainable parameters."""

    def staged_backward(self, output_gradients: Gradients) -> Iterator[Gradients]:
        """The gradients of each stage, computed when they are asked for. Without stages, all at once."""


@dataclass(frozen=True)
class _Binding:
    aliases: list[nn.Parameter]  # of the trainable parameters
    swaps: list[Swap]


class Program:
    def __init__(
        self,
        method: Method,
        global_state: GlobalState,
        device: torch.device,
        parameters: Sequence[nn.Parameter],
        output_orders: Sequence[tuple[int, ...]],
        edits: Sequence[Edit] = (),
        compiler: BlockCompiler | None = None,
        blocks: Sequence[Method] = (),
        untraced: Sequence[Method] = (),
    ) -> None:
        """The compiler steps over the ``untraced`` methods where a block calls them."""
        self.method, self.global_state, self.output_orders = method, global_state, output_orders
        self.trainable = [
            parameter for parameter in parameters if parameter.requires_grad and global_state.grad_enabled
        ]
        # Held so that autograd does not build them anew in every step.
        self._accumulators = [get_gradient_edge(parameter) for parameter in self.trainable]
        self.counts: Counter[str] = Counter()  # of what really ran in the last forward pass
        self.ledger = VerifiedGraphs()
        # Compiled code gives zeros where eager gives no gradient, so it is tied to the outputs that its trial used.
        self.tied_to: tuple[bool, ...] | None = None
        self.kept_bytes = 0  # the most that a forward pass has kept on the device for its backward pass
        self.dry_runs = [edit.dry_run for edit in edits if edit.dry_run]
        self._device, self._edits, self._compiler = device, edits, compiler
        self.is_fullgraph = compiler is not None and compiler.fullgraph
        self._stand_ins: list[Swap] = [
            (vars(block.module), block.name, compiler.stand_in(block.module, block.name, global_state.device_type))
            for block in blocks
            if compiler and has_own_method(block.module, block.name)
        ]
        self._stand_ins += [
            (vars(each.module), each.name, torch.compiler.disable(getattr(each.module, each.name)))
            for each in untraced
            if compiler and has_own_method(each.module, each.name)
        ]
        mixins: dict[nn.Module, tuple[type, ...]] = {}
        for module, mixin in (pair for edit in edits for pair in edit.mixins):
            mixins[module] = (*mixins.get(module, ()), mixin)
        originals: dict[nn.Module, type] = {module: type(module) for module in mixins}
        self._classes = [(module, cls, _mixed(cls, mixins[module])) for module, cls in originals.items()]
        # Where nothing stands in for a weight, one set of aliases serves all calls.
        self._plain = self._bind() if not any(edit.weights for edit in edits) else None

    def _bind(self) -> _Binding:
        pairs = (pair for edit in self._edits if edit.weights for pair in edit.weights())
        substitutes = {id(parameter): weight for parameter, weight in pairs}
        aliases = []
        for parameter in self.trainable:
            alias = substitutes[id(parameter)] = nn.Parameter(substitutes.get(id(parameter), parameter).detach())
            vars(alias).update(vars(parameter))
            aliases.append(alias)
        return _Binding(aliases, self.method.parameter_swaps(substitutes) + self._stand_ins)

    @property
    def ran_one_tried_piece(self) -> bool:
        """In the last forward pass. Then none of the user's Python ran, and a trial has covered all that did."""
        return self.is_fullgraph and self.ledger.last_piece is not None

    @property
    def unreached(self) -> frozenset[int]:
        """The gradients that eager does not give after the last forward pass. Each whole piece has its own path."""
        ledger = self.ledger
        if not self.is_fullgraph:
            return ledger.unreached
        return frozenset() if ledger.last_piece is None else ledger.tried[ledger.last_piece]

    def before_call(self) -> None:
        for edit in self._edits:
            if edit.before_call:
                edit.before_call()

    def start(self, tensors: Sequence[Tensor], spec: Spec, capturing: bool = False) -> "DirectResult":
        tracked = self.global_state.grad_enabled
        inputs = [tensor.detach().requires_grad_(tensor.requires_grad and tracked) for tensor in tensors]
        # Autograd ties a leaf to the stream on which it was first used, so a capture needs new ones.
        binding = self._bind() if capturing or self._plain is None else self._plain
        if unsharded := set(map(id, self.method.unsharded_parameters(inputs, spec))):
            # As parameters, whose sizes the compiler takes to be fixed.
            inputs = [nn.Parameter(each, each.requires_grad) if id(each) in unsharded else each for each in inputs]
            binding = replace(binding, swaps=binding.swaps + self.method.unsharded_swaps(inputs, spec))
        self.ledger.last_piece, allocated = None, allocated_bytes(self._device)
        with self.in_force(self.global_state, binding.swaps), tallied() as counts:
            outputs, output_spec = flatten(self.method(inputs, spec), resolve)
        self.kept_bytes = max(self.kept_bytes, allocated_bytes(self._device) - allocated)
        if [output.dim() for output in outputs] != list(map(len, self.output_orders)):
            raise RuntimeError("it returned other tensors than on the call that was watched")
        self.counts = sum((Counter(edit.counts) for edit in self._edits), counts)
        return DirectResult(self, binding, inputs, outputs, output_spec)

    @contextmanager
    def in_force(self, global_state: GlobalState, swaps: list[Swap]) -> Iterator[None]:
        compiling = self._compiler.settings(self.ledger) if self._compiler else nullcontext()
        with global_state.restored(), swapped(swaps), compiling:
            try:
                for module, _, mixed in self._classes:
                    object.__setattr__(module, "__class__", mixed)
                yield
            finally:
                for module, original, _ in self._classes:
                    object.__setattr__(module, "__class__", original)


class DirectResult:
    """A pass that launches its kernels itself."""

    stages: Sequence[Sequence[int]] = ()

    def __init__(
        self, program: Program, binding: _Binding, inputs: list[Tensor], outputs: list[Tensor], spec: Spec
    ) -> None:
        self._program, self._binding, self._inputs = program, binding, inputs
        self._needs_edits, self._unreached = not program.ran_one_tried_piece, program.unreached
        self.outputs, self.spec = outputs, spec
        self.differentiable = tuple(output.requires_grad and program.global_state.grad_enabled for output in outputs)

    def take_outputs(self) -> list[Tensor]:
        orders = self._program.output_orders
        return [
            output.detach() if output.permute(order).is_contiguous() else copy_in_order(output, order)
            for output, order in zip(self.outputs, orders, strict=True)
        ]

    def can_differentiate(self, output_gradients: Gradients) -> bool:
        used = tuple(gradient is not None for gradient in output_gradients)
        return bool(self.outputs) and self._program.tied_to in (None, used)

    def backward(self, output_gradients: Gradients) -> list[Tensor | None]:
        owners = [*self._inputs, *self._program.trainable]
        return list(map(_conformed, self.raw_backward(output_gradients), owners))

    def staged_backward(self, output_gradients: Gradients) -> Iterator[Gradients]:
        yield self.backward(output_gradients)

    @property
    def aliases(self) -> list[nn.Parameter]:
        return self._binding.aliases

    def raw_backward(self, output_gradients: Gradients) -> list[Tensor | None]:
        """Gradients in the dtype and layout of whatever stood in for each parameter."""
        pairs = [pair for pair in zip(self.outputs, output_gradients, strict=True) if pair[1] is not None]
        leaves, swaps = [*self._inputs, *self._binding.aliases], self._binding.swaps
        self.outputs, self._inputs, self._binding = [], [], _Binding([], [])
        program, global_state = self._program, replace(self._program.global_state, autocast=None)
        try:
            # The edits hold here too, because activation checkpointing runs parts of the forward pass again.
            with program.in_force(global_state, swaps) if self._needs_edits else global_state.restored():
                torch.autograd.backward([output for output, _ in pairs], [gradient for _, gradient in pairs])
            return [None if index in self._unreached else leaf.grad for index, leaf in enumerate(leaves)]
        finally:
            for leaf in leaves:
                leaf.grad = None


def copy_in_order(tensor: Tensor, order: tuple[int, ...]) -> Tensor:
    """A copy in eager's layout, so that a ``view`` of it works as before."""
    if tensor.is_contiguous() and order == tuple(range(len(order))):
        return tensor.detach().clone(memory_format=torch.contiguous_format)
    return torch.empty_permuted(tensor.shape, order, dtype=tensor.dtype, device=tensor.device).copy_(tensor.detach())


def _conformed(gradient: Tensor | None, owner: Tensor) -> Tensor | None:
    if gradient is None or (gradient.dtype == owner.dtype and gradient.stride() == owner.stride()):
        return gradient
    if gradient.dtype == owner.dtype and gradient.is_contiguous() and owner.is_contiguous():
        return gradient.as_strided(owner.shape, owner.stride())  # DDP warns even about the strides of a 1x1 filter
    return torch.empty_like(owner).copy_(gradient)


@cache
def _mixed(cls: type, mixins: tuple[type, ...]) -> type:
    return type(cls.__name__, (*mixins, cls), {})
