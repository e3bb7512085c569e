"""What a region changes by running, kept so that a run can be undone."""

import random as python_random
import sys
from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor

from lightning_fastpath._compat.tensors import foreach_mul


class Snapshot:
    def __init__(self, state: Sequence[Tensor], device: torch.device, random: bool = True) -> None:
        self._device = device
        self._state = list(state)
        alike: dict[tuple[torch.dtype, torch.device, int], list[Tensor]] = {}
        for tensor in state:
            alike.setdefault((tensor.dtype, tensor.device, tensor.dim()), []).append(tensor)
        self._copies = [(tensors, _copied(tensors)) for tensors in alike.values()]
        self._random = random_state(device) if random else None
        self._host_random = self._host_rewinds() if random else []

    def again(self) -> "Snapshot":
        """The same things as they are now."""
        return type(self)(self._state, self._device, self._random is not None)

    def covers(self, state: Sequence[Tensor]) -> bool:
        kept = {(tensor.data_ptr(), tensor.shape) for tensor in self._state}
        return all((tensor.data_ptr(), tensor.shape) in kept for tensor in state)

    def has_drawn(self) -> bool:
        return self._random is not None and not all(map(torch.equal, self._random, random_state(self._device)))

    def restore(self) -> None:
        for tensors, values in self._copies:
            for tensor, value in zip(tensors, values(), strict=True):
                tensor.copy_(value)
        for put_back in self._host_random:
            put_back()
        if self._random is not None:
            torch.set_rng_state(self._random[0])
            if self._device.type == "cuda":
                torch.cuda.set_rng_state(self._random[1], self._device)

    def _host_rewinds(self) -> list[Callable[[], None]]:
        """Calls that put Python's and NumPy's generators back as they are now."""
        rewinds: list[Callable[[], None]] = [partial(python_random.setstate, python_random.getstate())]
        if numpy := sys.modules.get("numpy.random"):
            rewinds.append(partial(numpy.set_state, numpy.get_state(legacy=False)))
        return rewinds


class ReplaySnapshot(Snapshot):
    """A call that has a graph draws from torch's generators alone, and the others are slow to copy."""

    def _host_rewinds(self) -> list[Callable[[], None]]:
        return []


def _copied(tensors: list[Tensor]) -> Callable[[], Sequence[Tensor]]:
    """In one launch. A norm's statistics also share one allocation, which is most of what the host spends on them."""
    if tensors[0].dim() > 1:
        return partial(tuple, foreach_mul(tensors, True))  # that changes neither a value nor a dtype
    joined = tensors[0].new_empty(0)  # as `out`, which autocast leaves alone
    if tensors[0].dim() == 0:
        return torch.stack(tensors, out=joined).unbind
    return partial(torch.cat(tensors, out=joined).split, list(map(Tensor.numel, tensors)))


def random_state(device: torch.device) -> list[Tensor]:
    return [torch.get_rng_state(), *([torch.cuda.get_rng_state(device)] if device.type == "cuda" else [])]
