"""What a rewrite is given, and what it may ask for."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Protocol

import torch
from torch import Tensor, fx, nn

from lightning_fastpath._compat.modules import parameter_table
from lightning_fastpath.config import Option, RegionOptions
from lightning_fastpath.core.global_state import GlobalState

GraphPass = Callable[[fx.GraphModule], Counter[str]]
UNCOMPILED = "fastpath_uncompiled"  # in a node's `meta`: it and all that reads it run in eager, after the compiled code


@dataclass(frozen=True)
class Site:
    """A region as one real call showed it."""

    options: RegionOptions
    global_state: GlobalState
    modules: Sequence[nn.Module]  # those that ran
    only_cast: Sequence[tuple[nn.Parameter, int]]  # those that nothing but autocast looks at, with how often it does
    draws_random_maps: bool
    one_path: bool  # every call runs the same operations as this one
    graph: bool  # it will be captured
    earlier: frozenset[str] = frozenset()  # the rewrites already applied
    module_layouts: Mapping[nn.Module, torch.memory_format] = field(default_factory=dict)  # from their edits
    planned_attention: int = 0  # calls of cuDNN's attention, if their sizes vary
    draws_in_attention: bool = False
    has_grouped_matmuls: bool = False  # that loop on the host
    # If only these modules draw random maps: the order in which eager has the dimensions of each one's input in memory
    dropout_orders: Mapping[nn.Module, tuple[int, ...]] = field(default_factory=dict)

    @property
    def ambient(self) -> GlobalState:
        """The released name of ``global_state``."""
        return self.global_state

    def layouts(self, parameters: Sequence[nn.Parameter]) -> list[torch.memory_format]:
        """The layout in which the region will want each weight."""
        layouts = {id(parameter_table(module).get("weight")): each for module, each in self.module_layouts.items()}
        return [layouts.get(id(parameter), torch.contiguous_format) for parameter in parameters]


@dataclass(frozen=True)
class Edit:
    """All of it is in force only while the region runs."""

    counts: Mapping[str, int] = field(default_factory=dict)  # more can be counted at run time, with `count`
    mixins: Sequence[tuple[nn.Module, type]] = ()
    weights: Callable[[], Iterable[tuple[Tensor, Tensor]]] | None = None  # stand-ins, for each forward
    graph_pass: GraphPass | None = None
    before_call: Callable[[], None] | None = None  # runs outside any graph
    dry_run: Callable[[], AbstractContextManager[None]] | None = None  # around a first pass, which is thrown away
    declined: Mapping[str, str] = field(default_factory=dict)  # what it leaves out, and why
    layouts: Mapping[nn.Module, torch.memory_format] = field(default_factory=dict)  # that its mixins give to modules
    around: Callable[[], AbstractContextManager[None]] | None = None  # each forward and backward pass


class ConflictingEdits(Exception):
    """Two edits have a stand-in for the same weight."""


@dataclass(frozen=True)
class Declined:
    reason: str


class Rewrite(Protocol):
    name: str
    options: Sequence[Option] = ()  # its own

    def check(self, options: RegionOptions, device_type: str | None) -> None:
        """Raise ConfigError if the options demand this rewrite where it cannot exist. Most have no such option."""
        return

    def prepare(self, site: Site) -> Edit | Declined | None:
        """None if the rewrite is switched off, or the region has nothing for it."""

    def alternatives(self, module: nn.Module, device_type: str) -> Iterable[tuple[Option, str | bool]]:
        """The values of its options that ``tune=True`` should time on this region, in place of "auto"."""
        return ()


class Deferred(Tensor):
    """A result that a rewrite has not computed yet. It is resolved before it leaves eager code."""

    def resolve(self) -> Tensor:
        raise NotImplementedError


def resolve(tensor: Tensor) -> Tensor:
    return tensor.resolve() if isinstance(tensor, Deferred) else tensor


_tally: ContextVar[Counter[str] | None] = ContextVar("fastpath_tally", default=None)


def count(counts: Mapping[str, int]) -> None:
    """Note work at the moment that it really runs."""
    if (tally := _tally.get()) is not None:
        tally.update(counts)


@contextmanager
def tallied() -> Iterator[Counter[str]]:
    tally: Counter[str] = Counter()
    token = _tally.set(tally)
    try:
        yield tally
    finally:
        _tally.reset(token)
