"""A calibration, and a check of schedules, as tables on the terminal."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from rich.console import Console

from geoalloc.allocation.measurements import CheckedRule, Curves, Profile, Refitting, ScheduleLosses
from geoalloc.reference.diagnostics import sharing_caution, standard_error
from geoalloc.reference.power_laws import STRAIGHT, Fit, answers, fit_layers, predicted_exponents
from geoalloc.terminal import print_notes, print_table


def _shown(value: float | None, format: str = ".2f") -> str:
    return "n/a" if value is None else f"{value:{format}}"


def print_calibration(out: Console, calibration: Curves, profile: Profile) -> None:
    settings = calibration.settings
    out.print(f"{profile.model} on {profile.text}")
    print_notes(out, _sample(settings, calibration.baseline))
    out.print()
    _print_layers(out, fit_layers(calibration), profile)
    found = answers(calibration, profile)
    out.print()
    _print_questions(out, found)
    out.print("\nWhat ranks the layers as C and λC do?\n")
    ranking = found["ranking"] | {"repeat: half against half": found["repeatability"]}
    rows = ([name, _shown(rho["C"]), _shown(rho["lambda_C"])] for name, rho in ranking.items())
    print_table(out, ["predictor", "ρ with C", "ρ with λC"], rows, text="predictor")
    chance = min(1, 1.96 / max(1, found["fitted_layers"] - 1) ** 0.5)
    note = (
        f"ρ is Spearman's. One shuffle of the layers in twenty reaches about ±{chance:.2f}, and "
        "two smooth curves do so more often. The last row sets half of the sequences against the "
        "rest: where it is low, noise hides any predictor, so raise calibrate.sequences."
    )
    print_notes(out, [note])


def _sample(settings: Refitting, baseline: list[float]) -> list[str]:
    sample = (
        f"Refitted on {settings.fit_tokens:,} tokens, with {settings.dtype} weights. The "
        f"intact loss is {np.mean(baseline):.4f} on {len(baseline)} other sequences of "
        f"{settings.length} tokens."
    )
    return [sample, *sharing_caution(len(baseline), settings.scored_documents)]


def _print_layers(out: Console, fit: Fit, profile: Profile) -> None:
    def cells(key: str, format: str) -> list[str]:
        return [_shown(value, format) for value in fit[key]]

    def margins(key: str, format: str) -> list[str]:
        return [_shown(ends and np.ptp(ends) / 2, format) for ends in fit[f"{key}_interval"]]

    factors = [_shown(ends and (ends[1] / ends[0]) ** 0.5) for ends in fit["C_interval"]]
    columns = [
        ("layer", [str(layer + 1) for layer in range(len(fit["a"]))]),
        *(("C", cells("C", ".3g")), ("×÷", factors)),
        *(("a", cells("a", ".2f")), ("±", margins("a", ".2f"))),
        ("3/d", [_shown(value) for value in predicted_exponents(profile)]),
        ("R²", cells("r2", ".3f")),
        *(("λ", cells("lambda", ".1e")), ("±", margins("lambda", ".0e"))),
        ("λ R²", cells("lambda_r2", ".2f")),
        ("λC", cells("lambda_C", ".4f")),
    ]
    headings, values = zip(*columns, strict=True)
    print_table(out, headings, zip(*values, strict=True), text="")
    note = (
        "The error is C w^(-a), with w in the reference's own width, and λ is nats per unit of "
        "error. ± and ×÷ give 95% intervals over the scored sequences."
    )
    print_notes(out, [note])


def _print_questions(out: Console, found: Mapping[str, Any]) -> None:
    law, exponent = found["power_law"], found["exponent"]

    def layers(count: int) -> str:
        return f"{count} of {found['fitted_layers']}"

    rows = [
        ("Does a power law hold?", ""),
        ("  median R² on log axes", _shown(law["median_r2"], ".3f")),
        (f"  layers with R² of {STRAIGHT} or more", layers(law["straight"])),
        ("  layers where it fits better than an exponential", layers(law["beats_exponential"])),
        ("  layers with one slope at both ends, within the interval", layers(law["unbent"])),
        ("  median of a at the wide end less a at the narrow end", _shown(law["median_bend"])),
        ("Does a match 3/d?", ""),
        ("  median a", _shown(exponent["median_a"])),
        ("  median a between the two narrowest widths", _shown(exponent["median_a_narrow"])),
        ("  median a between the two widest", _shown(exponent["median_a_wide"])),
        ("  median 3/d", _shown(exponent["median_predicted"])),
        ("  layers whose interval for a holds 3/d", layers(exponent["covered"])),
        ("  ρ of a with 3/d", _shown(exponent["spearman"])),
    ]
    print_table(out, ["question", "answer"], rows, text="question")
    print_notes(out, ["Where the two ends differ, a and its match depend on calibrate.widths."])


def print_check(out: Console, check: ScheduleLosses, rules: Mapping[str, CheckedRule]) -> None:
    """The first of `rules` is the baseline."""
    losses = {
        name: np.array(check.losses[check.schedules.index(rule.widths)])
        for name, rule in rules.items()
    }
    baseline = next(iter(rules))
    total = sum(rules[baseline].widths)
    out.print(f"\nEvery FFN narrowed at once, to {total:,} neurons in all")
    print_notes(out, _sample(check.settings, check.baseline))
    out.print()
    rows = []
    for name, rule in rules.items():
        differences = losses[name] - losses[baseline]
        paired = [f"{differences.mean():+.4f}", f"{standard_error(differences):.4f}"]
        span = f"{min(rule.widths)} to {max(rule.widths)}"
        cells = ["", ""] if name == baseline else paired
        rows.append([name, f"{losses[name].mean():.4f}", *cells, span, str(len(rule.capped))])
    print_table(out, ["rule", "loss", "Δ", "±", "widths", "capped"], rows, text="rule")
    capped = [
        f"{name} is capped at the original width in these layers: {str(rule.capped)[1:-1]}."
        for name, rule in rules.items()
        if rule.capped
    ]
    legend = (
        f"Δ is against {baseline}, and ± is its standard error, paired over sequences. This "
        "measures compression of a trained model, which need not predict training from scratch."
    )
    print_notes(out, [*capped, legend])
