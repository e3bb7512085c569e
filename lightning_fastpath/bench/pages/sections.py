"""What there is to say about one run."""

from collections.abc import Iterator, Sized
from dataclasses import replace
from statistics import fmean
from typing import Any

from lightning_fastpath.bench.pages import figures
from lightning_fastpath.bench.pages.document import LineChart, Part, Point, Section, StackedBars, Table
from lightning_fastpath.bench.stats import cliffs, noise
from lightning_fastpath.bench.stats.kernel_names import totals
from lightning_fastpath.bench.workloads import shown_settings, split_name
from lightning_fastpath.runs import Measurement, Run

_MAX_POINTS = 400
_MAX_ROWS = 40
_KERNELS_SHOWN = 8
_REGION_COLUMNS = ("path", "status", "backend", "dtype", "compiled_blocks", "cuda_graph", "verified", "reason")
_FALLBACK_FIELDS = {
    "reason": "why",
    "line": "at",
    "cost": "cost",
    "operators": "operators",
    "step_ms": "ms a step",
    "fix": "fix",
}
_SUMMARY_LABELS = {
    "step_ms": "step, ms",
    "eager_step_ms": "eager step, ms",
    "speed_up": "speed-up",
    "largest_difference": "largest difference from eager",
    "peak_memory_gib": "peak memory, GiB",
    "warm_up_s": "warm-up, s",
    "validation_s": "validation, s",
    "checkpoint_s": "checkpoints, s",
    "data_wait_share": "share of data wait",
    "saved_s": "saved, s",
    "accelerated_share": "share of eager's step in regions",
}


def describe(run: Run) -> list[Section]:
    settings = "".join(f", {key}={value}" for key, value in shown_settings(run).items())
    sections = [Section(f"{run.command} {run.name}", (f"{run.created}{settings}",))]
    if run.command == "fit":  # other reports are from a warm-up, and the rounds have the better figures
        lines = (each.report.get("verdict") for each in run.variants if each.report)
        sections += [Section("Verdict", tuple(map(str, each[:_MAX_ROWS]))) for each in lines if isinstance(each, list)]
    if run.swept and cliffs.curves(run):
        sections += [*_sweep(run), *_decisions(run)]
    else:
        for workload in dict.fromkeys(split_name(each.name)[0] for each in run.variants):  # each has its own baseline
            part = replace(run, variants=tuple(each for each in run.variants if split_name(each.name)[0] == workload))
            suffix = workload and f" of {workload}"
            sections.append(Section(f"Step times{suffix}", tuple(_step_times(part))))
            sections.append(Section(f"Breakdown{suffix}", tuple(_breakdown(part))))
        sections += [*_decisions(run), *(_kernels(each) for each in run.variants if each.kernels)]
    known = [(key, str(value)) for key, value in run.environment.items() if value is not None]
    return [section for section in (*sections, Section("Environment", (Table((), known),))) if section.parts]


def _step_times(run: Run) -> Iterator[Part]:
    baseline = run.variants[0]
    header = ["variant", "step, ms", "samples/s", "memory, GiB", "warm-up, s"]
    rows = [
        [each.name, figures.interval(each.step_ms, each.processes), _throughput(each), _memory(each), _warm_up(each)]
        for each in run.variants
    ]
    if len(rows) > 1:
        header += ["speed-up", f"against {baseline.name}"]
        rows[0] += ["", ""]
        for row, each in zip(rows[1:], run.variants[1:], strict=True):
            change = noise.change(baseline, each, same_run=True)
            row += [_speed_up(change), change.verdict] if change else ["-", "too few times"]
    yield Table(header, rows, range(1, 6))
    unit = "steady step" if run.command == "fit" else "round"
    yield f"Means over {len(baseline.step_ms):,} {unit}s, with 95% intervals."
    if lines := {each.name: _thinned(each.step_ms) for each in run.variants if each.step_ms}:
        yield LineChart(unit, "ms a step", dict(lines))


def _speed_up(change: noise.Change) -> str:
    return f"{1 / change.ratio:.2f}x ({1 / change.high:.2f} to {1 / change.low:.2f})"


def _throughput(measurement: Measurement) -> str:
    if not measurement.samples_per_step or not measurement.step_ms:
        return "-"
    step = noise.estimate(measurement.step_ms, measurement.processes)
    if step.mean < 1e-9:
        return "-"
    rate = measurement.samples_per_step * 1e3 / step.mean
    return figures.with_margin(rate, step.margin and rate * step.margin / step.mean)


def _memory(measurement: Measurement) -> str:
    if measurement.memory_gib:
        return figures.interval(measurement.memory_gib, measurement.processes)
    return figures.number(measurement.peak_memory_gib)


def _warm_up(measurement: Measurement) -> str:
    return "-" if measurement.warm_up_s is None else f"{measurement.warm_up_s:.1f}"


def _thinned(series: tuple[float, ...]) -> list[Point]:
    means = noise.block_means(series, _MAX_POINTS)
    return [Point(1 + index * len(series) // len(means), mean) for index, mean in enumerate(means)]


def _breakdown(run: Run) -> Iterator[Part]:
    names = [name for name in figures.PHASES if any(each.phases_ms.get(name) for each in run.variants)]
    if not names:
        return
    rows = [
        (each.name, *(figures.interval(each.phases_ms.get(name, ()), each.processes) for name in names))
        for each in run.variants
    ]
    yield Table(("variant", *(f"{name.replace('_', ' ')}, ms" for name in names)), rows, range(1, 5))
    bars = {}
    for each in run.variants:
        parts = {name.replace("_", " "): fmean(each.phases_ms[name]) for name in names if each.phases_ms.get(name)}
        if len(parts) < len(figures.PHASES) and each.step_ms:
            parts = {"the rest of the step": max(fmean(each.step_ms) - sum(parts.values()), 0), **parts}
        bars[each.name] = parts
    yield StackedBars("ms", bars)


def _kernels(measurement: Measurement) -> Section:
    kernels = sorted(totals(measurement.kernels).values(), key=lambda kernel: -kernel.ms)
    total = sum(kernel.ms for kernel in kernels) or 1
    rows = [(f"{k.ms:,.3f}", f"{k.ms / total:.0%}", f"{k.calls:.0f}", k.name) for k in kernels[:_KERNELS_SHOWN]]
    table = Table(("ms a step", "share", "calls", "kernel or operator"), rows, range(3))
    return Section(f"Longest kernels of {measurement.name}", (table,))


def _sweep(run: Run) -> list[Section]:
    found = list(cliffs.find_cliffs(run))
    flagged = {cliff.after.label for cliff in found}
    swept = str(run.swept).replace("_", " ")
    lines: dict[str, list[Point]] = {}
    rows = []
    for name, points in cliffs.curves(run).items():
        for each in points:
            time = noise.estimate([ms / cliffs.samples(run, each) for ms in each.step_ms], each.processes)
            lines.setdefault(name, []).append(Point(each.value or 0, time.mean, time.margin, each.label in flagged))
            times = figures.with_margin(time.mean, time.margin), figures.interval(each.step_ms, each.processes)
            rows.append((name, str(each.value), *times, _memory(each)))
    longest = max(point.y for line in lines.values() for point in line) or 1
    bars = ("#" * round(point.y / longest * 30) + " cliff" * point.is_flagged for x in lines.values() for point in x)
    header = ("variant", swept, "ms a sample", "step, ms", "memory, GiB", "")
    table = Table(header, [(*row, bar) for row, bar in zip(rows, bars, strict=True)], range(1, 5))
    sections = [Section("Time per sample", (LineChart(swept, "ms a sample", dict(lines)), table))]
    for cliff in found:
        title = f"Cliff in {cliff.after.name} from {swept} {cliff.before.value} to {cliff.after.value}"
        parts: list[Part] = [f"Time per sample changes by {figures.percent(cliff.change)}."]
        if run.swept == "threads" and cliff.change.ratio > 1:
            parts.append(f"Too many threads: {cliff.after.value} are slower than {cliff.before.value}.")
        if cliff.before.kernels and cliff.after.kernels:
            parts.append(figures.kernel_changes(cliff.kernels, "ms a sample", 5))
        sections.append(Section(title, parts))
    if not found:
        bounds = f"beyond noise and {cliffs.THRESHOLD:.0%} beyond what the {swept} explains"
        sections.append(Section("No cliff", (f"No two neighbours differ {bounds}.",)))
    return sections


def _decisions(run: Run) -> Iterator[Section]:
    """A sweep's points mostly decide alike, so those that do share a section."""
    alike: dict[str, tuple[list[str], list[Part]]] = {}
    for each in run.variants:
        if each.report:
            parts = list(_report_parts(each.report))
            alike.setdefault(repr(parts), ([], parts))[0].append(each.label)
    summaries = {each.label: each.report.get("summary") for each in run.variants if each.report}
    summaries = {label: summary for label, summary in summaries.items() if isinstance(summary, dict)}
    if table := _summary_table(summaries):
        yield Section("FastPath's own summary" + ("" if run.command == "fit" else ", from its warm-up"), (table,))
    for labels, parts in alike.values():
        yield Section(f"Decisions of {', '.join(labels)}", parts)


def _summary_table(summaries: dict[str, Any]) -> Table | None:
    keys = dict.fromkeys(key for summary in summaries.values() for key, value in summary.items() if value is not None)
    names = [_SUMMARY_LABELS.get(key, key.replace("_", " ")) for key in keys]
    columns = [[figures.plain(summary.get(key)) for key in keys] for summary in summaries.values()]
    if len(summaries) > len(keys) > 0:
        rows = [(label, *column) for label, column in zip(summaries, columns, strict=True)]
        return Table(("", *names), rows, range(1, len(keys) + 1))
    return (
        Table(("", *summaries), list(zip(names, *columns, strict=True)), range(1, len(columns) + 1)) if keys else None
    )


def _report_parts(report: dict[str, Any]) -> Iterator[Part]:
    fallbacks = _rows(report, "fallbacks")
    yield from map(_fallback, fallbacks[:_MAX_ROWS])
    yield from _left_out(fallbacks)
    yield from _listing(report, "causes", ("path", "what", "reason"), ("where", "cause of slowness", "why"))
    regions = [
        {**row, "verified": "inconclusive"} if not row.get("verified") and row.get("difference") is not None else row
        for row in _rows(report, "regions")
    ]
    yield from _listing({"regions": regions}, "regions", _REGION_COLUMNS, ("region", *_REGION_COLUMNS[1:]))
    if rewrites := _rows(report, "rewrites"):
        yield "Applied: " + ", ".join(f"{row.get('name')} x{row.get('count')}" for row in rewrites)
    yield from _listing(
        report,
        "evaluation",
        ("phase", "path", "graph_replays", "reason"),
        ("phase", "region", "graph_replays", "reason"),
    )
    yield from _listing(report, "skipped", ("path", "what", "reason"), ("where", "skipped", "why"))


def _fallback(row: dict[str, Any]) -> Table:
    """One table for each, since its sentences do not fit side by side."""
    paths = row.get("paths")
    where = ", ".join(map(str, paths)) if isinstance(paths, list | tuple) else ""
    lines = [(title, figures.plain(row[key])) for key, title in _FALLBACK_FIELDS.items() if row.get(key)]
    return Table(("fallback", f"[{row.get('code')}] in {where}"), lines)


def _listing(report: dict[str, Any], key: str, columns: tuple[str, ...], header: tuple[str, ...]) -> Iterator[Part]:
    rows = [[figures.plain(row.get(column)) or "-" for column in columns] for row in _rows(report, key)]
    if rows:
        yield Table([name.replace("_", " ") for name in header], rows[:_MAX_ROWS])
    yield from _left_out(rows)


def _left_out(rows: Sized) -> Iterator[str]:
    if len(rows) > _MAX_ROWS:
        yield f"... and {len(rows) - _MAX_ROWS} more in the record."


def _rows(report: dict[str, Any], key: str) -> list[dict[str, Any]]:
    """A record's format leaves the report's shape open."""
    rows = report.get(key)
    return [row for row in rows if isinstance(row, dict)] if isinstance(rows, list | tuple) else []
