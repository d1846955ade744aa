"""Names for rules, protocols and profiles, which tell namesakes apart by their settings."""

import json
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import PurePath
from typing import Any

import numpy as np

from geoalloc.allocation.measurements import Profile
from geoalloc.errors import require
from geoalloc.runs import Identity, Run
from geoalloc.store import Settings

_LONGEST = 40  # characters of settings beside a name, in a short table or a figure
_SOURCE, _PATH, _VAL_TOKENS = "data.source", "data.path", "train.val_tokens"
_INTERNAL = ("data.decoded_by", "data.ends_in_validation")  # they follow from the other settings


def differences(names: Sequence[str], settings: Sequence[Settings]) -> list[str]:
    """For each item, `key=value, ...` for its settings that a namesake does not share."""
    namesakes = defaultdict(list)
    for name, own in zip(names, settings, strict=True):
        namesakes[name].append(own)
    labels = []
    for name, own in zip(names, settings, strict=True):
        keys = [key for key in own if any(other.get(key) != own[key] for other in namesakes[name])]
        labels.append(settings_text({key: own[key] for key in keys}))
    return labels


def numbered(names: Sequence[str]) -> list[str]:
    """`names`, with #1, #2, ... after any that occurs more than once."""
    return [
        f"{name} #{names[: index + 1].count(name)}" if names.count(name) > 1 else name
        for index, name in enumerate(names)
    ]


def with_label(name: str, label: str, fallback: str = "") -> str:
    """`name (label)`, with the fallback in place of a label that is long or empty."""
    detail = label if 0 < len(label) <= _LONGEST else fallback
    return f"{name} ({detail})" if detail else name


def value_text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, separators=(",", ":"))


def settings_text(settings: Settings) -> str:
    return ", ".join(f"{key}={value_text(value)}" for key, value in settings.items())


def profile_labels(profiles: Sequence[Profile]) -> list[str]:
    """Each model's name, and whatever tells its profiles apart."""
    models = [profile.model for profile in profiles]
    settings = [
        {"revision": (profile.revision or "")[:10] or None, "text": profile.text}
        # Lists, such as each cloud's size, follow from the rest and would swamp a legend.
        | {key: value for key, value in profile.settings.items() if np.isscalar(value)}
        for profile in profiles
    ]
    details = zip(models, differences(models, settings), strict=True)
    return numbered([f"{model} ({detail})" if detail else model for model, detail in details])


@dataclass(frozen=True)
class Variant:
    """The runs of one rule with one set of widths, under one protocol."""

    name: str  # the rule's, numbered if the report has several settings of it
    label: str  # the settings in which it differs from those others
    runs: list[Run]  # in order of seed and replicate

    @cached_property
    def identity(self) -> Identity:
        """That of its first sound run, for what they all share."""
        return next((run for run in self.runs if not run.disagreement), self.runs[0]).identity

    @property
    def id(self) -> str:
        return f"{self.identity.allocation}-{self.identity.variant}"

    @property
    def legend(self) -> str:
        """What the number in its name stands for. Empty if it has none."""
        label = f": {self.label}" if self.label else ""
        return f"{self.name} is {self.id}{label}" if self.name != self.identity.allocation else ""


def variants_by_protocol(runs: Iterable[Run]) -> dict[str, list[Variant]]:
    """In order of name. Equal settings of a rule get the same number in every protocol."""
    groups: dict[tuple[str, str, str], dict[tuple[int, int], Run]] = defaultdict(dict)
    for run in runs:
        own = run.identity
        group = groups[own.protocol, own.allocation, own.variant]
        first = group.setdefault((own.seed, own.replicate), run)
        require(
            first is run,
            f"{first.folder} and {run.folder} hold the same run. Move one out of the root.",
        )
    members = {key: [group[at] for at in sorted(group)] for key, group in sorted(groups.items())}
    rules = {key: own[0].identity.rule for key, own in members.items()}
    kinds, seen = {}, Counter[tuple[str, str, str]]()
    for key, rule in rules.items():
        # The multiple comes with the size.
        text = json.dumps({k: v for k, v in rule.items() if k != "size.multiple"}, sort_keys=True)
        seen[*key[:2], text] += 1  # within a protocol, other widths need another name regardless
        kinds[key] = (key[1], text, seen[*key[:2], text])
    distinct = sorted({*kinds.values()})
    allocations = [allocation for allocation, _, _ in distinct]
    across = differences(allocations, [json.loads(text) for _, text, _ in distinct])
    named = dict(zip(distinct, zip(numbered(allocations), across, strict=True), strict=True))
    within = differences([" ".join(key[:2]) for key in rules], [*rules.values()])
    by_protocol = defaultdict(list)
    for key, label in sorted(zip(rules, within, strict=True), key=lambda each: kinds[each[0]]):
        name, label_across = named[kinds[key]]
        by_protocol[key[0]].append(Variant(name, label or label_across, members[key]))
    return dict(by_protocol)


@dataclass(frozen=True)
class ProtocolName:
    short: str  # the size, and whatever else it takes to tell it from the report's others
    label: str  # the settings in which it differs from the size's other protocols
    corpus: str  # its name, if the report has several
    settings: Settings  # as a reader knows them, which is not quite as they are fingerprinted


def protocol_names(protocols: Sequence[Sequence[Run]]) -> list[ProtocolName]:
    """One for the runs of each protocol."""
    identities = [runs[0].identity for runs in protocols]
    sources = [each.protocol_settings.get(_SOURCE) for each in identities]
    one_run = dict(zip(sources, (runs[0] for runs in protocols), strict=True))
    paths = {source: _corpus_path(run) for source, run in one_run.items() if source}
    known = _corpus_names(paths) if len(paths) > 1 else {}
    corpora = [known.get(source, "") for source in sources]
    shown = [
        _as_run(runs) | ({_PATH: paths[source]} if source else {})
        for runs, source in zip(protocols, sources, strict=True)
    ]
    # The fingerprint of the text is of use only where one path has held two texts.
    idle = _SOURCE if len({*paths.values()}) == len(paths) else None
    telling = [{key: value for key, value in each.items() if key != idle} for each in shown]
    labels = differences([each.size for each in identities], telling)
    bases = [
        f"{each.size} on {corpus}" if corpus else each.size
        for each, corpus in zip(identities, corpora, strict=True)
    ]
    # The pool of training tokens follows the budget.
    details = differences(bases, [each | {"data.max_tokens": None} for each in telling])
    shorts = [
        with_label(base, detail, each.protocol) if bases.count(base) > 1 else base
        for base, detail, each in zip(bases, details, identities, strict=True)
    ]
    return [ProtocolName(*each) for each in zip(shorts, labels, corpora, shown, strict=True)]


def _as_run(runs: Sequence[Run]) -> Settings:
    """The protocol's settings, with the validation set that its runs really had."""
    settings = {k: v for k, v in runs[0].identity.protocol_settings.items() if k not in _INTERNAL}
    if path := runs[0].command.get("data", {}).get("validation_path"):
        settings["data.validation_path"] = path
    used = next((run.result.val_tokens for run in runs if run.result and run.final_loss), 0)
    if used and used != settings.get(_VAL_TOKENS, used):
        settings[_VAL_TOKENS] = f"{used} (of {settings[_VAL_TOKENS]:.0f} asked for)"
    return settings


def _corpus_path(run: Run) -> str:
    """A protocol holds only the text's fingerprint, so that a corpus may move."""
    own, data = run.identity.protocol_settings, run.command.get("data", {})
    return str(data.get("path") or own.get(_PATH) or data.get("kind") or own[_SOURCE])


def _corpus_names(paths: dict[Any, str]) -> dict[Any, str]:
    """The last part of each path, or as much more as tells them apart."""
    names = {source: PurePath(path).name or path for source, path in paths.items()}
    if len({*names.values()}) < len(names):
        names = paths
    counts = Counter(names.values())
    return {key: name if counts[name] == 1 else f"{name} {key}" for key, name in names.items()}
