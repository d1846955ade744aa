"""A table's rows and numbers, as people and spreadsheets save them."""

import csv
import io
import re
import unicodedata
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from decimal import Decimal, InvalidOperation
from pathlib import Path

from geoalloc.errors import UserError, require

_DELIMITERS = ",;\t|"
_ENCODINGS = ["utf_8", "utf_16", "utf_16_le", "cp1252"]
_ABSENT = {"", "-", "–", "—", "na", "n/a", "#n/a", "null", "none"}
_GROUPED = re.compile(r"[1-9]\d{0,2}(?P<mark>[,.' ’_])\d{3}((?P=mark)\d{3})*")


@dataclass(frozen=True)
class Line:
    path: Path
    number: int
    cells: dict[str, str]  # by column; those without a value are left out
    headings: dict[str, str]  # of all columns, as near to the file's as a command line takes them

    def fault(self, problem: str) -> UserError:
        return UserError(f"{self.path}, line {self.number}: {problem}")

    def text(self, column: str) -> str:
        if column not in self.cells:
            raise self.fault(f"{column} is empty. Give it in every row: cells cannot be merged.")
        return self.cells[column]

    def whole(self, column: str) -> int:
        """0 for an empty cell."""
        text = self.cells.get(column, "0")
        if (value := whole_number(text)) is None:
            raise self.fault(f"{column} must be a whole number, not {text!r}.")
        return value


def read_lines(path: Path, required: Sequence[str], aliases: Mapping[str, str]) -> list[Line]:
    """The rows below the first one that names every `required` column.

    So title rows are skipped, as are blank rows and repeated headers. Case makes no difference
    to a column's name.
    """
    from charset_normalizer import from_bytes

    decoded = from_bytes(path.read_bytes(), threshold=1, cp_isolation=_ENCODINGS).best()
    text, nearest = str(decoded or ""), list[str]()
    for delimiter in _DELIMITERS:
        rows = _rows(path, text, delimiter)
        for _, row in rows:
            header = [aliases.get(name, name) for name in map(plain_name, row)]
            if set(required) <= set(header):
                return list(_lines(path, rows, header, row))
            nearest = max(nearest, header, key=lambda names: len(set(names) & set(required)))
    missing = ", ".join(name for name in required if name not in nearest)
    found = f"Its columns are {', '.join(filter(None, nearest))}." if nearest else "Save it as CSV."
    raise UserError(f"{path} has no header row with the columns {missing}. {found}")


def folded(text: str) -> str:
    """What stays of a word when it is typed in another case or width, or with a full stop."""
    return unicodedata.normalize("NFKC", text).casefold().removesuffix(".")


def decimal(text: str) -> Decimal | None:
    """For values that never reach a thousand, so that a comma can only be a decimal mark."""
    try:
        return None if "_" in text else Decimal(folded(text).replace(",", ".").replace("−", "-"))
    except InvalidOperation:
        return None


def whole_number(text: str) -> int | None:
    if grouped := _GROUPED.fullmatch(text):
        return int(text.replace(grouped["mark"], ""))
    value = decimal(text)
    if value is None or not value.is_finite() or not 0 <= value < 10**20:
        return None
    return int(value) if value == int(value) else None


def _rows(path: Path, text: str, delimiter: str) -> Iterator[tuple[int, list[str]]]:
    reader = csv.reader(io.StringIO(text, newline=""), delimiter=delimiter, skipinitialspace=True)
    try:
        for row in reader:
            yield reader.line_num, [_cleaned(cell) for cell in row]
    except csv.Error as error:
        raise UserError(f"{path}, line {reader.line_num}: {error}. Save it as CSV.") from error


def _cleaned(cell: str) -> str:
    """Without stray spaces, or the ' that keeps a spreadsheet from running a name as a formula."""
    text = " ".join(re.sub("[\ufeff\u200b\x1a\0]", "", unicodedata.normalize("NFC", cell)).split())
    return re.sub(r"^'(?=[-=+@\d][^']*$)", "", text)


def plain_name(heading: str) -> str:
    return re.sub(r"[\s/-]+", "_", folded(heading).strip("#*: "))


def _lines(
    path: Path, rows: Iterator[tuple[int, list[str]]], header: list[str], as_written: list[str]
) -> Iterator[Line]:
    headings = {
        name: re.sub(r"[^\w./-]+", "_", heading)
        for name, heading in zip(header, as_written, strict=True)
        if name
    }
    repeated = {name for name, count in Counter(header).items() if count > 1}
    for number, row in rows:
        # A blank row, a rule drawn under the header, a comment, or a second file's header.
        if not "".join(row).strip("-:= ") or re.match(r"#(?!\w)", row[0]) or row == as_written:
            continue
        require(
            not any(row[len(header) :]),
            f"{path}, line {number}: it has {len(row)} cells, and the header {len(header)}. Put "
            "quotes around a cell that holds the separator.",
        )
        cells: dict[str, str] = {}
        for name, cell in zip(header, row, strict=False):
            if name and (cell.casefold() not in _ABSENT or (cell and name == "allocation")):
                require(
                    name not in repeated or cells.get(name, cell) == cell,
                    f"{path}, line {number}: two columns give {name}, and differ. Keep one.",
                )
                cells[name] = cell
        yield Line(path, number, cells, headings)
