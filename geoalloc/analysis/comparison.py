"""Sort runs into fair comparisons, and pair each rule with the baseline seed by seed."""

import statistics
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from geoalloc.analysis.labels import differences, numbered
from geoalloc.analysis.paired import ALPHA, Paired, holm, paired, seeds_needed
from geoalloc.errors import require
from geoalloc.runs import Identity, Run
from geoalloc.store import slug

# What should be equal within a pair, and that no fingerprint holds.
CIRCUMSTANCES = ("git_commit", "hardware", "precision")


@dataclass(frozen=True)
class Variant:
    """The runs of one rule with one set of widths, under one protocol."""

    allocation: str
    fingerprint: str
    label: str  # the settings in which it differs from the rule's other variants
    runs: list[Run]

    @property
    def id(self) -> str:
        return f"{self.allocation}-{self.fingerprint}"

    @cached_property
    def by_seed(self) -> dict[int, Run]:
        """A replicate repeats a seed, so it is left out."""
        return {run.identity["seed"]: run for run in self.runs if not run.identity["replicate"]}

    @cached_property
    def losses(self) -> dict[int, float]:
        losses = {seed: final_loss(run) for seed, run in self.by_seed.items()}
        return {seed: loss for seed, loss in losses.items() if loss is not None}

    @property
    def has_diverged(self) -> bool:
        """A replicate counts here: it shows just as well that the rule can diverge."""
        return any(run.status == "diverged" for run in self.runs)

    def seeds_that(self, status: str) -> list[int]:
        return [seed for seed, run in self.by_seed.items() if run.status == status]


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
    def loss(self) -> float | None:
        return statistics.fmean(self._losses) if self.seeds else None

    @property
    def loss_sd(self) -> float | None:
        return statistics.stdev(self._losses) if len(self.seeds) > 1 else None

    @property
    def perplexity(self) -> float | None:
        with np.errstate(over="ignore"):  # a run can blow up and still end on a finite loss
            return None if self.loss is None else float(np.exp(self.loss))

    @property
    def _losses(self) -> list[float]:
        return [self.variant.losses[seed] for seed in self.seeds]


@dataclass(frozen=True)
class Comparison:
    """Everything that ran under one protocol."""

    size: str
    protocol: str
    label: str  # the settings in which it differs from the size's other protocols
    candidates: list[Variant]  # those that answer to the baseline's name
    rows: list[Row]
    effect: float  # in nats, that the rows' seeds_needed would find

    @property
    def id(self) -> str:
        return f"{self.size}-{self.protocol}"

    @property
    def title(self) -> str:
        return f"Size {self.size}, protocol {self.protocol}"

    @property
    def named_rows(self) -> list[tuple[str, Row]]:
        """Each row under its rule's name, which is numbered if the rule has several variants."""
        names = numbered([row.variant.allocation for row in self.rows])
        return list(zip(names, self.rows, strict=True))

    @property
    def contenders(self) -> list[tuple[str, Row]]:
        """The named rows that are set against the baseline, if there is one."""
        return self.named_rows[1:] if self.baseline else []

    @property
    def baseline_name(self) -> str | None:
        return self.named_rows[0][0] if self.baseline else None

    @property
    def baseline(self) -> Variant | None:
        return self.candidates[0] if len(self.candidates) == 1 else None

    @cached_property
    def seeds(self) -> set[int]:
        return {run.identity["seed"] for row in self.rows for run in row.variant.runs}

    def missing(self, row: Row) -> list[int]:
        """The seeds that another rule has, and this one has not started."""
        return sorted(self.seeds - row.variant.by_seed.keys())

    def deltas(self, row: Row) -> list[float]:
        """Rule minus baseline, for each of the row's seeds."""
        assert self.baseline
        return [row.variant.losses[seed] - self.baseline.losses[seed] for seed in row.seeds]

    def mismatches(self, row: Row) -> dict[str, list[int]]:
        """The paired seeds whose two runs differ, by the circumstance in which they do."""
        seeds = defaultdict(list)
        if self.baseline:
            for seed in row.seeds:
                for key in unequal([row.variant.by_seed[seed], self.baseline.by_seed[seed]]):
                    seeds[key].append(seed)
        return dict(seeds)


def final_loss(run: Run) -> float | None:
    return run.result["val_loss"] if run.result and run.status == "finished" else None


def unequal(runs: list[Run]) -> list[str]:
    """The circumstances in which these finished runs differ."""
    results: list[Any] = [run.result for run in runs]
    return [key for key in CIRCUMSTANCES if any(each[key] != results[0][key] for each in results)]


def compare(runs: Iterable[Run], baseline: str, effect: float) -> list[Comparison]:
    """One comparison for each protocol, smallest model first."""
    by_protocol = defaultdict(list)
    for run in runs:
        by_protocol[run.identity["protocol"]].append(run)
    groups = sorted(by_protocol.values(), key=lambda group: group[0].identity["parameters"])
    firsts = [group[0].identity for group in groups]
    labels = differences(
        [first["size"] for first in firsts], [first["protocol_settings"] for first in firsts]
    )
    return [
        _comparison(first, label, _variants(group), baseline, effect)
        for first, label, group in zip(firsts, labels, groups, strict=True)
    ]


def answers_to(identity: Identity, name: str) -> bool:
    """Whether `name` is the run's rule, or its variant as RULE-FP, with hyphens or underscores."""
    rule, variant = identity["allocation"], identity["variant"]
    names = (rule, f"{rule}-{variant}", f"{slug(rule)}-{variant}")
    return name.replace("-", "_") in (each.replace("-", "_") for each in names)


def _comparison(
    first: Identity, label: str, variants: list[Variant], baseline: str, effect: float
) -> Comparison:
    candidates = [each for each in variants if answers_to(each.runs[0].identity, baseline)]
    comparison = Comparison(first["size"], first["protocol"], label, candidates, [], effect)
    for variant in sorted(variants, key=lambda variant: variant is not comparison.baseline):
        comparison.rows.append(_row(variant, comparison.baseline))
    tested: list[Any] = [row for row in comparison.rows if row.paired and row.paired.delta_sd]
    for row, corrected in zip(tested, holm([row.paired.p_value for row in tested]), strict=True):
        row.p_holm = corrected
        row.seeds_needed = seeds_needed(effect, row.paired.delta_sd)
        row.seeds_needed_holm = seeds_needed(effect, row.paired.delta_sd, ALPHA / len(tested))
    return comparison


def _row(variant: Variant, baseline: Variant | None) -> Row:
    if baseline is None or variant is baseline:
        return Row(variant, list(variant.losses))
    seeds = [seed for seed in variant.losses if seed in baseline.losses]
    own, other = ([side.losses[seed] for seed in seeds] for side in (variant, baseline))
    return Row(variant, seeds, paired(own, other) if seeds else None)


def _variants(runs: list[Run]) -> list[Variant]:
    groups: dict[tuple[str, str], dict[tuple[int, int], Run]] = defaultdict(dict)
    for run in runs:
        identity = run.identity
        group = groups[identity["allocation"], identity["variant"]]
        first = group.setdefault((identity["seed"], identity["replicate"]), run)
        require(
            first is run,
            f"{first.folder} and {run.folder} hold the same run. Move one out of the root.",
        )
    keys = sorted(groups)
    members = [[groups[key][place] for place in sorted(groups[key])] for key in keys]
    labels = differences([name for name, _ in keys], [each[0].identity["rule"] for each in members])
    return [
        Variant(*key, label, each) for key, label, each in zip(keys, labels, members, strict=True)
    ]
