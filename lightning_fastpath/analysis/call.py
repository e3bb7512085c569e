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
from lightning_fastpath.core.method import Method
from lightning_fastpath.core.pytree import OpaqueValue, Structure, constants, flatten, is_ordinary, plain_buffers
from lightning_fastpath.core.reasons import Code, Reason
from lightning_fastpath.guards.builder import GuardBuilder, is_library
from lightning_fastpath.guards.guard import Guard

_TENSOR_HOOK = Tensor.register_hook.__code__
_ENVIRONMENT_READ = type(os.environ).__getitem__.__code__
_OUTSIDE_WORLD = frozenset({"time", "posix", "nt", "io", "_io", "datetime", "_socket"})


@dataclass(frozen=True)
class CallInputs:
    tensors: list[Tensor]
    structure: Structure
    global_state: GlobalState
    given: tuple[Any, Any, Any]  # before flattening: (args, kwargs, unsharded parameters)

    @classmethod
    def of(cls, args: Any, kwargs: Any, device_type: str, unsharded: Sequence[Slot] = ()) -> "CallInputs":
        """Raises OpaqueValue if an argument may hide tensors or state."""
        given = (args, kwargs, [holder[name] for holder, name in unsharded])
        return cls(*flatten(given), GlobalState.current(device_type), given)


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
    output_orders: list[tuple[int, ...]] = field(default_factory=list)
    differentiable_outputs: tuple[bool, ...] = ()
    obstacle: Reason | None = None
    graph_obstacle: Reason | None = None
    backward_obstacle: Reason | None = None  # it shows only once the step has differentiated the call
    handles_generator: bool = False


def analyze_call(method: Method, label: str, inputs: CallInputs, strict: bool = False) -> tuple[Any, CallAnalysis]:
    """Make the call once. ``label`` is the module's path, and ``strict`` keeps a probe's exception to raise from."""
    module, function, call = method.module, getattr(method.module, method.name), inputs.given
    guards = GuardBuilder(method.unsharded)
    analysis = CallAnalysis(guards.guard, guards.unnamed, OpEffects(strict))
    buffers = []
    with analysis.effects.inspecting():
        buffers = [(each, each.clone()) for each in plain_buffers(module)]
        for root in (module, function, *constants(inputs.structure)):
            guards.add_root(root, label)
        guards.generators.add_reader(_global_random_state, "Python's or NumPy's random state")
    with ExitStack() as probes:
        probes.enter_context(inputs.global_state.restored())  # without autocast's cache, which would hide weights
        if inputs.global_state.autocast:
            probes.enter_context(DtypeReadProbe(analysis.effects))
        probes.enter_context(OpProbe(analysis.effects, inputs.global_state.device_type))
        probes.enter_context(_profiled(_CodeListener(guards, analysis)))
        result = function(*call[0], **call[1])

    with analysis.effects.inspecting():
        with suppress(OpaqueValue):  # it becomes the obstacle below
            note_hidden_work(analysis.effects, flatten(result)[0], inputs.tensors, buffers)
        analysis.obstacle = (
            _hooks(analysis, module, label)
            or analysis.effects.obstacle
            or guards.obstacle
            or _sort_tensors(analysis, module, inputs, guards, bool(method.unsharded))
            or _inspect_result(analysis, result, call, inputs)
            or analysis.obstacle
        )
        if analysis.obstacle is None and (changed := guards.guard.changed() or guards.generators.changed()):
            analysis.obstacle = Code.CHANGES_STATE(changed)
    analysis.obstacle = analysis.obstacle or analysis.effects.obstacle
    if analysis.handles_generator and analysis.effects.draws_random:
        analysis.graph_obstacle = Code.RESEEDS()
    analysis.graph_obstacle = analysis.graph_obstacle or analysis.effects.graph_obstacle or guards.graph_obstacle
    analysis.effects.release_tensors()
    return result, analysis


class _CodeListener:
    """A ``sys.setprofile`` function that tells the guard builder about each function before it runs."""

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
                self._analysis.obstacle = Code.TENSOR_HOOK()
            elif not is_library(frame.f_globals.get("__name__")):
                with self._analysis.effects.inspecting():
                    self._guards.add_code(code, frame.f_globals)
        elif event == "return" and frame.f_code is MODULE_CALL:
            self._analysis.called[id(frame.f_locals["self"])] = value.numel() if type(value) is Tensor else 0
        elif event == "c_call" and self._analysis.obstacle is None:
            caller, home, effects = frame.f_globals.get("__name__"), _home_of(value), self._analysis.effects
            effects.constants.note_native_call(value.__name__, home)
            if value.__name__ in ("tolist", "numpy") and not is_library(caller):
                effects.note_data_read()
            if (caller == "logging" or not is_library(caller)) and (value is print or home in _OUTSIDE_WORLD):
                self._analysis.obstacle = Code.CALLS_OUTSIDE(value.__qualname__)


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


def _hooks(analysis: CallAnalysis, module: nn.Module, label: str) -> Reason | None:
    for path, member in module.named_modules(prefix=label):
        if id(member) in analysis.called and any(getattr(member, name) for name in HOOKS):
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
    if any(tensor.device.type != inputs.global_state.device_type for tensor in effects.outside.values()):
        analysis.graph_obstacle = Code.READS_OTHER_DEVICE()
    return None


def _inspect_result(analysis: CallAnalysis, result: Any, call: Any, inputs: CallInputs) -> Reason | None:
    try:
        outputs, _ = flatten(result)
        tensors, structure = flatten(call)
    except OpaqueValue as opaque:
        return Code.OPAQUE_RESULT(str(opaque))
    if structure != inputs.structure or not all(map(is_, tensors, inputs.tensors)):
        return Code.CHANGES_ARGUMENT()
    if not outputs:
        return Code.NO_TENSOR_RESULT()
    if any(tensor.device.type != inputs.global_state.device_type for tensor in (*outputs, *tensors)):
        analysis.graph_obstacle = Code.PASSES_OTHER_DEVICE()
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
            analysis.backward_obstacle = Code.DOUBLE_BACKWARD()
        elif passes > 1:
            analysis.backward_obstacle = Code.REPEATED_BACKWARD()
        elif not alone and sum(not is_fsdp_hook(hook) for hook in hooks.values()) > 1:
            analysis.backward_obstacle = Code.OUTPUT_HOOK()

    output.register_hook(on_gradient)
    hooks = gradient_hooks(output)
