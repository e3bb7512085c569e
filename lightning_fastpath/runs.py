"""The run record: what a ``fit``, ``bench`` or ``sweep`` measured, and on what."""

import os
from dataclasses import asdict, dataclass, field
from datetime import datetime, timezone
from pathlib import Path
from typing import Any, Literal

from lightning_fastpath.core import storage

FILE_NAME = "fastpath-run.json"
_KIND, _VERSION = "run", 1
_LARGEST = 1e15  # far above any real figure, and safe to square


@dataclass(frozen=True)
class Kernel:
    """A CUDA kernel's time in one step, or on a CPU an operator's own time."""

    name: str
    ms: float
    calls: float = 1.0

    def __post_init__(self) -> None:
        _check_range("a kernel's time or count", self.ms, self.calls)


@dataclass(frozen=True)
class Measurement:
    name: str
    step_ms: tuple[float, ...]  # the steady steps of a fit, or each round's mean step, in order
    samples_per_step: float | None = None
    peak_memory_gib: float | None = None
    warm_up_s: float | None = None
    phases_ms: dict[str, tuple[float, ...]] = field(default_factory=dict)  # forward, backward, optimizer, data_wait
    kernels: tuple[Kernel, ...] = ()
    report: dict[str, Any] | None = None  # FastPath's report().to_dict()
    processes: int = 1  # the series hold as many equal parts, each from a process of its own
    memory_gib: tuple[float, ...] = ()  # the peak in each round
    value: int | None = None  # of what a sweep varies
    group: int | None = None  # the measurements of one group took turns, round by round
    host_ms: tuple[float, ...] = ()  # a fixed Python loop around each round, which shows the pace of the machine

    def __post_init__(self) -> None:
        phases = [ms for series in self.phases_ms.values() for ms in series]
        _check_range("a time", *self.step_ms, *self.host_ms, *phases, self.warm_up_s or 0)
        _check_range("a size", *self.memory_gib, self.peak_memory_gib or 0, self.samples_per_step or 0, self.value or 0)
        if self.processes < 1 or len(self.step_ms) % self.processes:
            raise ValueError(f"{len(self.step_ms)} step times cannot come from {self.processes} processes")

    @property
    def label(self) -> str:
        return self.name if self.value is None else f"{self.name}@{self.value}"


@dataclass(frozen=True)
class Run:
    command: Literal["fit", "bench", "sweep"]
    name: str
    created: str  # ISO 8601
    environment: dict[str, str | int | None]
    variants: tuple[Measurement, ...]
    settings: dict[str, Any] = field(default_factory=dict)  # such as the precision and the function's arguments
    swept: str | None = None  # "batch_size", "image_size" or "threads"

    def __post_init__(self) -> None:
        if not self.variants:
            raise ValueError("`variants` is empty")

    def save(self, path: storage.FilePath) -> None:
        storage.save(record_path(path), _KIND, _VERSION, asdict(self))

    @classmethod
    def load(cls, path: storage.FilePath) -> "Run":
        return storage.load(record_path(path), _KIND, _VERSION, cls)


def record_path(path: storage.FilePath) -> Path:
    """A folder stands for the record in it."""
    name = os.path.expanduser(path)
    return Path(name, FILE_NAME) if name.endswith(("/", os.sep)) or os.path.isdir(name) else Path(name)


def timestamp() -> str:
    return datetime.now(timezone.utc).isoformat(timespec="seconds")


def _check_range(what: str, *values: float) -> None:
    if any(value < 0 or value > _LARGEST for value in values):
        raise ValueError(f"{what} is negative or absurdly large")
