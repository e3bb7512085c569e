"""A record of Python state that can be checked on every call."""

import copy
from collections import deque
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from itertools import compress, count, repeat
from operator import attrgetter, is_, is_not, ne
from typing import Any

import torch
from torch import Tensor, nn

from lightning_fastpath._compat.tensors import read_only_address
from lightning_fastpath.core.patching import ABSENT, swapped

_VALUES = (int, str, bytes, torch.Size, torch.device)
_needs_gradient = attrgetter("requires_grad")


class Guard:
    """Facts are kept in parallel lists, so that checking ten thousand of them runs in C."""

    def __init__(self) -> None:
        self._dicts: list[dict[Any, Any]] = []
        self._keys: list[Any] = []
        self._values: list[Any] = []
        self._containers: list[Any] = []
        self._lengths: list[int] = []
        self._empty: list[Any] = []  # most containers are tables of hooks
        self._tensors: list[Tensor] = []
        self._tensor_facts: list[list[Any]] = [[], []]
        self._memory: list[Any] = []  # kept alive, so that an unchanged address means unchanged memory
        self._address: Callable[[Tensor], Any] = Tensor.data_ptr
        self._readers: list[Callable[[], Any]] = []
        self._readings: list[Any] = []
        self._objects: list[Any] = []
        self._types: list[type] = []
        self._namespaces: list[Collection[Any]] = []
        self._sizes: list[int] = []
        self._keys_seen: list[frozenset[Any]] = []
        self.names: set[Any] = set()  # that the guarded code uses. The builder keeps adding to them
        self.unique: set[int] = set()  # the ids of containers for which no equal one can stand
        self._equal: dict[int, Any] = {}  # by an entry's index: the equal container that it had at the last refresh
        self._labels: dict[int, str] = {}

    @property
    def tensors(self) -> list[Tensor]:
        return self._tensors

    def add_entry(self, holder: dict[Any, Any], key: Any, label: str) -> None:
        self._dicts.append(holder)
        self._keys.append(key)
        self._values.append(dict.get(holder, key, ABSENT))
        self._labels[id(holder)] = label

    def add_length(self, container: Any, label: str) -> None:
        if len(container):
            self._containers.append(container)
            self._lengths.append(len(container))
        else:
            self._empty.append(container)
        self._labels[id(container)] = label

    def add_namespace(self, namespace: Collection[Any], label: str) -> None:
        """It may gain any key but one of ``names``."""
        self._namespaces.append(namespace)
        self._sizes.append(len(namespace))
        self._keys_seen.append(frozenset(namespace))
        self._labels[id(namespace)] = label

    def add_type(self, value: Any, label: str) -> None:
        self._objects.append(value)
        self._types.append(type(value))
        self._labels[id(value)] = label

    def add_tensor(self, tensor: Tensor, label: str) -> None:
        if tensor.is_cpu and self._address is not read_only_address:  # `data_ptr` counts as a write to a frozen weight
            self._address = read_only_address
            self._tensor_facts[0] = list(map(read_only_address, self._tensors))
        self._tensors.append(tensor)
        self._memory.append(tensor.untyped_storage())
        self._tensor_facts[0].append(self._address(tensor))
        self._tensor_facts[1].append(tensor.requires_grad)
        self._labels[id(tensor)] = label

    def add_reader(self, read: Callable[[], Any], label: str) -> None:
        """For state that no dict holds. ``read`` returns the value, or a tuple of values."""
        self._readers.append(read)
        self._readings.append(read())
        self._labels[id(read)] = label

    def holds(self) -> bool:
        unchanged = (
            not any(self._empty)
            and list(map(len, self._containers)) == self._lengths
            and all(map(is_, self._current_values(), self._values))
            and self._current_tensor_facts() == self._tensor_facts
            and list(map(len, self._namespaces)) == self._sizes
            and list(map(type, self._objects)) == self._types
            and self._readings_hold()
        )
        return unchanged or self.changed() is None  # the slow way accepts an equal value in place of the same one

    def changed(self) -> str | None:
        """The name of something that differs from the record."""
        return self._changed_values() or self._changed_size() or self._changed_tensor(len(self._tensor_facts))

    def outdated(self) -> object | None:
        """A tensor, module or storage that it keeps alive although the model has let go of it."""
        for value in compress(self._values, map(is_not, self._current_values(), self._values)):
            entries = (
                value.values() if isinstance(value, dict) else value if isinstance(value, list | tuple) else [value]
            )
            for entry in entries:
                if isinstance(entry, Tensor | nn.Module):
                    return entry
        return next(compress(self._memory, map(ne, map(self._address, self._tensors), self._tensor_facts[0])), None)

    def assignments(self) -> Iterator[tuple[tuple[dict[Any, Any], Any], str, Any]]:
        """Each entry that has another value now: its dict and key, its name, and the recorded value."""
        seen = set()
        for index in compress(count(), map(is_not, self._current_values(), self._values)):
            holder, key, then = self._dicts[index], self._keys[index], self._values[index]
            if (id(holder), key) not in seen and not self._same(dict.get(holder, key, ABSENT), then):
                seen.add((id(holder), key))
                yield (holder, key), f"{self._labels[id(holder)]}.{key}".lstrip("."), then

    def owner_of(self, attributes: dict[Any, Any]) -> object | None:
        return next((each for each in self._objects if getattr(each, "__dict__", None) is attributes), None)

    def moved_tensors(self) -> Iterator[Tensor]:
        return compress(self._tensors, map(ne, map(self._address, self._tensors), self._tensor_facts[0]))

    def as_of_now(self) -> "Guard":
        """A copy with the present values, to which later additions do not extend."""
        now = copy.copy(self)
        vars(now).update({name: list(value) for name, value in vars(self).items() if isinstance(value, list)})
        now.refresh()
        return now

    @contextmanager
    def rewound(self) -> Iterator[str | None]:
        """Puts the recorded values back meanwhile. Gives the name of something that it could not put back."""
        indices = list(compress(count(), map(is_not, self._current_values(), self._values)))
        with swapped([(self._dicts[index], self._keys[index], self._values[index]) for index in indices]):
            yield self._changed_values() or self._changed_size() or self._changed_tensor(facts=1)

    def _changed_values(self) -> str | None:
        for _, label, _ in self.assignments():
            return label
        for read, now, then in zip(self._readers, self._current_readings(), self._readings, strict=True):
            if not self._same(now, then):
                return self._labels[id(read)]
        for value in compress(self._objects, map(is_not, map(type, self._objects), self._types)):
            return f"the class of {self._labels[id(value)]}"
        return None

    def _changed_size(self) -> str | None:
        sizes = list(map(len, self._namespaces))
        for index in compress(count(), map(ne, sizes, self._sizes)):
            namespace = self._namespaces[index]
            if added := self.names.intersection(namespace) - self._keys_seen[index]:
                return f"{self._labels[id(namespace)]}.{min(added)}".lstrip(".")
        self._sizes = sizes  # so that the next check is quick again
        for container, length in (*zip(self._containers, self._lengths, strict=True), *zip(self._empty, repeat(0))):
            if len(container) != length:
                return self._labels[id(container)] or "an attribute"
        return None

    def _changed_tensor(self, facts: int) -> str | None:
        """The first fact is the address."""
        for facts_now, facts_then in zip(self._current_tensor_facts()[:facts], self._tensor_facts, strict=False):
            for tensor, now, then in zip(self._tensors, facts_now, facts_then, strict=True):
                if now != then:
                    return self._labels[id(tensor)]
        return None

    def refresh(self) -> None:
        """Record the present values of the same facts. A shallow copy keeps the old ones."""
        now, then, self._equal = list(self._current_values()), self._values, {}
        for index in list(compress(count(), map(is_not, now, then))):
            if type(then[index]) in (list, dict) and self._same(now[index], then[index]):
                # Other facts follow the contents of this one, and not of an equal one.
                self._equal[index], now[index] = now[index], then[index]
        self._values = now
        if any(self._empty):
            self._containers = [*self._containers, *filter(len, self._empty)]
            self._empty = [container for container in self._empty if not len(container)]
        self._lengths = list(map(len, self._containers))
        self._tensor_facts = self._current_tensor_facts()
        self._readings = self._current_readings()
        self._types = list(map(type, self._objects))
        if (sizes := list(map(len, self._namespaces))) != self._sizes:
            self._sizes, self._keys_seen = sizes, list(map(frozenset, self._namespaces))

    def roll_back(self) -> None:
        """Undo what a call has assigned or appended, so that it can be run again."""
        for index in list(compress(count(), map(is_not, self._current_values(), self._values))):
            holder, key, value = self._dicts[index], self._keys[index], self._values[index]
            if value is ABSENT:
                del holder[key]
            elif (equal := self._equal.get(index)) is not None:
                holder[key] = equal
                equal.clear()
                equal.extend(value) if isinstance(equal, list) else equal.update(value)
            else:
                holder[key] = value
        for container, length in (*zip(self._containers, self._lengths, strict=True), *zip(self._empty, repeat(0))):
            while len(container) > length and isinstance(container, dict | list | deque):
                container.popitem() if isinstance(container, dict) else container.pop()
        for namespace, seen in zip(self._namespaces, self._keys_seen, strict=True):
            if isinstance(namespace, dict):
                for name in self.names.intersection(namespace) - seen:
                    del namespace[name]

    def _readings_hold(self) -> bool:
        """Most are the very same objects, and need no call of ``_same``."""
        now, then = self._current_readings(), self._readings
        others = list(map(is_not, now, then))
        return all(map(self._same, compress(now, others), compress(then, others)))

    def _current_values(self) -> Any:
        return map(dict.get, self._dicts, self._keys, repeat(ABSENT))

    def _current_tensor_facts(self) -> list[list[Any]]:
        return [list(map(self._address, self._tensors)), list(map(_needs_gradient, self._tensors))]

    def _current_readings(self) -> list[Any]:
        return [read() for read in self._readers]

    def _same(self, now: Any, then: Any) -> bool:
        if now is then:
            return True
        if type(now) is not type(then) or id(then) in self.unique:
            return False
        if type(now) in (tuple, list):
            return len(now) == len(then) and (all(map(is_, now, then)) or all(map(self._same, now, then)))
        if type(now) is dict:
            return self._same(list(now), list(then)) and all(map(self._same, now.values(), then.values()))
        if type(now) in (float, range):  # 0.0 and -0.0 are equal, and so are some ranges with other steps
            return bool(now == then) and repr(now) == repr(then)
        return type(now) in _VALUES and now == then
