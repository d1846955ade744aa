"""`data=files`: a file, a folder or a glob."""

import glob
import logging
import os
from collections.abc import Iterator, Sequence
from functools import cache, partial
from itertools import islice
from pathlib import Path

from geoalloc.config.data import Data
from geoalloc.data.documents import Part, Source
from geoalloc.data.readers import FORMATS, TEXT, format_of, read_records, rule_of
from geoalloc.system.errors import require
from geoalloc.system.store import content_digests, fingerprint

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
    found = [file_part(file, data) for file in paths]

    def parts() -> list[Part]:
        if left_out:
            log.warning(warning, len(left_out), left_out[0])
        return found

    kinds = [format_of(file.name) or TEXT for file in paths]
    require(
        data.column == Data().column or set(kinds) != {TEXT},
        f"data.column is set, but {data.path} is read as plain text, which has no columns. Remove "
        "the setting, or end the name of a table in .csv, .tsv, .jsonl or .parquet.",
    )
    return Source(label, content_identity(root, paths, kinds), parts)


def content_identity(root: Path, paths: Sequence[Path], roles: Sequence[str]) -> str:
    """A hash of the files' bytes, in order, and of the role that each is read in."""
    return fingerprint({"files": list(zip(roles, content_digests(root, paths), strict=True))})


def file_part(path: Path, data: Data) -> Part:
    """Call this before hashing `path`: the part refuses to give text newer than that hash."""
    format = format_of(path.name) or TEXT
    return Part(
        str(path), rule_of(format, data), partial(_records, path, format, data, stamp(path))
    )


def stamp(path: Path) -> tuple[int, int]:
    require(path.is_file(), f"{path} is a broken link or not a regular file. Mend or remove it.")
    stat = path.stat()
    return stat.st_size, stat.st_mtime_ns


def while_unchanged(records: Iterator[str], path: Path, before: tuple[int, int]) -> Iterator[str]:
    while True:
        batch = list(islice(records, 16))
        require(stamp(path) == before, f"{path} changed while it was read. Run the command again.")
        if not batch:
            return
        yield from batch


def _records(path: Path, format: str, data: Data, before: tuple[int, int]) -> Iterator[str]:
    with path.open("rb") as file:
        yield from while_unchanged(read_records(file, str(path), format, data), path, before)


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
