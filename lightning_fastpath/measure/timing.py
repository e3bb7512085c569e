"""Step times without waiting for the device.

On a GPU each mark is a CUDA event, so time is read on the device's own timeline and work that is
still queued is not blamed on the data loader. A step is handed out once its last event has passed.
"""

import sys
import time
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import torch

Mark = Any  # a CUDA event, or seconds on the host


@dataclass(frozen=True)
class StepTime:
    step: int
    milliseconds: float
    data_wait_milliseconds: float
    samples: int | None


@dataclass
class _OpenStep:
    step: int = 0
    samples: int | None = 0
    spans: list[tuple[Mark, Mark]] = field(default_factory=list)
    waits: list[tuple[Mark, Mark]] = field(default_factory=list)


class StepClock:
    """A step lasts from the end of the one before to its own end, over all its batches, less any pause."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._open = _OpenStep()
        self._closed: deque[_OpenStep] = deque()
        self._start: Mark | None = None
        self._fetch: Mark | None = None

    def pause(self) -> None:
        """What happens from here to the next fetch is not training."""
        self._start = self._fetch = None

    def fetch_begins(self) -> None:
        if self._fetch is None:
            self._fetch = self._mark()

    def batch_begins(self) -> None:
        now = self._mark()
        fetch = now if self._fetch is None else self._fetch
        self._open.waits.append((fetch, now))
        if self._start is None:
            self._start = fetch

    def batch_ends(self, samples: int | None) -> None:
        now, step = self._mark(), self._open
        step.spans.append((step.waits[-1][0] if self._start is None else self._start, now))
        step.samples = None if samples is None or step.samples is None else step.samples + samples
        self._start, self._fetch = now, None

    def step_ends(self, step: int) -> None:
        self._open.step = step
        self._closed.append(self._open)
        self._open = _OpenStep()

    def finished(self, wait: bool = False) -> Iterator[StepTime]:
        while self._closed:
            last = self._closed[0].spans[-1][1]
            if not isinstance(last, float):
                if wait:
                    last.synchronize()
                elif not last.query():
                    return
            step = self._closed.popleft()
            yield StepTime(step.step, _milliseconds(step.spans), _milliseconds(step.waits), step.samples)

    def _mark(self) -> Mark:
        if self._device.type != "cuda":
            return time.perf_counter()
        event = torch.cuda.Event(enable_timing=True)
        event.record(torch.cuda.current_stream(self._device))
        return event


def _milliseconds(spans: list[tuple[Mark, Mark]]) -> float:
    return sum((end - start) * 1e3 if isinstance(start, float) else start.elapsed_time(end) for start, end in spans)


def peak_memory_gib(device: torch.device) -> float | None:
    """On a GPU the reserved memory, which unlike the allocated includes the pools of CUDA graphs."""
    if device.type == "cuda":
        return torch.cuda.memory_stats_as_nested_dict(device)["reserved_bytes"]["all"]["peak"] / 2**30
    if sys.platform == "win32":
        return None
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (2**30 if sys.platform == "darwin" else 2**20)
