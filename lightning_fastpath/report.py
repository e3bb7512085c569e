"""What was applied, what was skipped, and why."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Any

from lightning_fastpath.records import Decision, RegionRecord, RewriteRecord, Summary

_MAX_ROWS = 20


@dataclass(frozen=True, repr=False)
class Report:
    regions: tuple[RegionRecord, ...] = ()
    rewrites: tuple[RewriteRecord, ...] = ()
    skipped: tuple[Decision, ...] = ()
    causes: tuple[Decision, ...] = ()  # known causes of a slow run
    summary: Summary | None = None
    plan: str | None = None  # where a search has saved its plan
    evaluation: tuple[RegionRecord, ...] = ()  # the regions of validation, test and prediction

    def to_dict(self) -> dict[str, Any]:
        return {name: list(value) if isinstance(value, tuple) else value for name, value in asdict(self).items()}

    def __repr__(self) -> str:
        lines = ["FastPath"]
        if self.regions:
            header = ("region", "status", "backend", "dtype", "compiled blocks", "CUDA graph", "verified")
            lines += _limited(_table([header, *map(_row, self.regions)]))
        if self.rewrites:
            lines.append("applied: " + ", ".join(f"{rewrite.name} x{rewrite.count}" for rewrite in self.rewrites))
        lines += _limited([f"{region.path}: {region.reason}" for region in self.regions if region.reason])
        paths: dict[tuple[str, str], list[str]] = {}
        for decision in self.skipped:
            paths.setdefault((decision.what, decision.reason), []).append(decision.path)
        lines += _limited([f"skipped {what}{_where(names)}: {reason}" for (what, reason), names in paths.items()])
        lines += _limited([f"slow, {cause.what}{_where([cause.path])}: {cause.reason}" for cause in self.causes])
        lines += _limited([_evaluation_line(region) for region in self.evaluation])
        lines += [f"plan saved to {self.plan}"] if self.plan else []
        return "\n  ".join([*lines, *_summary_lines(self.summary or Summary())])


def _summary_lines(summary: Summary) -> list[str]:
    sentences = {
        "step": [("step_ms", "{:.1f} ms"), ("speed_up", "{:.2f}x eager"), ("eager_step_ms", "which takes {:.1f} ms")],
        "agreement": [("largest_difference", "outputs and gradients are within {:.1e} of eager's")],
        "peak memory": [("peak_memory_gib", "{:.2f} GiB")],
        "warm-up": [("warm_up_s", "{:.1f} s"), ("paid_off_at_step", "paid off at step {}")],
        "not counted": [("validation_s", "{:.1f} s of validation"), ("checkpoint_s", "{:.1f} s of checkpoints")],
    }
    values = asdict(summary)
    values.update({name: values[name] or None for name in ("validation_s", "checkpoint_s")})
    said = {
        label: ", ".join(words.format(values[name]) for name, words in parts if values[name] is not None)
        for label, parts in sentences.items()
    }
    return [f"{label}: {text}" for label, text in said.items() if text]


def _evaluation_line(region: RegionRecord) -> str:
    replayed = f"{region.graph_replays} of {region.fast_calls} calls from CUDA graphs" if region.graph_replays else ""
    return f"{region.phase}{_where([region.path])}: {replayed or f'in eager: {region.reason}'}"


def _row(region: RegionRecord) -> tuple[str, ...]:
    flags = ("yes" if region.cuda_graph else "no", region.verification)
    return (region.path, region.status, region.backend, region.dtype or "-", str(region.compiled_blocks), *flags)


def _table(rows: Sequence[Sequence[str]]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip() for row in rows]


def _where(paths: list[str]) -> str:
    named = [path for path in paths if path]
    more = f" and {len(named) - 3} more" if len(named) > 3 else ""
    return f" in {', '.join(named[:3])}{more}" if named else ""


def _limited(lines: list[str]) -> list[str]:
    if len(lines) <= _MAX_ROWS:
        return lines
    return [*lines[:_MAX_ROWS], f"... and {len(lines) - _MAX_ROWS} more in report().to_dict()"]
