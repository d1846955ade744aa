"""What the names of files say about the split that each was meant for."""

import re
from collections.abc import Sequence
from typing import NamedTuple

from geoalloc.data.documents import TRAIN, VALIDATION

TEST = "test"

_WORDS = {
    **dict.fromkeys(("train", "training"), TRAIN),
    **dict.fromkeys(("val", "valid", "validation", "dev", "eval", "heldout"), VALIDATION),
    **dict.fromkeys(("test", "testing"), TEST),
}
_ANYWHERE = re.compile("|".join(_WORDS))
_WORD = re.compile(rf"(?<![^-_./\d])({'|'.join(_WORDS)})(?![^-_./\d])")
_ALONE = re.compile(r"(val|valid|validation|test)\.")


class Named(NamedTuple):
    split: str
    before: str  # the name up to the word that gives the split


def named(name: str) -> Named | None:
    """By the last such word, so that a file's own name wins over its folder's."""
    name = name.lower()
    found = _ANYWHERE.search(name) and list(_WORD.finditer(name))  # the first is far quicker
    return Named(_WORDS[found[-1][1]], name[: found[-1].start()]) if found else None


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
