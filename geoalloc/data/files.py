"""The files that a path names, which of them hold text, and which split each is for."""

# Names stay strings here. With pathlib, a corpus of 100,000 files takes seconds on every command.
# ruff: noqa: PTH112, PTH114, PTH118, PTH207

import glob
import logging
import mimetypes
import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from geoalloc.data.documents import TRAIN, VALIDATION, Part
from geoalloc.data.readers import (
    FORMATS,
    USE_TOKENS,
    format_of,
    format_read,
    holds_tokens,
    read_records,
    rule_of,
)
from geoalloc.data.settings import Data
from geoalloc.errors import UserError, require
from geoalloc.pinned import PinnedFile
from geoalloc.store import read_object

log = logging.getLogger(__name__)

TEST = "test"

_MEDIA = ("image/", "audio/", "video/", "font/", "application/pdf")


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
    """The files of `given`, which is a file, a folder or a glob. Errors name the setting `key`."""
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
    """The files and the folders that a glob matches."""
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


# Splits, by the files' names. One rule serves text and tokens.

_WORDS = {
    **dict.fromkeys(("train", "training", "pretrain", "pretraining", "trainval", "trn"), TRAIN),
    **dict.fromkeys(("val", "valid", "validation", "dev", "eval", "evaluation"), VALIDATION),
    **dict.fromkeys(("validate", "heldout", "held_out", "held-out", "holdout"), VALIDATION),
    **dict.fromkeys(("test", "testing", "testa", "testb", "tst"), TEST),
}
_ANYWHERE = re.compile("|".join(_WORDS))
_WORD = re.compile(rf"(?<![^\W_\d])({_ANYWHERE.pattern})(?:set|data)?(?![^\W_\d])")
_WHOLE = re.compile(rf"({_ANYWHERE.pattern})(_?set|_?data)?[-_\d]*(\.\w+)*")
_CAMEL = re.compile(r"(?<=[a-z])(?=[A-Z])")
_COMMON = ("dev", "eval", "evaluation", "validate", "test", "testing")  # also a text's subject
_PAGE = re.compile(r"\.(md|markdown|rst|py|[ch]|cpp|js|ts|go|rs|java|sh)\b")  # or of code


class _Named(NamedTuple):
    split: str
    before: str  # the path up to the word that gives the split
    is_plain: bool  # the word can mean nothing else here


def split_of(name: str) -> str | None:
    """The split that a name such as `dev` or `test_clean` stands for, if any."""
    found = _named(name.lower(), 0)
    return found.split if found else None


def _named(path: str, depth: int) -> _Named | None:
    """The split that the words in `path` name, if any.

    A folder or file that is named for a split and nothing else wins over a word in a longer name.
    Of several, the one at `depth` wins, so all that lies in train/ is for training.
    """
    if not (_ANYWHERE.search(path) and (words := list(_WORD.finditer(path)))):  # for speed
        return None
    parts = path.split("/")
    wholes = [at for at, part in enumerate(parts) if _WHOLE.fullmatch(part)]
    if wholes:
        at = depth if depth in wholes else wholes[-1]
        words = [word for word in words if path.count("/", 0, word.start()) == at][:1]
    word = words[-1]
    return _Named(_WORDS[word[1]], path[: word.start()], bool(wholes) or word[1] not in _COMMON)


def sort_by_name(
    files: Sequence[str], *, is_text: bool, trust: bool | None
) -> dict[str, list[str]]:
    """The files of each split. Those that are named for none are for training.

    `trust` is data.split_by_name. While it is None, names that leave a doubt are an error.
    """
    held = {} if trust is False else _held_out(files, is_text, bool(trust))
    splits: dict[str, list[str]] = {TRAIN: [], VALIDATION: [], TEST: []}
    for file in files:
        splits[held[file].split if file in held else TRAIN].append(file)
    return splits


def _named_files(files: Sequence[str]) -> dict[str, _Named]:
    """The files that are named for a split, in the part of their paths that they do not share."""
    start = os.path.commonprefix(files)  # noqa: RUF071, since it may end inside a file's name
    shared = len(re.sub(r"[^-_./ ]*$", "", start))
    paths = {file: _CAMEL.sub("_", file[shared:]).lower() for file in files}
    places = (enumerate(path.split("/")) for path in paths.values() if TRAIN in path)
    wholes = ((at, part) for each in places for at, part in each if _WHOLE.fullmatch(part))
    depth = min((at for at, part in wholes if part.startswith(TRAIN)), default=-1)
    return {file: each for file, path in paths.items() if (each := _named(path, depth))}


def _held_out(files: Sequence[str], is_text: bool, trusted: bool) -> dict[str, _Named]:
    """The files that their names hold out for validation or test."""
    named = _named_files(files)
    unnamed = [file for file in files if file not in named]
    if not unnamed and len({each.split for each in named.values()}) == 1:
        return {}  # the user has chosen one split
    held = {file: each for file, each in named.items() if each.split != TRAIN}
    if trusted or not held:
        return held
    trained = {each.before for each in named.values() if each.split == TRAIN}
    if is_text and not trained:
        return {}  # prose that happens to hold a test.rst
    if is_text and size_of(unnamed) > size_of(list(named)):
        # Most of it is in no split, so the words may be subjects, as in a manual's pages.
        doubted = [f for f, each in held.items() if each.before in trained and not _PAGE.search(f)]
        held = {}
    else:
        doubted = [f for f, each in held.items() if not (each.is_plain or each.before in trained)]
    require(
        not doubted,
        f"It is unclear whether {some_of(doubted)} should be held out, as the name suggests. "
        "Set data.split_by_name=true if so, or data.split_by_name=false for one corpus.",
    )
    return held


def some_of(names: Sequence[str]) -> str:
    return ", ".join(names[:3]) + " and more" * (len(names) > 3)


# Folders that `save_to_disk` of `datasets` wrote, for a `Dataset` or a `DatasetDict`

_STATE, _INFO, _SPLITS = "state.json", "dataset_info.json", "dataset_dict.json"


def saved_splits(folder: Path) -> dict[str, Path]:
    """The folder of each split, or nothing if `folder` was not saved so."""
    if (folder / _SPLITS).is_file():
        return {name: folder / name for name in read_object(folder / _SPLITS).get("splits", [])}
    is_dataset = (folder / _STATE).is_file() and (folder / _INFO).is_file()
    return {"train": folder} if is_dataset and "_data_files" in read_object(folder / _STATE) else {}


def _split_for(splits: dict[str, Path], side: str) -> str | None:
    """The only split, the one named `side`, or else the first whose name has a word for it."""
    if side in splits:
        return side
    meant = (name for name in splits if split_of(name) == side)
    return next(iter(splits) if len(splits) == 1 else meant, None)


def arrow_files(folder: Path) -> list[Path]:
    """The files of one split, in the order of its rows, without the caches of `map`."""
    files = [folder / each["filename"] for each in read_object(folder / _STATE)["_data_files"]]
    for file in files:
        require(file.is_file(), f"{file} is missing from its dataset. Copy or save it again.")
    return files


# Text files


def text_files(listing: Listing, side: str) -> list[str]:
    """The files to read as text. Of a saved dataset, they are its split for `side`."""
    folder = listing.folder
    if folders := listing.unentered:
        note = "Folders that the glob matches are not read: %d, such as %s. Use ** to go deeper."
        log.info(note, len(folders), folders[0])
    if not listing.searched:
        return listing.files
    if splits := saved_splits(folder):
        split = _split_for(splits, side)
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
    advice = "To read other files as text, give a glob such as FOLDER/**/*.py."
    if tokens := next(filter(holds_tokens, left_out), None):
        advice = f"It holds {tokens}. {USE_TOKENS}"
    require(files, f"{folder} holds no file that ends in {', '.join(FORMATS)}. {advice}")
    if left_out:
        _require_little(left_out, files)
        note = "Files of unknown kinds are left out: %d, such as %s. A glob reads any as text."
        log.info(note, len(left_out), left_out[0])
    return files


def _require_little(left_out: list[str], read: list[str]) -> None:
    """Stop if most of a folder is left out, lest a README be trained on in place of the corpus."""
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
    """A local file, read in the format of its suffix."""
    name = str(file.location)
    format = format_read(name)

    def records() -> Iterator[str]:
        with file.path.open("rb") as stream:
            yield from read_records(stream, name, format, data)

    return Part(name, rule_of(format, data), lambda: while_unchanged(records(), file))


def while_unchanged(records: Iterator[str], file: PinnedFile) -> Iterator[str]:
    """The `records` of `file`, until it changes. None of them is newer than its digest."""
    check = file.watch()
    while batch := list(islice(records, 16)):
        check()
        yield from batch
    check()
