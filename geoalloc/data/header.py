"""What the header of a CSV or TSV file says: its separator, and where the text column is."""

import csv
from typing import Any


def column_index(header: list[str], column: str) -> int | None:
    """Where `column` is: the one exact match, or else the one match in any case."""
    for fold in (str.strip, lambda name: name.strip().casefold()):
        names = [fold(name) for name in header]
        if names.count(fold(column)) == 1:
            return names.index(fold(column))
    return None


def dialect_of(header: str, column: str, marks: str) -> dict[str, Any]:
    """Spreadsheets separate by the locale's mark: take the one under which `column` exists."""
    best, most = {"delimiter": marks[0]}, 0
    for mark in marks:
        # Spaces after a separator are padding only if the header has them after each one.
        padded = 0 < header.count(mark) == header.count(f"{mark} ")
        dialect: dict[str, Any] = {"delimiter": mark, "skipinitialspace": padded}
        cells = next(csv.reader([header], **dialect))
        # With an unnamed column before a tab, the whole header also passes for one padded name.
        if len(cells) > most and column_index(cells, column) is not None:
            best, most = dialect, len(cells)
    return best
