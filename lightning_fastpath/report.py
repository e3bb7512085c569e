"""What was applied, what was skipped, and why."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass
from typing import Any

from lightning_fastpath import verdict
from lightning_fastpath.core.reasons import Reason
from lightning_fastpath.records import Decision, Fallback, RegionRecord, RewriteRecord, Summary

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
    fallbacks: tuple[Fallback, ...] = ()

    @classmethod
    def of_nothing(cls, why: Reason) -> "Report":
        """For a run in which everything is skipped."""
        return cls(skipped=(why.decision("", "everything"),))

    def to_dict(self) -> dict[str, Any]:
        rows = {name: list(value) if isinstance(value, tuple) else value for name, value in asdict(self).items()}
        return {**rows, "verdict": verdict.opening(self.summary or Summary())}

    def __repr__(self) -> str:
        return self._text(*self._decision_lines(), *self._cause_lines(), *self._summary_lines())

    def opening(self) -> str:
        """For the end of the warm-up."""
        return self._text(*self._decision_lines(), *self._cause_lines())

    def closing(self) -> str:
        """For the end of a run whose opening has been printed."""
        return self._text(*self._cause_lines(), *self._summary_lines())

    def _text(self, *lines: str) -> str:
        return "\n  ".join(["FastPath", *verdict.opening(self.summary or Summary()), *lines])

    def _cause_lines(self) -> list[str]:
        return _limited([f"slow, {cause.what}{_where([cause.path])}: {cause.reason}" for cause in self.causes])

    def _decision_lines(self) -> Iterator[str]:
        if self.regions:
            header = ("region", "status", "backend", "dtype", "compiled blocks", "CUDA graph", "verified")
            yield from _limited(_table([header, *map(_row, self.regions)]))
        if self.rewrites:
            yield "applied: " + ", ".join(f"{rewrite.name} x{rewrite.count}" for rewrite in self.rewrites)
        for each in self.fallbacks:
            yield f"[{each.code}]{_where(list(each.paths))}: {each.reason}"
            details = {"at": each.line, "cost": each.measured_cost, "fix": each.fix}
            yield from (f"  {label}: {text}" for label, text in details.items() if text)
        if self.fallbacks:
            yield "docs/troubleshooting.md explains each [code]"
        explained = {path for each in self.fallbacks for path in each.paths}
        shown = {_without_figures(each.reason) for each in self.fallbacks}
        paths: dict[tuple[str, str], list[str]] = {}
        for region in (each for each in self.regions if each.reason and each.path not in explained):
            paths.setdefault((region.status, str(region.reason)), []).append(region.path)
        for decision in (each for each in self.skipped if _without_figures(each.reason) not in shown):
            paths.setdefault((f"skipped {decision.what}", decision.reason), []).append(decision.path)
        yield from _limited([f"{what}{_where(names)}: {reason}" for (what, reason), names in paths.items()])
        if self.plan:
            yield f"plan saved to {self.plan}"

    def _summary_lines(self) -> Iterator[str]:
        summary = self.summary or Summary()
        yield from _limited(_evaluation_lines(self.evaluation))
        if summary.speed_up and summary.step_ms:
            yield f"latest steps: {summary.step_ms:.1f} ms"
        if summary.largest_difference is not None:
            is_compiled, applied = any(each.compiled_blocks for each in self.regions), [r.name for r in self.rewrites]
            yield f"agreement: {verdict.agreement(summary.largest_difference, is_compiled, applied)}"
        if summary.peak_memory_gib is not None:
            yield f"peak memory: {summary.peak_memory_gib:.2f} GiB"
        if summary.warm_up_s is not None:
            step = summary.paid_off_at_step
            paid_off = f", paid off at step {step}" if step and step <= summary.steps else ""
            yield f"warm-up: {summary.warm_up_s:.1f} s{paid_off}"
        pauses = {"validation": summary.validation_s, "checkpoints": summary.checkpoint_s}
        if said := [f"{seconds:.1f} s of {name}" for name, seconds in pauses.items() if seconds]:
            yield f"not counted: {', '.join(said)}"


def _without_figures(reason: str) -> str:
    """Reasons that differ only in these are of one kind."""
    return re.sub(r" [\d.]+%?(?= )", "", reason)


def _evaluation_lines(regions: Sequence[RegionRecord]) -> list[str]:
    """One for each phase's fast regions, and one for each reason."""
    alike: dict[tuple[str, str | None], list[RegionRecord]] = {}
    for each in regions:
        is_fast = each.status == "active" and (each.graph_replays or each.compiled_blocks)
        alike.setdefault((each.phase, None if is_fast else f"no graph: {each.reason}"), []).append(each)
    lines = []
    for (phase, why), rows in alike.items():
        replays, calls = sum(row.graph_replays for row in rows), sum(row.fast_calls for row in rows)
        blocks = sum(row.compiled_blocks for row in rows)
        how = why or f"{replays} of {calls} calls from CUDA graphs{f', compiled blocks: {blocks}' if blocks else ''}"
        lines.append(f"{phase}{_where([row.path for row in rows])}: {how}")
    return lines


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
