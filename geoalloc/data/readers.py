"""The records of one file, exactly as written, or an error that names the place and the cause.

`datasets` is not used for these formats: it retypes cells such as `NA`, `007` and dates.
"""

import csv
import io
import json
import lzma
import re
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from itertools import chain, islice
from pathlib import PurePath
from typing import IO, Any

from geoalloc.config.data import Data
from geoalloc.data.documents import LEADING_BLANK_LINES
from geoalloc.data.header import column_index, dialect_of
from geoalloc.data.xz import XzReader
from geoalloc.system.errors import UserError, require

MAX_DOCUMENT_CHARS = 10_000_000
_MAX_LINE_CHARS = 6 * MAX_DOCUMENT_CHARS + 100_000  # JSON may spend six characters on one
_TOO_LONG = f"a document may hold at most {MAX_DOCUMENT_CHARS:,} characters. Split it."
_NOT_TEXT = "{}, line {}: this is not UTF-8 text; it holds {}. Save it as UTF-8."
_HALF_A_PAIR = "half of a \\u surrogate pair is missing. Remove it."
_AS_JSON = "Write one JSON object on each line, or one array of them."

TEXT, JSONL, CSV, TSV, PARQUET = "text", "jsonl", "csv", "tsv", "parquet"
FORMATS = {
    **dict.fromkeys((".txt", ".text", ".md", ".markdown", ".rst"), TEXT),
    **dict.fromkeys((".jsonl", ".ndjson", ".json"), JSONL),
    ".csv": CSV,
    ".tsv": TSV,
    ".parquet": PARQUET,
}
_COMPRESSIONS = {".gz": "gzip", ".zst": "zstd", ".zstd": "zstd", ".bz2": "bz2", ".xz": "xz"}

# Where plain text is cut, best first.
_BREAKS = (re.compile(r"\n[^\S\n]*\n"), re.compile(r"\n"), re.compile(r"\s"))


def format_of(name: str) -> str | None:
    path = PurePath(name.lower())
    return FORMATS.get(path.with_suffix("").suffix if path.suffix in _COMPRESSIONS else path.suffix)


def rule_of(format: str, data: Data) -> str:
    if format == TEXT:
        return f"a text file, cut at the next blank line every {data.document_chars:,} characters"
    return f"the {data.column!r} value of one {'JSON object' if format == JSONL else 'row'}"


def read_records(file: IO[bytes], name: str, format: str, data: Data) -> Iterator[str]:
    try:
        if format == PARQUET:
            yield from _parquet_cells(file, name, data)
            return
        compression = _COMPRESSIONS.get(PurePath(name).suffix.lower())
        if compression == "xz":
            file = io.BufferedReader(XzReader(file))
        elif compression:
            # Unlike the zstandard package, pyarrow notices a truncated stream.
            import pyarrow

            file = pyarrow.CompressedInputStream(file, compression)
        with io.TextIOWrapper(file, encoding="utf-8-sig") as text:
            yield from _TEXT_READERS[format](text, name, data)
    except lzma.LZMAError as error:
        raise _damaged(name, error) from error
    except OSError as error:
        # pyarrow reports bad data as a bare OSError; the system's and the network's are not ours.
        if type(error) is not OSError or error.errno is not None:
            raise
        raise _damaged(name, error) from error


def checked_text(value: Any, place: str, data: Data) -> str:
    """One cell of a table, which must be a string within the size limit."""
    if value is None and data.kind == "hub":
        return ""  # nobody can mend another's dataset, so this counts as a record without text
    if not isinstance(value, str):
        found = "null" if value is None else f"of type {type(value).__name__}"
        raise UserError(
            f"{place}: {data.column!r} is {found}, not text. Correct it, or set data.column=."
        )
    if len(value) > MAX_DOCUMENT_CHARS:
        raise UserError(f"{place}: {_TOO_LONG}")
    return value


def missing_column(place: str, column: str, found: Iterable[str]) -> UserError:
    names = ", ".join(repr(name) for name in found)[:200] or "nothing"
    return UserError(f"{place}: expected one column {column!r}, found {names}. Set data.column=.")


def _damaged(name: str, error: Exception) -> UserError:
    return UserError(
        f"{name} is damaged, or is not what its name says ({error}). Fetch or save it again."
    )


def _lines(text: IO[str], name: str, limit: int, together: int = 1) -> Iterator[tuple[int, str]]:
    """Lines, `together` at a time, with the first one's number. Any over `limit` come in parts."""
    number, lines = 1, iter(partial(text.readline, limit), "")
    while True:
        read: list[str] = []
        try:
            read.extend(islice(lines, together))
        except UnicodeDecodeError as error:
            # The decoder works a block ahead, and the block that failed starts in the next line.
            ahead = len(error.object[: error.start + 1].splitlines()) - 1
            line, byte = number + "".join(read).count("\n") + ahead, error.object[error.start]
            raise UserError(_NOT_TEXT.format(name, line, f"the byte {byte:#x}")) from error
        if not (joined := "".join(read)):
            return
        if "\0" in joined:
            line = number + joined.partition("\0")[0].count("\n")
            raise UserError(_NOT_TEXT.format(name, line, "a NUL, as UTF-16 and binary files do"))
        yield number, joined
        number += joined.count("\n")


def _pieces(text: IO[str], name: str, data: Data) -> Iterator[str]:
    """Plain text in pieces of 1 to 4 times `document_chars`; the last may be shorter."""
    shortest, longest = data.document_chars, 4 * data.document_chars
    held, lines = "", _lines(text, name, limit=4096, together=256)
    while True:
        while len(held) < longest and (more := next(lines, None)):
            held += more[1]
        if blank := LEADING_BLANK_LINES.match(held, 0, longest):
            held = held[blank.end() :]
            continue
        if not held:
            return
        breaks = _BREAKS if len(held) >= longest else _BREAKS[:1]
        found = (pattern.search(held, shortest, longest) for pattern in breaks)
        cut = next((match.start() for match in found if match), longest)
        yield held[:cut]
        held = held[cut:]


def _checked_line(line: str, name: str, number: int) -> str:
    if len(line) == _MAX_LINE_CHARS:
        raise UserError(f"{name}, line {number}: {_TOO_LONG}")
    return line.removeprefix("\ufeff")  # joining files with `cat` leaves BOMs inside


def _parsed(source: str, name: str, first_line: int) -> Any:
    try:
        return json.loads(source.rstrip("\n"))
    except (ValueError, RecursionError) as error:
        line, cause = first_line + getattr(error, "lineno", 1) - 1, getattr(error, "msg", error)
        raise UserError(f"{name}, line {line}: this is not JSON ({cause}). {_AS_JSON}") from error


def _json_records(text: IO[str], name: str) -> Iterator[tuple[str, Any]]:
    """Each record with its place. A file that is one array is held in memory whole."""
    begun, lines = False, _lines(text, name, _MAX_LINE_CHARS)
    for number, line in lines:
        if not begun and line.lstrip().startswith("["):
            whole = line + "".join(rest for _, rest in lines)
            for item, record in enumerate(_parsed(whole, name, number), 1):
                yield f"{name}, item {item}", record
        elif (line := _checked_line(line, name, number)).strip():
            begun = True
            yield f"{name}, line {number}", _parsed(line, name, number)


def _json_values(text: IO[str], name: str, data: Data) -> Iterator[str]:
    for place, record in _json_records(text, name):
        require(isinstance(record, dict), f"{place}: this is not a JSON object. {_AS_JSON}")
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
        cause = _TOO_LONG if "field limit" in str(error) else f"this is not CSV ({error})."
        raise UserError(
            f"{name}, line {number}: {cause} Check that each quote is closed, or doubled."
        ) from error


def _parquet_cells(file: IO[bytes], name: str, data: Data) -> Iterator[str]:
    import pyarrow
    from pyarrow.parquet import ParquetFile

    row, column = 0, data.column
    try:
        # Buffered reads keep memory flat even if the file is one row group.
        table = ParquetFile(
            file, buffer_size=1 << 20, pre_buffer=False, page_checksum_verification=True
        )
        if table.schema_arrow.names.count(column) != 1:
            raise missing_column(name, column, table.schema_arrow.names)
        for batch in table.iter_batches(256, columns=[column], use_threads=False):
            for cell in batch.column(0):
                row += 1
                yield checked_text(cell.as_py(), f"{name}, row {row}", data)
    except UnicodeDecodeError as error:
        raise UserError(f"{name}, row {row}: this is not UTF-8 text. Save it as UTF-8.") from error
    except pyarrow.ArrowException as error:
        raise _damaged(name, error) from error


_TEXT_READERS: dict[str, Callable[[IO[str], str, Data], Iterator[str]]] = {
    TEXT: _pieces,
    JSONL: _json_values,
    CSV: partial(_csv_cells, marks=",;\t"),
    TSV: partial(_csv_cells, marks="\t"),
}
