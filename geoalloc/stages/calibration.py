"""`profiles/NAME-FP/calibrate-FP.json`: the reference's error-width curves, measured once."""

import logging
from pathlib import Path
from typing import Any

from geoalloc.allocation.profile import read_profile
from geoalloc.config.fields import hashed_settings
from geoalloc.config.root import Config
from geoalloc.stages.profile import PROFILE, ensure_profile, profile_folder
from geoalloc.stages.reference import identify, loaded_reference, model_source
from geoalloc.stages.text import probe_documents
from geoalloc.system.errors import require
from geoalloc.system.store import fingerprint, locked, read_json, write_json

log = logging.getLogger(__name__)

RECIPE = 1
FORMAT = 1


def calibration_file(config: Config) -> Path:
    model_source(config)
    key = fingerprint({"recipe": RECIPE, "calibrate": hashed_settings(config.calibrate)})
    return profile_folder(config) / f"calibrate-{key}.json"


def find_calibration(config: Config) -> dict[str, Any] | None:
    """The stored calibration, without torch or SciPy."""
    path = calibration_file(config)
    return _finished(config, path) if path.exists() else None


def ensure_calibration(config: Config) -> dict[str, Any]:
    path = calibration_file(config)
    if not path.exists():
        ensure_profile(config)
        path = calibration_file(config)  # another process may have named the folder
        with locked(config.root_path, f"{path.stem}-{path.parent.name}"):
            if not path.exists():
                _calibrate(config, path)
    return _finished(config, path)


def read_holding(path: Path, *keys: str) -> dict[str, Any]:
    stored = read_json(path, format=FORMAT)
    for key in keys:
        require(key in stored, f"{path} lacks {key}. Restore it, or delete it.")
    return stored


def _finished(config: Config, path: Path) -> dict[str, Any]:
    stored = read_holding(path, "revision", "text", "settings", "fit", "baseline", "layers")
    return stored | {"model": identify(config).label}


def _calibrate(config: Config, path: Path) -> None:
    from tqdm import tqdm

    from geoalloc.probes.width_curves import WidthCurves
    from geoalloc.stats.power_laws import answers, fit_layers

    unfinished, texts = path.with_name(f"unfinished-{path.name}"), probe_documents(config)
    with loaded_reference(config) as (model, tokenizer):
        curves = WidthCurves(model, tokenizer, texts, config.calibrate)
        settings = hashed_settings(config.calibrate) | curves.ran
        rows, total = _kept_rows(unfinished, settings), len(curves.widths)
        measured = {"settings": settings, "baseline": curves.baseline.tolist(), "layers": rows}
        left = range(len(rows), total)
        for layer in tqdm(left, "Calibrating", total, initial=len(rows), unit="layer"):
            rows.append(curves.measure(layer))
            write_json(unfinished, measured, format=FORMAT)
    # Without the user's own statistics, which may change while this file does not.
    profile = read_profile(path.with_name(PROFILE))
    calibration = {"fit": fit_layers(measured), **measured}
    about = {"model": profile["model"], "revision": profile["revision"], "text": profile["text"]}
    found = {"answers": answers(calibration, profile)}
    write_json(path, about | found | calibration, format=FORMAT)
    unfinished.unlink()


def _kept_rows(unfinished: Path, settings: dict[str, Any]) -> list[dict[str, Any]]:
    if not unfinished.exists():
        return []
    kept = read_holding(unfinished, "settings", "layers")
    if kept["settings"] != settings:  # reference.dtype=auto differs between a GPU and a CPU
        log.info("Starting again: the unfinished calibration read other weights.")
        return []
    log.info("Resuming after %d layers.", len(kept["layers"]))
    return kept["layers"]
