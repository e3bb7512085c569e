"""Places in Python state where a call leaves tensors. What it leaves there is one more of its outputs.

What it finds there is part of its key: the structure, and the tensors as inputs if it reads them.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from operator import is_
from typing import Any

from lightning_fastpath.core.patching import ABSENT
from lightning_fastpath.core.pytree import OpaqueValue, without_tensors

Entry = tuple[dict[Any, Any], Any]  # a dict and a key


@dataclass(frozen=True, eq=False)
class Store(ABC):
    label: str
    is_read: bool
    entry: Entry  # that holds its value

    @abstractmethod
    def content(self) -> Any:
        """A shallow copy."""

    @abstractmethod
    def apply(self, change: Any) -> None: ...

    @abstractmethod
    def _put(self, content: Any) -> None: ...

    @abstractmethod
    def change_since(self, content: Any) -> Any: ...

    def state(self) -> Any:
        """What a call may depend on."""
        return self.content() if self.is_read else without_tensors(self.content())

    @contextmanager
    def holding(self, content: Any) -> Iterator[Callable[[], Any]]:
        """Gives a function for what has been stored meanwhile. Afterwards all is as it was."""
        original = self.content()
        self._put(content)
        try:
            yield lambda: self.change_since(content)
        finally:
            self._put(original)


@dataclass(frozen=True, eq=False)
class Attribute(Store):
    """It is assigned. Its content is a tuple of its value, or empty."""

    def content(self) -> tuple[Any, ...]:
        value = dict.get(*self.entry, ABSENT)
        return () if value is ABSENT else (value,)

    def apply(self, change: tuple[Any, ...] | None) -> None:
        if change is not None:
            self._put(change)

    def _put(self, content: tuple[Any, ...]) -> None:
        holder, key = self.entry
        if content:
            holder[key] = content[0]
        else:
            holder.pop(key, None)

    def change_since(self, content: tuple[Any, ...]) -> tuple[Any, ...] | None:
        now = self.content()
        return None if len(now) == len(content) and all(map(is_, now, content)) else now


@dataclass(frozen=True, eq=False)
class Container(Store):
    """A list or dict that is filled in place. The step may put a new one in its entry.

    A change is whether it was emptied, and what was added.
    """

    def find(self) -> Any:
        if not isinstance(found := dict.get(*self.entry), list | dict):
            raise OpaqueValue(f"{self.label}, which is no longer a list or dict")
        return found

    def content(self) -> Any:
        return list(found) if isinstance(found := self.find(), list) else dict(found)

    def apply(self, change: tuple[bool, Any]) -> None:
        found, (is_emptied, added) = self.find(), change
        if is_emptied:
            found.clear()
        found.extend(added) if isinstance(found, list) else found.update(added)

    def _put(self, content: Any) -> None:
        self.apply((True, content))

    def change_since(self, content: Any) -> tuple[bool, Any]:
        now = self.content()
        if isinstance(now, list):
            is_longer = len(now) >= len(content) and all(map(is_, now, content))
            return (False, now[len(content) :]) if is_longer else (True, now)
        if list(now)[: len(content)] != list(content):
            return True, now
        return False, {key: value for key, value in now.items() if content.get(key, ABSENT) is not value}


@dataclass(frozen=True, eq=False)
class History(Container):
    """A list that the call only ever appends to, so that it may grow from call to call."""

    names: frozenset[str] = frozenset()  # by which the code finds it

    def content(self) -> list[Any]:
        self.find()
        return []

    @contextmanager
    def holding(self, content: Any) -> Iterator[Callable[[], Any]]:
        length = len(found := self.find())
        try:
            yield lambda: (False, found[length:])
        finally:
            del found[length:]

    @contextmanager
    def emptied(self) -> Iterator[None]:
        """Compiled code would be tied to its length."""
        earlier = list(found := self.find())
        found.clear()
        try:
            yield
        finally:
            found[:] = earlier
