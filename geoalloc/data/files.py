"""`data=files`: a file, a folder or a glob."""

import logging
import os
from collections.abc import Iterator, Sequence
from itertools import islice
from pathlib import Path

from geoalloc.config.data import Data
from geoalloc.data.documents import TRAIN, VALIDATION, Part, Source
from geoalloc.data.listing import Listing, list_files
from geoalloc.data.readers import (
    FORMATS,
    TEXT,
    USE_TOKENS,
    format_of,
    format_read,
    holds_tokens,
    read_records,
    rule_of,
)
from geoalloc.data.saved import arrow_files, saved_splits, split_meant
from geoalloc.data.split_names import held_out_by_name
from geoalloc.system.errors import require
from geoalloc.system.pinned import PinnedFile, pin

log = logging.getLogger(__name__)


def files_source(data: Data, root: Path, without: Sequence[PinnedFile] = ()) -> Source:
    """`without` are the files of the validation set, which may lie among the others."""
    source = text_source(list_files("data.path", str(data.path), root), TRAIN, data, root, without)
    require(
        data.column == Data().column
        or any(format_read(str(file.location)) != TEXT for file in (*source.files, *without)),
        f"data.column is set, but {data.path} is read as plain text, which has no columns. Remove "
        "the setting, or end the name of a table in .csv, .tsv, .jsonl or .parquet.",
    )
    return source


def text_source(
    listing: Listing, side: str, data: Data, root: Path, without: Sequence[PinnedFile] = ()
) -> Source:
    files, left_out = _chosen(listing, side)
    files = apart_from(files, without)

    def parts() -> list[Part]:
        if left_out:
            warning = (
                "Files of unknown kinds are left out: %d, such as %s. A glob reads any as text."
            )
            log.warning(warning, len(left_out), left_out[0])
        if folders := listing.unentered:
            warning = (
                "Folders that the glob matches are not read: %d, such as %s. Use ** to go deeper."
            )
            log.warning(warning, len(folders), folders[0])
        return [file_part(file, data) for file in pinned.files]

    pinned = pin(root, files)
    identity = pinned.identity([format_read(file) for file in files])
    warnings = tuple(_warnings(listing, pinned.files, left_out, data)) if side == TRAIN else ()
    return Source(listing.label, identity, parts, files=pinned.files, warnings=warnings)


def _chosen(listing: Listing, side: str) -> tuple[list[str], list[str]]:
    """The files to read, and those of unknown kinds."""
    folder = listing.folder
    if not listing.searched:
        return listing.files, []
    if splits := saved_splits(folder):
        split = split_meant(splits, side)
        require(
            split,
            f"The dataset in {folder} has no {side} split. Name the folder of one of its splits: "
            f"{', '.join(map(str, splits.values()))}.",
        )
        return [str(file) for file in arrow_files(splits[str(split)])], []
    # Saved datasets further down count by their rows, and not by the JSON that describes them.
    marks = [name for name in listing.files if name.endswith(("/state.json", "/dataset_dict.json"))]
    saved = {Path(name).parent: saved_splits(Path(name).parent) for name in marks}
    inside = tuple(f"{each}/" for each, its in saved.items() if its)
    rows = {str(file) for its in saved.values() for at in its.values() for file in arrow_files(at)}
    files: list[str] = []
    left_out: list[str] = []
    for name in listing.files:
        if name in rows or not name.startswith(inside):
            (files if name in rows or format_of(name) else left_out).append(name)
    tokens = next(filter(holds_tokens, left_out), None)
    require(
        files,
        f"{folder} holds no file that ends in {', '.join(FORMATS)}. "
        + (f"It holds {tokens}. {USE_TOKENS}" if tokens else "")
        + ("" if tokens else "To read other files as text, give a glob such as FOLDER/**/*.py."),
    )
    return files, left_out


def apart_from(files: list[str], validation: Sequence[PinnedFile]) -> list[str]:
    """The files that are not those of the validation set, under whatever name."""
    if not validation:
        return files
    taken = {os.path.realpath(file.location) for file in validation}
    left = [file for file in files if os.path.realpath(file) not in taken]
    require(
        left, "data.validation_path takes every file of data.path, so none is left to train on."
    )
    return left


def some_of(names: Sequence[str]) -> str:
    return ", ".join(names[:3]) + " and more" * (len(names) > 3)


def _warnings(
    listing: Listing, read: Sequence[PinnedFile], left_out: list[str], data: Data
) -> Iterator[str]:
    files = [str(file.location) for file in read]
    names = listing.relative(files)
    if held := held_out_by_name(names):
        shown = some_of([names[at] for at in held])
        advice = "Set data.path= to the training files alone"
        if not data.own_validation:
            theirs = [files[at] for at, split in held.items() if split == VALIDATION]
            value = theirs[0] if len(theirs) == 1 else ""
            advice += f", and data.validation_path={value} to validate on your own split"
        yield (
            f"The training text of {listing.label} includes {shown}, which by name should be held "
            f"out. {advice}."
        )
    sizes = {path: path.stat().st_size for path in map(Path, left_out[:1000]) if path.is_file()}
    if sizes and sum(sizes.values()) > sum(file.size for file in read):
        largest = str(max(sizes, key=sizes.__getitem__))
        advice = "Give data.path= a glob of the files to read, which may be of any kind."
        yield (
            f"Most of {listing.label} is left out, as files of unknown kinds such as {largest}. "
            + (USE_TOKENS if holds_tokens(largest) else advice)
        )
    if listing.searched:
        yield from unused_split(saved_splits(listing.folder), data)


def unused_split(splits: dict[str, Path], data: Data) -> Iterator[str]:
    split = split_meant(splits, VALIDATION) if len(splits) > 1 else None
    if split and split != data.split and not data.own_validation:
        yield (
            f"Validation holds out part of the training split, and the dataset's own {split} split "
            f"is not used. To use it, set data.validation_path={splits[split]}."
        )


def file_part(file: PinnedFile, data: Data) -> Part:
    name = str(file.location)
    format = format_read(name)

    def records() -> Iterator[str]:
        with file.path.open("rb") as stream:
            yield from read_records(stream, name, format, data)

    return Part(name, rule_of(format, data), lambda: while_unchanged(records(), file))


def while_unchanged(records: Iterator[str], file: PinnedFile) -> Iterator[str]:
    """No record is given that may be newer than the file's digest."""
    check = file.watch()
    while batch := list(islice(records, 16)):
        check()
        yield from batch
    check()
