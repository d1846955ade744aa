"""Protocols that differ in one setting: the best rate, and what a gain is worth in compute.

Their results stand side by side. Runs are never paired across them.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from functools import cached_property
from statistics import fmean
from typing import Any

import numpy as np
import pandas as pd

from geoalloc.errors import UserError
from geoalloc.model.size import Size
from geoalloc.reporting.comparison import DELTA, Comparison, Row, summary
from geoalloc.reporting.labels import numbered, settings_text, value_text
from geoalloc.reporting.metric import Metric
from geoalloc.reporting.section import Section, listed, text_table
from geoalloc.reporting.sheets import ADDED_DEFAULTS
from geoalloc.reporting.table import UNNAMED
from geoalloc.stats.worth import Trend, loss_slopes, trend, worth

Keys = tuple[str, ...]  # of a protocol, with * for any text

WORTH = "{compute_share:+.1%}"
FLOP_KEYS = tuple(
    f"size.{key}" for key in ("family", "hidden", "heads", "kv_heads", "context", "vocab")
)

_RATES = ("train.lr", "train.muon_lr_scale")
_BUDGET = ("train.steps", "train.tokens")
_SHAPE = ("size", "size.layers", "size.hidden", "size.heads", "size.width")
_POOL = "data.max_tokens"  # follows the budget
_OTHER_TEXT = {
    *("size.tokenizer", "data.source", "data.seed", "data.validation_share"),
    *("data.validation_source", "data.separator", "data.document_chars"),
}
_LEAST_STEP = 1.1  # in compute. Between closer protocols, the slope of the loss is noise.


@dataclass(frozen=True)
class Setting:
    """One thing that a user sets, which may be several keys of a protocol."""

    name: str
    keys: Keys  # its value
    follow: Keys = ()  # those that change with it as a matter of course
    # Those that its presets set too. Where they hide a sweep, the last group counts again first.
    preset: tuple[Keys, ...] = ()


_WITH_SIZE = (
    *("size.context", "size.vocab", "size.tokenizer", *_BUDGET, _POOL, "train.batch_size"),
    *("train.warmup", "train.final_lr", "train.init_std", "train.val_tokens"),
)
_WITH_RECIPE = (
    *("size.family", "size.tied", "train.schedule", "train.decay", "train.warmup"),
    *("train.final_lr", "train.zero_init", "train.muon_lr_scale"),
)
_RETUNED = (*_RATES, "train.weight_decay", "train.beta2", "size.kv_heads", "size.window")

BUDGET = Setting("budget", _BUDGET, (_POOL,))
SIZE = Setting("size", _SHAPE, preset=(_RATES, _WITH_SIZE, ("size.kv_heads",)))
CORPUS = Setting("corpus", ("data.source",), ("data.*",))
# For comparisons that neither size nor budget puts in a series, since more was retuned with them.
COMPUTE = Setting("compute", (*_SHAPE, *_BUDGET), (_POOL,), ((*_WITH_SIZE, *_RETUNED),))
_NAMED = (
    BUDGET,
    SIZE,
    Setting("recipe", ("train.optimizer*",), preset=(_WITH_RECIPE, _RATES)),
    CORPUS,
    # At a fixed number of tokens, these set the number of steps.
    *(
        Setting(k, (k,), (_POOL,), (("train.steps",),))
        for k in ("train.batch_size", "size.context")
    ),
)


@dataclass(frozen=True, eq=False)
class Series:
    setting: Setting
    points: dict[str, Comparison]  # by label, in order of compute or of the setting's value
    values: list[Any]  # each point's value of the setting, or its label if that is no number
    also: list[str]  # the keys that a preset changed along with it
    where: str  # what sets it apart from other series of this setting

    @property
    def metric(self) -> Metric:
        return next(iter(self.points.values())).metric

    @property
    def title(self) -> str:
        where = f", at {self.where}" if self.where else ""
        return f"Across {self.setting.name}{where}{self.metric.in_title}"

    @cached_property
    def lead(self) -> str:
        """The rule that stands for the series: the baseline, or else the one at most points."""
        as_baseline = Counter(each.baseline for each in self.points.values())
        counts = Counter(name for each in self.points.values() for name in each.variants)
        return max(counts, key=lambda name: (as_baseline[name] > 1, counts[name]))

    @cached_property
    def compute(self) -> dict[str, float]:
        return dict(zip(self.points, training_compute([*self.points.values()])[0], strict=True))

    @property
    def spans_compute(self) -> bool:
        """Whether it compares rules at several amounts of compute, by a metric that it improves."""
        is_scale = self.setting in (BUDGET, SIZE, COMPUTE) and self.metric.improves_with_training
        return is_scale and any(each.has_pairs for each in self.points.values())

    @cached_property
    def baseline_losses(self) -> dict[str, float]:
        """Without the seeds on which a search explored, so that a worth is the search's own."""
        losses = {}
        for point, each in self.points.items():
            explored = {seed for search in each.searches for seed in search.exploration_seeds}
            if scores := each.baseline and each.rows[each.baseline].scores:
                fresh = [score for seed, score in scores.items() if seed not in explored]
                losses[point] = fmean(fresh or scores.values())
        return losses

    @cached_property
    def why_no_worth(self) -> str:
        compute = np.array([self.compute[point] for point in self.baseline_losses])
        if self.metric.in_nats and _OTHER_TEXT & {*self.also}:
            return "these losses are measured on different tokens"
        if len(compute) < 2 or (compute[1:] < _LEAST_STEP * compute[:-1]).any():
            return "that takes the baseline at amounts of compute that lie well apart"
        return ""

    @cached_property
    def slopes(self) -> dict[str, float]:
        """Of the baseline's score on ln compute, at each point where more compute improves it."""
        if not self.spans_compute or self.why_no_worth:
            return {}
        points, sign = self.baseline_losses, self.metric.sign
        found = loss_slopes([self.compute[e] for e in points], [sign * e for e in points.values()])
        return {
            point: sign * slope for point, slope in zip(points, found, strict=True) if slope < 0
        }

    @cached_property
    def levels(self) -> pd.DataFrame:
        """The rows of across.csv: one for each rule at each point."""
        names = dict.fromkeys(name for each in self.points.values() for name in each.variants)
        rows = [row for name in names for row in self._levels_of(name)]
        values = dict(zip(self.points, self.values, strict=True))
        value = pd.Series([values[row["point"]] for row in rows], dtype=object)
        return pd.DataFrame(rows).assign(series=self.title, setting=self.setting.name, value=value)

    def _levels_of(self, name: str) -> list[dict[str, Any]]:
        """Over the seeds that all points share, if any: a lucky seed must not pick a rate."""
        rows = {point: each.rows[name] for point, each in self.points.items() if name in each.rows}
        whole = [{*row.scores} for row in rows.values() if row.scores and not row.ever_diverged]
        shared = set.intersection(*whole) if whole else set()
        levels = []
        for point, row in rows.items():
            scores = {k: score for k, score in row.scores.items() if k in shared} or row.scores
            own = {"point": point, "seeds": [*scores], **summary(scores.values())}
            levels.append(vars(row) | own | self._worth(point, row))
        # A rate at which a run diverged cannot win, though it bounds the sweep.
        tried = [each for each in levels if each["n"] or each["ever_diverged"]]
        stable = [each for each in tried if not each["ever_diverged"]]
        is_rate = self.setting.name in _RATES and not isinstance(self.values[0], str)
        best = None
        if is_rate and self.metric.improves_with_training and tried[1:] and stable:
            best = min(stable, key=lambda each: self.metric.sign * each["loss"])
        return [each | {"best_rate": best and each is best} for each in levels]

    def _worth(self, point: str, row: Row) -> dict[str, Any]:
        keys, losses = ("compute_share", "compute_low", "compute_high"), self.baseline_losses
        if point not in self.slopes or math.isnan(row.delta):
            return dict.fromkeys(keys, math.nan) | {"extrapolated": None}
        is_reached = min(losses.values()) <= losses[point] + row.delta <= max(losses.values())
        found = worth(row.deltas, self.slopes[point])
        return dict(zip(keys, found, strict=True)) | {"extrapolated": not is_reached}

    @cached_property
    def worths(self) -> dict[str, pd.DataFrame]:
        """The levels that have a worth, by rule, with the best rule at the most compute first."""
        levels = self.levels.dropna(subset="compute_share")
        rules = {str(name): own for name, own in levels.groupby("rule", sort=False)}
        last = {e.rule: (self.compute[e.point], e.compute_share) for e in levels.itertuples()}
        return {name: rules[name] for name in sorted(rules, key=last.__getitem__, reverse=True)}

    @property
    def followed(self) -> list[str]:
        """The rules that have a worth at several amounts of compute, or else all that have one."""
        return [name for name, own in self.worths.items() if len(own) > 1] or [*self.worths]

    def trend(self, name: str) -> Trend | None:
        own = self.worths[name]
        compute, slopes = (own.point.map(each) for each in (self.compute, self.slopes))
        return trend(compute, own.deltas.tolist(), slopes)

    def fades(self, name: str) -> bool:
        """Whether the rule gains at first, and its worth falls by more than noise."""
        line, first = self.trend(name), self.worths[name].compute_share.iloc[0]
        return bool(line and line.slope.high < 0 < first)


def training_compute(comparisons: Sequence[Comparison]) -> tuple[list[float], list[str]]:
    """Each protocol's compute in one unit, and what had to be assumed to know it."""
    assumed = []
    costs: list[float] = [_flops_per_token(each) for each in comparisons]
    if not all(costs):
        costs = [each.identity.parameters for each in comparisons]
    if not all(costs):
        costs = [_block_parameters(each) for each in comparisons]
        if len({each.identity.size for each in comparisons}) > 1 or max(costs) > 1.1 * min(costs):
            assumed.append("No parameters are given, so they are estimated from the widths.")
    tokens = [_tokens(each) for each in comparisons]
    if not all(tokens):
        tokens = [1] * len(tokens)
        assumed.append("No tokens are given, so all runs are taken to train on as many.")
    return [float(cost) * count for cost, count in zip(costs, tokens, strict=True)], assumed


def best_rows(comparisons: Sequence[Comparison], most: int) -> list[tuple[Comparison, Row]]:
    """The best rules of each protocol, rule by rule, and within a rule in order of compute."""
    paired = [each for each in comparisons if each.has_pairs][:most]
    compute = dict(zip(paired, training_compute(paired)[0], strict=True))
    members = [(each, row) for each in paired for row in each.ranked[: most // len(paired)]]
    names = [*dict.fromkeys(row.rule for _, row in members)]
    return sorted(members, key=lambda e: (names.index(e[1].rule), compute[e[0]], e[0].named.short))


def _flops_per_token(comparison: Comparison) -> int:
    """0 unless the protocol's `size.*` settings describe a model of one of our families."""
    shape = {key.removeprefix("size."): setting_of(comparison, key) for key in FLOP_KEYS}
    widths, family = comparison.identity.widths, shape.pop("family")
    shape["kv_heads"] = shape["kv_heads"] or shape["heads"]
    shape["width"] = setting_of(comparison, "size.width") or round(fmean(widths))
    shape["layers"] = setting_of(comparison, "size.layers") or len(widths)
    if not all(isinstance(each, int) for each in shape.values()):
        return 0
    try:
        return Size(**shape, family=family, multiple=1).flops_per_token
    except UserError:
        return 0


def _block_parameters(comparison: Comparison) -> float:
    """Those of a Llama's attention and FFNs, whose hidden size is by default 3/8 of their width."""
    widths, hidden = comparison.identity.widths, setting_of(comparison, "size.hidden")
    hidden = hidden if isinstance(hidden, int) else 3 / 8 * sum(widths) / len(widths)
    return hidden * (4 * hidden * len(widths) + 3 * sum(widths))


def _tokens(comparison: Comparison) -> int:
    """Or a fixed multiple of them, where a table gives only the steps. 0 if it gives neither."""
    tokens, steps, batch, context = (
        setting_of(comparison, key)
        for key in ("train.tokens", "train.steps", "train.batch_size", "size.context")
    )
    return tokens or (steps or 0) * (batch or 1) * (context or 1)


def setting_of(comparison: Comparison, key: str) -> Any:
    return comparison.identity.protocol_settings.get(key, ADDED_DEFAULTS.get(key))


def varying_keys(comparisons: Sequence[Comparison]) -> list[str]:
    keys = sorted({key for each in comparisons for key in each.identity.protocol_settings})
    return [key for key in keys if len({_values(each, [key]) for each in comparisons}) > 1]


def differ_as_rungs(*comparisons: Comparison) -> bool:
    """Whether they differ in no more than the models of one ladder do."""
    varying = varying_keys(comparisons)
    return varying == _matching(varying, ("size*", *_BUDGET, _POOL, "train.batch_size", "train.lr"))


def find_series(comparisons: Sequence[Comparison]) -> list[Series]:
    varying = varying_keys(comparisons)
    named = _matching(varying, tuple(key for setting in _NAMED for key in setting.keys))
    if "data.source" in varying or _matching(varying, _BUDGET):
        named.append(_POOL)
    settings = [*(Setting(key, (key,)) for key in varying if key not in named), *_NAMED]
    found = [series for each in settings for series in _series(each, comparisons, varying)]
    placed = {each for series in found if series.spans_compute for each in series.points.values()}
    rest = [each for each in comparisons if each.has_pairs and each not in placed]
    return [*found, *_series(COMPUTE, rest, varying_keys(rest))]


def _series(
    setting: Setting, comparisons: Sequence[Comparison], varying: list[str]
) -> Iterator[Series]:
    own, free = (_matching(varying, keys) for keys in (setting.keys, setting.keys + setting.follow))
    groups = [*_groups(comparisons, varying, own, free, setting.preset)] if own else []
    for group in groups:
        also = [key for key in varying_keys(group) if key not in free]
        # Its size is always named, if the report has others.
        sizes = {each.identity.size for each in comparisons}
        sized = setting not in (SIZE, COMPUTE) and len(sizes) > 1
        where = _where(group[0], [each[0] for each in groups], free + also, sized)
        places = [_place(setting, each, own[0]) for each in group]
        labels, values = numbered([label for label, _ in places]), [value for _, value in places]
        values = labels if None in values else values
        ranks = training_compute(group)[0] if setting in (BUDGET, SIZE, COMPUTE) else values
        order = sorted(range(len(group)), key=lambda at: (ranks[at], labels[at]))
        points = {labels[at]: group[at] for at in order}
        yield Series(setting, points, [values[at] for at in order], also, where)


def _values(comparison: Comparison, keys: Sequence[str]) -> tuple[str, ...]:
    return tuple(repr(setting_of(comparison, key)) for key in keys)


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
        kept = [each for each in group if counts[_values(each, own)] == 1 or each.ranked]
        if len(counts) == 1:
            continue
        if len(kept) == len({_values(each, own) for each in kept}) == len(counts):
            yield kept
        elif preset:
            yield from _groups(group, varying, own, free, preset[:-1])


def _place(setting: Setting, comparison: Comparison, key: str) -> tuple[str, Any]:
    """Its label on the setting's axis, and its value if that is a number."""
    size, tokens = comparison.identity.size, _tokens(comparison)
    if setting is SIZE:
        return (
            size if size != UNNAMED else comparison.named.short,
            comparison.identity.parameters or None,
        )
    if setting is CORPUS:
        return comparison.named.corpus, None
    if setting in (BUDGET, COMPUTE):
        factors = [setting_of(comparison, each) for each in ("train.batch_size", "size.context")]
        in_tokens = setting_of(comparison, "train.tokens") or all(factors)
        count = tokens if in_tokens else setting_of(comparison, "train.steps")
        label = f"{count:,} {'tokens' if in_tokens else 'steps'}" if count else "not given"
        if setting is COMPUTE and size != UNNAMED:
            return f"{size}, {label}" if count else size, None
        return label, count or None
    if (value := setting_of(comparison, key)) is None:
        return "not set", None
    is_number = isinstance(value, int | float) and not isinstance(value, bool)
    return (f"{value:.10g}", value) if is_number else (value_text(value), None)


def _where(first: Comparison, firsts: list[Comparison], changing: list[str], sized: bool) -> str:
    """What tells a series from its namesakes, given one protocol of each."""
    size = first.identity.size
    rivals = [each for each in firsts if each.identity.size == size]
    keys = [key for key in varying_keys(rivals) if key not in changing]
    parts = [f"size {size}"] * sized + [f"corpus {first.named.corpus}"] * ("data.source" in keys)
    idle = _matching(keys, ("data.*",) if "data.source" in keys else (_POOL,))
    if "train.optimizer" in keys:  # it stands for the rest of its recipe
        idle += _matching(keys, _WITH_RECIPE)
    parts.append(settings_text({key: setting_of(first, key) for key in keys if key not in idle}))
    return ", ".join(filter(None, parts))


def worth_sentence(series: Series, name: str) -> str:
    """The rule's worth at each amount of compute, and its trend."""
    own, line = series.worths[name], series.trend(name)
    places = [f"{row.compute_share:+.1%} at {row.point}" for row in own.itertuples()]
    said = f"As extra compute, {name} is worth {listed(places)}"
    if not line or math.isnan(line.slope.low):
        return f"{said}, on too few pairs to test a trend."
    value, low, high = (100 * math.log(10) * each for each in line.slope)
    finding = "no trend is resolved"
    if high < 0 or low > 0:
        finding = (
            "the gain fades" if series.fades(name) else f"that {'rises' if low > 0 else 'falls'}"
        )
    return (
        f"{said}: {finding} ({value:+.1f} points for each tenfold of compute, 95% interval "
        f"{low:+.1f} to {high:+.1f})."
    )


def worth_notes(series: Series) -> list[str]:
    assumed = training_compute([*series.points.values()])[1]
    return [f"{each} Add that column to the table, or the worth may be off." for each in assumed]


def rate_sentences(series: Series) -> list[str]:
    """Which rate is best, if the series is one of rates."""
    levels, metric = series.levels, series.metric
    winners = {row.rule: row for row in levels.itertuples() if row.best_rate}
    if not (best := winners.get(series.lead)):
        return []
    tried = [e for e in levels.itertuples() if e.rule == best.rule and (e.n or e.ever_diverged)]
    rivals = [each for each in tried if each.point != best.point and not each.ever_diverged]
    margin = "Every other rate diverged."
    if rivals:
        second = min(rivals, key=lambda each: metric.sign * each.loss)
        spread = f"the sd over seeds is {best.loss_sd:{metric.spec}}"
        margin = (
            f"The next best, {second.point}, is {abs(second.loss - best.loss):{metric.spec}} "
            f"behind; {spread if best.n > 1 else 'one seed gives no sd'}."
        )
    where = f" at {series.where}" if series.where else ""
    said = [
        f"The best rate for {best.rule}{where} is {series.setting.name}={best.point}, with a mean "
        f"{metric.noun} of {best.loss:{metric.spec}}. {margin}"
    ]
    for end, (extreme, further) in {0: ("lowest", "lower"), -1: ("highest", "higher")}.items():
        if tried[end].point == best.point:
            said.append(
                f"That is the {extreme} rate with a result, so a {further} one may be better. "
                "Extend the sweep."
            )
    if others := [f"{k} at {row.point}" for k, row in winners.items() if row.point != best.point]:
        said.append(f"Some rules do best at another rate: {', '.join(others)}.")
    return said


def series_section(series: Series) -> Section:
    levels, metric = series.levels, series.metric
    columns = {"rule": "{marked} at {point}", "n": "{n}", metric.noun: "{loss:{spec}}"}
    columns |= {"sd": "{loss_sd:{spec}}"} | (DELTA if levels.delta.count() else {})
    sentences = rate_sentences(series)
    if series.worths:
        columns |= {"worth": WORTH, "its interval": "{compute_low:+.1%} to {compute_high:+.1%}"}
    if series.spans_compute and len(series.slopes) < len(series.baseline_losses):
        why = f"more compute does not improve the baseline's {metric.noun} there"
        some = "Some Δ are not" if series.slopes else "No Δ is"
        sentences.append(f"{some} stated as compute: {series.why_no_worth or why}.")
    table = text_table(levels, columns, metric.spec)
    return Section(series.title, sentences, tables=[table], notes=[*_notes(series)])


def _notes(series: Series) -> Iterator[str]:
    if series.also:
        yield f"Along with the {series.setting.name}, these differ: {', '.join(series.also)}."
    metric, changed = series.metric, {*series.setting.keys, *series.also}
    if changed & {*_OTHER_TEXT, "size.context", "train.val_tokens"}:
        if metric.kind == "validation":
            yield "These losses are measured on different tokens, so compare only the deltas."
        elif metric.in_nats:
            yield "These runs may cut the text into different tokens, so compare bits_per_byte."
    fewer, unlike = [], []
    for name, own in series.levels[series.levels.n > 0].groupby("rule", sort=False):
        if own.seeds.map(tuple).nunique() > 1:
            unlike.append(name)
        elif any(own.n < own.scores.map(len)):
            fewer.append(name)
    if fewer:
        yield f"The means of {listed(fewer)} are over the seeds that all these protocols share."
    if unlike:
        yield f"The means of {listed(unlike)} are over other seeds in some protocols."
