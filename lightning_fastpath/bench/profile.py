"""Where a step's time goes: by phase, by kernel, and the memory that it takes."""

import re
import time
from collections import defaultdict
from contextlib import suppress
from itertools import pairwise
from pathlib import Path
from typing import Any

import torch
from torch.profiler import ProfilerActivity

from lightning_fastpath.metrics.timing import peak_memory_gib, synchronized_time
from lightning_fastpath.runs import Kernel

_YARDSTICK_LOOPS = 200_000  # part of the record's format, since two runs' host_ms are compared


def yardstick_ms() -> float:
    """The time of fixed work that no library has a part in. Cores differ in pace, so call it in the timed thread."""
    began, total = time.perf_counter(), 0
    for number in range(_YARDSTICK_LOOPS):
        total += number * number % 7
    return (time.perf_counter() - began) * 1e3


class PhaseClock:
    """Cuts time into named spans. On a GPU they lie on the device's timeline, so no mark waits for it."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._marks: list[tuple[str | None, Any]] = []
        synchronized_time(device)
        self.mark(None)

    def mark(self, ended: str | None) -> None:
        """The span since the last mark was that phase, or with None is not counted."""
        if self._device.type == "cuda":
            event = torch.cuda.Event(enable_timing=True)
            event.record(torch.cuda.current_stream(self._device))
            self._marks.append((ended, event))
        else:
            self._marks.append((ended, time.perf_counter()))

    def spans_ms(self) -> dict[str, list[float]]:
        synchronized_time(self._device)
        spans = defaultdict(list)
        for (_, start), (phase, end) in pairwise(self._marks):
            if phase:
                spans[phase].append((end - start) * 1e3 if isinstance(start, float) else start.elapsed_time(end))
        return spans


def profiler(device: torch.device) -> torch.profiler.profile:
    on_gpu = [ProfilerActivity.CUDA] if device.type == "cuda" else []
    return torch.profiler.profile(activities=[ProfilerActivity.CPU, *on_gpu])


def kernel_times(profile: torch.profiler.profile, device: torch.device, steps: int) -> list[Kernel]:
    """CUDA kernels on a GPU, and operators' own time on a CPU."""
    ms, calls = defaultdict[str, float](float), defaultdict[str, float](float)
    for event in profile.key_averages():
        if device.type != "cuda":
            name, microseconds = _operator_name(event), event.self_cpu_time_total
        elif event.device_type.name == "CUDA" and not _is_annotation(event):
            name, microseconds = event.key, event.device_time_total
        else:
            continue
        ms[name] += max(microseconds, 0) / 1e3 / steps
        calls[name] += event.count / steps
    return [Kernel(name, ms[name], calls[name]) for name in ms]


def _is_annotation(event: Any) -> bool:
    return bool(event.is_user_annotation or event.key.startswith("FastPath: "))


def _operator_name(event: Any) -> str:
    if "Compiled" in event.key:  # Inductor's C++ kernels have no events, and their graph's name is a hash
        return "(compiled code)"
    if event.key.startswith("enumerate(DataLoader)"):
        return "(data loader)"
    if _is_annotation(event):  # Optimizer.step's spans the whole closure, so its name would mislead
        return "(Python between operators)"
    return str(event.key).removeprefix("autograd::engine::evaluate_function: ")


def reset_peak_memory(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
    else:
        with suppress(OSError):
            Path("/proc/self/clear_refs").write_text("5")  # Linux's request to forget the resident peak


def recent_peak_memory_gib(device: torch.device) -> float | None:
    """Since the last reset, where the system has one."""
    with suppress(OSError):
        if device.type == "cpu" and (found := re.search(rb"VmHWM:\s*(\d+)", Path("/proc/self/status").read_bytes())):
            return int(found[1]) / 2**20
    return peak_memory_gib(device)
