"""A rule's widths for a budget. They are stored with each run, beside the settings behind them."""

from dataclasses import dataclass

from geoalloc.allocation.measurements import Calibration, Profile
from geoalloc.allocation.rules import Rule
from geoalloc.allocation.widths import Budget
from geoalloc.model.size import Size
from geoalloc.probes.settings import Measure
from geoalloc.reference.calibration import Calibrating
from geoalloc.reference.profile import GivenProfile, MeasuredProfile
from geoalloc.settings import hashed_settings
from geoalloc.store import Settings


@dataclass(frozen=True)
class Widths:
    name: str  # of the rule
    values: list[int]
    rule: Settings  # only those that bear on the values
    note: str = ""  # to be shown beside them

    @property
    def title(self) -> str:
        return self.name + (f" from {self.rule['reference']}" if "reference" in self.rule else "")

    def headline(self, size: Size) -> str:
        return f"{self.title}, size {size.name}: {size.parameters(self.values):,} parameters"


@dataclass(frozen=True)
class Allocating:
    rule: Rule
    budget: Budget
    measurement: GivenProfile | MeasuredProfile | Calibrating | None  # what the rule needs

    def find(self) -> Widths | None:
        """None if the reference would have to be measured first."""
        found = self.measurement.find() if self.measurement else None
        return None if self.measurement and not found else self._widths(found)

    def ensure(self) -> Widths:
        return self._widths(self.measurement.ensure() if self.measurement else None)

    def _widths(self, measured: Profile | Calibration | None) -> Widths:
        settings = self.rule.settings
        if self.rule.kind.rounded:
            settings["size.multiple"] = self.budget.multiple
        if measured:
            settings |= {"reference": measured.model, "reference.revision": measured.revision}
            settings |= {"text": measured.text, **self._provenance(measured)}
        values = self.rule.widths(self.budget, measured)
        return Widths(self.rule.name, values, settings, self.rule.floor_note(self.budget, measured))

    def _provenance(self, measured: Profile | Calibration) -> Settings:
        if isinstance(measured, Calibration):
            assert isinstance(self.measurement, Calibrating)
            asked = hashed_settings(self.measurement.settings)
            return {
                "reference.dtype": measured.settings.dtype,
                "text.fingerprint": self.measurement.profile.text.fingerprint,
                **{f"calibrate.{key}": value for key, value in asked.items()},
            }
        # Only Gromov work has an ε, and the dimension is fitted before points are drawn.
        statistic = self.rule.statistic
        idle = {"epsilon": statistic != "gromov", "points": statistic is None}
        read = (
            key for key in hashed_settings(Measure()) if self.rule.function or not idle.get(key)
        )
        names = {key: f"measure.{key}" for key in read}
        names |= {"dtype": "reference.dtype", "text_fingerprint": "text.fingerprint"}
        # From the profile itself, which may be a file that other settings than ours made.
        return {names[key]: value for key, value in measured.settings.items() if key in names}
