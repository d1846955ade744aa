"""Group runs by rule and widths, under names that mean the same throughout a report."""

import json
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property

from geoalloc.errors import require
from geoalloc.reporting.labels import differences, numbered
from geoalloc.runs import Identity, Run

_Key = tuple[str, str, str]  # the protocol, the rule and the fingerprint of the widths


@dataclass(frozen=True)
class Variant:
    """The runs of one rule with one set of widths, under one protocol."""

    allocation: str
    fingerprint: str
    runs: list[Run]
    name: str  # the rule's, numbered if the report has several settings of it
    label: str  # the settings in which it differs from those others
    unreported: list[Run]  # its runs that a filter leaves out

    @property
    def id(self) -> str:
        return f"{self.allocation}-{self.fingerprint}"

    @property
    def legend(self) -> str:
        return f"{self.name} is {self.id}" + (f": {self.label}" if self.label else "")

    @cached_property
    def identity(self) -> Identity:
        """That of its first sound run, for what they all share."""
        return next((run for run in self.runs if not run.disagreement), self.runs[0]).identity

    @cached_property
    def by_seed(self) -> dict[int, Run]:
        """A replicate repeats a seed, so it is left out."""
        return {run.identity.seed: run for run in self.runs if not run.identity.replicate}

    @cached_property
    def scores(self) -> dict[int, float]:
        """The values of the report's metric, by seed."""
        return {seed: run.value for seed, run in self.by_seed.items() if run.value is not None}

    @property
    def unscored(self) -> list[int]:
        """The seeds that finished, and that the report's evaluation has no finite value for."""
        return [seed for seed in self.seeds_that("finished") if seed not in self.scores]

    @property
    def diverged(self) -> list[Run]:
        """A replicate or an unreported seed shows just as well that the rule can diverge."""
        return [run for run in self.runs + self.unreported if run.status == "diverged"]

    @property
    def damaged(self) -> list[Run]:
        """The runs whose files contradict one another, so that they are left out."""
        return [run for run in self.runs if run.disagreement]

    def seeds_that(self, status: str) -> list[int]:
        return [seed for seed, run in self.by_seed.items() if run.outcome == status]


def variants_by_protocol(
    runs: Iterable[Run], unreported: Iterable[Run]
) -> dict[str, list[Variant]]:
    groups, others = _grouped(runs), defaultdict(list)
    for run in unreported:
        others[_key(run)].append(run)
    by_protocol = defaultdict(list)
    for key, (name, label) in _names(groups).items():
        protocol, rule, fingerprint = key
        variant = Variant(rule, fingerprint, groups[key], name, label, others[key])
        by_protocol[protocol].append(variant)
    return dict(by_protocol)


def _key(run: Run) -> _Key:
    return run.identity.protocol, run.identity.allocation, run.identity.variant


def _grouped(runs: Iterable[Run]) -> dict[_Key, list[Run]]:
    groups: dict[_Key, dict[tuple[int, int], Run]] = defaultdict(dict)
    for run in runs:
        first = groups[_key(run)].setdefault((run.identity.seed, run.identity.replicate), run)
        require(
            first is run,
            f"{first.folder} and {run.folder} hold the same run. Move one out of the root.",
        )
    return {key: [group[at] for at in sorted(group)] for key, group in sorted(groups.items())}


def _names(groups: dict[_Key, list[Run]]) -> dict[_Key, tuple[str, str]]:
    """Each group's name and label, in order of name. Equal settings get one number at all sizes."""
    rules = {key: runs[0].identity.rule for key, runs in groups.items()}
    kinds, seen = {}, Counter[tuple[str, str, str]]()
    for key, rule in rules.items():
        # The multiple comes with the size.
        text = json.dumps({k: v for k, v in rule.items() if k != "size.multiple"}, sort_keys=True)
        seen[*key[:2], text] += 1  # within a protocol, other widths need another name regardless
        kinds[key] = (key[1], text, seen[*key[:2], text])
    distinct = sorted(set(kinds.values()))
    allocations = [allocation for allocation, _, _ in distinct]
    names = dict(zip(distinct, numbered(allocations), strict=True))
    across = _labels(distinct, allocations, [json.loads(text) for _, text, _ in distinct])
    within = _labels(list(rules), [" ".join(key[:2]) for key in rules], list(rules.values()))
    return {
        key: (names[kinds[key]], within[key] or across[kinds[key]])
        for key in sorted(kinds, key=kinds.__getitem__)
    }


def _labels(keys: Sequence[tuple], names: list[str], settings: list[dict]) -> dict[tuple, str]:
    return dict(zip(keys, differences(names, settings), strict=True))
