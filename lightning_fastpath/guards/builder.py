"""Finds the Python state that a call can read or write.

Code reaches state by name. So the walk starts at the module and at the globals of each function that runs,
and follows only attributes whose names occur in code that has run. Each function is announced before its
body runs, so all that it can reach is recorded as it was before the call.
"""

import builtins
import collections
import contextvars
import dataclasses
import enum
import functools
import gc
import os
import pickle
import random
import re
import sys
import types
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from lightning_fastpath._compat.dynamo import distributions_validate
from lightning_fastpath._compat.fsdp import Slot
from lightning_fastpath._compat.modules import BUFFERS, HOOKS, MODULES, PARAMETERS
from lightning_fastpath._compat.rnn import WEIGHT_LISTS
from lightning_fastpath._compat.tensors import OWN_MARKS, storage_id, version
from lightning_fastpath.core.calls import join_path
from lightning_fastpath.core.patching import Interceptor
from lightning_fastpath.core.pytree import is_native, is_ordinary
from lightning_fastpath.core.reasons import Code, Reason
from lightning_fastpath.core.stores import Container, Store
from lightning_fastpath.guards import readers
from lightning_fastpath.guards.caches import CACHE, VisitedCache
from lightning_fastpath.guards.guard import Guard
from lightning_fastpath.guards.imports import imported_by
from lightning_fastpath.guards.libraries import is_library, is_library_container
from lightning_fastpath.guards.stores import Visited

_MEMBERS = (PARAMETERS, BUFFERS, MODULES)
_BOOKKEEPING = frozenset(vars(nn.Module())) - {"training", *_MEMBERS}
_ATOMS = (type(None), int, float, complex, str, bytes, range, enum.Enum, torch.dtype, torch.device, torch.Size)
_NOT_STATE = frozenset({"logging", "lightning_fastpath", "builtins", "typing", "os"})
_LISTINGS = frozenset({"children", "named_children", "modules", "named_modules", "get_submodule", MODULES})
_WHOLESALE = frozenset({"vars", "__dict__", "copy", "deepcopy", "dumps"})  # they read attributes without their names
_ANY_MEMBER = object()
_PREFIX = re.compile(r"[a-zA-Z]\w+(?=$|[%{])")
_VIEWS: tuple[type, ...] = (types.MappingProxyType, type({}.keys()), type({}.values()), type({}.items()))
_GRAD_MODES = ("no_grad", "inference_mode")  # Lightning may wrap them anew in each step
_MAX_ENTRIES = 10_000
_MAX_ARRAY_BYTES = 1 << 16


class GuardBuilder:
    def __init__(
        self, unsharded: Sequence[Slot], stores: Sequence[Store] = (), volatile: Sequence[tuple[object, str]] = ()
    ) -> None:
        self.guard = Guard()
        self.untouched = Guard()  # a call must not change it, but it may change between calls, as a generator does
        self.unnamed = Guard()
        self.obstacle: Reason | None = None
        self.graph_obstacle: Reason | None = None
        self.loose_parameters: dict[int, str] = {}  # those that are also held outside `_parameters`
        self.derived_tensors: dict[int, str] = {}  # by storage: those with an autograd history
        self.storages: set[int] = set()  # of all guarded tensors
        self.unfollowed: str | None = None  # the first thing that may keep state out of any guard's reach
        self.codes: list[types.CodeType] = []
        self.containers: dict[int, Visited] = {}
        self.caches: list[VisitedCache] = []
        self._inputs = {
            (id(holder), key) for holder, key in (*unsharded, *(each.entry for each in stores))
        }  # not state
        self._volatile = {
            (id(vars(owner)), name): "" for owner, name in volatile
        }  # each with its label, until it is used
        self._watched = {(id(type(owner)), name) for owner, name in volatile}  # a metaclass may refuse hashing
        self.filled: dict[int, list[str]] = {
            id(each.find()): [] for each in stores if isinstance(each, Container)
        }  # with routes
        self.guard.unique.update(self.filled)
        self._owners = volatile
        self._unsharded_holders = {id(holder) for holder, _ in unsharded}
        self._names = self.guard.names
        self._names.add("forward")
        self._prefixes: tuple[str, ...] = ()  # of names that `getattr` may be given
        self._waiting: dict[Any, list[Callable[[], None]]] = collections.defaultdict(list)
        self._seen: dict[int, Any] = {}
        self._queue: list[tuple[Any, str]] = []
        self.untouched.add_reader(readers.global_random_state, "Python's or NumPy's random state")
        self.guard.add_reader(distributions_validate, "whether distributions check their arguments")

    def has_visited(self, value: Any) -> bool:
        return id(value) in self._seen

    def note_unfollowed(self, label: str) -> None:
        self.unfollowed = self.unfollowed or label

    def add_root(self, value: Any, label: str) -> None:
        self._queue.append((value, label))
        self._drain()

    def add_code(self, code: types.CodeType, namespace: dict[str, Any]) -> None:
        self._note_code(code, namespace)
        self._drain()

    def add_member(self, member: nn.Module | Tensor) -> None:
        """A module or tensor that the call has used. If no name led to it, names are no guide to the members."""
        if id(member) not in self._seen:
            self._note_name(_ANY_MEMBER)
            self._drain()

    def add_volatile(self, owner: object, name: str) -> None:
        """The call is about to use it."""
        if (label := self._volatile.pop((id(vars(owner)), name), None)) is not None:
            self._follow(vars(owner), name, label)
            self._drain()

    def add_version(self, tensor: Tensor) -> None:
        if self.has_visited(tensor) and not tensor.is_inference():
            self.guard.add_reader(functools.partial(version, tensor), "the version of a tensor")

    def add_environment_variable(self, name: str) -> None:
        if ("environ", name) not in self._names:
            self._names.add(("environ", name))
            self.guard.add_reader(functools.partial(os.environ.get, name), f"the environment variable {name}")

    def close(self) -> None:
        """What waits for a name refers back to the builder, and would keep the guard alive until a collection."""
        self._waiting.clear()
        self.containers.clear()
        self.caches.clear()

    def _note_name(self, name: Any) -> None:
        self._names.add(name)
        for follow in self._waiting.pop(name, ()):
            follow()

    def _note_code(self, code: types.CodeType, namespace: dict[str, Any]) -> None:
        if id(code) in self._seen:
            return
        self._seen[id(code)] = code
        self.codes.append(code)
        strings = [constant for constant in code.co_consts if isinstance(constant, str)]  # for getattr
        if "getattr" in code.co_names:
            self._prefixes += tuple(found[0] for each in strings if (found := _PREFIX.match(each)))
            strings += [name for name in self._waiting if isinstance(name, str) and name.startswith(self._prefixes)]
        for name in (code.co_name, *code.co_names, *strings):
            self._note_name(name)
        if not _WHOLESALE.isdisjoint(code.co_names):
            for owner, name in self._owners:
                self.add_volatile(owner, name)
        if not _LISTINGS.isdisjoint(code.co_names):
            self._note_name(_ANY_MEMBER)
        for name in code.co_names:
            if name in namespace:
                self._follow(namespace, name, namespace.get("__name__", ""))
            elif not callable(vars(builtins).get(name, print)):
                self._follow(vars(builtins), name, "builtins")
        if "globals" in code.co_names:
            self._visit_namespace(namespace, namespace.get("__name__", ""))
        self._queue.extend((module, "") for module in imported_by(code, namespace))

    def _drain(self) -> None:
        while self._queue:
            value, label = self._queue.pop()
            if isinstance(value, nn.Parameter):
                self.loose_parameters[id(value)] = label
            self._visit(value, label)

    def _when_named(self, name: Any, follow: Callable[[], None]) -> None:
        if name in self._names or (isinstance(name, str) and name.startswith(self._prefixes)):
            follow()
        else:
            self._waiting[name].append(follow)

    def _follow(self, holder: dict[Any, Any], key: Any, label: str) -> None:
        if (id(holder), key) not in self._inputs:
            self.guard.add_entry(holder, key, label)
            self._enter(holder, key, dict.get(holder, key), label)

    def _enter(self, holder: dict[Any, Any], key: Any, value: Any, label: str) -> None:
        if isinstance(value, list | dict):
            self._visited(value).entry = holder, key
        self._queue.append((value, join_path(label, str(key))))

    def _visited(self, container: Any) -> Visited:
        if id(container) not in self.containers:
            content = dict(dict.items(container)) if isinstance(container, dict) else list(container)
            self.containers[id(container)] = Visited(container, content)
        return self.containers[id(container)]

    def _read(self, read: Callable[[], Any], label: str) -> None:
        self.guard.add_reader(read, label)
        self._queue.append((read(), label))

    def _visit(self, value: Any, label: str) -> None:
        if id(value) in self.filled:
            self.filled[id(value)].append(label)
        if _is_atom(value) or id(value) in self.filled:
            return
        if isinstance(value, list | dict):
            self._visited(value).labels.append(label)
        if id(value) in self._seen:
            return
        self._seen[id(value)] = value
        if type(value) is CACHE:
            self.caches.append(VisitedCache(value))
        if isinstance(value, Tensor):
            if is_ordinary(value):
                self._visit_tensor(value, label)
        elif isinstance(value, types.ModuleType):
            if not is_library(value.__name__):
                self._visit_namespace(vars(value), value.__name__)
            elif value is torch:
                for name in [
                    name for name, each in vars(value).items() if not isinstance(each, type) and name not in _GRAD_MODES
                ]:
                    self._when_named(name, functools.partial(self._follow, vars(value), name, value.__name__))
            elif value is nn.functional:  # libraries patch these, for quantization or their own kernels
                for name in [name for name, each in vars(value).items() if callable(each)]:
                    self.guard.add_entry(vars(value), name, value.__name__)
        elif isinstance(value, type):
            self._visit_class(value)
        elif not self._visit_callable(value, label) and not self._visit_native(value, label):
            self._visit_container(value, label)
            self._visit_instance(value, label)

    def _visit_tensor(self, tensor: Tensor, label: str) -> None:
        self.guard.add_tensor(tensor, label)
        self.storages.add(storage_id(tensor))
        if tensor.grad_fn is not None:
            self.derived_tensors[storage_id(tensor)] = label
        self._visit_namespace(vars(tensor), label)
        self.untouched.add_length(vars(tensor), f"an attribute of {label}")
        for name in vars(tensor):
            self.untouched.add_entry(vars(tensor), name, label)

    def _visit_namespace(self, namespace: dict[str, Any], label: str) -> None:
        self.guard.add_namespace(namespace, label)
        for name in list(namespace):
            if not name.startswith(OWN_MARKS):
                self._when_named(name, functools.partial(self._follow, namespace, name, label))

    def _visit_class(self, cls: type) -> None:
        self._queue.extend((each, "") for each in (*cls.__mro__[1:], type(cls)))
        if issubclass(cls, nn.Module):
            self._queue.append((nn.functional, ""))
        elif is_library(cls.__module__):
            return
        self.guard.add_namespace(vars(cls), cls.__name__)
        for name in [name for name in vars(cls) if (id(cls), name) not in self._watched]:
            label = f"{cls.__name__}.{name}"
            if name.startswith("__") and name.endswith("__") and name != "__call__":  # nobody sets these while training
                self._when_named(name, functools.partial(self._queue.append, (vars(cls)[name], label)))
            else:
                self._when_named(name, functools.partial(self._read, functools.partial(vars(cls).get, name), label))

    def _visit_callable(self, value: Any, label: str) -> bool:
        if type(value) is types.FunctionType:
            parts: list[Any] = [value.__defaults__, value.__kwdefaults__]
            for name, cell in zip(value.__code__.co_freevars, value.__closure__ or (), strict=True):
                if is_library(value.__globals__.get("__name__")):  # a decorator: only what it wraps matters
                    parts.append(
                        readers.contents(cell) if isinstance(readers.contents(cell), types.FunctionType) else None
                    )
                elif name != "__class__":
                    self._read(functools.partial(readers.contents, cell), f"{label}.{name}")
            self._visit_namespace(vars(value), label)
        elif isinstance(value, types.MethodType | types.BuiltinMethodType | staticmethod | classmethod):
            parts = [getattr(value, "__self__", None), getattr(value, "__func__", None)]
        elif isinstance(value, functools.partial):
            parts = [value.func, value.args, value.keywords]
        elif isinstance(value, property):
            parts = [value.fget]
        elif isinstance(value, Interceptor):  # of an earlier step, kept by a wrapper
            parts = [value.__wrapped__]
        else:
            return False
        self._queue.extend((part, label) for part in parts)
        return True

    def _visit_native(self, value: Any, label: str) -> bool:
        """State that lives in C, out of reach of a walk over attributes."""
        numpy = sys.modules.get("numpy")
        if isinstance(value, weakref.ref):
            self._queue.append((value(), label))
        elif isinstance(value, contextvars.ContextVar):
            self._read(functools.partial(value.get, None), label)
        elif isinstance(value, random.Random) or (
            numpy and isinstance(value, numpy.random.Generator | numpy.random.RandomState)
        ):
            if isinstance(value, random.SystemRandom):
                self.obstacle = Code.SYSTEM_RANDOM(label)
            else:
                self.untouched.add_reader(functools.partial(pickle.dumps, value), label)
        elif numpy and isinstance(value, numpy.ndarray):
            if value.nbytes <= _MAX_ARRAY_BYTES:
                self.guard.add_reader(value.tobytes, label)
            else:
                self.graph_obstacle = Code.LARGE_ARRAY(label)
        elif hasattr(type(value), "__next__") and is_library(type(value).__module__):
            self.obstacle = Code.USES_ITERATOR(label)
        elif isinstance(value, _VIEWS):
            self._queue.extend((mapping, label) for mapping in gc.get_referents(value))
        elif (size := readers.buffer_size(value)) is not None:
            if size <= _MAX_ARRAY_BYTES:
                self.guard.add_reader(functools.partial(readers.buffer_bytes, value), label)
            else:
                self.graph_obstacle = Code.LARGE_ARRAY(label)
            if type(value).__module__.startswith("ctypes"):  # a pointer's bytes say nothing of what it points at
                self.note_unfollowed(label)
        else:
            if any(is_native(base) and not is_library(base.__module__) for base in type(value).__mro__):
                self.note_unfollowed(label)
            return False
        return True

    def _visit_container(self, value: Any, label: str) -> None:
        if not isinstance(value, dict | list | tuple | set | frozenset | collections.deque):
            return
        if not isinstance(value, tuple | frozenset):
            self.guard.add_length(value, label)
        if len(value) > _MAX_ENTRIES:
            self.graph_obstacle = Code.LARGE_CONTAINER(label)
        elif isinstance(value, dict):
            for key in list(dict.keys(value)):
                self._follow(value, key, label)
                self._note_key(key, label)
        else:
            if value and not isinstance(value, tuple | frozenset):
                self.guard.add_reader(functools.partial(tuple, value), label)
            for entry in value:
                self._note_key(entry, label)

    def _note_key(self, key: Any, label: str) -> None:
        self._queue.append((key, label))
        if type(key) is int:  # it may be the id of a parameter, which an alias does not share
            self.loose_parameters.setdefault(key, label)

    def _visit_instance(self, value: Any, label: str) -> None:
        cls = type(value)
        if str(cls.__module__).partition(".")[0] in _NOT_STATE or cls is dataclasses.Field:  # it describes a class
            return
        self._queue.append((cls, label))
        for base in cls.__mro__:
            for name, slot in vars(base).items():
                if isinstance(slot, types.MemberDescriptorType) and "__slots__" in vars(base):
                    read = functools.partial(getattr, value, name, None)
                    self._when_named(name, functools.partial(self._read, read, join_path(label, name)))
        try:
            attributes = object.__getattribute__(value, "__dict__")
        except (AttributeError, TypeError):
            attributes = getattr(value, "__dict__", None)  # thread-local objects and proxies
        if not isinstance(attributes, dict) or attributes is value:
            return
        is_module = isinstance(value, nn.Module)
        if is_module or not is_library(cls.__module__):
            self.guard.add_type(value, label)
        # A library's own code is not scanned for names.
        follows_all = is_library(cls.__module__) if is_module else is_library_container(cls)
        if id(attributes) not in self._unsharded_holders:
            self.guard.add_length(attributes, label)
        own_strings = {each for each in attributes.values() if type(each) is str}  # for getattr(self, self.mode)
        for name, attribute in list(attributes.items()):
            if is_module and name in HOOKS:
                self._visit_hooks(attribute, f"{label}.{name}")
            elif name in WEIGHT_LISTS and isinstance(value, nn.RNNBase):  # they only repeat its parameters
                self.guard.add_entry(attributes, name, label)
            elif is_module and name in _MEMBERS:
                self._visit_members(attribute, label, by_name=name == MODULES and not is_library(cls.__module__))
            elif (id(attributes), name) in self._volatile:
                self._volatile[id(attributes), name] = label
                self.unnamed.add_entry(attributes, name, label)
                if type(attribute) in (list, dict, collections.deque):
                    self.unnamed.add_length(attribute, join_path(label, name))
            elif not (is_module and name in _BOOKKEEPING) and (id(attributes), name) not in self._inputs:
                # Every attribute is guarded, since getattr can compute a name. Only named ones are followed.
                self.guard.add_entry(attributes, name, label)
                follow = functools.partial(self._enter, attributes, name, attribute, label)
                if follows_all or name in own_strings:
                    follow()
                elif not _is_atom(attribute):
                    self._when_named(name, follow)
                    if type(attribute) in (list, dict, collections.deque):
                        self.unnamed.add_length(attribute, join_path(label, str(name)))

    def _visit_hooks(self, table: dict[int, Any], label: str) -> None:
        self.guard.add_length(table, label)
        if table:  # not by their keys, which are new each time that a step registers the same hooks
            self._read(functools.partial(tuple, table.values()), label)

    def _visit_members(self, table: dict[str, Any], label: str, by_name: bool) -> None:
        self._seen[id(table)] = table
        if id(table) not in self._unsharded_holders:
            self.guard.add_length(table, label)
        for name, member in table.items():
            if (id(table), name) in self._inputs:
                continue
            self.guard.add_entry(table, name, label)
            if by_name:  # a part that the call never names, such as a decoder, is not worth guarding
                follow = functools.partial(self._queue.append, (member, join_path(label, name)))
                for cue in (name, _ANY_MEMBER):
                    self._when_named(cue, follow)
            else:
                self._visit(member, join_path(label, name))


def _is_atom(value: Any) -> bool:
    """The user's own subclass, such as an enum, can have attributes."""
    return isinstance(value, _ATOMS) and is_library(type(value).__module__)
