"""All that one report shows, as each of its formats takes it."""

from dataclasses import dataclass, field
from pathlib import Path

from geoalloc.reporting.comparisons.comparison import Comparison
from geoalloc.reporting.comparisons.curves import Curve


@dataclass(frozen=True)
class Findings:
    comparisons: list[Comparison]
    footer: list[str]
    curves: dict[str, list[Curve]] = field(default_factory=dict)  # by the comparison's id
    curve_notes: list[str] = field(default_factory=list)
    figures: dict[str, Path] = field(default_factory=dict)  # PNG files, by their stem
