"""`data=files`: a file, a folder or a glob."""

import glob
import logging
import os
from collections.abc import Iterator
from functools import cache
from itertools import islice
from pathlib import Path

from geoalloc.config.data import Data
from geoalloc.data.documents import Part, Source
from geoalloc.data.readers import FORMATS, TEXT, format_of, read_records, rule_of
from geoalloc.system.errors import require
from geoalloc.system.pinned import PinnedFile, pin

log = logging.getLogger(__name__)


def files_source(data: Data, root: Path) -> Source:
    path = Path(str(data.path)).expanduser()
    left_out: list[Path] = []
    warning = "Files of unknown kinds are left out: %d, such as %s. A glob reads any as text."
    if path.is_file():
        label, paths = path.name.partition(".")[0], [path]
    elif path.is_dir():
        label, paths = path.resolve().name, []
        for file in files_under(path, root):
            (paths if format_of(file.name) else left_out).append(file)
        require(
            paths,
            f"{path} holds no file that ends in {', '.join(FORMATS)}. To read other files as "
            "text, give a glob such as FOLDER/**/*.py.",
        )
    else:
        # A folder that exists is taken literally, even if its name holds brackets.
        folder = next(parent for parent in path.parents if parent.is_dir())
        label, matches = folder.resolve().name, _matches(folder, path.relative_to(folder), root)
        paths = [match for match in matches if not match.is_dir()]
        left_out = sorted(set(matches).difference(paths, (match.parent for match in matches)))
        warning = "Folders that the glob matches are not read: %d, such as %s. Use ** to go deeper."
        require(paths, f"data.path={data.path} matches no file. Check it, from {Path.cwd()}.")

    def parts() -> list[Part]:
        if left_out:
            log.warning(warning, len(left_out), left_out[0])
        return [file_part(file, data) for file in pinned.files]

    kinds = [format_of(file.name) or TEXT for file in paths]
    require(
        data.column == Data().column or set(kinds) != {TEXT},
        f"data.column is set, but {data.path} is read as plain text, which has no columns. Remove "
        "the setting, or end the name of a table in .csv, .tsv, .jsonl or .parquet.",
    )
    pinned = pin(root, paths)
    return Source(label, pinned.identity(kinds), parts)


def file_part(file: PinnedFile, data: Data) -> Part:
    format = format_of(file.path.name) or TEXT

    def records() -> Iterator[str]:
        with file.path.open("rb") as stream:
            yield from read_records(stream, str(file.path), format, data)

    return Part(str(file.path), rule_of(format, data), lambda: while_unchanged(records(), file))


def while_unchanged(records: Iterator[str], file: PinnedFile) -> Iterator[str]:
    """No record is given that may be newer than the file's digest."""
    check = file.watch()
    while batch := list(islice(records, 16)):
        check()
        yield from batch
    check()


def files_under(folder: Path, root: Path) -> list[Path]:
    """The files below `folder` by name, without hidden ones and without geoalloc's own output."""
    _require_apart(folder, root)
    return list(_walk(folder, root, (folder.resolve(),)))


def _walk(folder: Path, root: Path, above: tuple[Path, ...]) -> Iterator[Path]:
    for entry in sorted(os.scandir(folder), key=lambda entry: entry.name):
        path = folder / entry.name
        if entry.name.startswith("."):
            continue
        if not entry.is_dir():
            yield path
        elif path.resolve() not in above and not _is_output(path, root):
            yield from _walk(path, root, (*above, path.resolve()))


def _matches(folder: Path, pattern: Path, root: Path) -> list[Path]:
    _require_apart(folder, root)

    @cache
    def is_barred(inner: Path) -> bool:
        """Whether it is our own output, or a link back up that would repeat the files."""
        above = {(folder / parent).resolve() for parent in inner.parents}
        loops = (folder / inner).is_symlink() and (folder / inner).resolve() in above
        return loops or _is_output(folder / inner, root)

    # Unlike Path.glob, this passes over hidden files, as a shell does.
    names = map(Path, glob.glob(str(pattern), root_dir=folder, recursive=True))  # noqa: PTH207
    return [
        folder / name
        for name in sorted(set(names))
        if not any(map(is_barred, name.parents[:-1]))
        and not ((folder / name).is_dir() and is_barred(name))
    ]


def _is_output(folder: Path, root: Path) -> bool:
    """Whether `folder` is this job's root, or was an earlier job's."""
    return folder.resolve() == root.resolve() or (folder / "cache" / "digests").is_dir()


def _require_apart(folder: Path, root: Path) -> None:
    require(
        folder.resolve() != root.resolve(),
        f"data.path searches {folder}, which is also root, so results would be read as text. "
        "Choose another root=, such as a subfolder.",
    )
