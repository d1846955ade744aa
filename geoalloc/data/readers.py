"""The records of one file, exactly as written, or an error that names the place and the cause.

`datasets` is not used for these formats: it retypes cells such as `NA`, `007` and dates.
"""

import csv
import io
import json
import os
import re
from collections.abc import Iterable, Iterator
from contextlib import nullcontext
from functools import partial
from itertools import chain, count, groupby, islice
from operator import itemgetter
from typing import IO, Any

from geoalloc.data.compression import COMPRESSIONS, damaged, require_sane_size, unpacked
from geoalloc.data.documents import LEADING_BLANK_LINES
from geoalloc.data.settings import Data
from geoalloc.errors import UserError, require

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

MAX_DOCUMENT_CHARS = 10_000_000
MAX_LINE_CHARS = 6 * MAX_DOCUMENT_CHARS + 100_000  # JSON may spend six characters on one
CHUNK_CHARS = 1 << 16

_TOO_LONG = f"a document may hold at most {MAX_DOCUMENT_CHARS:,} characters. Split it."
_AS_JSON = "Write one JSON object on each line, or one array of them."
_BREAKS = (re.compile(r"\n[^\S\n]*\n"), re.compile(r"\n"), re.compile(r"\s"))  # best first
_NOT_SPACE = re.compile(r"[^ \t\n]|\Z")
_END_OF_ARROW = b"\xff\xff\xff\xff\0\0\0\0"

Cell = tuple[str, Any]  # its place, as an error names it, and its value


def format_of(name: str) -> str | None:
    """The format that a file's suffix stands for, compressed or not, or None."""
    suffix = _suffix(name)
    return FORMATS.get(_suffix(name[: -len(suffix)]) if suffix in COMPRESSIONS else suffix)


def format_read(name: str) -> str:
    """The format in which a file is read: plain text, unless its suffix says otherwise."""
    return format_of(name) or (ARROW if name.endswith(".arrow") else TEXT)


def holds_tokens(name: str) -> bool:
    return name.lower().endswith(TOKEN_SUFFIXES)


def _suffix(name: str) -> str:
    """As `PurePath(name).suffix.lower()`, which would take seconds for a large folder."""
    stem, dot, suffix = name.rpartition("/")[2].rpartition(".")
    return dot + suffix.lower() if stem else ""


def rule_of(format: str, data: Data) -> str:
    """What a document is in this format, in words for the log."""
    split = f", split at each {data.separator!r}" if data.separator else ""
    if format == TEXT:
        cut = f"cut at the next blank line every {data.document_chars:,} characters"
        return f"a text file{split}, {cut}"
    return f"the {data.column!r} value of one {'JSON object' if format == JSONL else 'row'}{split}"


def read_records(file: IO[bytes], name: str, format: str, data: Data) -> Iterator[str]:
    """The texts in `file`, in order and in flat memory."""
    try:
        if format in (PARQUET, ARROW):
            yield from texts_in(_arrow_cells(file, name, format, data.column), data)
            return
        suffix = _suffix(name)
        with (
            unpacked(file, name, suffix)
            if suffix in COMPRESSIONS
            else nullcontext(file) as content,
            io.TextIOWrapper(content, encoding="utf-8-sig", errors="surrogateescape") as text,
        ):
            if format == TEXT:
                yield from pieces_of(_chunks(text, name), data)
            elif format == JSONL:
                yield from texts_in(_json_cells(text, name, data.column), data)
            else:
                marks = "\t" if format == TSV else ",;\t"
                yield from texts_in(_csv_cells(text, name, data.column, marks), data)
    except OSError as error:
        # pyarrow and bz2 report bad data as a bare OSError. Those of disks and networks pass.
        if type(error) is not OSError or error.errno is not None:
            raise
        raise damaged(name, error) from error


def texts_in(cells: Iterable[Cell], data: Data) -> Iterator[str]:
    """Check each cell, and split it at `data.separator`. A cell without text gives ""."""
    for place, value in cells:
        if value is None and data.kind == "hub":  # nobody can mend another's dataset
            value = ""
        if not isinstance(value, str):
            found = "null" if value is None else f"of type {type(value).__name__}"
            raise UserError(
                f"{place}: {data.column!r} is {found}, not text. Correct it, or set data.column=."
            )
        require(len(value) <= MAX_DOCUMENT_CHARS, f"{place}: {_TOO_LONG}")
        if data.separator:
            texts = value.replace("\r\n", "\n").replace("\r", "\n").split(data.separator)
            yield from [text for text in texts if text.strip()] or [""]
        else:
            yield value


def missing_column(place: str, column: str, found: Iterable[str]) -> UserError:
    names = ", ".join(repr(name) for name in found)[:200] or "nothing"
    return UserError(f"{place}: expected one column {column!r}, found {names}. Set data.column=.")


# Decoding


def _chunks(text: IO[str], name: str, line: int = 1) -> Iterator[str]:
    """The rest of `text`, which stands on `line`."""
    while chunk := text.read(CHUNK_CHARS):
        _require_utf8(chunk, name, line)
        yield chunk
        line += chunk.count("\n")


def _lines(text: IO[str], name: str) -> Iterator[tuple[int, str]]:
    """Each line with its number. One that reaches MAX_LINE_CHARS is cut there."""
    for number, line in enumerate(iter(partial(text.readline, MAX_LINE_CHARS), ""), 1):
        _require_utf8(line, name, number)
        yield number, line


def _whole(line: str, name: str, number: int) -> str:
    require(len(line) < MAX_LINE_CHARS, f"{name}, line {number}: {_TOO_LONG}")
    return line.removeprefix("\ufeff")  # joining files with `cat` leaves BOMs inside


def _require_utf8(chunk: str, name: str, line: int) -> None:
    """`chunk` starts on `line`, and holds a surrogate for each byte that did not decode."""
    at, found = chunk.find("\0"), "a NUL, as UTF-16 and binary files do"
    try:
        chunk.encode()
    except UnicodeEncodeError as error:
        at, found = error.start, f"the byte {ord(chunk[error.start]) & 0xFF:#x}"
    if at >= 0:
        line += chunk.count("\n", 0, at)
        advice = USE_TOKENS if holds_tokens(name) else "Save it as UTF-8."
        raise UserError(f"{name}, line {line}: this is not UTF-8 text; it holds {found}. {advice}")


# Plain text


def pieces_of(chunks: Iterator[str], data: Data) -> Iterator[str]:
    """Cut running text into documents: at each `data.separator`, and then by length."""
    if not data.separator:
        yield from _cut(chunks, data.document_chars)
        return
    for _, stretch in groupby(_between(chunks, data.separator), itemgetter(0)):
        yield from filter(str.strip, _cut(map(itemgetter(1), stretch), data.document_chars))


def _between(chunks: Iterator[str], separator: str) -> Iterator[tuple[int, str]]:
    """The text between separators, each bit with the number of separators before it."""
    number, held = 0, ""
    for chunk in chunks:
        *ended, held = (held + chunk).split(separator)
        yield from enumerate(ended, number)
        number += len(ended)
        safe = max(0, len(held) - len(separator) + 1)  # the rest may be the start of one
        yield number, held[:safe]
        held = held[safe:]
    yield number, held


def _cut(chunks: Iterator[str], shortest: int) -> Iterator[str]:
    """Pieces of 1 to 4 times `shortest` characters; the last may be shorter.

    If the last piece has no blank line and is within a few characters of the longest, the white
    space at the file's end decides whether it is cut once more.
    """
    held, longest = "", 4 * shortest
    while True:
        while len(held) < longest and (more := next(chunks, None)) is not None:
            held += more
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


# JSON


def _json_cells(text: IO[str], name: str, column: str) -> Iterator[Cell]:
    for place, record in _json_records(text, name):
        require(isinstance(record, dict), f"{place}: this is not a JSON object. {_AS_JSON}")
        if column not in record:
            raise missing_column(place, column, record)
        try:
            str(record[column]).encode()
        except UnicodeEncodeError:
            half = "half of a \\u surrogate pair is missing. Remove it."
            raise UserError(f"{place}: {half}") from None
        yield place, record[column]


def _json_records(text: IO[str], name: str) -> Iterator[Cell]:
    """The value on each line, or the items of the array that the file starts with."""
    begun = False
    for number, line in _lines(text, name):
        if not begun and line.lstrip().startswith("["):
            rest = _chunks(text, name, number + line.endswith("\n"))
            yield from _array_items(line.partition("[")[2], rest, name, number)
        elif (line := _whole(line, name, number)).strip():
            try:
                record, begun = json.loads(line.rstrip("\n")), True
            except (ValueError, RecursionError) as error:
                raise _not_json(name, number, getattr(error, "msg", error)) from error
            yield f"{name}, line {number}", record


def _array_items(held: str, rest: Iterator[str], name: str, line: int) -> Iterator[Cell]:
    """`held` follows the opening bracket, on `line`. `json.load` would hold the whole corpus."""
    decoder, numbers, at, mark = json.JSONDecoder(), count(1), 0, ","
    while mark == ",":
        try:
            record, end = decoder.raw_decode(held, _past_space(held, at))
            end = _past_space(held, end)
            if held[end : end + 1] not in (",", "]"):
                raise json.JSONDecodeError("Expecting , or ]", held, end)
        except json.JSONDecodeError as error:
            # The item may go on past `held`. Doubling keeps a long one from being parsed often.
            failed = line + error.lineno - 1
            line, held, at = line + held.count("\n", 0, at), held[at:], 0
            if len(held) <= MAX_LINE_CHARS and (more := _at_least(len(held), rest)):
                held += more
                continue
            if held.strip() == "]" and next(numbers) == 1:
                return
            is_open = len(held) > MAX_LINE_CHARS and error.msg.startswith("Unterminated")
            require(not is_open, f"{name}, line {failed}: {_TOO_LONG}")
            raise _not_json(name, failed, error.msg) from error
        except (ValueError, RecursionError) as error:
            raise _not_json(name, line + held.count("\n", 0, at), error) from error
        mark, at = held[end], end + 1
        yield f"{name}, item {next(numbers)}", record
    held += _at_least(MAX_LINE_CHARS, rest)
    if (end := _past_space(held, at)) < len(held):
        raise _not_json(name, line + held.count("\n", 0, end), "there is more after the array")


def _past_space(text: str, at: int) -> int:
    found = _NOT_SPACE.search(text, at)
    return found.start() if found else len(text)


def _at_least(chars: int, chunks: Iterator[str]) -> str:
    return "".join(islice(chunks, chars // CHUNK_CHARS + 1))


def _not_json(name: str, line: int, cause: object) -> UserError:
    return UserError(f"{name}, line {line}: this is not JSON ({cause}). {_AS_JSON}")


# CSV and TSV


def _csv_cells(text: IO[str], name: str, column: str, marks: str) -> Iterator[Cell]:
    """`marks` are the characters that may separate the cells."""
    csv.field_size_limit(max(csv.field_size_limit(), MAX_DOCUMENT_CHARS + 1))
    lines = (_whole(line, name, number) for number, line in _lines(text, name))
    filled = ((number, line) for number, line in enumerate(lines, 1) if line.strip(',;" \t\n'))
    top, first = next(filled, (0, ""))
    if not first:
        return
    place = f"{name}, line {top}"
    try:
        rows = csv.reader(chain([first], lines), strict=True, **_dialect(first, column, marks))
        header = [cell.strip() for cell in next(rows)]
        if (index := _column_index(header, column)) is None:
            missing = missing_column(place, column, header)
            raise UserError(f"{missing} The header must be the first line: remove any above it.")
        place = f"{name}, line {top + rows.line_num}"
        for row in rows:
            if any(cells := [cell.strip() for cell in row]):
                require(
                    len(row) == len(header),
                    f"{place}: {len(row)} cells under a header of {len(header)}. Give each row "
                    "every column, and put double quotes around text that holds the separator.",
                )
                require(
                    cells != header or len(header) == 1,
                    f"{place}: the header appears again. Remove it.",
                )
                yield place, row[index]
            place = f"{name}, line {top + rows.line_num}"
    except csv.Error as error:
        cause = _TOO_LONG if "field limit" in str(error) else f"this is not CSV ({error})."
        raise UserError(f"{place}: {cause} Check that each quote is closed, or doubled.") from error


def _dialect(header: str, column: str, marks: str) -> dict[str, Any]:
    """The mark under which `column` exists. `csv.Sniffer` is misled by commas in the names."""
    best, most = {"delimiter": marks[0]}, 0
    for mark in marks:
        # Spaces after a separator are padding only if the header has them after each one.
        padded = 0 < header.count(mark) == header.count(f"{mark} ")
        dialect: dict[str, Any] = {"delimiter": mark, "skipinitialspace": padded}
        cells = next(csv.reader([header], **dialect))
        # With an unnamed column before a tab, the whole header also passes for one padded name.
        if len(cells) > most and _column_index(cells, column) is not None:
            best, most = dialect, len(cells)
    return best


def _column_index(header: list[str], column: str) -> int | None:
    """Where `column` is: the one exact match, or else the one match in any case."""
    for fold in (str.strip, lambda name: name.strip().casefold()):
        names = [fold(name) for name in header]
        if names.count(fold(column)) == 1:
            return names.index(fold(column))
    return None


# Parquet and Arrow. All is read in the calling thread: a thread of pyarrow's that still reads a
# Python file when the interpreter exits aborts the process.


def _arrow_cells(file: IO[bytes], name: str, format: str, column: str) -> Iterator[Cell]:
    import pyarrow

    place = name
    try:
        schema, batches = _parquet(file, name, column) if format == PARQUET else _stream(file, name)
        if schema.names.count(column) != 1:
            raise missing_column(name, column, schema.names)
        for row, cell in enumerate(chain.from_iterable(each[column] for each in batches), 1):
            place = f"{name}, row {row}"
            yield place, cell.as_py()
    except UnicodeDecodeError as error:
        raise UserError(f"{place}: this is not UTF-8 text. Save it as UTF-8.") from error
    except pyarrow.ArrowException as error:
        raise damaged(name, error) from error


def _parquet(file: IO[bytes], name: str, column: str) -> tuple[Any, Iterable[Any]]:
    """The schema, and the batches of `column`."""
    from pyarrow.parquet import ParquetFile

    # Buffered reads keep memory flat even if the file is one row group.
    table = ParquetFile(
        file, buffer_size=1 << 20, pre_buffer=False, page_checksum_verification=True
    )
    places = [index for index, each in enumerate(table.schema) if each.path == column]
    groups = map(table.metadata.row_group, range(table.num_row_groups))
    chunks = [group.column(place) for group in groups for place in places]
    packed = sum(chunk.total_compressed_size for chunk in chunks)
    require_sane_size(name, packed, sum(chunk.total_uncompressed_size for chunk in chunks))
    return table.schema_arrow, table.iter_batches(256, columns=[column], use_threads=False)


def _stream(file: IO[bytes], name: str) -> tuple[Any, Iterable[Any]]:
    """The schema and the batches of Arrow's stream format, in which `datasets` saves."""
    from pyarrow import ipc

    # pyarrow takes a stream that is cut between two batches for a whole one.
    file.seek(max(0, file.seek(0, os.SEEK_END) - len(_END_OF_ARROW)))
    if file.read() != _END_OF_ARROW:
        raise damaged(name, "it does not end as an Arrow stream does")
    file.seek(0)
    stream = ipc.open_stream(file, options=ipc.IpcReadOptions(use_threads=False))
    return stream.schema, stream
