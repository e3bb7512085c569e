"""Runs one real call in eager, and finds out whether it could be repeated, replaced and replayed."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from functools import partial
from operator import is_
from typing import Any

import torch
from torch import Tensor, nn

from lightning_fastpath._compat.fsdp import Slot
from lightning_fastpath._compat.modules import BACKWARD_HOOKS
from lightning_fastpath._compat.tensors import is_view, storage_id
from lightning_fastpath.analysis import host
from lightning_fastpath.analysis.backward import BackwardAnalysis
from lightning_fastpath.analysis.effects import DtypeReadProbe, OpEffects, OpProbe, autograd_nodes, note_hidden_work
from lightning_fastpath.analysis.listener import CodeListener
from lightning_fastpath.analysis.locations import assigning_line
from lightning_fastpath.analysis.outputs import Alias, find_aliases, find_ancestors, find_idle_inputs
from lightning_fastpath.analysis.touches import TouchProbe
from lightning_fastpath.core import members
from lightning_fastpath.core.arguments import Arguments, are_distinct
from lightning_fastpath.core.calls import Profile
from lightning_fastpath.core.frames import with_deep_stack
from lightning_fastpath.core.global_state import GlobalState
from lightning_fastpath.core.method import Method
from lightning_fastpath.core.pytree import (
    OpaqueValue,
    Structure,
    constants,
    flatten,
    is_ordinary,
    labels_of,
    objects_in,
    plain_buffers,
)
from lightning_fastpath.core.reasons import Code, Reason
from lightning_fastpath.core.stores import History, Store
from lightning_fastpath.guards import volatile
from lightning_fastpath.guards.builder import GuardBuilder
from lightning_fastpath.guards.caches import CachedResult
from lightning_fastpath.guards.guard import Guard
from lightning_fastpath.guards.stores import Proposal, is_only_appended_to, propose_stores

_MAX_HOST_BYTES = 16 << 20  # each replay compares them


@dataclass(frozen=True)
class CallInputs:
    tensors: list[Tensor]
    structure: Structure
    global_state: GlobalState
    device: torch.device  # the model's
    given: tuple[Any, ...]  # before flattening: (args, kwargs, unsharded parameters, *states of the stores)

    @classmethod
    def of(
        cls, args: Any, kwargs: Any, device: torch.device, unsharded: Sequence[Slot] = (), stores: Sequence[Store] = ()
    ) -> "CallInputs":
        """Raises OpaqueValue if an argument may hide tensors or state."""
        given = (args, kwargs, [holder[name] for holder, name in unsharded], *map(Store.state, stores))
        return cls(*flatten(given), GlobalState.current(device.type), device, given)


@dataclass
class CallAnalysis:
    """What one call showed. With no obstacle, the call is a function of its tensors and of what ``guard`` covers."""

    guard: Guard
    unnamed: Guard  # containers that it did not use, but that another path through it might add to
    effects: OpEffects
    called: dict[int, int] = field(default_factory=dict)  # the ids of the modules that ran, with their outputs' sizes
    parameters: list[nn.Parameter] = field(default_factory=list)  # those that it read
    state: list[Tensor] = field(default_factory=list)  # tensors that it updates, such as running statistics
    held: list[Tensor] = field(default_factory=list)  # other tensors that it read, whose addresses a graph keeps
    cached: list[CachedResult] = field(default_factory=list)  # that it read from a `functools` cache
    output_orders: list[tuple[int, ...]] = field(default_factory=list)
    output_labels: list[dict[str, Structure]] = field(default_factory=list)
    differentiable_outputs: tuple[bool, ...] = ()
    obstacle: Reason | None = None
    graph_obstacle: Reason | None = None
    aliases: dict[int, Alias] = field(default_factory=dict)  # the outputs that are views, by their index
    ancestors: dict[int, list[int]] = field(default_factory=dict)  # the outputs that each output derives from
    idle_inputs: frozenset[int] = frozenset()  # they need a gradient, but no output depends on them
    storages: frozenset[int] = frozenset()  # of the tensors that `guard` covers
    unfollowed: str | None = None  # something that it used, and that no guard can look into
    backward: BackwardAnalysis = field(default_factory=BackwardAnalysis)
    profile: Profile = field(default_factory=Profile)
    proposal: Proposal | None = None  # stores that would lift the obstacle
    read_stores: list[Store] = field(default_factory=list)  # whose tensors should have been inputs

    @property
    def has_blind_spot(self) -> bool:
        return bool(self.unfollowed or self.backward.unfollowed)

    def holds(self) -> bool:
        """Whether all that the call and its backward pass read is as it was."""
        backward = self.backward.guard
        return self.guard.holds() and (backward is None or backward.holds()) and self.caches_hold()

    def caches_hold(self) -> bool:
        return all(map(CachedResult.is_kept, self.cached))

    @property
    def fills_cache(self) -> bool:
        return self.graph_obstacle == Code.FILLS_CACHE()


@with_deep_stack
def analyze_call(method: Method, label: str, inputs: CallInputs, strict: bool = False) -> tuple[Any, CallAnalysis]:
    """Make the call once. Its result is for ``Method.deliver``.

    ``label`` is the module's path, and ``strict`` keeps a probe's exception to raise from.
    """
    module, function, call = method.module, getattr(method.module, method.name), inputs.given
    guards, contents, touched = (
        GuardBuilder(method.unsharded, method.stores, method.volatile),
        method.contents(),
        TouchProbe(),
    )
    on_host = [host.is_on_host(tensor, inputs.device.type) for tensor in inputs.tensors]
    analysis = CallAnalysis(guards.guard, guards.unnamed, OpEffects(strict))
    arguments = Arguments(call[0], call[1])
    buffers, tracked = [], [tensor.requires_grad for tensor in inputs.tensors]
    with analysis.effects.inspecting():
        buffers = [(each, each.clone()) for each in plain_buffers(module)]
        for root in (module, function, *constants(inputs.structure)):
            guards.add_root(root, label)
    listener, outputs, nodes = CodeListener(guards, analysis.effects), [], set()
    with ExitStack() as probes:
        probes.enter_context(inputs.global_state.restored())  # without autocast's cache, which would hide weights
        if inputs.global_state.autocast:
            probes.enter_context(DtypeReadProbe(analysis.effects))
        if method.stores or any(on_host):
            probes.enter_context(touched)
        probes.enter_context(volatile.watching(method.volatile, guards.add_volatile))
        probes.enter_context(OpProbe(analysis.effects, inputs.global_state.device_type))
        probes.enter_context(listener.listening())
        try:
            result = method.run(call[0], call[1], contents, changes := list[Any]())
        except BaseException:
            for store, change in zip(method.stores, changes, strict=False):  # a hook may store, and then stop the call
                store.apply(change)
            raise

    analysis.called = listener.called
    with analysis.effects.inspecting():
        with suppress(OpaqueValue):  # it becomes the obstacle below
            outputs = flatten(method.recorded(result, arguments))[0]
            nodes = autograd_nodes(outputs, inputs.tensors)
            note_hidden_work(analysis.effects, nodes, buffers)
        touched.ids.update(map(id, outputs))
        analysis.effects.host.inputs = [
            index for index, each in enumerate(inputs.tensors) if on_host[index] and id(each) in touched.ids
        ]
        analysis.obstacle = (
            _hooks(analysis, module, label)
            or analysis.effects.obstacle
            or guards.obstacle
            or _read_stores(analysis, method.stores, contents, touched.ids)
            or _misused_store(method.stores, changes, guards)
            or _changed_state(analysis, guards)
            or _sort_tensors(analysis, module, inputs, guards, bool(method.unsharded))
            or _changed_arguments(analysis, method, arguments, inputs, guards)
            or _inspect_result(analysis, partial(method.recorded, result, arguments), inputs)
            or _new_leaf(outputs, inputs.tensors, tracked)
            or _other_device(analysis.effects, inputs.device)
            or listener.obstacle
        )
        if analysis.obstacle is None:
            analysis.storages, analysis.unfollowed = frozenset(guards.storages), guards.unfollowed
            _relate_outputs(analysis, outputs, inputs.tensors, guards.guard.tensors)
            analysis.backward.observe_functions(nodes, module, guards, set(analysis.effects.written))
    analysis.obstacle = analysis.obstacle or analysis.effects.obstacle
    effects = analysis.effects
    if listener.handles_generator and effects.draws_random:
        effects.host.is_present = effects.host.rewinds_random = True
        analysis.graph_obstacle = Code.RESEEDS() if listener.seeds else analysis.graph_obstacle
    analysis.graph_obstacle = analysis.graph_obstacle or effects.graph_obstacle or guards.graph_obstacle
    analysis.profile = effects.work.profile()
    effects.release_tensors()
    guards.close()
    return result, analysis


def _changed_state(analysis: CallAnalysis, guards: GuardBuilder) -> Reason | None:
    if changed := guards.guard.changed():
        was_read = analysis.effects.outside.__contains__
        visited = guards.containers.values()
        analysis.proposal = propose_stores(guards.guard, visited, guards.codes, lambda each: was_read(storage_id(each)))
    changed = changed or guards.untouched.changed()
    return Code.CHANGES_STATE(changed).at(assigning_line(changed, guards.codes)) if changed else None


def _read_stores(
    analysis: CallAnalysis, stores: Sequence[Store], contents: Sequence[Any], ids: set[int]
) -> Reason | None:
    for store, content in zip(stores, contents, strict=True):
        tensors = flatten(content)[0]
        if store.is_read and any(each.requires_grad for each in tensors):  # an edge to it may lead into a freed graph
            return Code.DERIVED_TENSOR(store.label)
        if not store.is_read and not ids.isdisjoint(map(id, tensors)):
            analysis.read_stores.append(store)
    return Code.CHANGES_STATE(analysis.read_stores[0].label) if analysis.read_stores else None


def _misused_store(stores: Sequence[Store], changes: Sequence[Any], guards: GuardBuilder) -> Reason | None:
    for store, change in zip(stores, changes, strict=True):
        try:
            flatten(change)
        except OpaqueValue:
            return Code.CHANGES_STATE(store.label)
        is_read = isinstance(store, History) and not is_only_appended_to(
            store, guards.filled.get(id(store.find()), ()), guards.codes
        )
        if is_read or any(map(guards.has_visited, objects_in(change))):  # a replay would store a copy of such a one
            return Code.CHANGES_STATE(store.label)
    return None


def _new_leaf(outputs: list[Tensor], inputs: list[Tensor], tracked: list[bool]) -> Reason | None:
    """The step could differentiate by it. ``tracked`` are the inputs' ``requires_grad`` before the call."""
    if tracked != [tensor.requires_grad for tensor in inputs]:
        return Code.CHANGES_ARGUMENT()
    leaves = [
        each for each in outputs if each.requires_grad and each.is_leaf and type(each) is Tensor and not is_view(each)
    ]
    return Code.RETURNS_LEAF() if set(map(id, leaves)) - set(map(id, inputs)) else None


def _other_device(effects: OpEffects, device: torch.device) -> Reason | None:
    """Its kernels would run outside a capture, and its random state is not put back."""
    others = sorted(str(each) for each in effects.devices if each.type != "cpu" and each != device)
    return Code.OTHER_DEVICE(others[0], device) if others else None


def _hooks(analysis: CallAnalysis, module: nn.Module, label: str) -> Reason | None:
    for path, member in module.named_modules(prefix=label):
        if id(member) in analysis.called and any(getattr(member, name) for name in BACKWARD_HOOKS):
            return Code.MODULE_HOOKS(path)
    return None


def _sort_tensors(
    analysis: CallAnalysis, module: nn.Module, inputs: CallInputs, guards: GuardBuilder, sharded: bool
) -> Reason | None:
    """Sort the outside tensors into inputs, parameters, state and the rest. Returns an obstacle."""
    effects = analysis.effects
    given = set(map(storage_id, inputs.tensors))
    own = {
        id(parameter): parameter for parameter in members.parameters(module) if is_ordinary(parameter) and not sharded
    }
    analysis.parameters = [parameter for parameter in own.values() if storage_id(parameter) in effects.outside]
    parameters = set(map(storage_id, analysis.parameters))
    for tensor in filter(is_ordinary, (*analysis.parameters, *module.buffers())):
        if storage_id(tensor) in effects.outside:
            guards.add_member(tensor)
    _guard_cached_tensors(analysis, guards)
    if given & effects.written.keys():
        return Code.WRITES_ARGUMENT()
    if parameters & effects.written.keys():
        return Code.WRITES_PARAMETER()
    for parameter in analysis.parameters:
        if id(parameter) in guards.loose_parameters:
            return Code.LOOSE_PARAMETER(guards.loose_parameters[id(parameter)])
    for storage, label in guards.derived_tensors.items():
        if storage in effects.outside and storage in given | parameters:
            return Code.DERIVED_TENSOR(label)
    known = {*own, *map(id, inputs.tensors)}
    if effects.trainable.keys() - known or any(
        tensor.requires_grad for storage, tensor in effects.outside.items() if storage not in given | parameters
    ):
        return Code.FOREIGN_PARAMETER()
    analysis.state = [tensor.data for tensors in effects.written.values() for tensor in tensors]
    analysis.held = [tensor for storage, tensor in effects.outside.items() if storage not in given | parameters]
    if not guards.storages.issuperset(map(storage_id, analysis.held)):
        analysis.graph_obstacle = Code.UNGUARDED_TENSOR()
    if sharded:
        analysis.graph_obstacle = Code.SHARDED()
    _note_host_tensors(analysis, inputs, given)
    return None


def _guard_cached_tensors(analysis: CallAnalysis, guards: GuardBuilder) -> None:
    """A graph keeps their addresses, so it holds only while the cache does."""
    for cache in list(guards.caches):
        for result in cache.earlier:
            if not result.storages.isdisjoint(analysis.effects.outside):
                analysis.cached.append(result)
                guards.add_root(result.value, "a cached result")
        if cache.has_gained_tensors(guards.storages):
            analysis.graph_obstacle = Code.FILLS_CACHE()


def _note_host_tensors(analysis: CallAnalysis, inputs: CallInputs, given: set[int]) -> None:
    """A kernel is given their values, not their addresses."""
    effects = analysis.effects
    on_host = {key: each for key, each in effects.outside.items() if host.is_on_host(each, inputs.device.type)}
    if on_host.keys() & effects.written.keys() or any(tensor.requires_grad for tensor in on_host.values()):
        analysis.graph_obstacle = Code.HOST_STATE()
        return
    if any(each.untyped_storage().nbytes() > _MAX_HOST_BYTES for each in on_host.values()):
        analysis.graph_obstacle = Code.LARGE_CONTAINER("a tensor on the host")
        return
    own = {key: each.detach() for key, each in on_host.items() if key not in given}
    effects.host.tensors = [each.new_empty(0).set_(each.untyped_storage()) for each in own.values()]
    for tensor in (*effects.host.tensors, *(inputs.tensors[index] for index in effects.host.inputs)):
        effects.note_data_read(host.digest(tensor))


def _changed_arguments(
    analysis: CallAnalysis, method: Method, arguments: Arguments, inputs: CallInputs, guards: GuardBuilder
) -> Reason | None:
    if _are_as_given(inputs, method.stores):
        return None
    # What the call also reaches by a name would not follow the changes to a copy.
    is_state = any(guards.has_visited(each) or id(each) in guards.filled for each in arguments.changed())
    with arguments.undone():
        can_replay = not is_state and _are_as_given(inputs, method.stores) and are_distinct(*inputs.given[:2])
    if can_replay and not method.changes_arguments:
        analysis.proposal = Proposal((), inputs.structure, changes_arguments=True)
    return None if can_replay and method.changes_arguments else Code.CHANGES_ARGUMENT()


def _are_as_given(inputs: CallInputs, stores: Sequence[Store]) -> bool:
    try:
        tensors, structure = flatten((*inputs.given[:3], *map(Store.state, stores)))
    except OpaqueValue:
        return False
    return structure == inputs.structure and all(map(is_, tensors, inputs.tensors))


def _inspect_result(analysis: CallAnalysis, result: Callable[[], Any], inputs: CallInputs) -> Reason | None:
    try:
        outputs, _ = flatten(result())
    except OpaqueValue as opaque:
        return Code.OPAQUE_RESULT(str(opaque))
    if not outputs:
        return Code.NO_TENSOR_RESULT()
    if any(each.requires_grad and host.is_on_host(each, inputs.device.type) for each in (*outputs, *inputs.tensors)):
        analysis.graph_obstacle = Code.HOST_STATE()
    analysis.output_orders = [output.dim_order() for output in outputs]
    analysis.output_labels = list(map(labels_of, outputs))
    analysis.differentiable_outputs = tuple(output.requires_grad for output in outputs)
    return None


def _relate_outputs(analysis: CallAnalysis, outputs: list[Tensor], inputs: list[Tensor], kept: list[Tensor]) -> None:
    analysis.aliases = find_aliases(outputs, inputs, kept)
    analysis.ancestors, analysis.idle_inputs = find_ancestors(outputs, inputs), find_idle_inputs(outputs, inputs)
    with_descendants = {id(outputs[index]) for indices in analysis.ancestors.values() for index in indices}
    analysis.backward.observe_outputs([outputs[index] for index in analysis.ancestors], with_descendants)
