"""The files that a path names: one file, those below a folder, or those that a glob matches."""

# Names stay strings here. With pathlib, a corpus of 100,000 files takes seconds on every command.
# ruff: noqa: PTH112, PTH114, PTH118, PTH207

import glob
import os
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from geoalloc.errors import require


@dataclass(frozen=True)
class Listing:
    label: str
    folder: Path  # all the files lie below it
    files: list[str]
    searched: bool = False  # they are all that a folder holds, of whatever kind
    unentered: tuple[str, ...] = ()  # the folders that a glob matches

    def relative(self, files: list[str]) -> list[str]:
        start = len(_prefix(self.folder))
        return [file[start:] for file in files]


def list_files(key: str, given: str, root: Path) -> Listing:
    """`given` is the value of the setting `key`."""
    path = Path(given).expanduser()
    if path.is_file():
        return Listing(path.name.partition(".")[0], path.parent, [str(path)])
    if path.is_dir():
        return Listing(path.resolve().name, path, files_under(path, root), searched=True)
    # A folder that exists is taken literally, even if its name holds brackets.
    folder = next(parent for parent in path.parents if parent.is_dir())
    files, folders = _matches(folder, path.relative_to(folder), root)
    require(files, f"{key}={given} matches no file. Check it, from {Path.cwd()}.")
    entered = {name.rpartition("/")[0] for name in (*files, *folders)}
    unentered = tuple(name for name in folders if name not in entered)
    return Listing(folder.resolve().name, folder, files, unentered=unentered)


def files_under(folder: Path, root: Path) -> list[str]:
    """The files below `folder` by name, without hidden ones and without geoalloc's own output."""
    _require_apart(folder, root)
    return list(_walk(_prefix(folder), str(root.resolve()), (str(folder.resolve()),)))


def size_of(files: list[str]) -> int:
    return sum(map(os.path.getsize, filter(os.path.isfile, files)))


def _prefix(folder: Path) -> str:
    return str(folder / "_")[:-1]


def _walk(prefix: str, root: str, above: tuple[str, ...]) -> Iterator[str]:
    for entry in sorted(os.scandir(prefix or "."), key=lambda entry: entry.name):
        path = prefix + entry.name
        if entry.name.startswith("."):
            continue
        if not entry.is_dir():
            yield path
            continue
        real = os.path.realpath(path) if entry.is_symlink() else os.path.join(above[-1], entry.name)
        if real not in above and not _is_output(real, root):
            yield from _walk(f"{path}/", root, (*above, real))


def _matches(folder: Path, pattern: Path, root: Path) -> tuple[list[str], list[str]]:
    """The files, and the folders."""
    _require_apart(folder, root)
    prefix, output = _prefix(folder), str(root.resolve())

    @cache
    def is_barred(inner: str) -> bool:
        """Whether a folder is in our own output, or in a link back up that would repeat files."""
        if not inner:
            return False
        real = os.path.realpath(prefix + inner)
        above = ((folder / parent).resolve() for parent in Path(inner).parents)
        loops = os.path.islink(prefix + inner) and Path(real) in above
        return loops or _is_output(real, output) or is_barred(inner.rpartition("/")[0])

    # Unlike Path.glob, this passes over hidden files, as a shell does.
    found = glob.glob(str(pattern), root_dir=folder, recursive=True)
    files: list[str] = []
    folders: list[str] = []
    for name in sorted({name.rstrip("/") for name in found}, key=lambda name: name.split("/")):
        is_folder = os.path.isdir(prefix + name)
        if not is_barred(name if is_folder else name.rpartition("/")[0]):
            (folders if is_folder else files).append(prefix + name)
    return files, folders


def _is_output(folder: str, root: str) -> bool:
    """Whether `folder` is this job's root, or was an earlier job's. Both have no links."""
    return folder == root or os.path.isdir(f"{folder}/cache/digests")


def _require_apart(folder: Path, root: Path) -> None:
    require(
        folder.resolve() != root.resolve(),
        f"data.path searches {folder}, which is also root, so results would be read as text. "
        "Choose another root=, such as a subfolder.",
    )
