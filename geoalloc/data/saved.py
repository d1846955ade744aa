"""Folders that `save_to_disk` of `datasets` wrote, for a `Dataset` or a `DatasetDict`."""

from pathlib import Path

from geoalloc.data.split_names import split_of
from geoalloc.errors import require
from geoalloc.store import read_object

_STATE, _INFO, _SPLITS = "state.json", "dataset_info.json", "dataset_dict.json"


def saved_splits(folder: Path) -> dict[str, Path]:
    """The folder of each split, or nothing if `folder` was not saved so."""
    if (folder / _SPLITS).is_file():
        return {name: folder / name for name in read_object(folder / _SPLITS).get("splits", [])}
    is_dataset = (folder / _STATE).is_file() and (folder / _INFO).is_file()
    return {"train": folder} if is_dataset and "_data_files" in read_object(folder / _STATE) else {}


def split_meant(splits: dict[str, Path], side: str) -> str | None:
    """The only split, the one named `side`, or else the first whose name has a word for it."""
    if side in splits:
        return side
    meant = (name for name in splits if split_of(name) == side)
    return next(iter(splits) if len(splits) == 1 else meant, None)


def arrow_files(folder: Path) -> list[Path]:
    """Those of one split, in the order of its rows. The folder may also hold caches of `map`."""
    files = [folder / each["filename"] for each in read_object(folder / _STATE)["_data_files"]]
    for file in files:
        require(file.is_file(), f"{file} is missing from its dataset. Copy or save it again.")
    return files
