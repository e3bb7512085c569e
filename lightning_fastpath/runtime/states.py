"""The states of a cache entry and of a region. ``docs/internals/architecture.md`` has their diagram."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from lightning_fastpath.compile.program import Program
from lightning_fastpath.compile.spec import CompileConfig
from lightning_fastpath.core.calls import Call
from lightning_fastpath.core.reasons import Reason

if TYPE_CHECKING:
    from lightning_fastpath.runtime.prepare import Prepared
    from lightning_fastpath.runtime.runners import Runner


@dataclass(frozen=True)
class Failures:
    """What a later preparation need not try again."""

    configs: Mapping[CompileConfig, Reason] = field(default_factory=dict)
    capture: Reason | None = None


@dataclass(frozen=True)
class Cold:
    """Analysed, and not yet known to be common enough to prepare."""


@dataclass(frozen=True)
class Probing:
    """Running the user's own code behind our autograd node, to see which outputs get a gradient."""

    runner: "Runner"
    since: int  # in steps that had a call of this entry


@dataclass(frozen=True)
class Active:
    """Verified, and serving calls."""

    runner: "Runner"
    prepared: "Prepared"
    failures: Failures

    @property
    def program(self) -> Program:
        return self.prepared.program

    @property
    def faults(self) -> tuple[Reason, ...]:
        return self.prepared.faults

    @property
    def declined(self) -> Mapping[str, Reason]:
        return self.prepared.declined


@dataclass(frozen=True)
class Invalidated:
    """Its runner has failed in a way that a plainer one will not. It is prepared again."""

    failures: Failures


@dataclass(frozen=True)
class Disabled:
    """In eager for the rest of the run."""

    faults: tuple[Reason, ...]
    declined: Mapping[str, Reason] = field(default_factory=dict)


EntryState = Cold | Probing | Active | Invalidated | Disabled


@dataclass(frozen=True)
class Dispatching:
    """The region's calls go to its cache entries."""


@dataclass(frozen=True)
class Split:
    """It cannot be one region. The calls beneath it take its place."""

    reason: Reason
    parts: Sequence[Call] = ()  # if it has chosen them itself
    without_graphs: Sequence[Call] = ()  # those of them that would lose by one


@dataclass(frozen=True)
class Dropped:
    """It works, but eager is as fast."""

    reason: Reason


RegionState = Dispatching | Split | Dropped
