"""The memory pools that the graphs of one run share, and giving them up when eager needs the room."""

import weakref
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from operator import attrgetter
from typing import Any, Protocol

import torch

from lightning_fastpath.core.log import logger
from lightning_fastpath.cudagraphs import capture

_MANY_PENDING = 2
_TOLERATED_SLACK = 256 << 20
_TOLERATED_GROWTH = 32 << 20  # of a pool, by work that borrows it
_is_held = attrgetter("is_held")


class Pool:
    """Memory that graphs take turns in. Only a call that waits for its backward pass leaves anything there."""

    def __init__(self, handle: Any) -> None:
        self.handle = handle
        self.reserved_bytes = 0
        self._holder: weakref.ref[Any] | None = None

    @property
    def is_held(self) -> bool:
        return self._holder is not None and self._holder() is not None

    busy = is_held

    def hold_for(self, call: object | None) -> None:
        """Until ``call`` is garbage, or this is called with None."""
        self._holder = None if call is None else weakref.ref(call)

    def grow(self, size: int) -> None:
        self.reserved_bytes += size


class ScratchPool(Pool):
    """For backward passes alone, which leave nothing there."""


class StackedPool(Pool):
    """One call's place in memory that many pending calls share.

    What a call saves for its backward pass is never freed, and later captures get the rest. So its replay would
    overwrite what those have saved, and has to wait until none of them is pending.
    """

    def __init__(self, earlier: "Sequence[StackedPool]") -> None:
        super().__init__(earlier[0].handle if earlier else capture.new_pool())
        self._later: list[StackedPool] = []
        for pool in earlier:
            pool._later.append(self)

    @property
    def busy(self) -> bool:
        return self.is_held or any(map(_is_held, self._later))


class Graphs(Protocol):
    """The graphs of one call."""

    def release_gradients(self) -> None: ...

    def destroy(self) -> None: ...


class Owner(Protocol):
    """It holds graphs, and captures them again when they are needed."""

    def pools(self) -> Iterable[Pool]: ...

    def release(self) -> None: ...

    def evict(self) -> None: ...


class GraphMemory:
    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.captures = 0
        self._owners: weakref.WeakSet[Owner] = weakref.WeakSet()
        self._graphs: weakref.WeakSet[Graphs] = weakref.WeakSet()  # also those that only a pending call holds
        self._recaptures_next_step = self._is_trimming = False
        self._stacks = True
        self._trimmed = 0  # the bytes that were reserved after the step of the last trim
        self._unlendable: set[object] = set()  # the borrowers whose work does not suit a pool

    def add_owner(self, owner: Owner) -> None:
        self._owners.add(owner)

    def add_graphs(self, graphs: Graphs) -> None:
        self._graphs.add(graphs)

    def pool_for_capture(self, may_stack: bool) -> Pool:
        self.captures += 1
        if idle := self._largest_idle_pool():
            return idle
        stack = [pool for pool in self._pools() if isinstance(pool, StackedPool)]
        if not all(pool.is_held for pool in stack):  # calls come in no fixed order, so a stack would grow without end
            self._stacks, self._recaptures_next_step = False, True
        return StackedPool(stack) if may_stack and self._stacks and self._many_pend() else Pool(capture.new_pool())

    def pool_for_backward(self, forward: Pool) -> Pool:
        """Mostly the forward pass's, whose activations it can reuse. Many pending calls share one for it instead."""
        if not (isinstance(forward, StackedPool) or self._many_pend()):
            return forward
        scratch = (pool for pool in self._pools() if isinstance(pool, ScratchPool))
        return next(scratch, None) or ScratchPool(capture.new_pool())

    def largest_shape_comes(self) -> None:
        """Eager code around graphs leaves a set of segments for each size that was a record. This call's fit all."""
        if self.device.type == "cuda" and torch.cuda.memory_reserved(self.device) > self._trimmed + _TOLERATED_SLACK:
            torch.cuda.empty_cache()
            self._is_trimming = True

    def make_room(self) -> bool:
        """Before eager work, which cannot use the pools: give them up unless the device has room for both."""
        for graphs in self._graphs:
            graphs.release_gradients()
        held = sum(pool.reserved_bytes for pool in self._pools())
        if held and capture.spare_bytes(self.device) < held:
            logger.debug("CUDA graphs are released: eager work needs their %d MiB", held >> 20)
            self._release()
            return False
        return True

    @contextmanager
    def lent_to(self, borrower: object) -> Iterator[None]:
        """For a moment of eager work that keeps nothing. In an idle pool it needs no memory of its own."""
        pool = self._largest_idle_pool()
        if self.device.type != "cuda" or pool is None or borrower in self._unlendable:
            with capture.returning_memory(self.device):
                yield
            return
        reserved, is_clean = torch.cuda.memory_reserved(self.device), False
        try:
            with capture.working_in(self.device, pool.handle) as held:
                yield
                is_clean = not held()
        finally:
            # A replay would overwrite what is left there, and a pool never shrinks.
            if not is_clean or torch.cuda.memory_reserved(self.device) > reserved + _TOLERATED_GROWTH:
                self._unlendable.add(borrower)
                self.evict()

    def evict(self) -> bool:
        """Give up all graphs, at no cost to their budget of captures. Returns whether there were any."""
        had_graphs = bool(self._pools())
        if had_graphs:
            logger.debug("CUDA graphs are evicted, to be captured again")
            self._evict()
            capture.make_space(self.device)
        return had_graphs

    def evict_for_preparation(self) -> None:
        """Verifying needs as much memory as an eager step."""
        self._recaptures_next_step |= self.evict()

    def step_begins(self) -> None:
        """After a preparation, capture all anew in the step's own order, in which the pools pack as eager does."""
        if self._recaptures_next_step:
            self.evict()
            self._recaptures_next_step = False
        if self._is_trimming:
            self._is_trimming, self._trimmed = False, torch.cuda.memory_reserved(self.device)

    def destroy(self) -> None:
        """Free the graphs even where a kept loss or traceback still refers to a call. Its backward pass is eager."""
        self._release()
        for graphs in self._graphs:
            graphs.destroy()

    def _release(self) -> None:
        for owner in self._owners:
            owner.release()

    def _evict(self) -> None:
        for owner in self._owners:
            owner.evict()

    def _many_pend(self) -> bool:
        return sum(pool.is_held for pool in self._pools()) >= _MANY_PENDING

    def _largest_idle_pool(self) -> Pool | None:
        idle = [pool for pool in self._pools() if type(pool) is Pool and not pool.busy]
        return max(idle, key=lambda pool: pool.reserved_bytes, default=None)

    def _pools(self) -> set[Pool]:
        return {pool for owner in self._owners for pool in owner.pools()}
