"""A report as one HTML page, which has no script and loads nothing."""

from collections.abc import Sequence
from html import escape

from lightning_fastpath.bench.pages import charts
from lightning_fastpath.bench.pages.document import LineChart, Part, Section, StackedBars, Table

_STYLE = """
:root { color-scheme: light dark; --rule: #8884 }
body { font: 15px/1.45 system-ui, sans-serif; max-width: 60rem; margin: 2rem auto; padding: 0 1rem }
h1 { font-size: 1.5rem; margin-bottom: 0 } h2 { font-size: 1.1rem; margin: 2rem 0 .5rem }
h1, h2, p, figcaption { overflow-wrap: anywhere }
.table { overflow-x: auto; margin: .75rem 0 } table { border-collapse: collapse }
th, td { padding: .25rem 1.1rem .25rem 0; border-bottom: 1px solid var(--rule); text-align: left; vertical-align: top }
td:last-child { overflow-wrap: anywhere } td:first-child:nth-last-child(2) { white-space: nowrap }
.number { text-align: right; white-space: nowrap; font-variant-numeric: tabular-nums }
figure { margin: 1rem 0 } figcaption span { margin-right: 1.2rem }
figcaption i { display: inline-block; width: .75em; height: .75em; margin-right: .35em }
svg { width: 100% } svg text { font-size: 13px; fill: CanvasText }
.grid { stroke: var(--rule) } .line { fill: none; stroke: currentColor; stroke-width: 1.5 }
.flag { fill: none; stroke: #d55e00; stroke-width: 2 }
"""


def render(sections: Sequence[Section]) -> str:
    """The first section's title is the page's."""
    body = []
    for index, section in enumerate(sections):
        heading = "h2" if index else "h1"
        body += [f"<{heading}>{escape(section.title)}</{heading}>", *map(_part, section.parts)]
    head = (
        '<meta charset="utf-8"><meta name="viewport" content="width=device-width, initial-scale=1">\n'
        "<meta http-equiv=\"Content-Security-Policy\" content=\"default-src 'none'; style-src 'unsafe-inline'\">\n"
        f"<title>FastPath: {escape(sections[0].title)}</title>\n<style>{_STYLE}</style>"
    )
    return "\n".join(("<!doctype html>", '<html lang="en"><head>', head, "</head><body>", *body, "</body></html>", ""))


def _part(part: Part) -> str:
    if isinstance(part, Table):
        head = _row(part, part.header, "th") if part.header else ""
        return f'<div class="table"><table>{head}{"".join(_row(part, row, "td") for row in part.rows)}</table></div>'
    if isinstance(part, LineChart):
        return charts.line_chart(part)
    if isinstance(part, StackedBars):
        return charts.stacked_bars(part)
    return f"<p>{escape(part)}</p>"


def _row(table: Table, cells: Sequence[str], tag: str) -> str:
    opening = {True: f'<{tag} class="number">', False: f"<{tag}>"}
    return f"<tr>{''.join(f'{opening[i in table.numeric]}{escape(cell)}</{tag}>' for i, cell in enumerate(cells))}</tr>"
