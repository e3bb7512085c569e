"""Two runs side by side."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Any

from lightning_fastpath.bench.pages import figures
from lightning_fastpath.bench.pages.document import Part, Section, Table
from lightning_fastpath.bench.stats import noise
from lightning_fastpath.bench.stats.kernel_names import KernelChange, ranked_changes
from lightning_fastpath.bench.workloads import shown_settings
from lightning_fastpath.errors import ConfigError
from lightning_fastpath.runs import Measurement, Run

_KERNELS_SHOWN = 8
_NOTABLE_HOST_CHANGE = 0.03


@dataclass(frozen=True)
class Comparison:
    before: Measurement
    after: Measurement
    change: noise.Change
    kernels: list[KernelChange]
    host_ratio: float


def compare(first: Run, before: Measurement, second: Run, after: Measurement) -> Comparison:
    # On another CPU or Python, the pace of the host is part of the change and not of the noise.
    same_host = all(first.environment.get(key) == second.environment.get(key) for key in ("cpu", "python"))
    same_run = first == second
    change = noise.change(before, after, same_run=same_run, same_host=same_host)
    if change is None:
        short = min(before, after, key=lambda each: len(each.step_ms))
        raise ConfigError(
            f"{short.label} has {len(short.step_ms)} steady step times, and a verdict takes {noise.MIN_TIMES}. "
            "Train for longer, or use `fastpath bench`."
        )
    kernels = (
        ranked_changes(before.kernels, after.kernels, change.ratio > 1) if before.kernels and after.kernels else []
    )
    host_ratio = noise.host_ratio(before, after) if same_host and not same_run else 1.0
    return Comparison(before, after, change, kernels, host_ratio)


def describe(first: Run, second: Run, comparisons: Sequence[Comparison], left_out: Sequence[str]) -> list[Section]:
    sections = [Section(_title(each), tuple(_details(each))) for each in comparisons]
    if left_out:
        sections.append(Section("Not compared", (f"In one run only: {', '.join(left_out)}",)))
    rows = _differences(first.environment, second.environment)
    sections.append(Section("Environment", (Table(("", "A", "B"), rows) if rows else "The same in both.",)))
    settings = ({"command": run.command, "name": run.name, **shown_settings(run)} for run in (first, second))
    if rows := _differences(*settings):
        sections.append(Section("Settings", (Table(("", "A", "B"), rows),)))
    return sections


def _title(compared: Comparison) -> str:
    names = " -> ".join(dict.fromkeys((compared.before.label, compared.after.label)))
    return f"{names}: {compared.change.verdict}, {figures.percent(compared.change)}"


def _details(compared: Comparison) -> Iterator[Part]:
    before, after = compared.before, compared.after
    series = {"step": (before.step_ms, after.step_ms)}
    series |= {name: (before.phases_ms.get(name, ()), after.phases_ms.get(name, ())) for name in figures.PHASES}
    rows = [
        (
            f"{name.replace('_', ' ')}, ms",
            figures.interval(old, before.processes),
            figures.interval(new, after.processes),
            f"{fmean(new) - fmean(old):+,.2f}",
        )
        for name, (old, new) in series.items()
        if old and new
    ]
    if before.peak_memory_gib is not None and after.peak_memory_gib is not None:
        old, new = before.peak_memory_gib, after.peak_memory_gib
        rows.append(("memory, GiB", figures.number(old), figures.number(new), f"{new - old:+.2f}"))
    yield Table(("", "A", "B", "change"), rows, range(1, 4))
    sizes = before.samples_per_step or 0, after.samples_per_step or 0
    if min(sizes) >= 1 and abs(sizes[1] / sizes[0] - 1) > 0.01:
        per_sample = figures.percent(compared.change.scaled(sizes[0] / sizes[1]))
        yield f"A step has {sizes[0]:g} samples in A and {sizes[1]:g} in B. Per sample, the change is {per_sample}."
    if abs(compared.host_ratio - 1) > _NOTABLE_HOST_CHANGE:
        yield f"Fixed work took {compared.host_ratio - 1:+.0%} in B: the machine's pace changed. That counts as noise."
    if compared.change.verdict != "within noise" and not (before.host_ms and after.host_ms):
        yield "A fit does not record how busy the machine was. If it is shared, confirm this with `fastpath bench`."
    if not compared.kernels:
        yield "Kernel times are missing from one or both. `fastpath bench` records them."
    elif compared.change.verdict != "within noise":  # a ranking of noise would only send people searching
        yield figures.kernel_changes(compared.kernels, "ms", _KERNELS_SHOWN)
        total, step = sum(each.ms for each in compared.kernels), fmean(after.step_ms) - fmean(before.step_ms)
        yield f"All kernels together changed by {total:+,.2f} ms under the profiler, and the step by {step:+,.2f} ms."


def _differences(old: Mapping[str, Any], new: Mapping[str, Any]) -> list[tuple[str, ...]]:
    keys = (key for key in {**old, **new} if old.get(key) != new.get(key))
    return [(key, figures.plain(old.get(key)), figures.plain(new.get(key))) for key in keys]
