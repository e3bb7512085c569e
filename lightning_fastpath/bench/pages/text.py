"""A report for the terminal. Charts are left to the page."""

from collections.abc import Iterator, Sequence

from lightning_fastpath.bench.pages.document import Section, Table

_MAX_PADDING = 60


def render(sections: Sequence[Section]) -> str:
    return "\n\n".join("\n  ".join(_lines(section)) for section in sections)


def printable(text: str) -> str:
    """A record may be someone else's, and a terminal obeys control characters."""
    return "".join(character if character.isprintable() else " " for character in text)


def _lines(section: Section) -> Iterator[str]:
    yield printable(section.title)
    for part in section.parts:
        if isinstance(part, str):
            yield printable(part)
        elif isinstance(part, Table):
            yield from _table(part)


def _table(table: Table) -> Iterator[str]:
    rows = [[printable(cell) for cell in row] for row in (table.header, *table.rows) if row]
    widths = [min(max(map(len, column)), _MAX_PADDING) for column in zip(*rows, strict=True)]
    for row in rows:
        cells = (cell.rjust(widths[i]) if i in table.numeric else cell.ljust(widths[i]) for i, cell in enumerate(row))
        yield "  ".join(cells).rstrip()
