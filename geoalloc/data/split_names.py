"""The split that each file of a corpus is for, by its name. One rule serves text and tokens."""

import os
import re
from collections.abc import Sequence
from typing import NamedTuple

from geoalloc.data.documents import TRAIN, VALIDATION
from geoalloc.data.listing import size_of
from geoalloc.errors import require

TEST = "test"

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
    """For the name of a dataset's split, such as `dev` or `test_clean`."""
    found = _named(name.lower(), 0)
    return found.split if found else None


def _named(path: str, depth: int) -> _Named | None:
    """A folder or file named for a split and nothing else wins over a word in a longer name.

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
    start = os.path.commonprefix(files)  # noqa: RUF071, since it may end inside a file's name
    shared = len(re.sub(r"[^-_./ ]*$", "", start))
    paths = {file: _CAMEL.sub("_", file[shared:]).lower() for file in files}
    places = (enumerate(path.split("/")) for path in paths.values() if TRAIN in path)
    wholes = ((at, part) for each in places for at, part in each if _WHOLE.fullmatch(part))
    depth = min((at for at, part in wholes if part.startswith(TRAIN)), default=-1)
    named = {file: each for file, path in paths.items() if (each := _named(path, depth))}
    held = {file: each for file, each in named.items() if each.split != TRAIN}
    trained = {each.before for each in named.values() if each.split == TRAIN}
    unnamed = [file for file in files if file not in named]
    is_one_split = not unnamed and len({each.split for each in named.values()}) == 1
    if trust is False or is_one_split or (is_text and not trained and not trust):
        held = {}
    if held and not trust:
        doubted = [f for f, each in held.items() if not (each.is_plain or each.before in trained)]
        if trained and size_of(unnamed) > size_of(list(named)):
            # Most of it is in no split, so the words may be subjects, as in a manual's pages.
            twins = (f for f, each in held.items() if each.before in trained)
            doubted = [f for f in twins if not _PAGE.search(f)] if is_text else doubted
            held = {} if is_text else held
        require(
            not doubted,
            f"It is unclear whether {some_of(doubted)} should be held out, as the name suggests. "
            "Set data.split_by_name=true if so, or data.split_by_name=false for one corpus.",
        )
    splits: dict[str, list[str]] = {TRAIN: [], VALIDATION: [], TEST: []}
    for file in files:
        splits[held[file].split if file in held else TRAIN].append(file)
    return splits


def some_of(names: Sequence[str]) -> str:
    return ", ".join(names[:3]) + " and more" * (len(names) > 3)
