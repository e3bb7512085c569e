"""Step times without waiting for the device.

On a GPU each mark is a CUDA event, so time is read on the device's own timeline and work that is
still queued is not blamed on the data loader. A step is handed out once its last event has passed.
"""

import sys
import time
from collections import defaultdict, deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from lightning_fastpath.metrics.batches import Load

Mark = Any  # a CUDA event, or seconds on the host
HOST_LIMITS = 0.85  # the host's share of an eager call, from which the device is taken to wait for it
SECONDS_BETWEEN_READINGS = 0.1  # reading many steps at once is cheaper, but a long burst of logging idles the device


class CallTime(NamedTuple):
    host_ms: float  # until all was launched
    total_ms: float

    @property
    def waits_for_host(self) -> bool:
        return self.host_ms >= HOST_LIMITS * self.total_ms


class StepTime(NamedTuple):
    step: int
    milliseconds: float
    data_wait_milliseconds: float
    samples: int | None = None
    tokens: int | None = None
    flops: float | None = None


class StepTotals:
    """The sums over any number of steps. An amount that one of them lacks is unknown."""

    def __init__(self) -> None:
        self._count, self._sums = 0, StepTime(0, 0.0, 0.0, 0, 0, 0.0)

    def add(self, time: StepTime) -> None:
        self._count += 1
        self._sums = StepTime(time.step, *map(_total, zip(self._sums[1:], time[1:], strict=True)))

    def mean(self) -> StepTime | None:
        """Under the last step's number."""
        sums: tuple[Any, ...] = self._sums[1:]
        return StepTime(self._sums.step, *(each and each / self._count for each in sums)) if self._count else None


@dataclass(slots=True)
class _OpenStep:
    step: int = 0
    amounts: list[tuple[int | None, int | None, float | None]] = field(default_factory=list)  # as in StepTime
    spans: list[tuple[Mark, Mark]] = field(default_factory=list)
    waits: list[tuple[Mark, Mark]] = field(default_factory=list)


class StepClock:
    """A step lasts from the end of the one before to its own end, over all its batches, less any pause."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._on_gpu = device.type == "cuda"
        self._open = _OpenStep()
        self._closed: deque[_OpenStep] = deque()
        self._start: Mark | None = None
        self._fetch: Mark | None = None
        self._pause: tuple[str, float] | None = None
        self.paused_seconds: dict[str, float] = defaultdict(float)  # by cause, on the host's clock
        self.ended_steps = 0
        self._spare: list[Mark] = []  # events that have been read
        self._listeners: list[Callable[[list[StepTime]], None]] = []

    def subscribe(self, listener: Callable[[list[StepTime]], None]) -> None:
        self._listeners.append(listener)

    def collect(self, wait: bool = False) -> None:
        """Hand the steps that have finished to each listener. With ``wait``, those are all that have ended."""
        if steps := list(self._finished(wait)):
            for listener in self._listeners:
                listener(steps)

    def pause(self, cause: str) -> None:
        """What happens from here to the next fetch is not training."""
        self._end_pause()
        self._start, self._fetch, self._pause = None, None, (cause, time.perf_counter())

    def fetch_begins(self) -> None:
        if self._fetch is None:
            self._end_pause()
            self._fetch = self._mark()

    def batch_begins(self) -> None:
        self._end_pause()
        now = self._mark()
        fetch = now if self._fetch is None else self._fetch
        self._open.waits.append((fetch, now))
        if self._start is None:
            self._start = fetch

    def batch_ends(self, load: Load, flops: float | None) -> None:
        now, step = self._mark(), self._open
        step.spans.append((step.waits[-1][0] if self._start is None else self._start, now))
        step.amounts.append((load.samples, load.tokens, flops))
        self._start, self._fetch = now, None

    def step_ends(self, step: int) -> None:
        self._open.step, self.ended_steps = step, self.ended_steps + 1
        self._closed.append(self._open)
        self._open = _OpenStep()

    def _finished(self, wait: bool) -> Iterator[StepTime]:
        for _ in range(self._count_finished(wait)):
            step = self._closed.popleft()
            totals = step.amounts[0] if len(step.amounts) == 1 else map(_total, zip(*step.amounts, strict=True))
            yield StepTime(step.step, _milliseconds(step.spans), _milliseconds(step.waits), *totals)
            if not isinstance(last := step.spans[-1][1], float):  # which starts the next step, and so is still needed
                marks = {id(mark): mark for span in (*step.spans, *step.waits) for mark in span if mark is not last}
                self._spare += marks.values()

    def _count_finished(self, wait: bool) -> int:
        """Events pass in order, so the newest that has passed answers for all before it."""
        for running, step in enumerate(reversed(self._closed)):
            last = step.spans[-1][1]
            if wait and not isinstance(last, float):
                last.synchronize()
            if isinstance(last, float) or last.query():
                return len(self._closed) - running
        return 0

    def _end_pause(self) -> None:
        if self._pause:
            (cause, since), self._pause = self._pause, None
            self.paused_seconds[cause] += time.perf_counter() - since

    def _mark(self) -> Mark:
        if not self._on_gpu:
            return time.perf_counter()
        # Unlike torch.cuda.Event, this one finds its stream in C++.
        event = self._spare.pop() if self._spare else torch.Event(self._device, enable_timing=True)
        event.record()
        return event


def _total(amounts: tuple[Any, ...]) -> Any:
    return None if None in amounts else sum(amounts)


def _milliseconds(spans: list[tuple[Mark, Mark]]) -> float:
    total = 0.0
    for start, end in spans:
        total += (end - start) * 1e3 if isinstance(start, float) else start.elapsed_time(end)
    return total


def synchronized_time(device: torch.device) -> float:
    if device.type == "cuda":
        torch.cuda.synchronize(device)
    return time.perf_counter()


def peak_memory_gib(device: torch.device) -> float | None:
    """On a GPU the reserved memory, which unlike the allocated includes the pools of CUDA graphs."""
    if device.type == "cuda":
        if torch.cuda.get_allocator_backend() == "pluggable":  # the user's own keeps no statistics
            return None
        return torch.cuda.memory_stats_as_nested_dict(device)["reserved_bytes"]["all"]["peak"] / 2**30
    if sys.platform == "win32":
        return None
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (2**30 if sys.platform == "darwin" else 2**20)
