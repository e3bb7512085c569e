"""Temporary changes to a model, and the stand-in that takes a method's place."""

import threading
from collections.abc import Callable, Collection, Iterable, Iterator, MutableMapping
from contextlib import AbstractContextManager, contextmanager
from functools import wraps
from operator import getitem
from typing import Any

import torch
from torch import nn

from lightning_fastpath._compat.autograd import in_backward

ABSENT: Any = object()
Swap = tuple[MutableMapping[str, Any], str, Any]  # holder, key and value, or ABSENT to remove the key


def _put(holder: MutableMapping[str, Any], key: str, value: Any) -> None:
    if value is ABSENT:
        holder.pop(key, None)
    else:
        holder[key] = value


@contextmanager
def swapped(swaps: Iterable[Swap]) -> Iterator[None]:
    """Apply the swaps, then undo them. An entry that someone else has changed meanwhile is left as it is."""
    done = []
    try:
        for holder, key, value in swaps:
            done.append((holder, key, value, holder.get(key, ABSENT)))
            _put(holder, key, value)
        yield
    finally:
        for holder, key, value, previous in reversed(done):
            if holder.get(key, ABSENT) is value:
                _put(holder, key, previous)


class Interceptor:
    """Lives in a module's ``__dict__`` and hands each call of one method to ``handler``.

    It is copied and pickled as the method that it covers, so a copy of the module runs its own weights.
    """

    def __init__(self, module: nn.Module, name: str, handler: Callable[..., Any]) -> None:
        self._module, self._name, self._handler = module, name, handler
        self.covered = vars(module).get(name, ABSENT)
        self.__wrapped__ = getattr(module, name)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._handler(*args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        if name in ("__deepcopy__", "__wrapped__"):
            raise AttributeError(name)
        return getattr(self.__wrapped__, name)

    @property
    def __func__(self) -> Callable[..., Any]:
        """Hugging Face's accelerate wraps this function and binds it anew. Bound to a copy, it is the class's own."""
        function, module = self.__wrapped__.__func__, self._module

        @wraps(function)
        def unbound(owner: Any, /, *args: Any, **kwargs: Any) -> Any:
            return self(*args, **kwargs) if owner is module else function(owner, *args, **kwargs)

        return unbound

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        if self.covered is not ABSENT:
            return getitem, ([self.covered], 0)  # nothing of ours, so that it loads where we are not installed
        return getattr, (self._module, self._name)  # the new module has no attributes yet, so this finds the class's

    def placed(self) -> Swap:
        return vars(self._module), self._name, self

    def lifted(self) -> Swap:
        return vars(self._module), self._name, self.covered

    @property
    def is_retired(self) -> bool:
        return self._handler is self.__wrapped__

    def retire(self) -> None:
        """Whoever has kept it, as a wrapper keeps the method that it wraps, now calls that method."""
        self._handler = self.__wrapped__


def is_direct_call(thread: int) -> bool:
    """Whether the step on that thread makes this call itself, and no compiler, checkpoint or other thread."""
    return not (torch.compiler.is_compiling() or in_backward()) and threading.get_ident() == thread


def inside(context: Callable[[], AbstractContextManager[None]], owner: Any, name: str) -> Interceptor:
    """It makes each call of the method in that context."""
    method = getattr(owner, name)

    def handler(*args: Any, **kwargs: Any) -> Any:
        with context():
            return method(*args, **kwargs)

    return Interceptor(owner, name, handler)


@contextmanager
def intercepting(interceptors: Collection[Interceptor]) -> Iterator[None]:
    try:
        with swapped([interceptor.placed() for interceptor in interceptors]):
            yield
    finally:
        for interceptor in interceptors:
            interceptor.retire()


def all_lifted(module: nn.Module) -> list[Swap]:
    """Swaps that take every interceptor out of ``module`` and its members."""
    attributes = (value for member in module.modules() for value in vars(member).values())
    return [value.lifted() for value in attributes if isinstance(value, Interceptor) and not value.is_retired]
