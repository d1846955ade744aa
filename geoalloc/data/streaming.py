"""`data=hub`: a Hugging Face dataset, on the hub or in a folder, streamed shard by shard."""

import logging
import zipfile
import zlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path, PurePath
from typing import IO

from geoalloc import hub
from geoalloc.data import readers
from geoalloc.data.compression import require_sane_size
from geoalloc.data.documents import Part, Source
from geoalloc.data.files import (
    arrow_files,
    file_part,
    files_under,
    saved_splits,
    size_of,
    some_of,
    split_of,
    while_unchanged,
)
from geoalloc.data.settings import HELD_OUT, Data
from geoalloc.errors import UserError, require
from geoalloc.pinned import PinnedFiles, pin

log = logging.getLogger(__name__)

# `datasets` finds the files of these builders, and our readers read them, retyping nothing.
_OWN_READERS = {
    "text": readers.TEXT,
    "json": readers.JSONL,
    "csv": readers.CSV,
    "parquet": readers.PARQUET,
}
_CARDS = ("README.md", "dataset_info.json", "dataset_infos.json", "dataset_dict.json")
_NOTES = 0.05  # of a dataset's bytes
# Seconds of outage to wait out. A machine that has no network should not wait long to say so.
_OUTAGE_LISTING, _OUTAGE_READING = 90, 600


def hub_source(data: Data, root: Path) -> Source:
    """The dataset at `data.path`, pinned to its commit, or to its content if it is a folder."""
    repo = str(data.path)
    folder = Path(repo).expanduser().resolve()
    require(not folder.is_file(), f"data.path={repo} is a file, not a dataset. Use data=files.")
    if not folder.is_dir():
        commit = hub.revision(root, repo, "dataset", data.revision)
        parts = partial(_hub_parts, repo, commit, data)
        return Source(repo.rpartition("/")[2], f"{repo}@{commit}", parts, streamed=True)
    require(
        not root.resolve().is_relative_to(folder),
        f"root lies inside the dataset {folder}, so results would be read as text. Move root=.",
    )
    require(not data.revision, f"data.revision is for a hub id, and {repo} is a folder. Remove it.")

    def listing() -> list[Path]:
        return [Path(name) for name in files_under(folder, root)]

    pinned = PinnedFiles(pin(root, listing()).files, listing)
    splits, by_path = saved_splits(folder), {file.path: file for file in pinned.files}
    rows = arrow_files(splits[data.split]) if data.split in splits else []
    # Stored tokens whose identity holds the caches of `map`, or lacks "-alone" beside a split of
    # a like name, took those for rows too. They must not be found again.
    strays = {path for path in by_path if path.suffix == ".arrow"}.difference(rows)
    caches = {path for path in strays if rows and path.is_relative_to(splits[data.split])}
    counted = PinnedFiles([file for file in pinned.files if file.path not in caches])
    # The names say which split a file belongs to.
    identity = counted.identity([str(file.path.relative_to(folder)) for file in counted.files])
    if rows:
        has_namesake = list(map(split_of, splits)).count(split_of(data.split) or "") > 1
        identity += "-alone" if has_namesake else ""
    with_text = [file for file in pinned.files if _format_of_data(file.path.name)]
    files = [by_path[path] for path in rows] or with_text

    def local_parts() -> list[Part]:
        if rows:
            return [file_part(file, data) for file in files]
        return _folder_parts(folder, data, pinned)

    return Source(folder.name, identity, local_parts, streamed=True, files=files)


def split_names(data: Data, root: Path) -> list[str]:
    """The names of the splits of the chosen subset."""
    repo = str(data.path)
    if (folder := Path(repo).expanduser().resolve()).is_dir():
        return list(saved_splits(folder) or _resolve(str(folder), None, data)[1])
    require(not folder.is_file(), f"data.path={repo} is a file, not a dataset. Use data=files.")
    return list(_resolve(repo, hub.revision(root, repo, "dataset", data.revision), data)[1])


def _hub_parts(repo: str, commit: str, data: Data) -> list[Part]:
    from huggingface_hub import HfFileSystem

    builder, splits = _resolve(repo, commit, data)
    with _explained(repo, f"The dataset {repo}"):
        folders = sorted({url.rpartition("/")[0] for url in splits[data.split]})
        listings = (partial(HfFileSystem().ls, folder, detail=False) for folder in folders)
        beside = [name for listing in listings for name in hub.patiently(listing, _OUTAGE_LISTING)]
    _note_unused((f"hf://{name}" for name in beside), splits)
    return [_part(builder, url, data) for url in splits[data.split]]


def _folder_parts(folder: Path, data: Data, pinned: PinnedFiles) -> list[Part]:
    unchanged = pinned.watch()  # `datasets` lists the folder, and reads its card, for itself
    builder, splits = _resolve(str(folder), None, data)
    unchanged()
    files = {str(file.path): file for file in pinned.files}
    _note_unused(files, splits)
    used = {name for names in splits.values() for name in names}
    kinds, folders = {None, *map(_format_of_data, used)}, {Path(name).parent for name in used}
    beside = (name for name in files.keys() - used if Path(name).parent in folders)
    others = {name: files[name].size for name in beside if _format_of_data(name) not in kinds}
    _require_one_format(folder, others, size_of(list(used)))

    def guarded(name: str) -> Part:
        require(
            name in files,
            f"The dataset in {folder} would read {name}, which is hidden, is geoalloc's own output "
            "or lies outside it. Move that file, or use data=files.",
        )
        part = _part(builder, name, data)
        return Part(name, part.rule, lambda: while_unchanged(part.records(), files[name]))

    return [guarded(name) for name in splits[data.split]]


def _resolve(repo: str, commit: str | None, data: Data) -> tuple[str, dict[str, list[str]]]:
    """The name of the dataset's builder, and the files of each split of the chosen subset."""
    import datasets

    # It would call a counter on another host for each shard, even when the dataset is a folder.
    datasets.config.HF_UPDATE_DOWNLOAD_COUNTS = False
    with _explained(repo, f"The dataset {repo}"):
        load = partial(datasets.load_dataset_builder, repo, data.subset, revision=commit)
        builder = hub.patiently(load, _OUTAGE_LISTING)
    splits = {str(name): list(files) for name, files in (builder.config.data_files or {}).items()}
    key = "validation_split" if data.split == data.validation_split else "split"
    require(
        splits.get(data.split) or data.split == HELD_OUT,
        f"The dataset {repo} has no split {data.split!r}. Set data.{key}= to one of: "
        f"{', '.join(splits)}.",
    )
    return builder.name, splits


def _note_unused(present: Iterable[str], splits: dict[str, list[str]]) -> None:
    """Name the files that `datasets` passes over in silence, for their format or their name."""
    others = sorted(set(present).difference(*splits.values()))
    if unused := [name for name in others if _format_of_data(name) or _is_zip(name)]:
        log.info(
            "Files that are in no split of this subset are left out: %d, such as %s.",
            len(unused),
            unused[0],
        )


def _require_one_format(where: object, others: dict[str, int], read: int) -> None:
    """Stop if the files of a second format, whose sizes are `others`, are more than a few notes."""
    require(
        sum(others.values()) <= _NOTES * read,
        f"{where} holds text in several formats, and data=hub would leave out "
        f"{some_of(sorted(others))}. Use data=files, which reads them all, on unpacked files.",
    )


def _format_of_data(name: str) -> str | None:
    return None if name.endswith(_CARDS) else readers.format_of(name)


def _is_zip(name: str) -> bool:
    return name.lower().endswith(".zip")


def _part(builder: str, url: str, data: Data) -> Part:
    format = _OWN_READERS.get(builder)
    if builder == "csv" and readers.format_of(url) == readers.TSV:
        format = readers.TSV
    if format:
        return Part(url, readers.rule_of(format, data), partial(_file_records, url, format, data))
    rule = readers.rule_of(readers.PARQUET, data)
    return Part(url, rule, lambda: readers.texts_in(_streamed_cells(builder, url, data), data))


def _file_records(url: str, format: str, data: Data) -> Iterator[str]:
    import fsspec

    system = fsspec.filesystem("hf" if url.startswith("hf://") else "file")
    patiently = partial(hub.patiently, outage=_OUTAGE_READING)
    with _explained(str(data.path), url), patiently(partial(system.open, url, "rb")) as file:
        once = file.read  # which keeps its place when it fails
        file.read = lambda *size: patiently(partial(once, *size))
        read = _zipped_records if _is_zip(url) else readers.read_records
        yield from read(file, url, format, data)


def _zipped_records(file: IO[bytes], url: str, format: str, data: Data) -> Iterator[str]:
    """The records of the members that are of the dataset's own kind, in order of name."""
    kinds = (readers.CSV, readers.TSV) if format == readers.CSV else (format,)
    with zipfile.ZipFile(file) as archive:
        wanted, others = [], {}
        for member in sorted(archive.infolist(), key=lambda member: member.filename):
            if member.is_dir() or any(part[0] == "." for part in PurePath(member.filename).parts):
                continue
            if (kind := _format_of_data(member.filename)) in kinds:
                wanted.append((member, str(kind)))
            elif kind:
                others[member.filename] = member.file_size
        require(wanted, f"{url} holds no {format} file. Unpack it, and use data=files.")
        _require_one_format(url, others, sum(member.file_size for member, _ in wanted))
        for member, kind in wanted:
            name = f"{url}/{member.filename}"
            require_sane_size(name, member.compress_size, member.file_size)
            with archive.open(member) as inner:
                yield from readers.read_records(inner, name, kind, data)


def _streamed_cells(builder: str, url: str, data: Data) -> Iterator[readers.Cell]:
    """A shard in a format that only `datasets` reads. Alone, it is cast to no other's schema."""
    from datasets import data_files, load_dataset

    row = 0
    with _explained(str(data.path), url):
        # A resolved list is not looked up on the hub again.
        files = data_files.DataFilesDict(train=data_files.DataFilesList([url], [()]))
        shard = load_dataset(builder, data_files=files, split="train", streaming=True)
        if shard.column_names is not None and data.column not in shard.column_names:
            raise readers.missing_column(url, data.column, shard.column_names)
        for batch in shard.select_columns(data.column).iter(batch_size=256):
            for value in batch[data.column]:
                row += 1
                yield f"{url}, row {row}", value


@contextmanager
def _explained(repo: str, subject: str) -> Iterator[None]:
    """Turn the libraries' errors into one line for the user."""
    try:
        with hub.explained(repo, "dataset"):
            yield
    except UserError:
        raise
    except (ValueError, RuntimeError, OSError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        cause = " ".join(str(error).split())[:400]
        raise UserError(
            f"{subject} cannot be read ({cause}). Check data.path, data.subset and the files."
        ) from error
