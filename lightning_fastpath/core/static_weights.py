"""Fixed memory for weights that move, as those of a teacher do that is updated through ``.data =``."""

import weakref
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor

from lightning_fastpath._compat.tensors import foreach_copy_, storage_id
from lightning_fastpath.core.allocation import lasting
from lightning_fastpath.core.pytree import OpaqueValue, flatten

_data, _form = attrgetter("data"), attrgetter("shape", "dtype", "device")


class _PendingCall:
    """Its backward pass will read the fixed memory. Autograd's graph holds it."""

    def __init__(self, sources: list[Tensor]) -> None:
        self.sources = sources  # held, so that an equal address means the same memory

    def __call__(self, *_: Any) -> None:
        self.sources = []


class StaticWeights:
    """The tensors point at copies while their region runs. So guards, casts and graphs see one address."""

    def __init__(self, tensors: Sequence[Tensor]) -> None:
        self.tensors = list(tensors)
        with lasting(tensors[0].device):
            self._copies = _laid_out_alike(self.tensors)
        self._forms, self._addresses = _forms(self._copies), _addresses(self._copies)
        self._storages = set(map(storage_id, self._copies))
        self._pending: weakref.WeakSet[_PendingCall] = weakref.WeakSet()

    @contextmanager
    def in_force(self) -> Iterator[Callable[[Any], Any]]:
        """Gives a function through which to pass the call's result."""
        own = list(map(_data, self.tensors))
        is_needed = any(call.sources and _addresses(call.sources) != _addresses(own) for call in self._pending)
        if is_needed or _forms(own) != self._forms:
            yield lambda result: result
            return
        foreach_copy_(self._copies, own)
        for tensor, copy in zip(self.tensors, self._copies, strict=True):
            tensor.data = copy
        try:
            yield partial(self._note_result, own)
        finally:
            foreach_copy_(own, self._copies)  # the call may have updated some
            for tensor, data, address in zip(self.tensors, own, self._addresses, strict=True):
                if tensor.data_ptr() == address:
                    tensor.data = data

    def _note_result(self, sources: list[Tensor], result: Any) -> Any:
        self._pending.add(call := _PendingCall(sources))
        with suppress(OpaqueValue):  # such a region is split
            outputs = flatten(result)[0]
            for output in outputs:
                if storage_id(output) in self._storages and id(output) not in set(map(id, self.tensors)):
                    self._point_at_source(output, sources)
            for node in {output.grad_fn for output in outputs}:
                if node is not None:
                    node.register_hook(call)
        return result

    def _point_at_source(self, view: Tensor, sources: list[Tensor]) -> None:
        for copy, source in zip(self._copies, sources, strict=True):
            offset = view.storage_offset() - copy.storage_offset()
            if storage_id(copy) == storage_id(view) and 0 <= offset < copy.numel() and view.dtype == copy.dtype:
                view.data = source.as_strided(view.shape, view.stride(), source.storage_offset() + offset)


def _laid_out_alike(tensors: Sequence[Tensor]) -> list[Tensor]:
    """Those that share a storage share one here too, as cuDNN wants it of an RNN's weights."""
    sharing: dict[int, int] = defaultdict(int)
    for tensor in tensors:
        sharing[storage_id(tensor)] += 1
    storages = {storage_id(each): each.untyped_storage() for each in tensors if sharing[storage_id(each)] > 1}
    storages = {key: storage.clone() for key, storage in storages.items()}  # type: ignore[no-untyped-call]

    def copy_of(tensor: Tensor) -> Tensor:
        if (storage := storages.get(storage_id(tensor))) is None:
            return torch.empty_like(tensor)
        return tensor.new_empty(0).set_(storage, tensor.storage_offset(), tensor.shape, tensor.stride())

    return [copy_of(tensor.detach()) for tensor in tensors]


def _forms(tensors: Sequence[Tensor]) -> list[Any]:
    return [*map(_form, tensors), *map(Tensor.stride, tensors)]


def _addresses(tensors: Sequence[Tensor]) -> list[int]:
    return list(map(Tensor.data_ptr, tensors))
