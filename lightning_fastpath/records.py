"""Plain data that passes between the layers."""

from dataclasses import dataclass, field
from typing import Literal


def join_path(*parts: str) -> str:
    return ".".join(part for part in parts if part)


@dataclass(frozen=True)
class Call:
    """A call of a sub-module's method, with the calls into other sub-modules that it made."""

    module_path: str
    method: str = "forward"
    children: tuple["Call", ...] = field(default=(), compare=False)

    @property
    def path(self) -> str:
        if self.method == "forward" and self.module_path:
            return self.module_path
        return join_path(self.module_path, self.method)


@dataclass(frozen=True)
class RegionRecord:
    """What one region really runs as."""

    path: str
    backend: str
    status: Literal["active", "fallback"]
    dtype: str | None = None  # of its convolutions and matrix products, such as "bfloat16" or "bfloat16+float32"
    reason: str | None = None
    compiled_blocks: int = 0
    cuda_graph: bool = False
    verified: bool = False
    fast_calls: int = 0
    graph_replays: int = 0
    difference: float | None = None  # from eager's outputs or gradients when it was verified, relative to their size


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
