"""End-of-text markers that are written out in a corpus, such as `<|endoftext|>`."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import islice
from pathlib import Path

from geoalloc.data.readers import TEXT, format_read, read_records
from geoalloc.data.settings import Data
from geoalloc.errors import UserError
from geoalloc.pinned import PinnedFile
from geoalloc.store import read_object

_KNOWN = ("<|endoftext|>", "<|end_of_text|>")
# These are also HTML, or words. Unless one is the tokenizer's own, it counts only at a line's end.
_SHORT = ("</s>", "<eos>", "<EOS>", "[EOS]", "<eod>", "<EOD>")
_STRUCK = re.compile(r"(?<=[^\n>])<s>.*?</s>")
_SHARE_OF_ROWS = 0.1  # fewer are web pages that mention a marker
_TABLES, _ROWS = 16, 1000  # that are searched


def own_marker(tokenizer: Path) -> list[str]:
    """The end-of-text token that a tokenizer's folder names, if it does."""
    path = tokenizer / "tokenizer_config.json"
    token = read_object(path).get("eos_token") if path.is_file() else None
    token = token.get("content") if isinstance(token, dict) else token
    return [token] if isinstance(token, str) and token.startswith(("<", "[")) else []


def _uses(text: str, marker: str) -> int:
    """In tenths. Between quotes it is being talked about, and in mid-sentence it may well be."""
    if marker not in text:
        return 0
    text, mark = _STRUCK.sub("", text), re.escape(marker)
    unquoted = len(re.findall(rf"(?<![`'\"]){mark}|{mark}(?![`'\"])", text))
    return 10 * unquoted - 9 * len(re.findall(rf"[a-z,] {mark}(?= [a-z])", text))


def marker_in(texts: Iterator[str], own: Sequence[str], *, are_rows: bool) -> str | None:
    """The marker that ends documents in `texts`, if any does."""
    uses: Counter[str] = Counter()
    count = 0
    for text in texts:
        count += are_rows
        found = {marker: _uses(text, marker) for marker in (*own, *_KNOWN)}
        for marker in (each for each in _SHORT if each in text):
            if re.search(rf"(^|[.!?] ){re.escape(marker)}$", text, re.MULTILINE):
                found[marker] = 10
        uses.update({marker: min(10, its) for marker, its in found.items()})
        if not are_rows and max(uses.values()) >= 10:
            break
    needed = 10 * max(1, _SHARE_OF_ROWS * count)
    return next((marker for marker, its in uses.most_common(1) if its >= needed), None)


def find_marker(files: Sequence[PinnedFile], data: Data, own: Sequence[str]) -> str | None:
    """In the whole of plain text, and in the first rows of the largest tables.

    A chat model's own marker ends each turn of a row, and so must not cut rows.
    """
    plain = [file for file in files if format_read(str(file.location)) == TEXT]
    tables = sorted(set(files).difference(plain), key=lambda file: (-file.size, file.digest))
    rows = (islice(_as_written([file], data), _ROWS) for file in tables[:_TABLES])
    return marker_in(_as_written(plain, data), own, are_rows=False) or next(
        filter(None, (marker_in(each, (), are_rows=True) for each in rows)), None
    )


def holds(files: Sequence[PinnedFile], data: Data, separator: str) -> bool:
    """White space around it does not count, since plain text is cut there."""
    return any(separator.strip() in text.replace("\r\n", "\n") for text in _as_written(files, data))


def _as_written(files: Sequence[PinnedFile], data: Data) -> Iterator[str]:
    whole = replace(data, separator=None, document_chars=20_000)
    for file in files:
        name = str(file.location)
        # Reading it in earnest will say what is wrong with it.
        with suppress(UserError), file.confirmed().path.open("rb") as stream:
            yield from read_records(stream, name, format_read(name), whole, glance=True)
        file.confirmed()
