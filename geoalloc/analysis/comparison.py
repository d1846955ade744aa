"""Sort runs into fair comparisons, and pair each rule with the baseline seed by seed."""

import math
import statistics
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from geoalloc.analysis.labels import differences
from geoalloc.analysis.paired import Paired, holm, paired
from geoalloc.errors import require
from geoalloc.runs import RESULT, RUN, Identity, Run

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

    def seeds_that(self, status: str) -> list[int]:
        return [seed for seed, run in self.by_seed.items() if run.status == status]


@dataclass
class Row:
    variant: Variant
    seeds: list[int]  # the paired seeds; with nothing to pair against, the finished ones
    paired: Paired | None = None
    p_holm: float | None = None

    @property
    def loss(self) -> float | None:
        return statistics.fmean(self._losses) if self.seeds else None

    @property
    def loss_sd(self) -> float | None:
        return statistics.stdev(self._losses) if len(self.seeds) > 1 else None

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

    @property
    def baseline(self) -> Variant | None:
        return self.candidates[0] if len(self.candidates) == 1 else None

    @cached_property
    def seeds(self) -> set[int]:
        return {run.identity["seed"] for row in self.rows for run in row.variant.runs}

    def missing(self, row: Row) -> list[int]:
        """The seeds that another rule has, and this one has not started."""
        return sorted(self.seeds - row.variant.by_seed.keys())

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


def compare(runs: Iterable[Run], baseline: str) -> list[Comparison]:
    """One comparison for each protocol, smallest model first."""
    by_protocol = defaultdict(list)
    for run in runs:
        _check(run)
        by_protocol[run.identity["protocol"]].append(run)
    groups = sorted(by_protocol.values(), key=lambda group: group[0].identity["parameters"])
    firsts = [group[0].identity for group in groups]
    labels = differences(
        [first["size"] for first in firsts], [first["protocol_settings"] for first in firsts]
    )
    return [
        _comparison(first, label, _variants(group), baseline)
        for first, label, group in zip(firsts, labels, groups, strict=True)
    ]


def _comparison(first: Identity, label: str, variants: list[Variant], baseline: str) -> Comparison:
    wanted = baseline.replace("-", "_")  # the paper spells rules with hyphens
    candidates = [
        variant
        for variant in variants
        if wanted in (variant.allocation.replace("-", "_"), variant.id.replace("-", "_"))
    ]
    comparison = Comparison(first["size"], first["protocol"], label, candidates, [])
    for variant in sorted(variants, key=lambda variant: variant is not comparison.baseline):
        comparison.rows.append(_row(variant, comparison.baseline))
    tests = [(row, row.paired.p_value) for row in comparison.rows if row.paired]
    tested = [(row, p_value) for row, p_value in tests if p_value is not None]
    for (row, _), corrected in zip(tested, holm([p for _, p in tested]), strict=True):
        row.p_holm = corrected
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


_TYPES = {
    str: ("allocation", "variant", "size", "protocol"),
    int: ("seed", "replicate", "parameters"),
    dict: ("rule", "protocol_settings"),
    list: ("widths",),
}


def _check(run: Run) -> None:
    """A value of the wrong kind would pair the wrong runs, or turn every figure into NaN."""
    values: dict[str, Any] = dict(run.identity)
    wrong = [key for kind, keys in _TYPES.items() for key in keys if type(values[key]) is not kind]
    if run.result and run.status not in ("finished", "diverged"):
        wrong.append("status")
    loss: Any = values.get("val_loss")
    if run.status == "finished" and not (type(loss) in (int, float) and math.isfinite(loss)):
        wrong.append("val_loss")
    require(
        not wrong,
        f"{run.folder / (RESULT if run.result else RUN)} is damaged: it has no valid "
        f"{', '.join(wrong)}. Restore it, or delete it.",
    )
