"""text/NAME-FP: the probe and validation documents, the same for every size and budget."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from geoalloc.config.fields import hashed_settings
from geoalloc.config.root import Config
from geoalloc.data.documents import PROBE, VALIDATION, Source
from geoalloc.data.files import files_source
from geoalloc.data.sample import sample_source
from geoalloc.data.selection import Selection, feeding, fill
from geoalloc.data.streaming import hub_source
from geoalloc.system.errors import require
from geoalloc.system.store import artefact_folder, fingerprint, locked, remove_partials

RECIPE = 1

# 32M characters of web text are about 7M GPT-2 tokens.
HELD_OUT_CHARS = {PROBE: 3_000_000, VALIDATION: 32_000_000}

_SOURCES = {"sample": sample_source, "files": files_source, "hub": hub_source}


def open_source(config: Config) -> Source:
    return _SOURCES[config.data.kind](config.data, config.root_path)


def text_settings(config: Config, source: Source) -> dict[str, Any]:
    settings = {**hashed_settings(config.data), "source": source.identity, "text_recipe": RECIPE}
    return {f"data.{key}": value for key, value in settings.items()}


def text_fingerprint(config: Config) -> str:
    return fingerprint(text_settings(config, open_source(config)))


def text_label(config: Config) -> str:
    return open_source(config).label


def probe_documents(config: Config) -> list[str]:
    """The documents held out for measuring. Any prefix is a fair sample of them."""
    source = open_source(config)
    with held_out(config, source, [PROBE]) as selections:
        fill(selections, feeding(source, config.data, selections))
    return list(texts_of(selections[0], source))


def texts_of(selection: Selection, source: Source) -> Iterator[str]:
    require(
        len(selection),
        f"{source.label} is too small: no document falls on the {selection.side} side. Add text, "
        f"raise data.{selection.side}_share, or cut plain text finer with data.document_chars.",
    )
    return selection.texts()


@contextmanager
def held_out(config: Config, source: Source, sides: Sequence[str]) -> Iterator[list[Selection]]:
    """The stored selections of `sides`, under the folder's lock if any is still to be filled."""
    key = fingerprint(text_settings(config, source))

    def folder() -> Path:
        return artefact_folder(config.root_path / "text", source.label, key)

    def stored() -> list[Selection]:
        return [
            Selection(source, config.data, side, HELD_OUT_CHARS[side], folder() / f"{side}.jsonl")
            for side in sides
        ]

    selections = stored()
    if all(selection.complete for selection in selections):
        yield selections
        return
    with locked(config.root_path, f"text-{key}"):
        remove_partials(folder())
        yield stored()
