"""The rows of a report. Users' pickles name this module, so it stays where it is."""

from dataclasses import dataclass
from typing import Literal

Limit = Literal["data", "device", "host", "cpu"]


@dataclass(frozen=True)
class RegionRecord:
    """What one region really runs as."""

    path: str
    backend: str
    status: Literal["active", "fallback"]
    dtype: str | None = None  # of its convolutions and matmuls, such as "bfloat16" or "bfloat16+float32"
    reason: str | None = None
    compiled_blocks: int = 0
    cuda_graph: bool = False
    verified: bool = False
    fast_calls: int = 0
    graph_replays: int = 0
    difference: float | None = None  # from eager's outputs or gradients when it was verified, relative to their size
    phase: str = "train"

    @property
    def verification(self) -> str:
        """It was inconclusive where it found no fault, but could have missed one."""
        return "yes" if self.verified else "no" if self.difference is None else "inconclusive"


@dataclass(frozen=True)
class RewriteRecord:
    name: str
    count: int


@dataclass(frozen=True)
class Decision:
    """Something that was not applied, and why."""

    path: str
    what: str
    reason: str


@dataclass(frozen=True)
class Fallback:
    """Regions that run slower than they might, for one kind of reason."""

    paths: tuple[str, ...]
    code: str  # a heading of docs/troubleshooting.md
    cost: str
    reason: str
    line: str | None  # FILE:LINE
    fix: str
    operators: int | None = None  # that it concerns, in one forward pass of each region
    step_ms: float | None = None  # what those regions take of a step now, with their backward pass

    @property
    def measured_cost(self) -> str:
        figures = [f"{self.step_ms:.1f} ms of a step"] if self.step_ms else []
        figures += (
            [f"{self.operators} operator{'s' * (self.operators > 1)} in a forward pass"] if self.operators else []
        )
        return f"{self.cost} ({', '.join(figures)})" if figures else self.cost


@dataclass(frozen=True)
class Summary:
    """How a run went. What has not been measured is None."""

    step_ms: float | None = None
    eager_step_ms: float | None = None
    speed_up: float | None = None
    largest_difference: float | None = None
    peak_memory_gib: float | None = None
    warm_up_s: float | None = None
    paid_off_at_step: int | None = None
    data_wait_share: float | None = None
    validation_s: float | None = None
    checkpoint_s: float | None = None
    steps: int = 0
    saved_s: float | None = None
    accelerated_share: float | None = None
    limited_by: Limit | None = None
