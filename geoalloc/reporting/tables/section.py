"""A part of the report as plain text and cells, which the terminal, Markdown and HTML share."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from rich.console import Console

from geoalloc.terminal import print_notes, print_table


@dataclass(frozen=True)
class Table:
    headings: Sequence[str]  # the first column holds names, and the others figures
    cells: list[list[str]]
    most_printed: int | None = None  # rows, in the terminal


@dataclass(frozen=True)
class Section:
    title: str
    sentences: list[str]  # what was found
    tables: list[Table] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)


def print_section(out: Console, section: Section) -> None:
    out.print(section.title, style="bold")
    print_notes(out, section.sentences)
    out.print()
    for table in section.tables:
        shown = table.cells[: table.most_printed]
        print_table(out, table.headings, shown, text=table.headings[0])
        if more := len(table.cells) - len(shown):
            out.print(f"report.html lists {more} more.")
        out.print()
    if section.notes:
        print_notes(out, section.notes)
        out.print()


def number(value: float | None, spec: str = ".4f") -> str:
    """A dash is a figure that the runs cannot give."""
    return "-" if value is None else format(value, spec)


def interval(low: float | None, high: float | None, spec: str = "+.4f") -> str:
    return "-" if low is None else f"{low:{spec}} to {high:{spec}}"


def p_cell(value: float | None) -> str:
    return "<1e-4" if value is not None and value < 1e-4 else number(value)


def listed(words: Sequence[str], conjunction: str = "and") -> str:
    return f" {conjunction} ".join(filter(None, (", ".join(words[:-1]), words[-1])))
