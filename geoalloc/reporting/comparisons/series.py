"""Protocols that differ in one setting. Their results stand side by side, and are never paired."""

import statistics
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, fields
from fnmatch import fnmatchcase
from functools import cached_property
from typing import Any

from geoalloc.model.size import Size
from geoalloc.reporting.comparisons.comparison import Comparison, Row
from geoalloc.reporting.comparisons.metric import Metric
from geoalloc.reporting.labels import numbered, setting_text
from geoalloc.store import Settings
from geoalloc.training.settings import Train

Keys = tuple[str, ...]  # with * for any text

RATES = ("train.lr", "train.muon_lr_scale")
_BUDGET = ("train.steps", "train.tokens")
_POOL = "data.max_tokens"  # follows the budget
# A key that was added after the first release is stored only when it is not the default.
DEFAULTS = {
    f"{section}.{key.name}": key.metadata["default"]
    for section, kind in (("size", Size), ("train", Train))
    for key in fields(kind)
    if key.metadata.get("added")
}


@dataclass(frozen=True)
class Setting:
    """One thing that a user sets, which may be several keys of a protocol."""

    name: str
    keys: Keys  # its value
    follow: Keys = ()  # those that change with it as a matter of course
    # Those that its presets set too. Where they hide a sweep, the last group counts again first.
    preset: tuple[Keys, ...] = ()


BUDGET = Setting("budget", _BUDGET, (_POOL,))
CORPUS = Setting("corpus", ("data.source",), ("data.*",))
SIZE = Setting(
    "size",
    ("size", "size.layers", "size.hidden", "size.heads", "size.width"),
    preset=(
        RATES,
        (
            *("size.context", "size.vocab", "size.tokenizer", *_BUDGET, _POOL, "train.batch_size"),
            *("train.warmup", "train.final_lr", "train.init_std", "train.val_tokens"),
        ),
    ),
)
RECIPE = Setting(
    "recipe",
    ("train.optimizer*",),
    preset=(
        (
            *("size.family", "size.tied", "train.schedule", "train.decay", "train.warmup"),
            *("train.final_lr", "train.zero_init", "train.muon_lr_scale"),
        ),
        RATES,
    ),
)
_NAMED = (
    BUDGET,
    SIZE,
    RECIPE,
    CORPUS,
    # At a fixed number of tokens, these set the number of steps.
    *(
        Setting(key, (key,), (_POOL,), (("train.steps",),))
        for key in ("train.batch_size", "size.context")
    ),
)


@dataclass(frozen=True)
class Point:
    comparison: Comparison
    label: str
    value: float | None  # None if the setting is no number

    @cached_property
    def rows(self) -> dict[str, Row]:
        return {row.name: row for row in self.comparison.rows}


@dataclass(frozen=True)
class Level:
    """One rule's score at one point."""

    point: Point
    row: Row
    scores: dict[int, float]  # by seed

    @property
    def mean(self) -> float | None:
        return statistics.fmean(self.scores.values()) if self.scores else None

    @property
    def sd(self) -> float | None:
        return statistics.stdev(self.scores.values()) if len(self.scores) > 1 else None


@dataclass(frozen=True)
class Series:
    setting: Setting
    points: list[Point]  # in the order of their values
    also: list[str]  # the keys that a preset changed along with it
    where: str  # what sets it apart from other series of this setting
    levels: dict[str, list[Level]] = field(repr=False)  # by rule

    @property
    def metric(self) -> Metric:
        return self.points[0].comparison.metric

    @property
    def title(self) -> str:
        where = f", at {self.where}" if self.where else ""
        return f"Across {self.setting.name}{where}{self.metric.in_title}"

    @property
    def lead(self) -> str:
        """The rule that stands for the series: the baseline, or else the one at most points."""
        return max(
            self.levels,
            key=lambda name: (
                sum(
                    each.row.variant is each.point.comparison.baseline for each in self.levels[name]
                )
                > 1,
                len(self.levels[name]),
            ),
        )


def find_series(comparisons: Sequence[Comparison]) -> list[Series]:
    varying = varying_keys(comparisons)
    named = [key for setting in _NAMED for key in _matching(varying, setting.keys)]
    if "data.source" in varying or _matching(varying, _BUDGET):
        named.append(_POOL)
    settings = [Setting(key, (key,)) for key in varying if key not in named]
    found = []
    for setting in (*settings, *_NAMED):
        own = _matching(varying, setting.keys)
        free = _matching(varying, setting.keys + setting.follow)
        groups = list(_groups(comparisons, varying, own, free, setting.preset)) if own else []
        for group in groups:
            also = [key for key in varying_keys(group) if key not in free]
            # Its size is always named, if the report has others.
            sized = setting is not SIZE and any(e.size != group[0].size for e in comparisons)
            where = _where(group[0], [each[0] for each in groups], free + also, sized)
            found.append(_series(setting, group, own, also, where))
    return found


def _settings(comparison: Comparison) -> Settings:
    return comparison.rows[0].variant.identity.protocol_settings


def setting_of(comparison: Comparison, key: str) -> Any:
    return _settings(comparison).get(key, DEFAULTS.get(key))


def _values(comparison: Comparison, keys: Sequence[str]) -> tuple[str, ...]:
    return tuple(repr(setting_of(comparison, key)) for key in keys)


def varying_keys(comparisons: Sequence[Comparison]) -> list[str]:
    keys = sorted({key for each in comparisons for key in _settings(each)})
    return [key for key in keys if len({_values(each, [key]) for each in comparisons}) > 1]


def _matching(keys: Sequence[str], patterns: Keys) -> list[str]:
    return [key for key in keys if any(fnmatchcase(key, pattern) for pattern in patterns)]


def _groups(
    comparisons: Sequence[Comparison],
    varying: list[str],
    own: list[str],
    free: list[str],
    preset: tuple[Keys, ...],
) -> Iterator[list[Comparison]]:
    """Those that agree in all but the `free` and `preset` keys, and all differ in `own`."""
    loose = {*free, *_matching(varying, sum(preset, ()))}
    fixed, groups = [key for key in varying if key not in loose], defaultdict(list)
    for each in comparisons:
        groups[_values(each, fixed)].append(each)
    for group in groups.values():
        counts = Counter(_values(each, own) for each in group)
        # A sweep that only tunes the baseline gives way to the protocol that compares rules.
        kept = [each for each in group if counts[_values(each, own)] == 1 or each.contenders]
        if len(counts) == 1:
            continue
        if len(kept) == len({_values(each, own) for each in kept}) == len(counts):
            yield kept
        elif preset:
            yield from _groups(group, varying, own, free, preset[:-1])


def _series(
    setting: Setting, group: list[Comparison], own: list[str], also: list[str], where: str
) -> Series:
    places = [_place(setting, each, own) for each in group]
    labels = numbered([label for label, _ in places])
    numeric = all(value is not None for _, value in places)
    points = [
        Point(each, label, value if numeric else None)
        for each, label, (_, value) in zip(group, labels, places, strict=True)
    ]
    points.sort(key=lambda point: (point.value or 0, point.label))
    names = dict.fromkeys(name for point in points for name in point.rows)
    return Series(setting, points, also, where, {name: _levels(points, name) for name in names})


def _place(setting: Setting, comparison: Comparison, own: list[str]) -> tuple[str, float | None]:
    """Its label on the setting's axis, and its value if that is a number."""
    if setting is SIZE:
        return comparison.size, comparison.rows[0].variant.identity.parameters or None
    if setting is CORPUS:
        return comparison.corpus, None
    if setting is BUDGET:
        return _budget(comparison)
    if (value := setting_of(comparison, own[0])) is None:
        return "not set", None
    is_number = isinstance(value, int | float) and not isinstance(value, bool)
    return (f"{value:.10g}", value) if is_number else (setting_text(value), None)


def _budget(comparison: Comparison) -> tuple[str, float | None]:
    settings = _settings(comparison)
    steps = settings.get("train.steps")
    per_step = settings.get("train.batch_size", 0) * settings.get("size.context", 0)
    if tokens := settings.get("train.tokens") or (steps or 0) * per_step:
        return f"{tokens:,} tokens", tokens
    return (f"{steps:,} steps", steps) if steps else ("not given", None)


def _where(first: Comparison, firsts: list[Comparison], changing: list[str], sized: bool) -> str:
    """What tells a series from its namesakes, given one protocol of each."""
    rivals = [each for each in firsts if each.size == first.size]
    keys = [key for key in varying_keys(rivals) if key not in changing]
    parts = [f"size {first.size}"] if sized else []
    if "data.source" in keys:
        parts.append(f"corpus {first.corpus}")
    idle = _matching(keys, ("data.*",) if "data.source" in keys else (_POOL,))
    if "train.optimizer" in keys:  # it stands for the rest of its recipe
        idle += _matching(keys, RECIPE.preset[0])
    parts += [f"{key}={setting_text(setting_of(first, key))}" for key in keys if key not in idle]
    return ", ".join(parts)


def _levels(points: list[Point], name: str) -> list[Level]:
    """Over the seeds that all points share, if there are any: a lucky seed must not pick a rate."""
    rows = [(point, point.rows[name]) for point in points if name in point.rows]
    whole = [set(r.variant.scores) for _, r in rows if r.variant.scores and not r.variant.diverged]
    shared = set.intersection(*whole) if whole else set()
    levels = []
    for point, row in rows:
        scores = row.variant.scores
        common = {seed: score for seed, score in scores.items() if seed in shared}
        levels.append(Level(point, row, common or scores))
    return levels
