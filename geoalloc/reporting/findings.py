"""All that one report shows, as each of its formats takes it."""

from collections import Counter
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

from geoalloc.reporting.comparisons.comparison import Comparison
from geoalloc.reporting.comparisons.curves import Curve
from geoalloc.reporting.comparisons.follow_up import FollowUp, follow_ups
from geoalloc.reporting.comparisons.metric import Metric
from geoalloc.reporting.comparisons.pooled import PooledFit, is_scaled
from geoalloc.reporting.comparisons.series import Series
from geoalloc.reporting.tables.fit_section import fit_section
from geoalloc.reporting.tables.search_section import search_section, search_verdict
from geoalloc.reporting.tables.section import Section
from geoalloc.reporting.tables.series_section import series_section
from geoalloc.runs import why_unlike
from geoalloc.searching.stored import Choice


@dataclass(frozen=True)
class Findings:
    comparisons: list[Comparison]
    fits: dict[str, PooledFit]  # by the comparison's id, as the curves are
    series: list[Series]
    searches: dict[Path, Choice]  # by folder
    footer: list[str]
    metric: Metric
    curves: dict[str, list[Curve]] = field(default_factory=dict)  # of the paired difference
    loss_curves: dict[str, list[Curve]] = field(default_factory=dict)
    curve_notes: list[str] = field(default_factory=list)
    figures: dict[str, Path] = field(default_factory=dict)  # PNG files, by their stem

    @cached_property
    def fit_sections(self) -> dict[str, Section | None]:
        return {key: fit_section(fit) for key, fit in self.fits.items()}

    @cached_property
    def overview(self) -> list[Section]:
        """What belongs to no one protocol's table."""
        counts = Counter(choice.protocol for choice in self.searches.values())
        searches = (
            search_section(
                folder,
                choice,
                self.verdict(choice),
                counts[choice.protocol],
                self._follow_ups(choice),
            )
            for folder, choice in self.searches.items()
        )
        return [*map(series_section, self.series), *searches]

    def verdict(self, choice: Choice) -> str:
        """A stored verdict stands only while the runs that confirmed it can be paired."""
        rows = (row for e in self.comparisons if e.protocol == choice.protocol for row in e.rows)
        fault = why_unlike(
            run
            for row in rows
            if (widths := row.variant.identity.widths) == choice.widths or len(set(widths)) == 1
            for seed, run in row.variant.by_seed.items()
            if run.result and seed in choice.confirmation_seeds and not is_scaled(row)
        )
        return f"No verdict: {fault}." if fault else search_verdict(choice)

    def _follow_ups(self, choice: Choice) -> list[FollowUp]:
        own = (each for each in self.comparisons if each.protocol == choice.protocol)
        return [rule for comparison in own for rule in follow_ups(choice, comparison)]
