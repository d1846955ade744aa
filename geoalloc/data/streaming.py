"""`data=hub`: a Hugging Face dataset, on the hub or in a folder, streamed shard by shard."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache, partial
from pathlib import Path
from typing import Any

from geoalloc import hub
from geoalloc.config.data import Data
from geoalloc.data import readers
from geoalloc.data.documents import Part, Source
from geoalloc.data.files import content_identity, files_under, stamp, while_unchanged
from geoalloc.errors import UserError, require

# `datasets` finds the files of these builders, and our readers read them, retyping nothing.
_OWN_READERS = {"text": readers.TEXT, "json": readers.JSONL, "csv": readers.CSV}


def hub_source(data: Data, root: Path) -> Source:
    repo = str(data.path)
    folder = Path(repo).expanduser()
    require(not folder.is_file(), f"data.path={repo} is a file, not a dataset. Use data=files.")
    if folder.is_dir():
        files = files_under(folder, root)
        # The names say which split a file belongs to.
        names = [file.relative_to(folder).as_posix() for file in files]
        stamps = {file.resolve(): stamp(file) for file in files}
        identity = content_identity(root, files, names)
        parts = partial(_folder_parts, folder.resolve(), data, stamps)
        return Source(folder.resolve().name, identity, cache(parts), streamed=True)
    commit = hub.revision(root, repo, "dataset", data.revision)
    parts = partial(_hub_parts, repo, commit, data)
    return Source(repo.rpartition("/")[2], f"{repo}@{commit}", cache(parts), streamed=True)


def _hub_parts(repo: str, commit: str, data: Data) -> list[Part]:
    builder, urls = _resolve(repo, commit, data)
    return [_part(builder, url, data) for url in urls]


def _folder_parts(folder: Path, data: Data, stamps: dict[Path, tuple[int, int]]) -> list[Part]:
    builder, names = _resolve(str(folder), None, data)

    def guarded(path: Path) -> Part:
        part = _part(builder, str(path), data)
        before = stamps[path.resolve()]
        return Part(part.rule, lambda: while_unchanged(part.records(), path, before))

    # What `stamps` lacks is not in the fingerprint: it lies under root, or outside the folder.
    for name in names:
        require(
            Path(name).resolve() in stamps,
            f"The dataset in {folder} would read {name}, which is not its own. Move root= out of "
            "the folder, or use data=files.",
        )
    return [guarded(Path(name)) for name in names]


def _resolve(repo: str, commit: str | None, data: Data) -> tuple[Any, list[str]]:
    """The dataset's builder, and the files of the chosen subset and split."""
    import datasets

    with _explained(repo, f"The dataset {repo}"):
        builder = datasets.load_dataset_builder(repo, data.subset, revision=commit)
    splits = builder.config.data_files or {}
    require(
        data.split in splits,
        f"The dataset {repo} has no split {data.split!r}. Set data.split= to one of: "
        f"{', '.join(splits)}.",
    )
    return builder, list(splits[data.split])


def _part(builder: Any, url: str, data: Data) -> Part:
    if format := _OWN_READERS.get(builder.name):
        return Part(readers.rule_of(format, data), partial(_file_records, url, format, data))
    rule = readers.rule_of(readers.PARQUET, data)
    return Part(rule, partial(_streamed_records, builder.name, url, data))


def _file_records(url: str, format: str, data: Data) -> Iterator[str]:
    import fsspec

    with _explained(str(data.path), url):
        # fsspec.open would take brackets in the name for a pattern.
        system = fsspec.filesystem("hf" if url.startswith("hf://") else "file")
        with system.open(url, "rb") as file:
            yield from readers.read_records(file, url, format, data)


def _streamed_records(builder: str, url: str, data: Data) -> Iterator[str]:
    import datasets

    row = 0
    with _explained(str(data.path), url):
        # A resolved list is not matched again, nor looked up on the hub again.
        files = datasets.data_files.DataFilesList([url], [()])
        shard = datasets.load_dataset(
            builder,
            data_files=datasets.data_files.DataFilesDict(train=files),
            split="train",
            streaming=True,
        )
        if shard.column_names is not None and data.column not in shard.column_names:
            raise readers.missing_column(url, data.column, shard.column_names)
        for batch in shard.select_columns(data.column).iter(batch_size=256):
            for value in batch[data.column]:
                row += 1
                # Nobody can mend another's dataset, so a null counts as a record without text.
                text = "" if value is None else value
                yield readers.checked_text(text, f"{url}, row {row}", data.column)
    if not row:
        yield ""


@contextmanager
def _explained(repo: str, subject: str) -> Iterator[None]:
    try:
        with hub.explained(repo, "dataset"):
            yield
    except UserError:
        raise
    except (ValueError, RuntimeError, OSError) as error:
        cause = " ".join(str(error).split())[:400]
        raise UserError(
            f"{subject} cannot be read ({cause}). Check data.path, data.subset and the files."
        ) from error
