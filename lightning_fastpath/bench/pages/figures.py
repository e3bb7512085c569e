"""How numbers are written, and the tables that several reports share."""

import math
from collections.abc import Sequence
from typing import Any

from lightning_fastpath.bench.pages.document import Table
from lightning_fastpath.bench.stats import noise
from lightning_fastpath.bench.stats.kernel_names import KernelChange

PHASES = ("forward", "backward", "optimizer", "data_wait")


def number(value: float | None) -> str:
    return "-" if value is None else f"{value:,.{_decimals(value)}f}"


def with_margin(value: float, margin: float | None) -> str:
    return number(value) if margin is None else f"{number(value)} ± {margin:,.{_decimals(value)}f}"


def interval(series: Sequence[float], processes: int, scale: float = 1.0) -> str:
    if not series:
        return "-"
    found = noise.estimate([value * scale for value in series], processes)
    return with_margin(found.mean, found.margin)


def percent(change: noise.Change) -> str:
    return f"{change.ratio - 1:+.1%} ({change.low - 1:+.1%} to {change.high - 1:+.1%})"


def plain(value: Any) -> str:
    """Any JSON value."""
    if isinstance(value, bool):
        return "yes" if value else "no"
    return "-" if value is None else f"{value:.4g}" if isinstance(value, float) else str(value)


def kernel_changes(changes: Sequence[KernelChange], unit: str, count: int) -> Table:
    rows = [
        (
            f"{each.ms:+,.3f}",
            f"{each.before.ms:,.3f}",
            f"{each.after.ms:,.3f}",
            f"{each.before.calls:.0f} -> {each.after.calls:.0f}",
            each.name,
        )
        for each in changes[:count]
    ]
    return Table((f"change, {unit}", "before", "after", "calls", "kernel or operator"), rows, range(4))


def _decimals(value: float) -> int:
    """Three significant digits, down to a thousandth."""
    return min(max(2 - math.floor(math.log10(abs(value))), 0), 3) if value else 0
