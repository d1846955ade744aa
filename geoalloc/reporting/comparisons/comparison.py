"""Sort runs into fair comparisons, and pair each rule with the baseline seed by seed."""

import shlex
import statistics
from collections import defaultdict
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from functools import cached_property
from operator import attrgetter
from typing import Any

import numpy as np

from geoalloc.data.scoring import warnings_of_runs
from geoalloc.errors import require
from geoalloc.reporting.comparisons.causes import Pair, differences, second_causes
from geoalloc.reporting.comparisons.metric import OWN_LOSS, Metric
from geoalloc.reporting.comparisons.protocols import Description, describe
from geoalloc.reporting.comparisons.variants import Variant, variants_by_protocol
from geoalloc.reporting.settings import ReportConfig, matches
from geoalloc.runs import Identity, Run
from geoalloc.searching.stored import Choice
from geoalloc.stats.paired import ALPHA, Paired, holm, paired, seeds_needed
from geoalloc.store import Settings


@dataclass
class Row:
    variant: Variant
    seeds: list[int]  # the paired seeds; with nothing to pair against, the finished ones
    paired: Paired | None = None
    p_holm: float | None = None
    # To find the effect that was asked for: in one test, and at Holm's strictest step.
    seeds_needed: int | None = None
    seeds_needed_holm: int | None = None

    @property
    def name(self) -> str:
        return self.variant.name

    @property
    def mean(self) -> float | None:
        return statistics.fmean(self._scores) if self.seeds else None

    @property
    def sd(self) -> float | None:
        return statistics.stdev(self._scores) if len(self.seeds) > 1 else None

    @property
    def perplexity(self) -> float | None:
        with np.errstate(over="ignore"):  # a run can blow up and still end on a finite loss
            return None if self.mean is None else float(np.exp(self.mean))

    @property
    def _scores(self) -> list[float]:
        return [self.variant.scores[seed] for seed in self.seeds]


@dataclass(frozen=True)
class Comparison:
    """Everything that ran under one protocol."""

    size: str
    protocol: str
    label: str  # the settings in which it differs from the size's other protocols
    corpus: str  # its name, if the report has several
    settings: Settings  # to show
    searches: list[Choice]  # those that ran under it
    baseline_name: str  # as it was asked for
    candidates: list[Variant]  # those that answer to that name
    rows: list[Row]
    metric: Metric
    effect: float  # in the metric's unit, that the rows' seeds_needed would find
    filters: str  # those that chose its runs, as on the command line

    @property
    def id(self) -> str:
        return f"{self.size}-{self.protocol}"

    @property
    def title(self) -> str:
        corpus = f"corpus {self.corpus}, " if self.corpus else ""
        return f"Size {self.size}, {corpus}protocol {self.protocol}{self.metric.in_title}"

    @property
    def contenders(self) -> list[Row]:
        """The rows that are set against the baseline, if there is one."""
        return self.rows[1:] if self.baseline else []

    @property
    def baseline(self) -> Variant | None:
        return self.candidates[0] if len(self.candidates) == 1 else None

    @cached_property
    def data_warnings(self) -> list[str]:
        return warnings_of_runs([run for row in self.rows for run in row.variant.runs])

    @cached_property
    def _planned(self) -> dict[tuple[int, ...], set[int]]:
        """The seeds on which the searches train each set of widths."""
        planned = defaultdict(set)
        for search in self.searches:
            even = [sum(search.widths) // len(search.widths)] * len(search.widths)
            for widths in (even, *(shape.widths for shape in search.explored)):
                planned[tuple(widths)].update(search.exploration_seeds)
            for widths in (even, search.widths):
                planned[tuple(widths)].update(search.confirmation_seeds)
        return dict(planned)

    def _planned_for(self, identity: Identity) -> set[int]:
        """A search trains no scaled run, whatever its widths."""
        unscaled = identity.width_scaling == "none"
        return self._planned.get(tuple(identity.widths), set()) if unscaled else set()

    @cached_property
    def _unplanned(self) -> set[int]:
        """The seeds of the runs that no search asked for."""
        identities = (run.identity for row in self.rows for run in row.variant.runs)
        return {each.seed for each in identities if each.seed not in self._planned_for(each)}

    def missing(self, row: Row) -> list[int]:
        """The seeds that another rule has, and this one has not started.

        A search gives each shape its own seeds, so its shapes lack only those that it planned.
        """
        planned = self._planned_for(row.variant.identity)
        is_searched = planned and row.variant is not self.baseline
        expected = planned if is_searched else planned | self._unplanned
        return sorted(expected - row.variant.by_seed.keys())

    def chosen_on(self, variant: Variant) -> list[int]:
        """Those of its seeds on which a search chose its widths, and which so flatter it."""
        own = variant.identity
        if own.width_scaling != "none" or self.metric.kind == "speed":
            return []
        choices = (e for e in self.searches if e.widths == own.widths and not e.is_uniform)
        return sorted({seed for e in choices for seed in e.exploration_seeds} & {*variant.scores})

    def unlike(self, variant: Variant) -> list[int]:
        """The seeds in which it and the baseline have values, but in other precisions."""
        own, other = variant, self.baseline or variant
        shared = sorted(own.scores.keys() & other.scores.keys())
        return [seed for seed in shared if own.by_seed[seed].block != other.by_seed[seed].block]

    def deltas(self, row: Row) -> list[float]:
        """Rule minus baseline, for each of the row's seeds."""
        assert self.baseline
        return [row.variant.scores[seed] - self.baseline.scores[seed] for seed in row.seeds]

    def mismatches(self, row: Row) -> list[str]:
        """What else differs within the row's pairs."""
        other = self.baseline or row.variant
        return differences([(row.variant.by_seed[seed], other.by_seed[seed]) for seed in row.seeds])

    @cached_property
    def pairs(self) -> list[list[Pair]]:
        """For each two rules, those that the fit rests on: each run, and its block's first."""
        blocks: dict[str, dict[str, Run]] = defaultdict(dict)
        for row in self.rows:
            for run in (run for run in row.variant.runs if run.value is not None):
                blocks[run.block].setdefault(row.name, run)
        pairs = defaultdict(list)
        for (lead, first), *others in (block.items() for block in blocks.values()):
            for name, run in others:
                pairs[name, lead].append((run, first))
        return list(pairs.values())


def compare(
    runs: Iterable[Run],
    unreported: Iterable[Run],
    config: ReportConfig,
    searches: Collection[Choice] = (),
    metric: Metric = OWN_LOSS,
) -> list[Comparison]:
    """One comparison for each protocol, smallest model first."""
    order = attrgetter("parameters", "size", "protocol")
    by_protocol = variants_by_protocol(runs, unreported)
    groups = sorted(by_protocol.values(), key=lambda group: order(group[0].identity))
    described = describe([[run for each in group for run in each.runs] for group in groups])
    pairs = zip(groups, described, strict=True)
    comparisons = [_comparison(*each, config, searches, metric) for each in pairs]
    _require_one_cause([pairs for each in comparisons for pairs in each.pairs], config)
    return comparisons


def _require_one_cause(groups: list[list[Pair]], config: ReportConfig) -> None:
    """Rules with one pair each can tell together what none can alone."""
    singles = [pairs[0] for pairs in groups if len(pairs) == 1]
    causes = dict(cause for pairs in (singles, *groups) for cause in second_causes(pairs))
    examples = (
        f"{column} ({a.columns.get(column, 'empty')} for {a.identity.allocation}, "
        f"{b.columns.get(column, 'empty')} for {b.identity.allocation})"
        for column, (a, b) in causes.items()
    )
    setting = shlex.quote(f"ignore=[{','.join([*config.ignore, *causes])}]")
    require(
        not causes,
        f"Paired runs of {config.table} differ in more than the rule: "
        f"{', '.join(examples)}. Compare runs that agree in these columns. If they are "
        f"part of the rule, or cannot change the result, add {setting}",
    )


def _comparison(
    variants: list[Variant],
    described: Description,
    config: ReportConfig,
    searches: Collection[Choice],
    metric: Metric,
) -> Comparison:
    first, effect = variants[0].identity, metric.effect(config.effect)
    candidates = [
        each for each in variants if matches(each.identity, "allocation", config.baseline)
    ]
    comparison = Comparison(
        size=first.size,
        protocol=first.protocol,
        **vars(described),
        searches=[search for search in searches if search.protocol == first.protocol],
        baseline_name=config.baseline,
        candidates=candidates,
        rows=[],
        metric=metric,
        effect=effect,
        filters=str(config.only),
    )
    for variant in sorted(variants, key=lambda variant: variant is not comparison.baseline):
        comparison.rows.append(_row(variant, comparison))
    tested: list[Any] = [row for row in comparison.rows if row.paired and row.paired.delta_sd]
    for row, corrected in zip(tested, holm([row.paired.p_value for row in tested]), strict=True):
        row.p_holm = corrected
        row.seeds_needed = seeds_needed(effect, row.paired.delta_sd)
        row.seeds_needed_holm = seeds_needed(effect, row.paired.delta_sd, ALPHA / len(tested))
    return comparison


def _row(variant: Variant, comparison: Comparison) -> Row:
    if (baseline := comparison.baseline) is None or variant is baseline:
        return Row(variant, list(variant.scores))
    unfair = {*comparison.unlike(variant), *comparison.chosen_on(variant)}
    seeds = [seed for seed in variant.scores if seed in baseline.scores and seed not in unfair]
    own, other = ([side.scores[seed] for seed in seeds] for side in (variant, baseline))
    return Row(variant, seeds, paired(own, other) if seeds else None)
