"""Show a reference's calibration, and check schedules on it: `profiles/NAME-FP/check-FP.json`."""

import logging
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from geoalloc.allocation.profile import Profile
from geoalloc.allocation.rules import (
    calibrated_widths,
    capped_widths,
    fixed_widths,
    measured_widths,
)
from geoalloc.allocation.widths import Budget
from geoalloc.config.allocation import Allocation
from geoalloc.config.root import Config
from geoalloc.reporting.labels import numbered
from geoalloc.reporting.tables.terminal import console
from geoalloc.stages.calibration import FORMAT, calibration_file, ensure_calibration, read_holding
from geoalloc.stages.profile import ensure_profile
from geoalloc.stages.reference import loaded_reference
from geoalloc.stages.text import probe_documents
from geoalloc.stages.widths import warn_of_ignored, warn_of_negative
from geoalloc.system.errors import UserError, require
from geoalloc.system.store import fingerprint, locked, write_json

log = logging.getLogger(__name__)

RECIPE = 1


def show_calibration(config: Config, listed: Sequence[Allocation]) -> None:
    """`listed` holds the rules that `calibrate.rules` names."""
    from geoalloc.reporting.figures.calibration_figure import calibration_panels
    from geoalloc.reporting.figures.drawing import save_figure
    from geoalloc.reporting.tables.calibration_tables import print_calibration, print_check

    warn_of_ignored(config.allocation)
    calibration, profile = ensure_calibration(config), ensure_profile(config)
    path, out = calibration_file(config), console()
    print_calibration(out, calibration, profile)
    figure = save_figure(calibration_panels(calibration, profile), path.with_suffix(""))
    out.print(f"\nCalibration: {path}\nFigure: {figure}", soft_wrap=True)
    rules = rules_to_check(config, listed, calibration, profile)
    if len(rules) > 1:
        path = ensure_check(config, rules)
        print_check(out, read_holding(path, "settings", "schedules", "baseline", "losses"), rules)
        out.print(f"\nCheck: {path}", soft_wrap=True)


def rules_to_check(
    config: Config, listed: Sequence[Allocation], calibration: Mapping[str, Any], profile: Profile
) -> dict[str, dict[str, list[int]]]:
    """The `widths` and `capped` layers of uniform, the listed rules and the config's own."""
    originals = [row["width"] for row in calibration["layers"]]
    layers, share = len(originals), config.calibrate.budget
    width = int(round(share * sum(originals) / layers, 9))
    require(width, f"calibrate.budget={share:g} leaves less than one neuron a layer. Raise it.")
    budget = Budget(layers, width, multiple=1)
    rules: list[Allocation] = []
    for rule in (Allocation(), *listed, config.allocation):
        if (rule.name, rule.settings()) not in [(each.name, each.settings()) for each in rules]:
            rules.append(rule)
    checked = {}
    for name, rule in zip(numbered([rule.name for rule in rules]), rules, strict=True):
        if rule.kind == "calibrated":
            try:
                asked = calibrated_widths(rule, budget, calibration)
            except UserError as refusal:  # a finding, which need not cost the other rules
                log.warning("Warning: %s is left out of the check. %s", name, refusal)
                continue
            warn_of_negative(calibration)
        elif rule.needs_profile:
            asked = measured_widths(rule, budget, profile)
        else:
            asked = fixed_widths(rule, budget)
        widths, capped = capped_widths(asked, originals, budget)
        checked[name] = {"widths": widths, "capped": [layer + 1 for layer in capped]}
    return checked


def ensure_check(config: Config, rules: Mapping[str, Mapping[str, list[int]]]) -> Path:
    """The file of these rules' losses. Widths name it, so a rule's name and order do not count."""
    settings = config.calibrate
    schedules = [list(each) for each in sorted({tuple(rule["widths"]) for rule in rules.values()})]
    read = {
        key: getattr(settings, key)
        for key in ("check_sequences", "length", "tokens_per_neuron", "seed")
    }
    key = fingerprint({"recipe": RECIPE, "schedules": schedules, **read})
    path = calibration_file(config).with_name(f"check-{key}.json")
    if path.exists():
        return path

    from geoalloc.probes.width_curves import schedule_losses

    with locked(config.root_path, f"{path.stem}-{path.parent.name}"):
        if not path.exists():
            texts = probe_documents(config)
            with loaded_reference(config) as (model, tokenizer):
                check = schedule_losses(model, tokenizer, texts, settings, schedules)
            check["settings"] = read | check["settings"]
            write_json(path, {"rules": rules, "schedules": schedules, **check}, format=FORMAT)
    return path
