"""Tensors in a ``functools`` cache, such as masks and position embeddings that are built once for each size."""

import functools
import gc
from collections.abc import Container, Iterator
from typing import Any, NamedTuple

from lightning_fastpath._compat.tensors import storage_id
from lightning_fastpath.core.observer import tensors_in
from lightning_fastpath.core.pytree import is_ordinary

CACHE = type(functools.cache(print))


class CachedResult(NamedTuple):
    cache: Any
    key: Any
    value: Any

    @property
    def storages(self) -> set[int]:
        return _storages(self.value)

    def is_kept(self) -> bool:
        """False once it is evicted or the cache is cleared."""
        return any(value is self.value for _, value in _items(self.cache))


class VisitedCache:
    def __init__(self, cache: Any) -> None:
        """Before the call can have used it."""
        self._cache = cache
        self.earlier = list(self._results())

    def has_gained_tensors(self, lasting: Container[int]) -> bool:
        """That a later call can find. None will, if the key has a tensor whose storage is not ``lasting``."""
        known = {id(each.value) for each in self.earlier}
        new = (each for each in self._results() if id(each.value) not in known)
        return any(all(storage in lasting for storage in _storages(each.key)) for each in new)

    def _results(self) -> Iterator[CachedResult]:
        return (CachedResult(self._cache, key, value) for key, value in _items(self._cache) if _storages(value))


def _storages(value: Any) -> set[int]:
    return set(map(storage_id, filter(is_ordinary, tensors_in(value))))


def _items(cache: Any) -> list[tuple[Any, Any]]:
    """Only the collector can list them."""
    found, info = gc.get_referents(cache), cache.cache_info()
    if info.maxsize is None:
        return [item for each in found if type(each) is dict and each is not vars(cache) for item in each.items()]
    # After a bounded cache's class come three for each item: its key, its result and the class of its link.
    return list(zip(found[1::3], found[2::3], strict=False))[: info.currsize]
