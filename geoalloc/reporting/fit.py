"""The pooled fit of one protocol: each rule's place on it, and the best shape that it predicts."""

import logging
import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cache, cached_property
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from geoalloc.allocation.measurements import Profile
from geoalloc.allocation.rules import CONTROLS, KINDS, resolve_rule
from geoalloc.allocation.settings import Allocation
from geoalloc.allocation.widths import Budget, Coordinates, basis, coordinates, shaped_widths
from geoalloc.errors import UserError
from geoalloc.logs import log
from geoalloc.reporting.causes import differences
from geoalloc.reporting.comparison import DELTA, Comparison
from geoalloc.reporting.labels import profile_labels
from geoalloc.reporting.section import Section, listed, text_table
from geoalloc.stats.paired import ALPHA
from geoalloc.stats.surface import ROUNDING, Estimate, FTest, Surface, fit_surface

_GRID = 61  # tilts, and as many bows, among which the best shape is sought
# What lowers the metric, if the term's slope is below 0 and if it is above.
_DIRECTIONS = {
    "tilt": ("wider late layers", "wider early layers"),
    "bow": ("wider ends", "a wider middle"),
    "unevenness": ("more uneven widths", "more even widths"),
}


class KnownRule(NamedTuple):
    allocation: str
    reference: str  # the label of its profile, if it needs one
    widths: list[int]


class BestShape(NamedTuple):
    widths: list[int]
    point: Coordinates
    delta: Estimate  # too hopeful, since the fit chose it


@dataclass(frozen=True)
class Region:
    """The explored part of the (tilt, bow) plane: the trained shapes' hull, and any circle."""

    corners: np.ndarray  # (k, 2), anticlockwise
    radius: float  # of the widest search; 0 without one

    @property
    def reach(self) -> float:
        return max(self.radius, np.abs(self.corners).max())

    def holds(self, points: np.ndarray) -> np.ndarray:
        """Whether each of (..., 2) points lies in it."""
        edges = np.roll(self.corners, -1, axis=0) - self.corners
        towards = points[..., None, :] - self.corners
        on_the_left = edges[:, 0] * towards[..., 1] - edges[:, 1] * towards[..., 0] >= -ROUNDING
        return on_the_left.all(axis=-1) | (np.linalg.norm(points, axis=-1) < self.radius + ROUNDING)


class Fit:
    """Scaled runs stay out of it: width scaling changes how a shape trains."""

    def __init__(self, comparison: Comparison) -> None:
        self.comparison, self.metric = comparison, comparison.metric
        self.rules = comparison.rules[comparison.rules.scaling == "none"]
        runs = [run for name in self.rules.index for run in comparison.variants[name].runs]
        runs = sorted((e for e in runs if e.value is not None), key=lambda e: e.identity.replicate)
        widths = [tuple(run.identity.widths) for run in runs]
        self.shapes = {*widths}
        self.surface: Surface | None = None
        if widths and not self.metric.is_exact:
            self.surface = fit_surface(
                widths, [e.block for e in runs], [e.value or 0 for e in runs]
            )
        self.region = self._region() if self.surface and self.surface.usable else None
        # The fitted deltas are measured from the baseline, as the paired ones are.
        has_baseline = comparison.baseline in self.rules.index
        self.against = str(comparison.baseline) if has_baseline else "equal widths"
        self.origin = coordinates(comparison.identity.widths if has_baseline else [1])

    def _region(self) -> Region:
        from scipy.spatial import ConvexHull

        points = np.array([coordinates(widths)[:2] for widths in sorted(self.shapes)])
        radii = (
            search.radius
            for search in self.comparison.searches
            if all(tuple(shape.widths) in self.shapes for shape in search.explored)
        )
        return Region(points[ConvexHull(points).vertices], max(radii, default=0))

    @property
    def shape_matters(self) -> bool:
        test = self.surface.shape_matters if self.surface and self.region else None
        return bool(test and test.p_value < ALPHA)

    @cached_property
    def budget(self) -> Budget:
        """Where no run records `size.multiple`, it is the largest that divides all their widths."""
        identities = [self.comparison.variants[name].identity for name in self.rules.index]
        widths = identities[0].widths
        width = round(sum(widths) / len(widths))
        recorded = [e.rule["size.multiple"] for e in identities if "size.multiple" in e.rule]
        steps = recorded or [own for each in identities for own in each.widths]
        return Budget(len(widths), width, math.gcd(width, *steps))

    def predict(self, widths: Sequence[int], minus: Sequence[int] | None = None) -> Estimate:
        """The fitted Δ from the baseline, or from the widths `minus`. The fit must be usable."""
        origin = coordinates(minus) if minus else self.origin
        found = self.surface and self.surface.predict(np.subtract(coordinates(widths), origin))
        assert found
        return found

    def place(self, widths: list[int], fitted: bool = True) -> dict[str, Any]:
        """The columns that deltas.csv and predictions.csv give for these widths."""
        point = coordinates(widths)
        delta = self.predict(widths) if self.region and fitted else None
        return {
            **point._asdict(),
            "share": point.share,
            "outside": not self.region.holds(np.array(point[:2])) if self.region else None,
            "fit_delta": delta and delta.value,
            "fit_low": delta and delta.t_low,
            "fit_high": delta and delta.t_high,
            "fit_against": delta and self.against,
        }

    @cached_property
    def trained(self) -> pd.DataFrame:
        """The rows of deltas.csv."""
        rules, fitted = self.comparison.rules, {*self.rules.index} - {self.comparison.baseline}
        places = [self.place(widths, name in fitted) for name, widths in rules.widths.items()]
        return pd.concat([rules, pd.DataFrame(places, rules.index, dtype=object)], axis=1)

    def untrained(self, known: Sequence[KnownRule]) -> pd.DataFrame:
        """The rows of predictions.csv, best first."""
        own, rules = self.comparison.identity, self.rules
        trained = {
            (rule, *widths)
            for rule, widths in zip(rules.allocation, rules.widths, strict=True)
            if tuple(widths) in self.shapes
        }
        several = len({rule.reference for rule in known} - {""}) > 1
        rows = [
            {
                "size": own.size,
                "protocol": own.protocol,
                **rule._asdict(),
                **self.place(rule.widths),
            }
            | {
                "rule": rule.allocation
                + f" from {rule.reference}" * bool(several and rule.reference)
            }
            for rule in known
            if (rule.allocation, *rule.widths) not in trained
            and (rule.reference or len({*rule.widths}) > 1)
        ]
        rows.sort(key=lambda row: self.metric.sign * row["fit_delta"])
        return pd.DataFrame(rows, dtype=object)

    @cached_property
    def terms(self) -> pd.DataFrame:
        """The rows of surface.csv. There are none if the runs determine no term."""
        surface, own = self.surface, self.comparison.identity
        if not surface or not any(surface.terms.values()):
            return pd.DataFrame()
        status = "rejected" if surface.rejected else "fitted" if surface.usable else "undetermined"
        shared = {"size": own.size, "protocol": own.protocol, "status": status}
        shared |= {"finding": self.finding, "filters": str(self.comparison.config.only)}
        shared |= {key: getattr(surface, key) for key in ("df", "runs", "shapes", "residual_sd")}
        tests = {"shape": surface.shape_matters, "lack_of_fit": surface.lack_of_fit}
        figures = {
            f"{name}_{key}": value
            for name, test in tests.items()
            if test
            for key, value in zip(("f", "df", "residual_df", "p"), vars(test).values(), strict=True)
        }
        return pd.DataFrame(
            shared | figures | {"term": name} | ({"estimate": e.value, **vars(e)} if e else {})
            for name, e in surface.terms.items()
        )

    @cached_property
    def _candidates(self) -> tuple[np.ndarray, np.ndarray]:
        """The trained widths and a grid of others in the explored region, and their coordinates."""
        assert self.region
        budget, axis = self.budget, np.linspace(-self.region.reach, self.region.reach, _GRID)
        asked = np.stack(np.meshgrid(axis, axis), axis=-1).reshape(-1, 2)
        floor = min(Allocation().floor, min(map(min, self.shapes)) / budget.width)
        grid = shaped_widths(asked[self.region.holds(asked)], budget, floor)
        widths = np.vstack([sorted(self.shapes), grid])
        departure = widths / widths.mean(axis=1, keepdims=True) - 1
        tilt_and_bow = departure @ basis(budget.layers).T / budget.layers
        points = np.column_stack([tilt_and_bow, np.mean(departure**2, axis=1)])
        inside = self.region.holds(tilt_and_bow)  # the floor and the rounding move some out
        return widths[inside], points[inside]

    @cached_property
    def best(self) -> BestShape | None:
        """The fit's minimum in the explored region, if shape matters. Noise has one too."""
        if not (self.surface and self.shape_matters and self.metric.has_direction):
            return None
        candidates, points = self._candidates
        widths = candidates[np.argmin(self.metric.sign * points @ self.surface.slopes)].tolist()
        return BestShape(widths, coordinates(widths), self.predict(widths))

    @property
    def gain(self) -> BestShape | None:
        """The best shape, if the fit shows it to be better than the baseline."""
        return self.best if self.best and self.is_gain(self.best.delta) else None

    @property
    def paired_sd(self) -> float:
        """Of one seed's Δ. 0 if the runs leave no scatter."""
        return math.sqrt(2) * ((self.surface and self.surface.residual_sd) or 0)

    def is_gain(self, delta: Estimate) -> bool:
        return self.metric.sign * delta.value < 0 and (delta.p_value or 1) < ALPHA

    @cached_property
    def largest_gain(self) -> float:
        """The largest in the explored region that the 95% intervals allow, or NaN."""
        if not (self.surface and self.region):
            return math.nan
        points = self._candidates[1] - self.origin
        gains = self.surface.margins(points) - self.metric.sign * points @ self.surface.slopes
        return max(0.0, float(gains.max()))

    @property
    def finding(self) -> str:
        """What the fit shows, or why it shows nothing."""
        surface, metric, none = self.surface, self.metric, "so there is no fitted verdict"
        assert surface
        if surface.lack_of_fit and surface.rejected:
            return (
                f"The fit is rejected, {none}: the rules differ in ways that tilt, bow and "
                f"unevenness do not describe (lack of fit: {_test(surface.lack_of_fit)})."
            )
        if surface.undetermined:
            return (
                f"These runs cannot determine {listed(surface.undetermined, 'or')}, {none}. That "
                "takes three layers or more, and four shapes or more that share seeds and differ "
                "in both tilt and bow."
            )
        if not (test := surface.shape_matters):
            return f"The runs leave no scatter by which to judge the fit, {none}. Train more seeds."
        runs = f"Fitted together, {surface.runs:,} runs of {surface.shapes:,} shapes"
        if not self.shape_matters:
            return f"{runs} do not resolve whether shape matters ({_test(test)})."
        helps = [
            _DIRECTIONS[name][metric.sign * term.value > 0]
            for name, term in surface.terms.items()
            if term and term.p_value is not None and term.p_value < ALPHA
        ]
        how = "no one term is resolved alone"
        if helps:
            how = f"the {metric.noun} is {metric.better} with {listed(helps)}"
        return f"{runs} show that shape matters ({_test(test)}): {how}."


def _test(test: FTest) -> str:
    digits = 2 if test.statistic >= 1 else 3
    return f"F({test.df}, {test.residual_df}) = {test.statistic:.{digits}f}, p = {test.p_value:.2g}"


def predictions(fits: Sequence[Fit], profiles: Sequence[Profile]) -> dict[Fit, pd.DataFrame]:
    """For each fit, the built-in rules that were not trained and need no new measurement."""
    known = cache(lambda budget: known_rules(budget, profiles))
    return {fit: fit.untrained(known(fit.budget) if fit.region else []) for fit in fits}


def known_rules(budget: Budget, profiles: Sequence[Profile]) -> list[KnownRule]:
    """Each rule that needs no more than one of these profiles, at its default settings."""
    sources: list[tuple[str, Profile | None]] = [("", None)]
    sources += zip(profile_labels(profiles), profiles, strict=True)
    known = []
    for reference, profile in sources:
        for options in _default_rules(profile):
            # A rule that lacks a setting, or does not suit this budget, has no known widths.
            with suppress(UserError), _without_warnings():
                rule = resolve_rule(options)
                known.append(KnownRule(rule.name, reference, rule.widths(budget, profile)))
    return known


def _default_rules(profile: Profile | None) -> Iterator[Allocation]:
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
    """They would advise on rules that the user has not asked for."""
    level = log.level
    log.setLevel(logging.ERROR)
    try:
        yield
    finally:
        log.setLevel(level)


def fit_section(fit: Fit, untrained: pd.DataFrame) -> Section | None:
    """The fit's terms and each rule's fitted Δ. None where only one rule was trained."""
    surface, metric, title = fit.surface, fit.metric, "The pooled fit"
    if not surface or len(fit.trained) < 2:
        return None
    if not surface.usable:
        return Section(title, [fit.finding])
    adequacy = "Lack of fit cannot be tested: that takes five shapes, and seeds to spare."
    if surface.lack_of_fit:
        adequacy = f"No lack of fit is found ({_test(surface.lack_of_fit)})."
    scatter = (
        f"The residual sd is {metric.amount(surface.residual_sd or 0)}, on {surface.df:,} degrees "
        "of freedom."
    )
    terms = {"term": "{term}", "estimate": "{estimate:+{spec}}", "se": "{se:{spec}}"}
    terms |= {"95% interval": DELTA["95% interval"], "p": "{p_value:.2g}"}
    place = {"tilt": "{tilt:+z.2f}", "bow": "{bow:+z.2f}", "share": "{share:.0%}"}
    fitted, interval = "{fit_delta:+{spec}}", "{fit_low:+{spec}} to {fit_high:+{spec}}"
    tables = [text_table(fit.terms, terms, metric.spec)]
    for rules, name, deltas in (
        (fit.trained, "{marked}{far}", {"paired Δ": DELTA["Δ"], "fitted Δ": fitted}),
        (untrained, "{rule}{far}", {"predicted Δ, untrained": fitted}),
    ):
        if len(rules):
            marked = rules.assign(far=["‡" * outside for outside in rules.outside])
            columns = {"rule": name, **place, **deltas, "95% interval": interval}
            tables.append(text_table(marked, columns, metric.spec))
    notes = [*fit_caveats(fit)]
    if len(references := {*untrained.get("reference", ())} - {""}) == 1:
        notes.append(f"The reference for the untrained rules is {min(references)}.")
    if any([*fit.trained.outside, *untrained.get("outside", ())]):
        notes.append("‡ lies outside the explored region, so its figure is an extrapolation.")
    return Section(title, [fit.finding, f"{adequacy} {scatter}"], tables=tables, notes=notes)


def fit_caveats(fit: Fit) -> Iterator[str]:
    comparison, rules = fit.comparison, fit.rules
    if scaled := [name for name in comparison.variants if name not in rules.index]:
        yield f"Runs under train.width_scaling stay out of the fit: {', '.join(scaled)}."
    if diverged := [name for name, seeds in rules.ever_diverged.items() if seeds]:
        yield f"The fit leaves out diverged runs, which flatters {listed(diverged)}."
    if unscored := [name for name, seeds in rules.unscored.items() if seeds]:
        yield f"The fit lacks the runs of {listed(unscored)} that have no score."
    if keys := {key for pairs in comparison.blocks for key in differences(pairs)}:
        yield f"Some runs of one seed also differ in {listed(sorted(keys))}."
    if fit.against != comparison.baseline:
        yield f"Fitted deltas are against {fit.against}, since the baseline is not in the fit."
    if comparison.searches:
        yield "This fit includes a search's runs. It does not replace that search's verdict."
