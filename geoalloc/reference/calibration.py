"""`calibrate-FP.json`, a reference's error-width curves, and `check-FP.json`, schedules' losses."""

from dataclasses import replace

from geoalloc.allocation.measurements import Calibration, CheckedRule, Curves, ScheduleLosses
from geoalloc.reference.probing import Probing
from geoalloc.reference.profile import MeasuredProfile
from geoalloc.reference.settings import Calibrate
from geoalloc.settings import hashed_settings
from geoalloc.store import write_own

RECIPE = 1
CHECK_RECIPE = 1


class Calibrating(Probing[Calibration]):
    def __init__(self, profile: MeasuredProfile, settings: Calibrate) -> None:
        self.settings = settings
        identity = {"recipe": RECIPE, "calibrate": hashed_settings(settings)}
        super().__init__(profile, "calibrate", identity)

    def find(self) -> Calibration | None:
        found = self.stored(Calibration)
        return found and replace(found, model=self.profile.reference.label)

    def build(self) -> None:
        from tqdm import tqdm

        from geoalloc.probes.narrowing import WidthCurves
        from geoalloc.reference.power_laws import answers, fit_layers

        with self.materials() as materials:
            probe = WidthCurves(*materials, self.settings)
            curves: Curves = self.resumed(Curves(probe.ran, probe.baseline.tolist(), []))
            done, total = len(curves.layers), len(probe.widths)
            for layer in tqdm(range(done, total), "Calibrating", total, initial=done, unit="layer"):
                curves.layers.append(probe.measure(layer))
                write_own(self.unfinished, vars(curves))
        # Without the user's own statistics, which may change while this file does not.
        found = {"answers": answers(curves, self.profile.plain()), "fit": fit_layers(curves)}
        write_own(self.path, {**self.profile.about, **found, **vars(curves)})
        self.unfinished.unlink()


class ScheduleCheck(Probing[ScheduleLosses]):
    """Widths name it, so the names and order of the rules do not count."""

    def __init__(self, curves: Calibrating, rules: dict[str, CheckedRule]) -> None:
        self.settings, self.rules = curves.settings, rules
        self._schedules = [*map(list, sorted({tuple(rule.widths) for rule in rules.values()}))]
        keys = ("check_sequences", "length", "tokens_per_neuron", "seed")
        self._read = {key: getattr(self.settings, key) for key in keys}
        identity = {"recipe": CHECK_RECIPE, "schedules": self._schedules, **self._read}
        super().__init__(curves.profile, "check", identity)

    def find(self) -> ScheduleLosses | None:
        return self.stored(ScheduleLosses)

    def build(self) -> None:
        from geoalloc.probes.narrowing import schedule_losses

        with self.materials() as materials:
            check = schedule_losses(*materials, self.settings, self._schedules)
        settings = self._read | vars(check.settings)
        write_own(self.path, {"rules": self.rules, **vars(check), "settings": settings})
