"""`profiles/NAME-FP/diagnose-FP.json`: the reference's diagnostics, measured once."""

import logging
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from geoalloc.allocation.profile import read_profile
from geoalloc.config.diagnose import Diagnose
from geoalloc.config.fields import hashed_settings
from geoalloc.config.root import Config
from geoalloc.reporting.tables.terminal import console
from geoalloc.stages import statistics
from geoalloc.stages.profile import PROFILE, ensure_profile, profile_folder
from geoalloc.stages.reference import loaded_reference, model_source
from geoalloc.stages.text import probe_documents
from geoalloc.stats.diagnostics import Diagnosis
from geoalloc.system.errors import require
from geoalloc.system.store import fingerprint, locked, read_json, write_json

log = logging.getLogger(__name__)

RECIPE = 1
FORMAT = 1


def diagnosis_file(config: Config) -> Path:
    """The folder's own fingerprint stands for the model and the text."""
    key = fingerprint({"recipe": RECIPE, "diagnose": hashed_settings(config.diagnose)})
    return profile_folder(config) / f"diagnose-{key}.json"


def ensure_diagnosis(config: Config) -> Diagnosis:
    model_source(config)
    profile, path = ensure_profile(config), diagnosis_file(config)
    if not path.exists():
        with locked(config.root_path, f"{path.stem}-{path.parent.name}"):
            if not path.exists():
                _measure(config, path)
    return Diagnosis(_read(path), profile)


def stored_diagnoses(root: Path) -> list[Diagnosis]:
    """Every finished diagnosis under `root`, with all the statistics measured beside it."""
    return [
        Diagnosis(
            _read(path),
            statistics.merged(read_profile(profile), statistics.stored_files(profile.parent)),
        )
        for profile in sorted(root.glob(f"profiles/*/{PROFILE}"))
        for path in sorted(profile.parent.glob("diagnose-*.json"))
    ]


def show_diagnosis(config: Config) -> None:
    from geoalloc.reporting.figures.diagnostics_figure import diagnostics_panels
    from geoalloc.reporting.figures.drawing import save_figure
    from geoalloc.reporting.tables.diagnostics_tables import print_diagnosis

    diagnosis, path, out = ensure_diagnosis(config), diagnosis_file(config), console()
    print_diagnosis(out, diagnosis)
    figure = save_figure(diagnostics_panels([diagnosis]), path.with_suffix(""))
    out.print(f"\nDiagnosis: {path}\nFigure: {figure}", soft_wrap=True)


def report_diagnoses(root: Path, folder: Path) -> list[Path]:
    """Print and write the association table and Figure 1 for all of `root`. Return the files."""
    if not (diagnoses := stored_diagnoses(root)):
        return []
    from geoalloc.reporting.figures.diagnostics_figure import diagnostics_panels
    from geoalloc.reporting.figures.drawing import save_figure
    from geoalloc.reporting.tables.diagnostics_tables import print_association, write_association

    print_association(console(), diagnoses)
    write_association(table := folder / "diagnostics.csv", diagnoses)
    return [table, save_figure(diagnostics_panels(diagnoses), folder / "diagnostics")]


def _read(path: Path) -> dict[str, Any]:
    measured = read_json(path, format=FORMAT)
    lacking = {"settings", "baseline", "layers", "sets"} - measured.keys()
    require(not lacking, f"{path} lacks {', '.join(sorted(lacking))}. Restore it, or delete it.")
    return measured


def _measure(config: Config, path: Path) -> None:
    from geoalloc.probes.narrowing import require_unpadded
    from geoalloc.probes.sensitivity import RankRemoval
    from geoalloc.probes.sequences import token_sequences

    settings, unfinished = config.diagnose, path.with_name(f"unfinished-{path.name}")
    texts = probe_documents(config)
    with loaded_reference(config) as (model, tokenizer):
        count, length, seed = settings.sequences, settings.length, settings.seed
        ids = token_sequences(model, tokenizer, texts, count=count, length=length, seed=seed)
        removal = RankRemoval(model, ids)
        require_unpadded(model, removal.ranks)
        dtype = str(model.dtype).removeprefix("torch.")
        ran = {"length": ids.shape[1], "dtype": dtype, "documents": len(texts)}
        measured = {
            "settings": hashed_settings(settings) | ran,
            "baseline": removal.baseline.tolist(),
            "layers": [],
            "sets": [],
        }
        measured = _resumed(measured, unfinished)
        for part, row in _missing_rows(removal, settings, measured):
            measured[part].append(row)
            write_json(unfinished, measured, format=FORMAT)
    # Without the user's own statistics, which may change while this file does not.
    profile = read_profile(path.with_name(PROFILE))
    about = {"model": profile["model"], "revision": profile["revision"], "text": profile["text"]}
    write_json(path, about | Diagnosis(measured, profile).summary() | measured, format=FORMAT)
    unfinished.unlink()


def _resumed(fresh: dict[str, Any], unfinished: Path) -> dict[str, Any]:
    if not unfinished.exists():
        return fresh
    kept = _read(unfinished)
    # reference.dtype=auto gives other weights on a GPU than on a CPU.
    if kept["settings"] != fresh["settings"]:
        log.info(
            "Starting again: the unfinished diagnosis had %s weights.", kept["settings"]["dtype"]
        )
        return fresh
    log.info("Resuming after %d layers and %d sets.", len(kept["layers"]), len(kept["sets"]))
    return kept


def _missing_rows(
    removal: Any, settings: Diagnose, measured: dict[str, Any]
) -> Iterator[tuple[str, dict[str, Any]]]:
    from tqdm import tqdm

    from geoalloc.probes.sensitivity import layer_sets

    layers, fractions = len(removal.ranks), settings.fractions
    sets = layer_sets(layers, settings.sets, settings.set_size, settings.seed)
    layers_done, sets_done = len(measured["layers"]), len(measured["sets"])
    total, done = layers * len(fractions) + len(sets), layers_done * len(fractions) + sets_done
    with tqdm(total=total, initial=done, desc="Perturbing", unit="pass") as bar:

        def rises(members: list[int], fraction: float) -> list[float]:
            values = removal.rises(members, fraction).tolist()
            bar.update()
            return values

        for layer in range(layers_done, layers):
            row = {
                "rank": removal.ranks[layer],
                "removed": [removal.removed(layer, fraction) for fraction in fractions],
                "rises": [rises([layer], fraction) for fraction in fractions],
            }
            yield "layers", row
        for members in sets[sets_done:]:
            joint = rises(members, fractions[settings.fitted - 1])
            yield "sets", {"layers": [layer + 1 for layer in members], "rises": joint}
