"""Attributes that change between calls, such as a metric's sums. They are guarded only if a call uses them."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest.mock import patch


def can_watch(owner: object, name: object) -> bool:
    return isinstance(name, str) and not any(name in vars(base) for base in type(owner).__mro__)


@contextmanager
def watching(attributes: Iterable[tuple[object, str]], note: Callable[[object, str], None]) -> Iterator[None]:
    """``note`` is called before each use, by whatever means the code has found the name."""
    with ExitStack() as stack:
        classes = {(id(type(owner)), name): type(owner) for owner, name in attributes}  # some have no hash
        for (_, name), cls in classes.items():
            stack.enter_context(patch.object(cls, name, _Watched(name, note), create=True))
        yield


class _Watched:
    def __init__(self, name: str, note: Callable[[object, str], None]) -> None:
        self._name, self._note = name, note

    def __get__(self, owner: object, cls: type) -> Any:
        if owner is None or self._name not in vars(owner):
            raise AttributeError(self._name)
        self._note(owner, self._name)
        return vars(owner)[self._name]

    def __set__(self, owner: object, value: Any) -> None:
        self._note(owner, self._name)
        vars(owner)[self._name] = value

    def __delete__(self, owner: object) -> None:
        self.__get__(owner, type(owner))
        del vars(owner)[self._name]
