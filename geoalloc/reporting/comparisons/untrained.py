"""The widths of every rule that needs no more than the stored profiles, at default settings."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass

from geoalloc.allocation.measurements import Profile
from geoalloc.allocation.rules import CONTROLS, KINDS, resolve_rule
from geoalloc.allocation.settings import Allocation
from geoalloc.allocation.widths import Budget
from geoalloc.errors import UserError
from geoalloc.logs import log
from geoalloc.reporting.labels import profile_labels


@dataclass(frozen=True)
class KnownRule:
    allocation: str
    reference: str  # the label of its profile, if it needs one
    widths: list[int]


def known_rules(budget: Budget, profiles: Sequence[Profile]) -> list[KnownRule]:
    sources: list[tuple[str, Profile | None]] = [("", None)]
    sources += zip(profile_labels(profiles), profiles, strict=True)
    known = []
    for reference, profile in sources:
        for options in _options(profile):
            # A rule that lacks a setting, or does not suit this budget, has no known widths.
            with suppress(UserError), _without_warnings():
                rule = resolve_rule(options)
                known.append(KnownRule(rule.name, reference, rule.widths(budget, profile)))
    return known


def _options(profile: Profile | None) -> Iterator[Allocation]:
    for name, kind in KINDS.items():
        if kind.needs != ("profile" if profile else None):
            continue
        if profile and "statistic" in kind.reads:
            for statistic, spaces in profile.work.items():
                if statistic.replace("-", "_") not in KINDS:  # or it has a rule of its own
                    yield from (Allocation(kind=name, statistic=statistic, space=s) for s in spaces)
        else:
            yield Allocation(kind=name)
    if profile:
        yield from (Allocation(**settings) for settings in CONTROLS.values())


@contextmanager
def _without_warnings() -> Iterator[None]:
    """They advise on the settings of a rule that the user has asked for."""
    level = log.level
    log.setLevel(logging.ERROR)
    try:
        yield
    finally:
        log.setLevel(level)
