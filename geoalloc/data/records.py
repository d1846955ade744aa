"""What every reader requires of a record, and the words in which it refuses one."""

from collections.abc import Iterable, Iterator
from typing import Any

from geoalloc.data.settings import Data
from geoalloc.errors import UserError

MAX_DOCUMENT_CHARS = 10_000_000
TOO_LONG = f"a document may hold at most {MAX_DOCUMENT_CHARS:,} characters. Split it."
AS_JSON = "Write one JSON object on each line, or one array of them."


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
        raise UserError(f"{place}: {TOO_LONG}")
    return value


def separated(cells: Iterable[str], data: Data) -> Iterator[str]:
    """The cells, split at `data.separator`. One without text stays, so that it is counted."""
    for cell in cells:
        if data.separator:
            texts = cell.replace("\r\n", "\n").replace("\r", "\n").split(data.separator)
            yield from [text for text in texts if text.strip()] or [""]
        else:
            yield cell


def missing_column(place: str, column: str, found: Iterable[str]) -> UserError:
    names = ", ".join(repr(name) for name in found)[:200] or "nothing"
    return UserError(f"{place}: expected one column {column!r}, found {names}. Set data.column=.")


def not_json(name: str, line: int, cause: object) -> UserError:
    return UserError(f"{name}, line {line}: this is not JSON ({cause}). {AS_JSON}")


def damaged(name: str, cause: object) -> UserError:
    return UserError(
        f"{name} is damaged, or is not what its name says ({cause}). Fetch or save it again."
    )
