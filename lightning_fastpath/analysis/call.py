"""Runs one real call in eager, and finds out whether it could be repeated, replaced and replayed."""

import cProfile
import os
import pickle
import random
import sys
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from operator import is_
from types import FrameType
from typing import Any

import torch
from torch import Tensor, nn

from lightning_fastpath._compat.autograd import gradient_hooks
from lightning_fastpath._compat.fsdp import Slot, is_fsdp_hook
from lightning_fastpath._compat.modules import HOOKS, MODULE_CALL
from lightning_fastpath._compat.tensors import storage_id
from lightning_fastpath.analysis.effects import DtypeReadProbe, OpEffects, OpProbe, note_hidden_work
from lightning_fastpath.core import members
from lightning_fastpath.core.global_state import GlobalState
from lightning_fastpath.core.pytree import OpaqueValue, Spec, constants, flatten, is_ordinary, plain_buffers
from lightning_fastpath.guards.builder import GuardBuilder, is_library
from lightning_fastpath.guards.guard import Guard

_TENSOR_HOOK = Tensor.register_hook.__code__
_ENVIRONMENT_READ = type(os.environ).__getitem__.__code__
_OUTSIDE_WORLD = frozenset({"time", "posix", "nt", "io", "_io", "datetime", "_socket"})


@dataclass(frozen=True)
class CallInputs:
    tensors: list[Tensor]
    spec: Spec
    global_state: GlobalState
    given: tuple[Any, Any, Any]  # what the tensors and the spec were taken from: (args, kwargs, lent weights)


@dataclass
class CallAnalysis:
    """What one call showed. With no obstacle, the call is a function of its tensors and of what ``guard`` covers."""

    guard: Guard
    unnamed: Guard  # containers that it did not use, but that another path through it might add to
    effects: OpEffects = field(default_factory=OpEffects)
    called: dict[int, int] = field(default_factory=dict)  # the ids of the modules that ran, with their outputs' sizes
    parameters: list[nn.Parameter] = field(default_factory=list)  # those that it read
    state: list[Tensor] = field(default_factory=list)  # tensors that it updates, such as running statistics
    held: list[Tensor] = field(default_factory=list)  # other tensors that it read, whose addresses a graph keeps
    output_orders: list[tuple[int, ...]] = field(default_factory=list)
    differentiable_outputs: tuple[bool, ...] = ()
    obstacle: str | None = None
    may_settle: bool = False  # the obstacle may be only a cache that is filled on first use
    graph_obstacle: str | None = None
    handles_generator: bool = False


def analyze_call(
    module: nn.Module, name: str, label: str, arguments: CallInputs, unsharded: Sequence[Slot]
) -> tuple[Any, CallAnalysis]:
    """Call the module's method once."""
    method, call = getattr(module, name), arguments.given
    guards = GuardBuilder(unsharded)
    analysis = CallAnalysis(guards.guard, guards.unnamed)
    buffers = []
    with analysis.effects.inspecting():
        buffers = [(each, each.clone()) for each in plain_buffers(module)]
        for root in (module, method, *constants(arguments.spec)):
            guards.add_root(root, label)
        guards.generators.add_reader(_global_random_state, "Python's or NumPy's random state")
    with ExitStack() as probes:
        probes.enter_context(arguments.global_state.restored())  # without autocast's cache, which would hide weights
        if arguments.global_state.autocast:
            probes.enter_context(DtypeReadProbe(analysis.effects))
        probes.enter_context(OpProbe(analysis.effects, arguments.global_state.device_type))
        probes.enter_context(_profiled(_CodeListener(guards, analysis)))
        result = method(*call[0], **call[1])

    with analysis.effects.inspecting():
        with suppress(OpaqueValue):
            note_hidden_work(analysis.effects, flatten(result)[0], arguments.tensors, buffers)
        analysis.obstacle = (
            _hooks(analysis, module, label)
            or analysis.effects.obstacle
            or guards.obstacle
            or _sort_tensors(analysis, module, arguments, guards, bool(unsharded))
            or _inspect_result(analysis, result, call, arguments)
            or analysis.obstacle
        )
        if analysis.obstacle is None and (changed := guards.guard.changed() or guards.generators.changed()):
            analysis.obstacle, analysis.may_settle = f"it changes {changed}", True
    analysis.obstacle = analysis.obstacle or analysis.effects.obstacle
    if analysis.handles_generator and analysis.effects.draws_random:
        analysis.graph_obstacle = "it seeds or rewinds the random state, as an activation checkpoint with dropout does"
    analysis.graph_obstacle = analysis.graph_obstacle or analysis.effects.graph_obstacle or guards.graph_obstacle
    analysis.effects.outside.clear()  # they include the batch
    analysis.effects.trainable.clear()
    return result, analysis


class _CodeListener:
    """A ``sys.setprofile`` function that tells the Reach about each function before it runs."""

    def __init__(self, guards: GuardBuilder, analysis: CallAnalysis) -> None:
        self._guards, self._analysis = guards, analysis

    def __call__(self, frame: FrameType, event: str, value: Any) -> None:
        if event == "call":
            code = frame.f_code
            if code is MODULE_CALL:
                with self._analysis.effects.inspecting():
                    self._guards.add_member(frame.f_locals["self"])
            elif code is _ENVIRONMENT_READ and isinstance(name := frame.f_locals["key"], str):
                self._guards.add_environment_variable(name)
            elif frame.f_globals.get("__name__") in ("torch.random", "torch.cuda.random"):
                self._analysis.handles_generator = True
            elif code is _TENSOR_HOOK:
                self._analysis.obstacle, self._analysis.may_settle = "it registers a hook on a tensor", False
            elif not is_library(frame.f_globals.get("__name__")):
                with self._analysis.effects.inspecting():
                    self._guards.add_code(code, frame.f_globals)
        elif event == "return" and frame.f_code is MODULE_CALL:
            self._analysis.called[id(frame.f_locals["self"])] = value.numel() if type(value) is Tensor else 0
        elif event == "c_call" and self._analysis.obstacle is None:
            caller, home, effects = frame.f_globals.get("__name__"), _home_of(value), self._analysis.effects
            effects.constants.note_native_call(value.__name__, home)
            if value.__name__ in ("tolist", "numpy") and not is_library(caller):
                effects.reads_values = effects.reads_data = True
            if (caller == "logging" or not is_library(caller)) and (value is print or home in _OUTSIDE_WORLD):
                self._analysis.obstacle, self._analysis.may_settle = f"it calls {value.__qualname__}", True


def _home_of(function: Any) -> str | None:
    owner = getattr(function, "__self__", None)
    owner_type = owner if isinstance(owner, type) else type(owner)
    return getattr(function, "__module__", None) or getattr(owner_type, "__module__", None)


@contextmanager
def _profiled(listener: _CodeListener) -> Iterator[None]:
    previous = sys.getprofile()
    sys.setprofile(listener)
    try:
        yield
    finally:
        if isinstance(previous, cProfile.Profile):
            previous.enable()
        else:
            sys.setprofile(previous if callable(previous) else None)


def _global_random_state() -> bytes:
    numpy = sys.modules.get("numpy")
    return pickle.dumps((random.getstate(), numpy and numpy.random.get_state(legacy=False)))


def _hooks(analysis: CallAnalysis, module: nn.Module, label: str) -> str | None:
    for path, member in module.named_modules(prefix=label):
        if id(member) in analysis.called and any(getattr(member, name) for name in HOOKS):
            analysis.may_settle = False
            return f"{path} has hooks"
    return None


def _sort_tensors(
    analysis: CallAnalysis, module: nn.Module, arguments: CallInputs, guards: GuardBuilder, sharded: bool
) -> str | None:
    """Sort the outside tensors into inputs, parameters, state and the rest. Returns an obstacle."""
    effects = analysis.effects
    inputs = set(map(storage_id, arguments.tensors))
    own = {
        id(parameter): parameter for parameter in members.parameters(module) if is_ordinary(parameter) and not sharded
    }
    analysis.parameters = [parameter for parameter in own.values() if storage_id(parameter) in effects.outside]
    parameters = set(map(storage_id, analysis.parameters))
    for tensor in filter(is_ordinary, (*analysis.parameters, *module.buffers())):
        if storage_id(tensor) in effects.outside:
            guards.add_member(tensor)
    if inputs & effects.written.keys():
        return "it writes to one of its arguments"
    if parameters & effects.written.keys():
        return "it writes to one of its parameters"
    for parameter in analysis.parameters:
        if id(parameter) in guards.loose_parameters:
            return f"it holds a parameter a second time, in {guards.loose_parameters[id(parameter)]}"
    for storage, label in guards.derived_tensors.items():
        if storage in effects.outside and storage in inputs | parameters:
            return f"it reads {label}, which autograd has derived from a weight or argument outside the call"
    known = {*own, *map(id, arguments.tensors)}
    if effects.trainable.keys() - known or any(
        tensor.requires_grad for storage, tensor in effects.outside.items() if storage not in inputs | parameters
    ):
        return "it uses a trainable tensor that is neither its parameter nor its argument"
    analysis.state = [tensor.data for tensors in effects.written.values() for tensor in tensors]
    analysis.held = [tensor for storage, tensor in effects.outside.items() if storage not in inputs | parameters]
    if not guards.storages.issuperset(map(storage_id, analysis.held)):
        analysis.graph_obstacle = "it reads a tensor by a route that cannot be guarded"
    if sharded:
        analysis.graph_obstacle = "it would keep a whole copy of the weights that FSDP has sharded"
    if any(tensor.device.type != arguments.global_state.device_type for tensor in effects.outside.values()):
        analysis.graph_obstacle = "it reads a tensor on another device"
    return None


def _inspect_result(analysis: CallAnalysis, result: Any, call: Any, arguments: CallInputs) -> str | None:
    try:
        outputs, _ = flatten(result)
        tensors, spec = flatten(call)
    except OpaqueValue as opaque:
        return f"it returns {opaque}"
    if spec != arguments.spec or not all(map(is_, tensors, arguments.tensors)):
        return "it changes one of its arguments"
    if not outputs:
        return "it returns no tensor"
    if any(tensor.device.type != arguments.global_state.device_type for tensor in (*outputs, *tensors)):
        analysis.graph_obstacle = "it takes or returns a tensor on another device"
    analysis.output_orders = [output.dim_order() for output in outputs]
    analysis.differentiable_outputs = tuple(output.requires_grad for output in outputs)
    made = [output for output in outputs if output.grad_fn is not None and not any(output is t for t in tensors)]
    for output in made:
        _observe_backward(analysis, output, alone=len(made) == 1)
    return None


def _observe_backward(analysis: CallAnalysis, output: Tensor, alone: bool) -> None:
    """Raise an obstacle after the fact if the step does more with ``output`` than one plain backward pass."""
    passes = 0

    def on_gradient(_: Tensor) -> None:
        nonlocal passes
        passes += 1
        if torch.is_grad_enabled():
            analysis.obstacle = "the step differentiates it twice, as a gradient penalty does"
        elif passes > 1:
            analysis.obstacle = "the step runs several backward passes through it"
        elif not alone and sum(not is_fsdp_hook(hook) for hook in hooks.values()) > 1:
            analysis.obstacle = "the step hooks an output that the others may depend on"

    output.register_hook(on_gradient)
    hooks = gradient_hooks(output)
