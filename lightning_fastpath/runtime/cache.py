"""A region's cache entries, found by a call's key and then by their guards."""

import weakref
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from lightning_fastpath._compat.profiler import named_range
from lightning_fastpath.analysis.call import CallInputs
from lightning_fastpath.core.pytree import outline
from lightning_fastpath.runtime import policy
from lightning_fastpath.runtime.entry import CacheEntry

Key = tuple[Any, ...]


def static_key(inputs: CallInputs) -> Key:
    tensors = [(t.shape, t.stride(), t.dtype, t.device, t.requires_grad) for t in inputs.tensors]
    return (inputs.structure, inputs.global_state, *tensors)


def dynamic_key(static: Key) -> Key:
    """What calls have in common that differ only in shapes and numbers."""
    structure, global_state, *tensors = static
    return ("dynamic", outline(structure), global_state, *[(len(shape), *rest) for shape, _strides, *rest in tensors])


class EntryCache:
    def __init__(self) -> None:
        self.entries: list[CacheEntry] = []
        self._by_key: dict[Key, list[CacheEntry]] = {}
        self._made_in: dict[Key, list[int]] = defaultdict(list)  # steps, by dynamic key
        self._forgotten: list[weakref.ref[Any]] = []

    def find(self, key: Key) -> CacheEntry | None:
        candidates = self._by_key.get(key, [])
        with named_range("guards"):
            for index, entry in enumerate(candidates):
                if entry.matches():
                    if index:
                        candidates.insert(0, candidates.pop(index))
                    return entry
        return None

    def add(self, static: Key, entry: CacheEntry) -> None:
        self.entries.append(entry)
        self._by_key.setdefault(dynamic_key(static) if entry.spec.dynamic else static, []).append(entry)
        self._made_in[dynamic_key(static)].append(entry.stats.first_step)

    def forget_outdated(self) -> None:
        """A loop that swaps in new weights in each step would leave a copy of them in each entry."""
        outdated = {entry: held for entry in self.entries if (held := entry.guard.outdated()) is not None}
        # What has outlived its entry is the user's, such as one of several heads that take turns.
        spared = policy.OUTDATED_ENTRIES + sum(reference() is not None for reference in self._forgotten)
        for entry in sorted(outdated, key=lambda entry: -entry.stats.last_step)[spared:]:
            self._forgotten.append(weakref.ref(outdated[entry]))
            entry.release_graphs()
            self.entries.remove(entry)
            for entries in self._by_key.values():
                entries[:] = [each for each in entries if each is not entry]

    def steps_of_similar_entries(self, static: Key) -> list[int]:
        return self._made_in[dynamic_key(static)]

    def left_to_eager(self) -> Iterator[CacheEntry]:
        """The entries that are not prepared, and have no dynamic one to serve their calls."""
        for key, entries in self._by_key.items():
            for entry in entries:
                if not entry.is_decided and (entry.spec.dynamic or not self._by_key.get(dynamic_key(key))):
                    yield entry
