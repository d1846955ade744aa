"""`diagnose-FP.json`: how the reference's loss rises as its FFNs lose rank."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from geoalloc.allocation.measurements import Profile
from geoalloc.reference.diagnostics import Diagnosis, JointRises, LayerRises, RemovalSettings, Rises
from geoalloc.reference.probing import Probing
from geoalloc.reference.profile import MeasuredProfile
from geoalloc.reference.settings import Diagnose
from geoalloc.settings import hashed_settings
from geoalloc.store import read_own, write_own

RECIPE = 1


class Diagnosing(Probing[Rises]):
    def __init__(self, profile: MeasuredProfile, settings: Diagnose) -> None:
        self.settings = settings
        identity = {"recipe": RECIPE, "diagnose": hashed_settings(settings)}
        super().__init__(profile, "diagnose", identity)

    def find(self) -> Rises | None:
        return self.stored(Rises)

    def build(self) -> None:
        from geoalloc.probes.narrowing import require_unpadded
        from geoalloc.probes.sensitivity import RankRemoval
        from geoalloc.probes.sequences import token_sequences

        asked = self.settings
        with self.materials() as (model, tokenizer, texts):
            count, length, seed = asked.sequences, asked.length, asked.seed
            ids = token_sequences(model, tokenizer, texts, count=count, length=length, seed=seed)
            removal = RankRemoval(model, ids)
            require_unpadded(model, removal.ranks)
            dtype = str(model.dtype).removeprefix("torch.")
            ran = RemovalSettings(**vars(asked), dtype=dtype, documents=len(texts))
            ran.length = ids.shape[1]
            measured: Rises = self.resumed(Rises(ran, removal.baseline.tolist(), [], []))
            self._measure(removal, measured)
        # Without the user's own statistics, which may change while this file does not.
        summary = Diagnosis(measured, self.profile.plain()).summary()
        write_own(self.path, {**self.profile.about, **summary, **vars(measured)})
        self.unfinished.unlink()

    def _measure(self, removal: Any, measured: Rises) -> None:
        from tqdm import tqdm

        from geoalloc.probes.sensitivity import layer_sets

        settings, layers, fractions = self.settings, len(removal.ranks), self.settings.fractions
        sets = layer_sets(layers, settings.sets, settings.set_size, settings.seed)
        total = layers * len(fractions) + len(sets)
        done = len(measured.layers) * len(fractions) + len(measured.sets)
        with tqdm(total=total, initial=done, desc="Perturbing", unit="pass") as bar:

            def rises(members: list[int], fraction: float) -> list[float]:
                values = removal.rises(members, fraction).tolist()
                bar.update()
                return values

            for layer in range(len(measured.layers), layers):
                removed = [removal.removed(layer, fraction) for fraction in fractions]
                own = [rises([layer], fraction) for fraction in fractions]
                measured.layers.append(LayerRises(removal.ranks[layer], removed, own))
                write_own(self.unfinished, vars(measured))
            for members in sets[len(measured.sets) :]:
                joint = rises(members, fractions[settings.fitted - 1])
                measured.sets.append(JointRises([layer + 1 for layer in members], joint))
                write_own(self.unfinished, vars(measured))


def stored_diagnoses(profiles: Mapping[Path, Profile]) -> list[Diagnosis]:
    """Every finished diagnosis in the folders of `stored_profiles`."""
    return [
        Diagnosis(read_own(path, Rises), profile)
        for folder, profile in profiles.items()
        for path in sorted(folder.glob("diagnose-*.json"))
    ]
