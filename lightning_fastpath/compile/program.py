"""One way to run a region: its edits and compiled blocks, in force only while it runs.

A program computes on aliases of the parameters. So its autograd graph is private: it can be verified, captured or
thrown away without touching a gradient or firing a hook, DDP's included.
"""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Protocol

import torch
from torch import Tensor, nn
from torch.autograd.function import BackwardCFunction

from lightning_fastpath._compat.autograd import has_packed_tensors, is_compiled
from lightning_fastpath._compat.dynamo import retaining_once
from lightning_fastpath._compat.tensors import foreach_copy_, foreach_mul
from lightning_fastpath.analysis.effects import autograd_nodes
from lightning_fastpath.analysis.outputs import find_idle_inputs
from lightning_fastpath.compile.blocks import BlockCompiler
from lightning_fastpath.compile.spec import CallSpec
from lightning_fastpath.compile.verified_graphs import VerifiedGraphs
from lightning_fastpath.core import members
from lightning_fastpath.core.allocation import allocated_bytes
from lightning_fastpath.core.global_state import GlobalState
from lightning_fastpath.core.method import Method
from lightning_fastpath.core.patching import Swap, swapped
from lightning_fastpath.core.pytree import Structure, flatten, outline, unflatten
from lightning_fastpath.core.stores import History
from lightning_fastpath.kernels import transpose
from lightning_fastpath.rewrites.protocol import ConflictingEdits, Edit, resolve, tallied

Gradients = Sequence[Tensor | None]


class ForwardResult(Protocol):
    """A forward pass that has run, and whose backward pass may follow."""

    structure: Structure
    differentiable: tuple[bool, ...]
    idle_inputs: frozenset[int]  # that get no gradient from any output
    stages: Sequence[Sequence[int]]  # if the backward pass can pause: which of its gradients each stage completes

    def take_outputs(self) -> list[Tensor]:
        """Detached, and the caller's to keep."""

    def can_differentiate(self, output_gradients: Gradients) -> bool: ...

    def backward(self, output_gradients: Gradients) -> list[Tensor | None]:
        """The gradients of the inputs, then of the trainable parameters."""

    def staged_backward(self, output_gradients: Gradients) -> Iterator[Gradients]:
        """The gradients of each stage, computed when they are asked for. Without stages, all at once."""


@dataclass(frozen=True)
class Blocks:
    compiler: BlockCompiler
    traced: Sequence[Method]
    untraced: Sequence[Method]  # the compiler steps over these where a block calls them

    def swaps(self, device_type: str) -> list[Swap]:
        traced, untraced = ([each for each in group if each.is_unpatched] for group in (self.traced, self.untraced))
        return [
            *((vars(m.module), m.name, self.compiler.stand_in(m.module, m.name, device_type)) for m in traced),
            *((vars(m.module), m.name, torch.compiler.disable(getattr(m.module, m.name))) for m in untraced),
        ]

    def inlined(self) -> set[nn.Module]:
        """The modules whose calls are part of some block's compiled code."""
        found: set[nn.Module] = set()
        waiting, stepped_over = [each.module for each in self.traced], {each.module for each in self.untraced}
        while waiting:
            children = set(waiting.pop().children()) - found - stepped_over
            found |= children
            waiting += children
        return found


@dataclass(frozen=True)
class Binding:
    aliases: list[nn.Parameter]  # of the trainable parameters
    swaps: list[Swap]


class Program:
    def __init__(
        self,
        spec: CallSpec,
        device: torch.device,
        parameters: Sequence[nn.Parameter],
        edits: Mapping[str, Edit],
        blocks: Blocks | None = None,
    ) -> None:
        """``edits`` are by the name of their rewrite."""
        self.method, self.global_state, self.device = spec.method, spec.global_state, device
        self.output_orders, self.state, self.is_dynamic = spec.analysis.output_orders, spec.state, spec.dynamic
        self.trainable = [each for each in parameters if each.requires_grad and spec.global_state.grad_enabled]
        self._verified, self._idle_inputs = VerifiedGraphs(), spec.analysis.idle_inputs
        self.is_fullgraph = blocks is not None and blocks.compiler.fullgraph
        self.changes_layout = any(edit.layouts for edit in edits.values())
        self.dry_runs = [edit.dry_run for edit in edits.values() if edit.dry_run]
        self.counts: Counter[str] = Counter()  # for the report: what really ran in the last forward pass
        self.kept_bytes = 0  # the most that a forward pass has kept on the device for its backward pass
        self.used_outputs: tuple[bool, ...] | None = None  # the only ones that it can differentiate. None: any
        self._edits, self._compiler = edits, blocks.compiler if blocks else None
        self._before_call = [edit.before_call for edit in edits.values() if edit.before_call]
        self._around = [edit.around for edit in edits.values() if edit.around]
        if blocks and not spec.may_branch:  # on another path, the code might read one
            self._around += [store.emptied for store in self.method.stores if isinstance(store, History)]
        self.inlined = blocks.inlined() if blocks else set()
        self._labels = [
            (index, key, label)
            for index, labels in enumerate(spec.analysis.output_labels if blocks else ())
            for key, label in labels.items()
            if not spec.may_branch or outline(label) == label  # a number or a string might be another next time
        ]
        self._overwritten = spec.overwritten_buffers if blocks else []
        self._largest_call = 0  # in elements of its inputs
        self._stand_ins = blocks.swaps(device.type) if blocks else []
        mixins: dict[nn.Module, tuple[type, ...]] = {}
        for module, mixin in (pair for edit in edits.values() for pair in edit.mixins):
            mixins[module] = (*mixins.get(module, ()), mixin)
        originals: dict[nn.Module, type] = {module: type(module) for module in mixins}
        self._classes = [(module, cls, _mixed(cls, mixins[module])) for module, cls in originals.items()]
        # Where nothing stands in for a weight, one set of aliases serves all calls.
        self._plain = self.bind() if not any(edit.weights for edit in edits.values()) else None

    @property
    def last_subgraph(self) -> int | None:
        """The serial number of the last compiled graph that the last forward pass ran."""
        return self._verified.last_subgraph

    @property
    def met_unverified_path(self) -> bool:
        return self._verified.met_unverified

    @property
    def left_to_eager(self) -> set[str]:
        return self._verified.left_to_eager

    @property
    def unreached(self) -> frozenset[int]:
        """The gradients that eager does not give after the last forward pass."""
        return self._verified.unreached(self.is_fullgraph)

    @property
    def ran_one_verified_graph(self) -> bool:
        """In the last forward pass. Then none of the user's Python ran."""
        return self.is_fullgraph and self._verified.last_subgraph is not None

    def idle_inputs(self, outputs: Sequence[Tensor], inputs: Sequence[Tensor]) -> frozenset[int]:
        """Of the last forward pass. Compiled code has an edge to each input, so verification has to rule it out."""
        idle = self._idle_inputs
        return idle and idle & (self.unreached | find_idle_inputs(outputs, inputs))

    def specialize(self, used_outputs: tuple[bool, ...], unreached: frozenset[int]) -> None:
        """Compiled code gives zeros where eager gives no gradient, so it is tied to the outputs of its verification.

        The ``unreached`` gradients are left out of each backward pass.
        """
        self.used_outputs = used_outputs
        self._verified.begin(unreached)

    def seal(self) -> None:
        """All that has run since ``specialize`` is verified, and nothing else is."""
        self._verified.seal()

    def inherit(self, earlier: "Program") -> None:
        """Compiled graphs that were verified for an earlier program of the same entry stay so."""
        self._verified.inherit(earlier._verified)

    def note_unverified_path(self) -> None:
        self._verified.note_unverified()

    def before_call(self) -> None:
        """The part of a call that no CUDA graph may hold."""
        for function in self._before_call:
            function()

    def forward(self, tensors: Sequence[Tensor], structure: Structure, capturing: bool = False) -> "DirectResult":
        tracked = self.global_state.grad_enabled
        inputs = [tensor.detach().requires_grad_(tensor.requires_grad and tracked) for tensor in tensors]
        # Autograd ties a leaf to the stream on which it was first used, so a capture needs new ones.
        binding = self.bind() if capturing or self._plain is None else self._plain
        if unsharded := set(map(id, self.method.unsharded_parameters(inputs, structure))):
            # As parameters, whose sizes the compiler takes to be fixed.
            inputs = [nn.Parameter(each, each.requires_grad) if id(each) in unsharded else each for each in inputs]
            binding = replace(binding, swaps=binding.swaps + self.method.unsharded_swaps(inputs, structure))
        self._verified.note_forward()
        with (
            self._measuring(inputs),
            self._on_copies(),
            self.in_force(self.global_state, binding.swaps),
            tallied() as counts,
        ):
            result = self.method(inputs, structure)
            outputs, output_structure = flatten(result, resolve)
        if [output.dim() for output in outputs] != list(map(len, self.output_orders)):
            raise RuntimeError("it returned other tensors than on the call that was analysed")
        if self._restore_labels(outputs):
            _, output_structure = flatten(result, resolve)
        self.counts = sum((Counter(edit.counts) for edit in self._edits.values()), counts)
        stored = (None, result[1]) if self.method.stores else None
        stores = partial(self.method.as_left_by, inputs, structure, stored)
        return DirectResult(self, binding, inputs, outputs, output_structure, stores)

    @contextmanager
    def in_force(self, global_state: GlobalState, swaps: list[Swap]) -> Iterator[None]:
        compiling = self._compiler.settings(self._verified) if self._compiler else nullcontext()
        with global_state.restored(), swapped(swaps), compiling, ExitStack() as stack:
            for context in self._around:
                stack.enter_context(context())
            try:
                for module, _, mixed in self._classes:
                    object.__setattr__(module, "__class__", mixed)
                yield
            finally:
                for module, original, _ in self._classes:
                    object.__setattr__(module, "__class__", original)

    def bind(self) -> Binding:
        substitutes = self._edited_weights()
        aliases = []
        for parameter in self.trainable:
            alias = substitutes[id(parameter)] = nn.Parameter(substitutes.get(id(parameter), parameter).detach())
            alias.__dict__ = vars(parameter)  # shared, so that an attribute which is set later is seen
            aliases.append(alias)
        return Binding(aliases, self.method.parameter_swaps(substitutes) + self._stand_ins)

    def differentiate(
        self, outputs: Sequence[Tensor], gradients: Sequence[Tensor], leaves: Sequence[Tensor], retain: bool = False
    ) -> list[Tensor | None]:
        """Not by ``grad``, which a reentrant checkpoint refuses."""
        try:
            torch.autograd.backward(outputs, gradients, retain_graph=retain)
            return [leaf.grad for leaf in leaves]
        finally:
            for leaf in leaves:
                leaf.grad = None

    @contextmanager
    def _measuring(self, inputs: Sequence[Tensor]) -> Iterator[None]:
        """Asking the allocator is slow, and a smaller call will not keep more."""
        if (size := sum(map(Tensor.numel, inputs))) <= self._largest_call and self._verified.is_sealed:
            yield
            return
        allocated, self._largest_call = allocated_bytes(self.device), size
        yield
        self.kept_bytes = max(self.kept_bytes, allocated_bytes(self.device) - allocated)

    def _on_copies(self) -> AbstractContextManager[None]:
        return _updating_copies(self._overwritten) if self._overwritten else nullcontext()

    def _restore_labels(self, outputs: Sequence[Tensor]) -> bool:
        """Compiled code can lose an attribute, such as a type checker's. One that it has set once is left to it."""
        self._labels = [(index, key, label) for index, key, label in self._labels if key not in vars(outputs[index])]
        for index, key, label in self._labels:
            vars(outputs[index])[key] = unflatten((), label)
        return bool(self._labels)

    def _edited_weights(self) -> dict[int, Tensor]:
        """By the id of the parameter that each stands in for."""
        weights: dict[int, Tensor] = {}
        editors: dict[int, str] = {}
        for rewrite, edit in self._edits.items():
            for parameter, weight in edit.weights() if edit.weights else ():
                if (key := id(parameter)) in weights:
                    names = {id(each): name for name, each in members.named_parameters(self.method.module)}
                    raise ConflictingEdits(f"{editors[key]} and {rewrite} both replace {names.get(key, 'a weight')}")
                weights[key], editors[key] = weight, rewrite
        return weights


class DirectResult:
    """A pass that launches its kernels itself."""

    stages: Sequence[Sequence[int]] = ()

    def __init__(
        self,
        program: Program,
        binding: Binding,
        inputs: list[Tensor],
        outputs: list[Tensor],
        structure: Structure,
        stores: Callable[[], AbstractContextManager[None]],
    ) -> None:
        self._program, self._binding, self._inputs, self._stores = program, binding, inputs, stores
        self._needs_edits = not program.ran_one_verified_graph
        self._unreached, self.idle_inputs = program.unreached, program.idle_inputs(outputs, inputs)
        self.outputs, self.structure = outputs, structure
        self.differentiable = tuple(output.requires_grad and program.global_state.grad_enabled for output in outputs)

    def take_outputs(self) -> list[Tensor]:
        orders = self._program.output_orders
        return [
            output.detach() if output.permute(order).is_contiguous() else copy_in_order(output, order)
            for output, order in zip(self.outputs, orders, strict=True)
        ]

    def can_differentiate(self, output_gradients: Gradients) -> bool:
        used = tuple(gradient is not None for gradient in output_gradients)
        return bool(self.outputs) and self._program.used_outputs in (None, used)

    def backward(self, output_gradients: Gradients) -> list[Tensor | None]:
        owners = [*self._inputs, *self._program.trainable]
        return list(map(_conformed, self.raw_backward(output_gradients), owners))

    def staged_backward(self, output_gradients: Gradients) -> Iterator[Gradients]:
        yield self.backward(output_gradients)

    @property
    def aliases(self) -> list[nn.Parameter]:
        return self._binding.aliases

    @property
    def runs_python_in_backward(self) -> bool:
        """Other than compiled code. Otherwise its autograd graph holds all that the backward pass reads."""
        return any(
            (isinstance(node, BackwardCFunction) and not is_compiled(node)) or has_packed_tensors(node)
            for node in autograd_nodes(self.outputs, ())
        )

    def dry_backward(self, used_outputs: Sequence[bool]) -> None:
        """For what it issues and loads. It runs on this thread, as a capture's does."""
        if any(used_outputs):
            pairs = zip(self.outputs, used_outputs, strict=True)
            with torch.autograd.set_multithreading_enabled(False):
                self.raw_backward([torch.zeros_like(output) if is_used else None for output, is_used in pairs])

    def raw_backward(self, output_gradients: Gradients, retain: bool = False) -> list[Tensor | None]:
        """Gradients in the dtype and layout of whatever stood in for each parameter.

        With ``retain``, saved tensors keep their memory for as long as the graph lives, but not their values.
        """
        pairs = [(out, given) for out, given in zip(self.outputs, output_gradients, strict=True) if given is not None]
        leaves, swaps = [*self._inputs, *self._binding.aliases], self._binding.swaps
        self.outputs, self._inputs, self._binding = [], [], Binding([], [])
        stores, self._stores = self._stores, nullcontext
        program, global_state = self._program, replace(self._program.global_state, autocast=None)
        # The edits hold here too, because activation checkpointing runs parts of the forward pass again.
        # What those parts store then is dropped, as it is by a replay.
        with (
            program.in_force(global_state, swaps) if self._needs_edits else global_state.restored(),
            stores(),
            retaining_once() if retain else nullcontext(),
        ):
            roots, gradients = [output for output, _ in pairs], [gradient for _, gradient in pairs]
            found = program.differentiate(roots, gradients, leaves, retain)
        return [None if index in self._unreached else gradient for index, gradient in enumerate(found)]


@contextmanager
def _updating_copies(slots: Sequence[tuple[dict[str, Tensor], str]]) -> Iterator[None]:
    """So that a later call cannot change what this one has kept for its backward pass."""
    buffers = {id(table[name]): table[name] for table, name in slots}
    copies = dict(zip(buffers, foreach_mul(list(buffers.values()), True), strict=True))
    with swapped([(table, name, copies[id(table[name])]) for table, name in slots]):
        yield
    foreach_copy_(list(buffers.values()), list(copies.values()))


def copy_in_order(tensor: Tensor, order: tuple[int, ...]) -> Tensor:
    """A copy in eager's layout, so that a ``view`` of it works as before."""
    if tensor.is_contiguous() and order == tuple(range(len(order))):
        return tensor.detach().clone(memory_format=torch.contiguous_format)
    copy = torch.empty_permuted(tensor.shape, order, dtype=tensor.dtype, device=tensor.device)
    return transpose.copy_(copy, tensor.detach())


def _conformed(gradient: Tensor | None, owner: Tensor) -> Tensor | None:
    if gradient is None or (gradient.dtype == owner.dtype and gradient.stride() == owner.stride()):
        return gradient
    if gradient.dtype == owner.dtype and gradient.is_contiguous() and owner.is_contiguous():
        return gradient.as_strided(owner.shape, owner.stride())  # DDP warns even about the strides of a 1x1 filter
    return transpose.copy_(torch.empty_like(owner), gradient)


@cache
def _mixed(cls: type, mixins: tuple[type, ...]) -> type:
    return type(cls.__name__, (*mixins, cls), {})
