"""Tensors in a ``functools`` cache, such as masks and position embeddings that are built once for each size."""

import functools
import gc
from collections.abc import Iterator
from itertools import chain, repeat
from operator import is_
from typing import Any, NamedTuple

from torch import Tensor

from lightning_fastpath.core.observer import tensors_in
from lightning_fastpath.core.pytree import is_ordinary

CACHE = type(functools.cache(print))


class CachedResult(NamedTuple):
    cache: Any
    value: Any
    tensors: list[Tensor]

    def is_kept(self) -> bool:
        """False once it is evicted or the cache is cleared."""
        return any(map(is_, _contents(self.cache), repeat(self.value)))


class VisitedCache:
    def __init__(self, cache: Any) -> None:
        """Before the call can have used it."""
        self._cache = cache
        self.earlier = list(self._results())

    def has_gained_tensors(self) -> bool:
        return not {id(each.value) for each in self.earlier}.issuperset(id(each.value) for each in self._results())

    def _results(self) -> Iterator[CachedResult]:
        for value in _contents(self._cache):
            if tensors := list(filter(is_ordinary, tensors_in(value))):
                yield CachedResult(self._cache, value, tensors)


def _contents(cache: Any) -> Iterator[Any]:
    """Only the collector can list them. A bounded cache refers to its results, and an unbounded one's table does."""
    referents = [each for each in gc.get_referents(cache) if each is not vars(cache)]
    tables = [each for each in referents if type(each) is dict] if cache.cache_info().maxsize is None else []
    return chain(*map(dict.values, tables)) if tables else iter(referents)
