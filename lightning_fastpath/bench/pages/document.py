"""What a report says, apart from whether it becomes text or a page."""

from collections.abc import Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class Table:
    header: Sequence[str]  # may be empty
    rows: Sequence[Sequence[str]]
    numeric: range = range(0)  # the columns that are aligned right


@dataclass(frozen=True)
class Point:
    x: float
    y: float
    margin: float | None = None
    is_flagged: bool = False


@dataclass(frozen=True)
class LineChart:
    x_label: str
    y_label: str
    lines: dict[str, Sequence[Point]]


@dataclass(frozen=True)
class StackedBars:
    unit: str
    bars: dict[str, dict[str, float]]


Part = str | Table | LineChart | StackedBars


@dataclass(frozen=True)
class Section:
    title: str
    parts: Sequence[Part]
