"""Describe protocols as a reader knows them: corpora by name, and counts as they really ran."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import PurePath

from geoalloc.reporting.labels import differences
from geoalloc.runs import Run
from geoalloc.store import Settings

SOURCE, PATH, VAL_TOKENS = "data.source", "data.path", "train.val_tokens"
_INTERNAL = ("data.decoded_by", "data.ends_in_validation")  # they follow from the other settings


@dataclass(frozen=True)
class Description:
    settings: Settings  # to show; the protocol's fingerprint is not of these
    label: str  # those in which it differs from its size's other protocols
    corpus: str  # its name, if the report has several


def describe(protocols: Sequence[Sequence[Run]]) -> list[Description]:
    """One for the runs of each protocol."""
    sources = [runs[0].identity.protocol_settings.get(SOURCE) for runs in protocols]
    one_run = dict(zip(sources, (runs[0] for runs in protocols), strict=True))
    paths = {source: _path(run) for source, run in one_run.items() if source}
    names = _names(paths) if len(paths) > 1 else {}
    shown = [
        _as_run(runs) | ({PATH: paths[source]} if source else {})
        for runs, source in zip(protocols, sources, strict=True)
    ]
    # The fingerprint of the text is of use only where one path has held two texts.
    idle = SOURCE if len(set(paths.values())) == len(paths) else None
    labels = differences(
        [runs[0].identity.size for runs in protocols],
        [{key: value for key, value in each.items() if key != idle} for each in shown],
    )
    return [
        Description(settings, label, names.get(source, ""))
        for settings, label, source in zip(shown, labels, sources, strict=True)
    ]


def _as_run(runs: Sequence[Run]) -> Settings:
    settings = {k: v for k, v in runs[0].identity.protocol_settings.items() if k not in _INTERNAL}
    if path := runs[0].command.get("data", {}).get("validation_path"):
        settings["data.validation_path"] = path
    used = next((run.result.val_tokens for run in runs if run.result and run.final_loss), 0)
    if used and used != settings.get(VAL_TOKENS, used):
        return settings | {VAL_TOKENS: f"{used} (of {settings[VAL_TOKENS]:.0f} asked for)"}
    return settings


def _path(run: Run) -> str:
    """A protocol holds only the text's fingerprint, so that a corpus may move."""
    own, data = run.identity.protocol_settings, run.command.get("data", {})
    return str(data.get("path") or own.get(PATH) or data.get("kind") or own[SOURCE])


def _names(paths: dict[str, str]) -> dict[str | None, str]:
    """The last part of each path, or as much more as tells them apart."""
    names = {source: PurePath(path).name or path for source, path in paths.items()}
    if len(set(names.values())) < len(names):
        names = paths
    taken = list(names.values())
    return {
        source: name if taken.count(name) == 1 else f"{name} {source}"
        for source, name in names.items()
    }
