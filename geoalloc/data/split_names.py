"""What the names of files say about the split that each was meant for."""

import os
import re
from collections.abc import Sequence
from typing import NamedTuple

from geoalloc.data.documents import TRAIN, VALIDATION

TEST = "test"

_WORDS = {
    **dict.fromkeys(("train", "training"), TRAIN),
    **dict.fromkeys(("val", "valid", "validation", "dev", "eval", "evaluation"), VALIDATION),
    **dict.fromkeys(("heldout", "held_out", "held-out", "holdout"), VALIDATION),
    **dict.fromkeys(("test", "testing"), TEST),
}
_ANYWHERE = re.compile("|".join(_WORDS))
_WORD = re.compile(rf"(?<![^-_./ \d])({'|'.join(_WORDS)})(?![^-_./ \d])")
_WHOLE = re.compile(rf"({'|'.join(_WORDS)})[-_\d]*(\.\w+)?")
_COMMON = ("dev", "eval", "evaluation", "test", "testing")  # these also say what a text is about
_ALONE = re.compile(r"(val|valid|validation|test)\.")


class Named(NamedTuple):
    split: str
    before: str  # the name up to the word that gives the split
    word: str


def named(name: str) -> Named | None:
    """By the last such word, so that a file's own name wins over its folder's."""
    name = name.lower()
    found = _ANYWHERE.search(name) and list(_WORD.finditer(name))  # the first is far quicker
    if not found:
        return None
    word = found[-1][1]
    return Named(_WORDS[word], name[: found[-1].start()], word)


def held_out_by_name(names: Sequence[str]) -> dict[int, str]:
    """The places and splits of the names that look like another split's than the training one.

    Such a word is common in ordinary names. It counts only if it is a whole name, or if another
    name has "train" in its place.
    """
    splits = {at: each for at, name in enumerate(names) if (each := named(name))}
    trained = {each.before for each in splits.values() if each.split == TRAIN}
    return {
        at: each.split
        for at, each in splits.items()
        if each.split != TRAIN
        and (each.before in trained or (len(names) > 1 and _ALONE.match(names[at].lower())))
    }


class Sorting(NamedTuple):
    split: str | None  # None if the name gives none, or all give the same
    is_sure: bool


def sort_by_name(names: Sequence[str]) -> list[Sorting]:
    """The split of each name, by the words that are not at the start of them all.

    A folder or file that is named for a split and nothing else wins over a word in a longer name.
    """
    start = os.path.commonprefix(names)  # noqa: RUF071, since it may end inside a file's name
    shared = len(re.sub(r"[^-_./ ]*$", "", start))
    own = [name[shared:].lower() for name in names]
    wholes = [next(filter(_WHOLE.fullmatch, name.split("/")[::-1]), None) for name in own]
    found = [named(whole or name) for whole, name in zip(wholes, own, strict=True)]
    if len({each and each.split for each in found}) == 1:
        return [Sorting(None, True)] * len(names)
    trained = {each.before for each in found if each and each.split == TRAIN}
    return [
        Sorting(each.split, each.word not in _COMMON or each.before in trained)
        if each
        else Sorting(None, not trained)
        for each in found
    ]


def is_surely_held_out(file_name: str) -> bool:
    """For a name that has no others to be compared with."""
    each = named(file_name)
    is_whole = bool(_WHOLE.fullmatch(file_name.lower()))
    return each is not None and each.split != TRAIN and (is_whole or each.word not in _COMMON)
