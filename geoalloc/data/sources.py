"""From the `data.*` settings to the source that they name, with its validation set."""

from copy import copy
from dataclasses import replace
from pathlib import Path

from geoalloc.config.data import Data
from geoalloc.data.documents import TRAIN, VALIDATION, Source
from geoalloc.data.files import apart_from, files_source, text_source
from geoalloc.data.listing import Listing, list_files
from geoalloc.data.readers import TOKEN_SUFFIXES, format_of, holds_tokens
from geoalloc.data.sample import sample_source
from geoalloc.data.split_names import named
from geoalloc.data.streaming import hub_source
from geoalloc.data.unpacking import COMPRESSIONS
from geoalloc.system.errors import require
from geoalloc.system.pinned import pin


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
        by_name = _by_split(listing, tokens)
        return _of_tokens(listing.label, by_name.get(VALIDATION, tokens), root)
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
    by_name = _by_split(listing, files)
    source = _of_tokens(listing.label, by_name.get(TRAIN, files), root)
    warnings = []
    if TRAIN not in by_name:
        warnings.append(
            f"The training tokens are those of {files[0]}, which by name should be held out. Set "
            "data.path= to the training files, and data.validation_path= to these."
        )
    elif not validation and VALIDATION in by_name:
        validation = _of_tokens(Path(by_name[VALIDATION][0]).name, by_name[VALIDATION], root)
    elif not validation and (beside := _validation_beside(Path(files[0]))):
        warnings.append(
            f"Validation holds out the end of the training tokens, and {beside.name} beside them "
            f"is not used. To use it, set data.validation_path={beside}."
        )
    return replace(source, validation=validation, warnings=tuple(warnings))


def _by_split(listing: Listing, files: list[str]) -> dict[str, list[str]]:
    splits: dict[str, list[str]] = {}
    for file, name in zip(files, listing.relative(files), strict=True):
        splits.setdefault(each.split if (each := named(name)) else TRAIN, []).append(file)
    return splits


def _validation_beside(file: Path) -> Path | None:
    others = (other for other in sorted(file.parent.iterdir()) if holds_tokens(other.name))
    return next((o for o in others if (each := named(o.name)) and each.split == VALIDATION), None)


def _of_tokens(label: str, files: list[str], root: Path) -> Source:
    pinned = pin(root, files)
    identity = pinned.identity(["tokens"] * len(files))
    return Source(label, identity, tuple, files=pinned.files, tokenised=True)
