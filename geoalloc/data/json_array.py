"""The items of one JSON array, read in flat memory however long the array is."""

import json
import re
from collections.abc import Iterator
from typing import Any

from geoalloc.data.records import TOO_LONG, not_json
from geoalloc.errors import UserError

_SPACE = re.compile(r"[ \t\n\r]*")
_DECODER = json.JSONDecoder()


class JsonArray:
    def __init__(self, chunks: Iterator[str], name: str, line: int, longest: int) -> None:
        """`chunks` start on `line`. An item may take `longest` characters."""
        self._chunks, self._name, self._line, self._longest = chunks, name, line, longest
        self._held, self._at = "", 0

    def __iter__(self) -> Iterator[Any]:
        self._take("[")
        more = self._peek() != "]" or not self._take("]")
        while more:
            yield self._item()
            more = self._take(",]") == ","
        if self._peek():
            raise self._fault(self._at, "there is more after the array")

    def _item(self) -> Any:
        self._peek()
        while True:
            try:
                item, self._at = _DECODER.raw_decode(self._held, self._at)
            except json.JSONDecodeError as error:
                is_cut = error.msg.startswith("Unterminated") or error.pos > len(self._held) - 16
                if is_cut and len(self._held) - self._at > self._longest:
                    line = self._line_at(self._at)
                    raise UserError(f"{self._name}, line {line}: {TOO_LONG}") from error
                if not (is_cut and self._read_on()):
                    raise self._fault(error.pos, error.msg) from error
            except (ValueError, RecursionError) as error:
                raise self._fault(self._at, error) from error
            else:
                return item

    def _peek(self) -> str:
        """The next character that is not white space, or nothing at the end."""
        while True:
            space = _SPACE.match(self._held, self._at)
            self._at = space.end() if space else self._at
            if self._at < len(self._held) or not self._read_on():
                return self._held[self._at : self._at + 1]

    def _take(self, marks: str) -> str:
        mark = self._peek()
        if not mark or mark not in marks:
            raise self._fault(self._at, f"expected {' or '.join(marks)}")
        self._at += 1
        return mark

    def _read_on(self) -> bool:
        """At least double what is held, so that a long item is parsed only a few times."""
        wanted, added = len(self._held) - self._at, []
        for chunk in self._chunks:
            added.append(chunk)
            if (wanted := wanted - len(chunk)) < 0:
                break
        if added:
            self._line = self._line_at(self._at)
            self._held, self._at = "".join([self._held[self._at :], *added]), 0
        return bool(added)

    def _line_at(self, at: int) -> int:
        return self._line + self._held.count("\n", 0, at)

    def _fault(self, at: int, cause: object) -> UserError:
        return not_json(self._name, self._line_at(at), cause)
