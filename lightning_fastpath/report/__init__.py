"""What was applied, what was skipped, and why."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Any

from lightning_fastpath.records import Decision, RegionRecord, RewriteRecord

_MAX_ROWS = 20


@dataclass(frozen=True, repr=False)
class Report:
    regions: tuple[RegionRecord, ...] = ()
    rewrites: tuple[RewriteRecord, ...] = ()
    skipped: tuple[Decision, ...] = ()

    def to_dict(self) -> dict[str, list[dict[str, Any]]]:
        return {name: list(rows) for name, rows in asdict(self).items()}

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
        return "\n  ".join(lines)


def _row(region: RegionRecord) -> tuple[str, ...]:
    flags = ("yes" if flag else "no" for flag in (region.cuda_graph, region.verified))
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
