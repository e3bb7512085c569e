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
from torch.nn.modules import module as torch_module

from lightning_fastpath._compat.fsdp import Slot
from lightning_fastpath.analysis.effects import DtypeReadProbe, Footprint, OpProbe, note_hidden_work
from lightning_fastpath.core import members
from lightning_fastpath.core.observer import storage_id
from lightning_fastpath.core.precision import Ambient
from lightning_fastpath.core.pytree import OpaqueValue, Spec, constants, flatten, is_ordinary, plain_buffers
from lightning_fastpath.guards.builder import HOOKS, Reach, is_library
from lightning_fastpath.guards.guard import Guard

_MODULE_CALL = nn.Module._call_impl.__code__
_TENSOR_HOOK = Tensor.register_hook.__code__
_ENVIRONMENT_READ = type(os.environ).__getitem__.__code__
_OUTSIDE_WORLD = frozenset({"time", "posix", "nt", "io", "_io", "datetime", "_socket"})


@dataclass(frozen=True)
class Arguments:
    tensors: list[Tensor]
    spec: Spec
    ambient: Ambient
    given: tuple[Any, Any, Any]  # what the tensors and the spec were taken from: (args, kwargs, lent weights)


@dataclass
class Findings:
    """What one call showed. With no obstacle, the call is a function of its tensors and of what ``guard`` covers."""

    guard: Guard
    unnamed: Guard  # containers that it did not use, but that another path through it might add to
    footprint: Footprint = field(default_factory=Footprint)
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


def watch(module: nn.Module, name: str, label: str, arguments: Arguments, lent: Sequence[Slot]) -> tuple[Any, Findings]:
    """Call the module's method once."""
    method, call = getattr(module, name), arguments.given
    reach = Reach(lent)
    findings = Findings(reach.guard, reach.unnamed)
    buffers = []
    with findings.footprint.inspecting():
        buffers = [(each, each.clone()) for each in plain_buffers(module)]
        for root in (module, method, *constants(arguments.spec)):
            reach.add_root(root, label)
        reach.generators.add_reader(_global_random_state, "Python's or NumPy's random state")
    with ExitStack() as probes:
        probes.enter_context(arguments.ambient.restored())  # without autocast's cache, which would hide weights
        if arguments.ambient.autocast:
            probes.enter_context(DtypeReadProbe(findings.footprint))
        probes.enter_context(OpProbe(findings.footprint, arguments.ambient.device_type))
        probes.enter_context(_profiled(_CodeListener(reach, findings)))
        result = method(*call[0], **call[1])

    with findings.footprint.inspecting():
        with suppress(OpaqueValue):
            note_hidden_work(findings.footprint, flatten(result)[0], arguments.tensors, buffers)
        findings.obstacle = (
            _hooks(findings, module, label)
            or findings.footprint.obstacle
            or reach.obstacle
            or _sort_tensors(findings, module, arguments, reach, bool(lent))
            or _inspect_result(findings, result, call, arguments)
            or findings.obstacle
        )
        if findings.obstacle is None and (changed := reach.guard.changed() or reach.generators.changed()):
            findings.obstacle, findings.may_settle = f"it changes {changed}", True
    findings.obstacle = findings.obstacle or findings.footprint.obstacle
    if findings.handles_generator and findings.footprint.draws_random:
        findings.graph_obstacle = "it seeds or rewinds the random state, as an activation checkpoint with dropout does"
    findings.graph_obstacle = findings.graph_obstacle or findings.footprint.graph_obstacle or reach.graph_obstacle
    findings.footprint.outside.clear()  # they include the batch
    findings.footprint.trainable.clear()
    return result, findings


class _CodeListener:
    """A ``sys.setprofile`` function that tells the Reach about each function before it runs."""

    def __init__(self, reach: Reach, findings: Findings) -> None:
        self._reach, self._findings = reach, findings

    def __call__(self, frame: FrameType, event: str, value: Any) -> None:
        if event == "call":
            code = frame.f_code
            if code is _MODULE_CALL:
                with self._findings.footprint.inspecting():
                    self._reach.add_member(frame.f_locals["self"])
            elif code is _ENVIRONMENT_READ and isinstance(name := frame.f_locals["key"], str):
                self._reach.add_environment_variable(name)
            elif frame.f_globals.get("__name__") in ("torch.random", "torch.cuda.random"):
                self._findings.handles_generator = True
            elif code is _TENSOR_HOOK:
                self._findings.obstacle, self._findings.may_settle = "it registers a hook on a tensor", False
            elif not is_library(frame.f_globals.get("__name__")):
                with self._findings.footprint.inspecting():
                    self._reach.add_code(code, frame.f_globals)
        elif event == "return" and frame.f_code is _MODULE_CALL:
            self._findings.called[id(frame.f_locals["self"])] = value.numel() if type(value) is Tensor else 0
        elif event == "c_call" and self._findings.obstacle is None:
            caller, home, footprint = frame.f_globals.get("__name__"), _home_of(value), self._findings.footprint
            footprint.constants.note_native_call(value.__name__, home)
            if value.__name__ in ("tolist", "numpy") and not is_library(caller):
                footprint.reads_values = footprint.reads_data = True
            if (caller == "logging" or not is_library(caller)) and (value is print or home in _OUTSIDE_WORLD):
                self._findings.obstacle, self._findings.may_settle = f"it calls {value.__qualname__}", True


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


def has_global_hooks() -> bool:
    return any(getattr(torch_module, f"_global{name}") for name in HOOKS)


def _hooks(findings: Findings, module: nn.Module, label: str) -> str | None:
    for path, member in module.named_modules(prefix=label):
        if id(member) in findings.called and any(getattr(member, name) for name in HOOKS):
            findings.may_settle = False
            return f"{path} has hooks"
    return None


def _sort_tensors(
    findings: Findings, module: nn.Module, arguments: Arguments, reach: Reach, sharded: bool
) -> str | None:
    """Sort the outside tensors into inputs, parameters, state and the rest. Returns an obstacle."""
    footprint = findings.footprint
    inputs = set(map(storage_id, arguments.tensors))
    own = {
        id(parameter): parameter for parameter in members.parameters(module) if is_ordinary(parameter) and not sharded
    }
    findings.parameters = [parameter for parameter in own.values() if storage_id(parameter) in footprint.outside]
    parameters = set(map(storage_id, findings.parameters))
    for tensor in filter(is_ordinary, (*findings.parameters, *module.buffers())):
        if storage_id(tensor) in footprint.outside:
            reach.add_member(tensor)
    if inputs & footprint.written.keys():
        return "it writes to one of its arguments"
    if parameters & footprint.written.keys():
        return "it writes to one of its parameters"
    for parameter in findings.parameters:
        if id(parameter) in reach.loose_parameters:
            return f"it holds a parameter a second time, in {reach.loose_parameters[id(parameter)]}"
    for storage, label in reach.derived_tensors.items():
        if storage in footprint.outside and storage in inputs | parameters:
            return f"it reads {label}, which autograd has derived from a weight or argument outside the call"
    known = {*own, *map(id, arguments.tensors)}
    if footprint.trainable.keys() - known or any(
        tensor.requires_grad for storage, tensor in footprint.outside.items() if storage not in inputs | parameters
    ):
        return "it uses a trainable tensor that is neither its parameter nor its argument"
    findings.state = [tensor.data for tensors in footprint.written.values() for tensor in tensors]
    findings.held = [tensor for storage, tensor in footprint.outside.items() if storage not in inputs | parameters]
    if not reach.storages.issuperset(map(storage_id, findings.held)):
        findings.graph_obstacle = "it reads a tensor by a route that cannot be guarded"
    if sharded:
        findings.graph_obstacle = "it would keep a whole copy of the weights that FSDP has sharded"
    if any(tensor.device.type != arguments.ambient.device_type for tensor in footprint.outside.values()):
        findings.graph_obstacle = "it reads a tensor on another device"
    return None


def _inspect_result(findings: Findings, result: Any, call: Any, arguments: Arguments) -> str | None:
    try:
        outputs, _ = flatten(result)
        tensors, spec = flatten(call)
    except OpaqueValue as opaque:
        return f"it returns {opaque}"
    if spec != arguments.spec or not all(map(is_, tensors, arguments.tensors)):
        return "it changes one of its arguments"
    if not outputs:
        return "it returns no tensor"
    if any(tensor.device.type != arguments.ambient.device_type for tensor in (*outputs, *tensors)):
        findings.graph_obstacle = "it takes or returns a tensor on another device"
    findings.output_orders = [output.dim_order() for output in outputs]
    findings.differentiable_outputs = tuple(output.requires_grad for output in outputs)
    made = [output for output in outputs if output.grad_fn is not None and not any(output is t for t in tensors)]
    for output in made:
        _watch_backward(findings, output, alone=len(made) == 1)
    return None


def _watch_backward(findings: Findings, output: Tensor, alone: bool) -> None:
    """Raise an obstacle after the fact if the step does more with ``output`` than one plain backward pass."""
    passes = 0

    def on_gradient(_: Tensor) -> None:
        nonlocal passes
        passes += 1
        if torch.is_grad_enabled():
            findings.obstacle = "the step differentiates it twice, as a gradient penalty does"
        elif passes > 1:
            findings.obstacle = "the step runs several backward passes through it"
        elif not alone and sum(not _is_fsdps(hook) for hook in hooks.values()) > 1:
            findings.obstacle = "the step hooks an output that the others may depend on"

    output.register_hook(on_gradient)
    hooks: Any = output._backward_hooks


def _is_fsdps(hook: Any) -> bool:
    return str(getattr(getattr(hook, "func", hook), "__module__", "")).startswith("torch.distributed.fsdp")
