"""Watches the Python that a call runs, through ``sys.setprofile``."""

import cProfile
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import cache
from types import CodeType, FrameType
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor

from lightning_fastpath._compat.dispatch import DisableTorchFunction, without_modes
from lightning_fastpath._compat.modules import MODULE_CALL
from lightning_fastpath._compat.tensors import VERSION
from lightning_fastpath.analysis import host
from lightning_fastpath.analysis.effects import OpEffects
from lightning_fastpath.analysis.locations import calling_line
from lightning_fastpath.analysis.work import Mark
from lightning_fastpath.core.observer import tensors_in
from lightning_fastpath.core.pytree import is_ordinary
from lightning_fastpath.core.reasons import Code, Reason
from lightning_fastpath.guards.builder import GuardBuilder
from lightning_fastpath.guards.libraries import is_library

_TENSOR_HOOKS = (Tensor.register_hook.__code__, Tensor.register_post_accumulate_grad_hook.__code__)
_NATIVE_HOOKS = ("retain_grad", "register_hook", "register_prehook")  # the last two are a node's
_ENVIRONMENT_READ = type(os.environ).__getitem__.__code__
_FLATTENING = torch.nn.RNNBase.flatten_parameters.__code__
_CAPTURE_QUERY = torch.cuda.is_current_stream_capturing.__code__
_OUTSIDE_WORLD = frozenset({"time", "posix", "nt", "io", "_io", "datetime", "_socket"})


class CodeListener:
    """Tells the guard builder about each function before it runs."""

    def __init__(self, guards: GuardBuilder, effects: OpEffects, follows_modules: bool = True) -> None:
        self.called: dict[int, int] = {}  # the ids of the modules that ran, with their outputs' sizes
        self.handles_generator = self.seeds = False
        self._marks: list[Mark] = []  # of the module calls that are under way
        self.obstacle: Reason | None = None
        self._heard: dict[int, CodeType] = {}  # whose later calls tell nothing new
        self._is_library = cache(is_library)  # it is asked at each call
        self._guards, self._effects, self._follows_modules = guards, effects, follows_modules

    @contextmanager
    def listening(self) -> Iterator[None]:
        previous = sys.getprofile()
        try:
            with self._watching(VERSION, self._guards.add_version), self._watching("grad", self._gradient_is_read):
                sys.setprofile(self._hear)
                yield
        finally:
            if isinstance(previous, cProfile.Profile):
                previous.enable()
            else:
                sys.setprofile(previous if callable(previous) else None)

    def _watching(self, name: str, note: Callable[[Tensor], None]) -> AbstractContextManager[object]:
        """A profiler does not hear a read of a tensor's native attribute."""
        native = getattr(Tensor, name)

        def read(tensor: Tensor) -> Any:
            if not is_library(sys._getframe(1).f_globals.get("__name__")):
                note(tensor)
            return native.__get__(tensor)

        return patch.object(Tensor, name, property(read, native.__set__, native.__delete__))

    def _gradient_is_read(self, tensor: Tensor) -> None:
        if self._guards.has_visited(tensor):
            self.obstacle = Code.READS_GRADIENT().at(calling_line())

    def _hear(self, frame: FrameType, event: str, value: Any) -> None:
        if self._effects.unnoted:
            self._effects.catch_up()
        elif event == "call" and id(frame.f_code) not in self._heard:
            self._function_starts(frame)
        elif event == "return" and frame.f_code is MODULE_CALL:
            self._module_returns(frame.f_locals, value)
        elif event == "c_call" and self.obstacle is None:
            self._native_call(frame.f_globals.get("__name__"), value)

    def _module_returns(self, call: dict[str, Any], result: Any) -> None:
        with self._effects.inspecting(), DisableTorchFunction():
            self.called[id(call["self"])] = result.numel() if type(result) is Tensor else 0
            boundary = [each for each in tensors_in((call["args"], call["kwargs"], result)) if is_ordinary(each)]
            self._effects.work.note_module(call["self"], self._marks.pop(), boundary)

    def _function_starts(self, frame: FrameType) -> None:
        code = frame.f_code
        if code is MODULE_CALL:
            self._marks.append(self._effects.work.mark())
            if self._follows_modules:
                with self._effects.inspecting():
                    self._guards.add_member(frame.f_locals["self"])
        elif code is _FLATTENING:
            self._effects.flattens_weights = True
        elif code is _CAPTURE_QUERY:
            self._effects.asks_about_capture |= not is_library(frame.f_back and frame.f_back.f_globals.get("__name__"))
        elif code is _ENVIRONMENT_READ:
            if isinstance(name := frame.f_locals["key"], str):
                self._guards.add_environment_variable(name)
        elif frame.f_globals.get("__name__") in ("torch.random", "torch.cuda.random"):
            self.handles_generator = True
            self.seeds |= "seed" in code.co_name
        elif code in _TENSOR_HOOKS:
            self.obstacle = Code.TENSOR_HOOK().at(calling_line())
        else:
            self._heard[id(code)] = code
            if not self._is_library(frame.f_globals.get("__name__")):
                with self._effects.inspecting():
                    self._guards.add_code(code, frame.f_globals)

    def _native_call(self, caller: str | None, function: Any) -> None:
        home = getattr(function, "__module__", None) or _home_of_method(function)
        is_users, is_extension = not self._is_library(caller), not self._is_library(home)
        self._effects.constants.note_native_call(function.__name__, home, is_extension)
        if is_users and function.__name__ in ("tolist", "numpy"):
            self._values_are_exported(getattr(function, "__self__", None))
        if is_users and function.__name__ in _NATIVE_HOOKS:
            self.obstacle = Code.TENSOR_HOOK().at(calling_line())
        if is_users and is_extension:
            self._guards.note_unfollowed(function.__qualname__)
        if (is_users or caller == "logging") and (function is print or home in _OUTSIDE_WORLD):
            self.obstacle = Code.CALLS_OUTSIDE(function.__qualname__).at(calling_line())

    def _values_are_exported(self, tensor: object) -> None:
        if isinstance(tensor, Tensor) and tensor.is_cpu:  # any other is copied first, which the dispatcher sees
            with self._effects.inspecting(), DisableTorchFunction(), without_modes():
                if tensor in self._effects.constants:
                    self._effects.reads_values = True
                else:
                    self._effects.note_data_read(host.digest(tensor))


def _home_of_method(method: Any) -> str | None:
    """The module of the class that defines it, not that of a subclass."""
    owner, name = getattr(method, "__self__", None), method.__name__
    for base in reversed((*owner.__mro__, *type(owner).__mro__) if isinstance(owner, type) else type(owner).__mro__):
        if name in vars(base):
            return str(base.__module__)
    return type(owner).__module__
