"""Finds out whether all that a call has changed is tensors that it left in Python state."""

import dis
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from itertools import pairwise
from operator import is_
from types import CodeType
from typing import Any

from torch import Tensor

from lightning_fastpath.core.pytree import OpaqueValue, flatten
from lightning_fastpath.core.stores import Attribute, Container, Entry, History, Store
from lightning_fastpath.guards.guard import Guard


@dataclass
class Visited:
    """A list or dict that a call could reach."""

    container: Any
    content: Any  # before the call
    labels: list[str] = field(default_factory=list)  # one for each route to it
    entry: Entry | None = None  # one that holds it

    @property
    def has_changed(self) -> bool:
        now, then = self.container, self.content
        is_same = len(now) == len(then) and all(map(is_, _values(now), _values(then)))
        return not is_same


@dataclass(frozen=True)
class Proposal:
    stores: tuple[Store, ...]
    found: tuple[Any, ...]  # if two calls differ in it, they are filling a cache
    changes_arguments: bool = False


def propose_stores(
    guard: Guard, visited: Iterable[Visited], codes: Iterable[CodeType], was_read: Callable[[Tensor], bool]
) -> Proposal | None:
    """None if the call has changed anything else, such as a counter."""
    stores: list[Store] = []
    found: list[Any] = []
    changed = [each for each in visited if each.labels and each.has_changed]
    try:
        for each in changed:
            label, is_read = each.labels[0], any(map(was_read, flatten(each.content)[0]))
            # With several routes, none tells which container the call would use once they have parted.
            entry = each.entry if each.entry and len(each.labels) == 1 else ({None: each.container}, None)
            names = _names(each.labels)
            is_history = isinstance(each.container, list) and all(_appends(name, codes) == {True} for name in names)
            stores.append(History(label, False, entry, names) if is_history else Container(label, is_read, entry))
            found.append((label, None if is_history else len(each.content)))
            if not flatten(list(_values(each.container)))[0]:
                return None
        containers = {id(each.container) for each in changed}
        for entry, label, before in guard.assignments():
            if id(entry[0]) not in containers:
                stores.append(store := Attribute(label, any(map(was_read, _tensors(before))), entry))
                found.append(label)
                if not flatten(store.content())[0]:
                    return None
    except OpaqueValue:
        return None
    return Proposal(tuple(stores), tuple(found)) if stores else None


def is_only_appended_to(history: History, labels: Iterable[str], codes: Iterable[CodeType]) -> bool:
    """By this call too, which may have run other code. ``labels`` are its routes to the list."""
    is_unread = all(False not in _appends(name, codes) for name in history.names)
    return is_unread and all(_appends(name, codes) == {True} for name in _names(labels) - history.names)


def _names(labels: Iterable[str]) -> frozenset[str]:
    return frozenset(label.rpartition(".")[2] for label in labels)


def _tensors(value: Any) -> list[Tensor]:
    return [] if type(value) is object else flatten(value)[0]  # an absent one is a bare object


def _values(container: Any) -> Iterable[Any]:
    return dict.values(container) if isinstance(container, dict) else container


def _appends(name: str, codes: Iterable[CodeType]) -> set[bool]:
    """For each use of this name in the code that ran, whether it is ``name.append``."""
    return {
        following.opname in ("LOAD_ATTR", "LOAD_METHOD") and following.argval == "append"
        for code in codes
        if name in (*code.co_names, *code.co_freevars, *code.co_consts)
        for instruction, following in pairwise(dis.get_instructions(code))
        if isinstance(instruction.argval, str) and instruction.argval == name
    }
