"""What a two-sided paired t test can find, before any of its runs is made."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from geoalloc.stats.paired import ALPHA, POWER


@dataclass(frozen=True)
class Spread:
    sd: float  # of one seed's difference between two rules
    df: int
    paired: bool  # if not, sd is √2 × one rule's spread over seeds, which pairing should lower


def power(effect: float, sd: float, seeds: int, alpha: float = ALPHA) -> float:
    """The chance that the test resolves a true difference of `effect`, with its true sign."""
    from scipy import stats  # here, so that --help need not wait for SciPy

    critical = stats.t.isf(alpha / 2, seeds - 1)
    return float(stats.nct.sf(critical, seeds - 1, math.sqrt(seeds) * effect / sd))


def detectable_effect(sd: float, seeds: int, alpha: float = ALPHA) -> float:
    """The smallest true difference that the test resolves 80% of the time."""
    from scipy import optimize, stats

    enough = 2 * (stats.t.isf(alpha / 2, seeds - 1) + 1) / math.sqrt(seeds)
    return sd * optimize.brentq(lambda ratio: power(ratio, 1, seeds, alpha) - POWER, 0, enough)


def paired_spread(protocols: Sequence[Sequence[Mapping[int, float]]]) -> Spread | None:
    """Pooled over protocols, each given as the losses by seed of each of its rules.

    Every rule is paired with the one of its protocol that has the most seeds.
    """
    differences, alone = [], []
    for rules in protocols:
        base, *others = sorted(rules, key=len, reverse=True)
        differences += [[own[seed] - base[seed] for seed in own if seed in base] for own in others]
        alone += [[math.sqrt(2) * loss for loss in own.values()] for own in rules]
    for groups in (differences, alone):
        df = sum(len(group) - 1 for group in groups if group)
        squares = sum(len(group) * float(np.var(group)) for group in groups if group)
        if squares > 1e-20:
            return Spread(math.sqrt(squares / df), df, paired=groups is differences)
    return None
