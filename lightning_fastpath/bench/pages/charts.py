"""Charts as inline SVG."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from html import escape

from lightning_fastpath.bench.pages.document import LineChart, Point, StackedBars

_COLOURS = ("#0072b2", "#e69f00", "#009e73", "#cc79a7", "#56b4e9", "#8c8c8c")  # Okabe and Ito's, for all eyes
_WIDTH, _HEIGHT = 900, 280
_LEFT, _RIGHT, _TOP, _BOTTOM = 70, 880, 20, 235
_MAX_DOTS = 80

Scale = Callable[[float], float]


def line_chart(chart: LineChart) -> str:
    points = [point for line in chart.lines.values() for point in line]
    first, last = min(point.x for point in points), max(point.x for point in points)
    top = max(point.y + min(point.margin or 0, point.y) for point in points) * 1.08 or 1
    x = _scale(first, last, _LEFT + 15, _RIGHT - 15)
    y = _scale(0, top, _BOTTOM, _TOP)
    shapes = []
    for tick in _ticks(0, top, smallest_step=1e-6):
        shapes.append(f'<path class="grid" d="M{_LEFT} {y(tick):.1f}H{_RIGHT}"/>')
        shapes.append(_label(_LEFT - 8, y(tick) + 4, f"{tick:,g}", "end"))
    shapes += [_label(x(tick), _BOTTOM + 18, f"{tick:,.0f}") for tick in _ticks(first, last, smallest_step=1)]
    shapes.append(_label((_LEFT + _RIGHT) / 2, _HEIGHT - 6, chart.x_label))
    shapes.append(f'<g transform="rotate(-90)">{_label(-(_TOP + _BOTTOM) / 2, 16, chart.y_label)}</g>')
    for index, line in enumerate(chart.lines.values()):
        shapes.append(f'<g color="{_colour(index)}">{"".join(_line(line, x, y))}</g>')
    return _figure(f"{chart.y_label} by {chart.x_label}", _HEIGHT, shapes, chart.lines)


def stacked_bars(chart: StackedBars) -> str:
    names = list(dict.fromkeys(name for parts in chart.bars.values() for name in parts))
    width = _scale(0, max(sum(parts.values()) for parts in chart.bars.values()), 0, _WIDTH - 2)
    shapes = []
    for row, (label, parts) in enumerate(chart.bars.items()):
        shapes.append(_label(0, row * 48 + 14, f"{label}: {sum(parts.values()):,.2f} {chart.unit}", "start"))
        left = 0.0
        for name, value in parts.items():
            box = f'x="{left:.1f}" y="{row * 48 + 20}" width="{width(value):.1f}" height="20"'
            tip = escape(f"{name}: {value:,.2f} {chart.unit}")
            shapes.append(f'<rect {box} fill="{_colour(names.index(name))}"><title>{tip}</title></rect>')
            left += width(value)
    return _figure("The parts of a step", 48 * len(chart.bars), shapes, names)


def _line(points: Sequence[Point], x: Scale, y: Scale) -> Iterator[str]:
    yield f'<polyline class="line" points="{" ".join(f"{x(p.x):.1f},{y(p.y):.1f}" for p in points)}"/>'
    for point in points if len(points) <= _MAX_DOTS else ():
        centre = f'cx="{x(point.x):.1f}" cy="{y(point.y):.1f}"'
        yield f'<circle {centre} r="3.5" fill="currentColor"><title>{point.x:g}: {point.y:.4g}</title></circle>'
        if point.margin:
            low, high = y(max(point.y - point.margin, 0)), max(y(point.y + point.margin), _TOP)
            yield f'<path class="line" d="M{x(point.x):.1f} {low:.1f}V{high:.1f}"/>'
        if point.is_flagged:
            yield f'<circle class="flag" {centre} r="9"/>{_label(x(point.x) - 12, y(point.y) - 10, "cliff", "end")}'


def _figure(title: str, height: int, shapes: Iterable[str], legend: Iterable[str]) -> str:
    keys = "".join(f'<span><i style="background:{_colour(i)}"></i>{escape(n)}</span>' for i, n in enumerate(legend))
    svg = f'<svg viewBox="0 0 {_WIDTH} {height}" role="img" aria-label="{escape(title)}">{"".join(shapes)}</svg>'
    return f"<figure>{svg}<figcaption>{keys}</figcaption></figure>"


def _label(x: float, y: float, text: str, anchor: str = "middle") -> str:
    return f'<text x="{x:.1f}" y="{y:.1f}" text-anchor="{anchor}">{escape(text)}</text>'


def _colour(index: int) -> str:
    return _COLOURS[index % len(_COLOURS)]


def _scale(low: float, high: float, start: float, end: float) -> Scale:
    return lambda value: start + (value - low) / (high - low or 1) * (end - start)


def _ticks(low: float, high: float, smallest_step: float) -> list[float]:
    rough = max((high - low) / 10, smallest_step)
    power = 10.0 ** math.floor(math.log10(rough))
    step = next(factor * power for factor in (1, 2, 5, 10) if factor * power >= rough)
    return [index * step for index in range(math.ceil(low / step), math.floor(high / step) + 1)]
