"""Which sub-modules and methods a step calls."""

import inspect
import threading
from collections.abc import Hashable, Iterable, Iterator
from contextlib import contextmanager
from functools import cache, partial
from typing import Any

from torch import nn

from lightning_fastpath._compat.fsdp import named_children
from lightning_fastpath._compat.modules import is_precompiled
from lightning_fastpath.core import members
from lightning_fastpath.core.calls import Call, join_path
from lightning_fastpath.core.patching import Interceptor, intercepting, is_direct_call


def methods_of(module: nn.Module) -> tuple[str, ...]:
    cls: type = type(module)
    return _methods_of_class(cls) if isinstance(cls, Hashable) else _methods_of_class.__wrapped__(cls)


@cache
def _methods_of_class(cls: type) -> tuple[str, ...]:
    """``forward`` and the methods that a module's class adds to ``nn.Module``."""
    added = [
        name
        for name in dir(cls)
        if not name.startswith("__")
        and not hasattr(nn.Module, name)
        and inspect.isfunction(inspect.getattr_static(cls, name))
    ]
    return ("forward", *added)


class CallObserver:
    """Collects the tree of calls into modules that have parameters, over all the steps that it observes."""

    def __init__(self, root: nn.Module, root_methods: Iterable[str]) -> None:
        self._root, self._root_methods = root, dict.fromkeys(root_methods)
        self._thread = threading.get_ident()
        self._stack: list[dict[Call, Any]] = [{}]

    @property
    def calls(self) -> tuple[Call, ...]:
        return _frozen(self._stack[0])

    def is_outside_calls(self) -> bool:
        return len(self._stack) == 1

    @contextmanager
    def observing(self) -> Iterator[None]:
        interceptors = [
            Interceptor(module, name, partial(self._record, Call(path, name), getattr(module, name)))
            for path, module in _candidates(self._root, "", set())
            for name in (methods_of(module) if path else self._root_methods)
        ]
        with intercepting(interceptors):
            yield

    def _record(self, call: Call, method: Any, /, *args: Any, **kwargs: Any) -> Any:
        if not is_direct_call(self._thread):
            return method(*args, **kwargs)
        siblings = self._stack[-1]
        self._stack.append(siblings.get(call, {}))
        try:
            result = method(*args, **kwargs)
        finally:
            children = self._stack.pop()
        # A method that calls no layer, such as a getter, is not worth a region.
        if children or call.method == "forward":
            siblings[call] = children
        return result


def _candidates(module: nn.Module, path: str, seen: set[int]) -> Iterator[tuple[str, nn.Module]]:
    if id(module) in seen or is_precompiled(module) or not members.has_parameters(module):
        return
    seen.add(id(module))
    yield path, module
    for name, child in named_children(module):
        yield from _candidates(child, join_path(path, name), seen)


def _frozen(tree: dict[Call, Any]) -> tuple[Call, ...]:
    return tuple(Call(call.module_path, call.method, _frozen(children)) for call, children in tree.items())
