"""The records of one file, exactly as written, or an error that names the place and the cause.

`datasets` is not used for these formats: it retypes cells such as `NA`, `007` and dates.
"""

import csv
import io
import json
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from functools import partial
from itertools import chain, islice
from typing import IO, Any

from geoalloc.data import columnar
from geoalloc.data.header import column_index, dialect_of
from geoalloc.data.json_array import JsonArray
from geoalloc.data.plain_text import pieces_of
from geoalloc.data.records import (
    AS_JSON,
    MAX_DOCUMENT_CHARS,
    TOO_LONG,
    checked_text,
    damaged,
    missing_column,
    not_json,
    separated,
)
from geoalloc.data.settings import Data
from geoalloc.data.unpacking import COMPRESSIONS, try_unpacking, unpacked
from geoalloc.errors import UserError, require

_MAX_LINE_CHARS = 6 * MAX_DOCUMENT_CHARS + 100_000  # JSON may spend six characters on one
_HALF_A_PAIR = "half of a \\u surrogate pair is missing. Remove it."

TEXT, JSONL, CSV, TSV, PARQUET, ARROW = "text", "jsonl", "csv", "tsv", "parquet", "arrow"
FORMATS = {
    **dict.fromkeys((".txt", ".text", ".md", ".markdown", ".rst"), TEXT),
    **dict.fromkeys((".jsonl", ".ndjson", ".json"), JSONL),
    ".csv": CSV,
    ".tsv": TSV,
    ".parquet": PARQUET,
}
TOKEN_SUFFIXES = (".bin", ".npy")
USE_TOKENS = "If it holds token ids, as nanoGPT's and llm.c's files do, use data=tokens."
_COLUMNAR = {PARQUET: columnar.parquet_batches, ARROW: columnar.arrow_batches}


def format_of(name: str) -> str | None:
    """The format of a file that a search of a folder takes, or None."""
    name = name.lower()
    suffix = _suffix(name)
    return FORMATS.get(_suffix(name.removesuffix(suffix)) if suffix in COMPRESSIONS else suffix)


def format_read(name: str) -> str:
    """The format of a file that the user has named."""
    return format_of(name) or (ARROW if name.endswith(".arrow") else TEXT)


def holds_tokens(name: str) -> bool:
    return name.lower().endswith(TOKEN_SUFFIXES)


def _suffix(name: str) -> str:
    """As `PurePath(name).suffix`, which would take seconds for a large folder."""
    stem, dot, suffix = name.rpartition("/")[2].rpartition(".")
    return dot + suffix if stem else ""


def rule_of(format: str, data: Data) -> str:
    split = f", split at each {data.separator!r}" if data.separator else ""
    if format == TEXT:
        cut = f"cut at the next blank line every {data.document_chars:,} characters"
        return f"a text file{split}, {cut}"
    return f"the {data.column!r} value of one {'JSON object' if format == JSONL else 'row'}{split}"


def read_records(
    file: IO[bytes], name: str, format: str, data: Data, *, glance: bool = False
) -> Iterator[str]:
    """A `glance` takes only the first records, so it need not know how far the file unpacks."""
    try:
        if format in _COLUMNAR:
            yield from separated(columnar.cells(_COLUMNAR[format], file, name, data), data)
            return
        if (compression := COMPRESSIONS.get(_suffix(name.lower()))) and not glance:
            try_unpacking(file, name, compression, may_be_array=format == JSONL)
        with (
            unpacked(file, name, compression) if compression else nullcontext(file) as content,
            io.TextIOWrapper(content, encoding="utf-8-sig") as text,
        ):
            records = _TEXT_READERS[format](text, name, data)
            yield from records if format == TEXT else separated(records, data)
    except OSError as error:
        # pyarrow reports bad data as a bare OSError; the system's and the network's are not ours.
        if type(error) is not OSError or error.errno is not None:
            raise
        raise damaged(name, error) from error


def _not_text(name: str, line: int, found: str) -> UserError:
    advice = USE_TOKENS if holds_tokens(name) else "Save it as UTF-8."
    return UserError(f"{name}, line {line}: this is not UTF-8 text; it holds {found}. {advice}")


def _lines(
    text: IO[str], name: str, limit: int, together: int = 1, number: int = 1
) -> Iterator[tuple[int, str]]:
    """Lines, `together` at a time, with the first one's number. Any over `limit` come in parts."""
    lines = iter(partial(text.readline, limit), "")
    while True:
        read: list[str] = []
        try:
            read.extend(islice(lines, together))
        except UnicodeDecodeError as error:
            # The decoder works a block ahead, and the block that failed starts in the next line.
            ahead = len(error.object[: error.start + 1].splitlines()) - 1
            line, byte = number + "".join(read).count("\n") + ahead, error.object[error.start]
            raise _not_text(name, line, f"the byte {byte:#x}") from error
        if not (joined := "".join(read)):
            return
        if "\0" in joined:
            line = number + joined.partition("\0")[0].count("\n")
            raise _not_text(name, line, "a NUL, as UTF-16 and binary files do")
        yield number, joined
        number += joined.count("\n")


def _pieces(text: IO[str], name: str, data: Data) -> Iterator[str]:
    return pieces_of(_chunks(text, name), data)


def _chunks(text: IO[str], name: str, number: int = 1) -> Iterator[str]:
    return (chunk for _, chunk in _lines(text, name, 4096, together=256, number=number))


def _checked_line(line: str, name: str, number: int) -> str:
    if len(line) == _MAX_LINE_CHARS:
        raise UserError(f"{name}, line {number}: {TOO_LONG}")
    return line.removeprefix("\ufeff")  # joining files with `cat` leaves BOMs inside


def _parsed(line: str, name: str, number: int) -> Any:
    try:
        return json.loads(line.rstrip("\n"))
    except (ValueError, RecursionError) as error:
        raise not_json(name, number, getattr(error, "msg", error)) from error


def _json_records(text: IO[str], name: str) -> Iterator[tuple[str, Any]]:
    """Each record with its place."""
    begun = False
    for number, line in _lines(text, name, _MAX_LINE_CHARS):
        if not begun and line.lstrip().startswith("["):
            chunks = chain([line], _chunks(text, name, number + line.endswith("\n")))
            for item, record in enumerate(JsonArray(chunks, name, number, _MAX_LINE_CHARS), 1):
                yield f"{name}, item {item}", record
        elif (line := _checked_line(line, name, number)).strip():
            begun = True
            yield f"{name}, line {number}", _parsed(line, name, number)


def _json_values(text: IO[str], name: str, data: Data) -> Iterator[str]:
    for place, record in _json_records(text, name):
        require(isinstance(record, dict), f"{place}: this is not a JSON object. {AS_JSON}")
        if data.column not in record:
            raise missing_column(place, data.column, record)
        value = checked_text(record[data.column], place, data)
        try:
            value.encode()
        except UnicodeEncodeError:
            raise UserError(f"{place}: {_HALF_A_PAIR}") from None
        yield value


def _csv_cells(text: IO[str], name: str, data: Data, *, marks: str) -> Iterator[str]:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_DOCUMENT_CHARS + 1))
    lines = (_checked_line(line, name, n) for n, line in _lines(text, name, _MAX_LINE_CHARS))
    top = next(((n, line) for n, line in enumerate(lines, 1) if line.strip(',;" \t\n')), None)
    if top is None:
        return
    header_line, first = top
    number = header_line
    try:
        dialect = dialect_of(first, data.column, marks)
        rows = csv.reader(chain([first], lines), strict=True, **dialect)
        header = [cell.strip() for cell in next(rows)]
        if (index := column_index(header, data.column)) is None:
            missing = missing_column(f"{name}, line {number}", data.column, header)
            raise UserError(f"{missing} The header must be the first line: remove any above it.")
        number = header_line + rows.line_num
        for row in rows:
            place = f"{name}, line {number}"
            if any(cell.strip() for cell in row):
                require(
                    len(row) == len(header),
                    f"{place}: {len(row)} cells under a header of {len(header)}. Give each row "
                    "every column, and put double quotes around text that holds the separator.",
                )
                require(
                    [cell.strip() for cell in row] != header or len(header) == 1,
                    f"{place}: the header appears again. Remove it.",
                )
                yield checked_text(row[index], place, data)
            number = header_line + rows.line_num
    except csv.Error as error:
        cause = TOO_LONG if "field limit" in str(error) else f"this is not CSV ({error})."
        raise UserError(
            f"{name}, line {number}: {cause} Check that each quote is closed, or doubled."
        ) from error


_TEXT_READERS: dict[str, Callable[[IO[str], str, Data], Iterator[str]]] = {
    TEXT: _pieces,
    JSONL: _json_values,
    CSV: partial(_csv_cells, marks=",;\t"),
    TSV: partial(_csv_cells, marks="\t"),
}
