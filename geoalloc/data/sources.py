"""From the `data.*` settings to the source that they name, with its validation set."""

import logging
import os
from collections.abc import Sequence
from copy import copy
from dataclasses import replace
from pathlib import Path

from geoalloc.data.documents import TRAIN, VALIDATION, Source
from geoalloc.data.files import text_files, text_source
from geoalloc.data.listing import Listing, list_files
from geoalloc.data.markers import find_marker, holds
from geoalloc.data.readers import TEXT, TOKEN_SUFFIXES, format_of, format_read, holds_tokens
from geoalloc.data.sample import sample_source
from geoalloc.data.settings import NO_SEPARATOR, Data
from geoalloc.data.split_names import TEST, some_of, sort_by_name
from geoalloc.data.streaming import hub_source
from geoalloc.data.unpacking import COMPRESSIONS
from geoalloc.errors import require
from geoalloc.pinned import pin, remembered

log = logging.getLogger(__name__)


def resolve_source(data: Data, root: Path, markers: Sequence[str] = ()) -> Source:
    """`markers` are the end-of-text tokens of the tokenizers that will read it, where known."""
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
            or remembered(root, "markers", key | {"is": given}, lambda: holds(files, data, given)),
            f"data.separator={given!r} is nowhere in {source.label}. Correct it, or remove it.",
        )
        return replace(source, separator=given)
    key["own"] = sorted(set(markers))
    found = remembered(root, "markers", key, lambda: find_marker(files, data, key["own"]))
    return replace(_source(data.separated_by(found), root), separator=found) if found else source


def _source(data: Data, root: Path) -> Source:
    validation = _validation(data, root)
    if data.kind in ("files", "tokens"):
        return _local_source(data, root, validation)
    source = (hub_source if data.kind == "hub" else sample_source)(data, root)
    return replace(source, validation=validation)


def _validation(data: Data, root: Path) -> Source | None:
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
    if is_text:
        return text_source(label, files, data, root)
    pinned = pin(root, files)
    identity = pinned.identity(["tokens"] * len(files))
    return Source(label, identity, tuple, files=pinned.files, tokenised=True)
