"""nanoGPT's `meta.pkl`, which is the tokenizer of its character-level token files."""

import pickle
from pathlib import Path
from typing import NoReturn

META = "meta.pkl"


class _PlainData(pickle.Unpickler):
    """A pickle can run code only by naming it."""

    def find_class(self, module: str, name: str) -> NoReturn:
        raise pickle.UnpicklingError(f"{module}.{name} is not plain data")


def character_ids(folder: Path) -> dict[str, int] | None:
    """None unless `folder` has such a table. Other programs keep other things under its name."""
    try:
        with (folder / META).open("rb") as file:
            ids = dict(_PlainData(file).load()["stoi"])
    except (OSError, EOFError, pickle.UnpicklingError, LookupError, TypeError, ValueError):
        return None
    single = all(isinstance(each, str) and len(each) == 1 for each in ids)
    return ids if ids and single and list(ids.values()) == list(range(len(ids))) else None


def stands_as_tokenizer(folder: Path) -> dict[str, int] | None:
    """The table, unless transformers has saved a tokenizer in `folder` too."""
    saved = ("tokenizer.json", "tokenizer_config.json", "config.json")
    return None if any((folder / name).exists() for name in saved) else character_ids(folder)
