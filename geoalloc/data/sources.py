"""From the `data.*` settings to the corpus that they name, its validation set and separator."""

import logging
import os
import re
import sys
import sysconfig
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from copy import copy
from dataclasses import replace
from io import BytesIO
from itertools import islice
from pathlib import Path

from geoalloc.data.compression import COMPRESSIONS
from geoalloc.data.documents import TRAIN, VALIDATION, Part, Source
from geoalloc.data.files import (
    TEST,
    Listing,
    file_part,
    list_files,
    some_of,
    sort_by_name,
    text_files,
    while_unchanged,
)
from geoalloc.data.readers import (
    TEXT,
    TOKEN_SUFFIXES,
    format_of,
    format_read,
    holds_tokens,
    read_records,
    rule_of,
)
from geoalloc.data.settings import NO_SEPARATOR, Data
from geoalloc.data.streaming import hub_source
from geoalloc.errors import UserError, require
from geoalloc.pinned import PinnedFile, pin, remembered
from geoalloc.store import read_object

log = logging.getLogger(__name__)


def resolve_source(data: Data, root: Path, markers: Sequence[str] = ()) -> Source:
    """Pin the corpus, and settle its separator: the user's, or else a marker in its local files.

    `markers` are the end-of-text tokens of the tokenizers that will read it, where known.
    """
    if data.separator == NO_SEPARATOR:
        return _source(data.separated_by(None), root)
    source = _source(data, root)
    texts = [each for each in (source, source.validation) if each and not each.tokenised]
    if not (files := [file for each in texts for file in each.files]):
        return replace(source, separator=data.separator)
    key = {"texts": [each.identity for each in texts], "read": [data.column, data.split]}
    if given := data.separator:
        require(
            not all(each.files for each in texts)  # a stream on the hub may hold it
            or remembered(root, "markers", key | {"is": given}, lambda: _holds(files, data, given)),
            f"data.separator={given!r} is nowhere in {source.label}. Correct it, or remove it.",
        )
        return replace(source, separator=given)
    key["own"] = sorted(set(markers))
    found = remembered(root, "markers", key, lambda: _find_marker(files, data, key["own"]))
    return replace(_source(data.separated_by(found), root), separator=found) if found else source


def _source(data: Data, root: Path) -> Source:
    validation = _validation(data, root)
    if data.kind in ("files", "tokens"):
        return _local_source(data, root, validation)
    source = (hub_source if data.kind == "hub" else _sample_source)(data, root)
    return replace(source, validation=validation)


def _validation(data: Data, root: Path) -> Source | None:
    """The validation set that the settings name, if any."""
    if split := data.validation_split:
        of_split = copy(data)  # `replace` would refuse one split under both keys
        of_split.split = split
        source = hub_source(of_split, root)
        label, identity = f"{source.label} ({split})", f"{source.identity}:{split}"
        return replace(source, label=label, identity=identity)
    if not data.validation_path:
        return None
    listing = list_files("data.validation_path", data.validation_path, root)
    tokens = [file for file in listing.files if holds_tokens(file)]
    is_text = not tokens or (data.kind != "tokens" and any(map(format_of, listing.files)))
    files = text_files(listing, VALIDATION) if is_text else tokens
    # Of a whole corpus's folder, the user means its validation split. Other sets count whole.
    splits = sort_by_name(files, is_text=True, trust=data.split_by_name)
    files = splits[VALIDATION] or splits[TEST] or files
    return _of_files(listing.label, files, is_text, data, root)


def _local_source(data: Data, root: Path, validation: Source | None) -> Source:
    """The training files of `data.path`. Those named for validation validate, by default."""
    listing, is_text = list_files("data.path", str(data.path), root), data.kind == "files"
    found = text_files(listing, TRAIN) if is_text else _token_files(listing)
    given = [str(file.location) for file in validation.files] if validation else []
    require(
        not is_text
        or data.column == Data().column
        or any(format_read(file) != TEXT for file in found + given),
        f"data.column is set, but {data.path} is read as plain text, which has no columns. Remove "
        "the setting, or end the name of a table in .csv, .tsv, .jsonl or .parquet.",
    )
    taken = set(map(os.path.realpath, given))  # under whatever name
    files = [file for file in found if not taken or os.path.realpath(file) not in taken]
    require(
        files, "data.validation_path takes every file of data.path, so none is left to train on."
    )
    splits = sort_by_name(files, is_text=is_text, trust=data.split_by_name)
    train, held, unread = splits[TRAIN], splits[VALIDATION], splits[TEST]
    require(
        train,
        f"By their names, {data.path} holds a validation and a test split, and no training one. "
        "Set data.path= to the files of one split.",
    )
    if validation:
        held, unread = [], held + unread
    if held or unread:
        roles = {"for training": train, "for validation": held, "not read": unread}
        told = (f"{role}: {some_of(listing.relative(its))}" for role, its in roles.items() if its)
        log.info("By their names, the files of %s are %s.", listing.label, "; ".join(told))
    if held:
        validation = _of_files(Path(held[0]).name, held, is_text, data, root)
    source = _of_files(listing.label, train, is_text, data, root)
    return replace(source, validation=validation, other_splits=held + unread)


def _token_files(listing: Listing) -> list[str]:
    files = [file for file in listing.files if holds_tokens(file) or not listing.searched]
    require(
        files,
        f"{listing.folder} holds no file that ends in {' or '.join(TOKEN_SUFFIXES)}. Name the "
        "token files with a glob, or use data=files for text.",
    )
    for file in files:
        require(not format_of(file), f"{file} is named as text is, not as tokens. Use data=files.")
        require(
            Path(file).suffix.lower() not in COMPRESSIONS,
            f"{file} is compressed, and token files are read in place. Unpack it.",
        )
    return files


def _of_files(label: str, files: list[str], is_text: bool, data: Data, root: Path) -> Source:
    pinned = pin(root, files)
    identity = pinned.identity([format_read(file) if is_text else "tokens" for file in files])

    def parts() -> list[Part]:
        return [file_part(file, data) for file in pinned.files] if is_text else []

    return Source(label, identity, parts, files=pinned.files, tokenised=not is_text)


# `data=sample`: the running Python's own documentation and standard library

_TEST_CODE = {"test", "tests", "idle_test", "__pycache__"}
_LOOKUP_TABLES = {"encodings", "pydoc_data", "entities.py", "_casefix.py", "stringprep.py"}


def _sample_source(data: Data, root: Path) -> Source:
    library = Path(sysconfig.get_path("stdlib"))
    topics = library / "pydoc_data" / "topics.py"
    require(
        topics.is_file(), f"data=sample needs {topics}. Install all of Python, or use data=files."
    )
    pinned = pin(root, [topics, *_modules(library)])
    first, *modules = pinned.files
    parts = [Part(str(topics), rule_of(TEXT, data), lambda: while_unchanged(_topics(data), first))]
    parts += [file_part(module, data) for module in modules]
    return Source("sample", pinned.identity([TEXT] * len(parts)), lambda: parts)


def _modules(library: Path) -> list[Path]:
    found = []
    for folder, subfolders, files in os.walk(library):
        for names in (subfolders, files):
            names[:] = set(names) - _TEST_CODE - _LOOKUP_TABLES
            if folder == str(library):
                names[:] = [n for n in names if n.removesuffix(".py") in sys.stdlib_module_names]
        found += [Path(folder, name) for name in files if name.endswith(".py")]
    return [path for path in sorted(found, key=str) if path.stat().st_size]


def _topics(data: Data) -> Iterator[str]:
    from pydoc_data.topics import topics

    texts = sorted({text.strip() for text in topics.values()})
    for text in texts:
        # A section that is also part of a chapter would be cut differently, and leak across sides.
        if not any(text in other for other in texts if other != text):
            yield from read_records(BytesIO(text.encode()), "pydoc topics", TEXT, data)


# End-of-text markers that are written out in a corpus

_KNOWN = ("<|endoftext|>", "<|end_of_text|>")
# These are also HTML, or words. Unless one is the tokenizer's own, it counts only at a line's end.
_SHORT = ("</s>", "<eos>", "<EOS>", "[EOS]", "<eod>", "<EOD>")
_STRUCK = re.compile(r"(?<=[^\n>])<s>.*?</s>")
_SHARE_OF_ROWS = 0.1  # fewer are web pages that mention a marker
_TABLES_SEARCHED, _ROWS_SEARCHED = 16, 1000


def own_marker(tokenizer: Path) -> list[str]:
    """The end-of-text token that a tokenizer's folder names, if it does."""
    path = tokenizer / "tokenizer_config.json"
    token = read_object(path).get("eos_token") if path.is_file() else None
    token = token.get("content") if isinstance(token, dict) else token
    return [token] if isinstance(token, str) and token.startswith(("<", "[")) else []


def _uses(text: str, marker: str) -> int:
    """The evidence that `marker` ends documents: 10 for a use, 1 in mid-sentence, 0 in quotes."""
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


def _find_marker(files: Sequence[PinnedFile], data: Data, own: Sequence[str]) -> str | None:
    """Look for a marker in all plain text, and in the first rows of the largest tables.

    A chat model's own marker ends each turn of a row, and so must not cut rows.
    """
    plain = [file for file in files if format_read(str(file.location)) == TEXT]
    tables = sorted(set(files).difference(plain), key=lambda file: (-file.size, file.digest))
    if found := marker_in(_as_written(plain, data), own, are_rows=False):
        return found
    for table in tables[:_TABLES_SEARCHED]:
        rows = islice(_as_written([table], data), _ROWS_SEARCHED)
        if found := marker_in(rows, (), are_rows=True):
            return found
    return None


def _holds(files: Sequence[PinnedFile], data: Data, separator: str) -> bool:
    """Whether it occurs. White space around it does not count, since plain text is cut there."""
    return any(separator.strip() in text.replace("\r\n", "\n") for text in _as_written(files, data))


def _as_written(files: Sequence[PinnedFile], data: Data) -> Iterator[str]:
    """The records of `files`, not split at any separator."""
    whole = replace(data, separator=None, document_chars=20_000)
    for file in files:
        name = str(file.location)
        # Reading it in earnest will say what is wrong with it.
        with suppress(UserError), file.confirmed().path.open("rb") as stream:
            yield from read_records(stream, name, format_read(name), whole)
        file.confirmed()
