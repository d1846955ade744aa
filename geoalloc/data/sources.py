"""From the `data.*` settings to the source that they name, with its validation set."""

import logging
from collections.abc import Callable
from copy import copy
from dataclasses import replace
from pathlib import Path

from geoalloc.config.data import Data
from geoalloc.data.documents import TRAIN, VALIDATION, Source
from geoalloc.data.files import apart_from, files_source, some_of, text_source
from geoalloc.data.listing import list_files
from geoalloc.data.readers import TOKEN_SUFFIXES, format_of, holds_tokens
from geoalloc.data.sample import sample_source
from geoalloc.data.split_names import TEST, Sorting, is_surely_held_out, named, sort_by_name
from geoalloc.data.streaming import hub_source
from geoalloc.data.unpacking import COMPRESSIONS
from geoalloc.system.errors import require
from geoalloc.system.pinned import pin

log = logging.getLogger(__name__)


def resolve_source(data: Data, root: Path) -> Source:
    validation = _validation(data, root)
    if data.kind == "tokens":
        return _tokens_source(data, root, validation)
    if data.kind == "files":
        source = files_source(data, root, validation.files if validation else ())
    else:
        source = (hub_source if data.kind == "hub" else sample_source)(data, root)
    return replace(source, validation=validation)


def _validation(data: Data, root: Path) -> Source | None:
    if split := data.validation_split:
        of_split = copy(data)  # `replace` would refuse one split under both keys
        of_split.split = split
        source = hub_source(of_split, root)
        label, identity = f"{source.label} ({split})", f"{source.identity}:{split}"
        return replace(source, label=label, identity=identity)
    if not data.validation_path:
        return None
    listing = list_files("data.validation_path", data.validation_path, root)
    tokens = [file for file in listing.files if holds_tokens(file)]
    others = [file for file in listing.files if format_of(file)]
    if tokens and (data.kind == "tokens" or not others):
        # Of a whole corpus's folder, the user means its validation split. Other sets count whole.
        sorting = dict(zip(tokens, sort_by_name(listing.relative(tokens)), strict=True))
        if _of_split(sorting, TRAIN):
            tokens = _of_split(sorting, VALIDATION) or _of_split(sorting, TEST, None) or tokens
        return _of_tokens(listing.label, tokens, root)
    return text_source(listing, VALIDATION, data, root)


def _tokens_source(data: Data, root: Path, validation: Source | None) -> Source:
    listing = list_files("data.path", str(data.path), root)
    files = [file for file in listing.files if holds_tokens(file) or not listing.searched]
    require(
        files,
        f"{listing.folder} holds no file that ends in {' or '.join(TOKEN_SUFFIXES)}. Name the "
        "token files with a glob, or use data=files for text.",
    )
    for file in files:
        require(not format_of(file), f"{file} is named as text is, not as tokens. Use data=files.")
        require(
            Path(file).suffix.lower() not in COMPRESSIONS,
            f"{file} is compressed, and token files are read in place. Unpack it.",
        )
    files = apart_from(files, validation.files if validation else ())
    names = dict(zip(files, listing.relative(files), strict=True))
    sorting = dict(zip(files, sort_by_name(list(names.values())), strict=True))
    train = _of_split(sorting, TRAIN, None)
    held, unread = _of_split(sorting, VALIDATION), _of_split(sorting, TEST)
    require(
        train,
        f"By their names, {data.path} holds a validation and a test split, and no training one. "
        "Set data.path= to the files of one split.",
    )
    if validation:
        held, unread = [], held + unread
    roles = {"trained on": train, "used for validation": held, "not read": unread}

    def told(wanted: Callable[[str], bool]) -> str:
        chosen = {role: [names[f] for f in its if wanted(f)] for role, its in roles.items()}
        return "; ".join(f"{role}: {some_of(its)}" for role, its in chosen.items() if its)

    log.info("The token files of %s are %s.", listing.label, told(lambda _: True))
    warnings = []
    if doubted := told(lambda file: not sorting[file].is_sure):
        warnings.append(
            f"Some names in {listing.label} leave their split in doubt. These are {doubted}. If "
            "that is wrong, rename them, or set data.path= and data.validation_path= to globs."
        )
    if is_surely_held_out(Path(train[0]).name) and not (held or unread):
        warnings.append(
            f"The training tokens are those of {train[0]}, which by name should be held out. Set "
            "data.path= to the training files, and data.validation_path= to these."
        )
    elif held:
        validation = _of_tokens(Path(held[0]).name, held, root)
    elif not validation and (beside := _validation_beside(train)):
        warnings.append(
            f"Validation holds out the end of the training tokens, and {beside.name} beside them "
            f"is not used. To use it, set data.validation_path={beside}."
        )
    source = _of_tokens(listing.label, train, root)
    return replace(source, validation=validation, warnings=tuple(warnings))


def _of_split(sorting: dict[str, Sorting], *splits: str | None) -> list[str]:
    return [file for file, each in sorting.items() if each.split in splits]


def _validation_beside(train: list[str]) -> Path | None:
    beside = set(Path(train[0]).parent.glob("[!.]*")).difference(map(Path, train))
    others = (other for other in sorted(beside) if holds_tokens(other.name))
    return next((o for o in others if (each := named(o.name)) and each.split == VALIDATION), None)


def _of_tokens(label: str, files: list[str], root: Path) -> Source:
    pinned = pin(root, files)
    identity = pinned.identity(["tokens"] * len(files))
    return Source(label, identity, tuple, files=pinned.files, tokenised=True)
