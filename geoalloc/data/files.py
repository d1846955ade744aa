"""`data=files`: a file, a folder or a glob."""

import logging
import mimetypes
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

from geoalloc.data.documents import Part, Source
from geoalloc.data.listing import Listing, size_of
from geoalloc.data.readers import (
    FORMATS,
    USE_TOKENS,
    format_of,
    format_read,
    holds_tokens,
    read_records,
    rule_of,
)
from geoalloc.data.saved import arrow_files, saved_splits, split_meant
from geoalloc.data.settings import Data
from geoalloc.errors import UserError, require
from geoalloc.pinned import PinnedFile, pin

log = logging.getLogger(__name__)

_MEDIA = ("image/", "audio/", "video/", "font/", "application/pdf")


def text_source(label: str, files: list[str], data: Data, root: Path) -> Source:
    pinned = pin(root, files)
    identity = pinned.identity([format_read(file) for file in files])
    return Source(
        label, identity, lambda: [file_part(f, data) for f in pinned.files], files=pinned.files
    )


def text_files(listing: Listing, side: str) -> list[str]:
    """Those to read. Of a saved dataset, they are its split for `side`."""
    folder = listing.folder
    if folders := listing.unentered:
        note = "Folders that the glob matches are not read: %d, such as %s. Use ** to go deeper."
        log.info(note, len(folders), folders[0])
    if not listing.searched:
        return listing.files
    if splits := saved_splits(folder):
        split = split_meant(splits, side)
        require(
            split,
            f"The dataset in {folder} has no {side} split. Name the folder of one of its splits: "
            f"{', '.join(map(str, splits.values()))}.",
        )
        return [str(file) for file in arrow_files(splits[str(split)])]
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
    if left_out:
        _require_little(left_out, files)
        note = "Files of unknown kinds are left out: %d, such as %s. A glob reads any as text."
        log.info(note, len(left_out), left_out[0])
    return files


def _require_little(left_out: list[str], read: list[str]) -> None:
    """A README must not stand in for the corpus beside it."""
    others = [
        name for name in left_out if not str(mimetypes.guess_type(name)[0]).startswith(_MEDIA)
    ]
    if size_of(others) > size_of(read):
        largest = max(others, key=lambda name: size_of([name]))
        advice = "Set data.path= to a glob of the files to read, which may be of any kind."
        raise UserError(
            f"Most of the folder would be left out, as files of unknown kinds such as {largest}. "
            f"{advice} {USE_TOKENS * holds_tokens(largest)}".strip()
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
