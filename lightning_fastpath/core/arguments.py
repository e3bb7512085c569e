"""What a call changes in the lists, dicts and objects that it is given, as one more of its outputs.

Fast code works on copies of them. So the changes, and whatever refers to one of them, name it by its place.
"""

from collections import OrderedDict
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

from lightning_fastpath.core.pytree import objects_in, with_objects_replaced
from lightning_fastpath.core.stores import Container


@dataclass(frozen=True)
class _Argument:
    index: int


def are_distinct(args: Any, kwargs: Any) -> bool:
    """Of an object that is given twice, there would be two copies."""
    ids = list(map(id, objects_in((args, kwargs))))
    return len(set(ids)) == len(ids)


class Arguments:
    """It has to be made before the call."""

    def __init__(self, args: Any, kwargs: Any) -> None:
        self._objects = list(objects_in((args, kwargs)))
        # A subclass of dict may give its methods another meaning, so only its attributes are followed.
        found = (
            each if type(each) in (list, dict, OrderedDict) else getattr(each, "__dict__", {}) for each in self._objects
        )
        self._containers = [Container("an argument", True, ({None: each}, None)) for each in found]
        self._before = [container.content() for container in self._containers]

    def changed(self) -> list[Any]:
        return [self._objects[index] for index in self._changes()]

    def record(self, result: Any) -> Any:
        """The call's result together with its changes. Raises OpaqueValue as ``flatten`` does."""
        places = {id(each): _Argument(index) for index, each in enumerate(self._objects)}
        return with_objects_replaced((result, self._changes()), places)

    def replay(self, recorded: Any) -> Any:
        """Makes the changes that were recorded on copies, and gives the result."""
        own = {id(each): self._objects[each.index] for each in objects_in(recorded) if type(each) is _Argument}
        result, changes = with_objects_replaced(recorded, own) if own else recorded
        for index, change in changes.items():
            self._containers[index].apply(change)
        return result

    def undo(self) -> None:
        for index in self._changes():
            self._containers[index].apply((True, self._before[index]))

    @contextmanager
    def undone(self) -> Iterator[None]:
        with ExitStack() as stack:
            for index in self._changes():
                stack.enter_context(self._containers[index].holding(self._before[index]))
            yield

    def _changes(self) -> dict[int, tuple[bool, Any]]:
        changes = map(Container.change_since, self._containers, self._before)
        return {index: change for index, change in enumerate(changes) if any(change)}
