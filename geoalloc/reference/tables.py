"""A profile, a diagnosis and a calibration as tables on the terminal, and diagnostics.csv."""

import math
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from rich.console import Console

from geoalloc.allocation.measurements import (
    CheckedRule,
    Curves,
    Profile,
    Quantities,
    Refitting,
    ScheduleLosses,
)
from geoalloc.reference.calibration import (
    STRAIGHT,
    Fit,
    answers,
    fit_layers,
    predicted_exponents,
    work_name,
)
from geoalloc.reference.diagnosis import (
    Diagnosis,
    association,
    one_per_model,
    scale,
    standard_error,
)
from geoalloc.reporting.labels import differences, profile_labels
from geoalloc.reporting.sheets import write_sheet
from geoalloc.terminal import print_notes, print_table

FORMAT = 1  # of diagnostics.csv
UNRELIABLE = 0.8  # below this, noise in λ shrinks Pearson's r by more than a tenth
UNREPEATABLE = UNRELIABLE / (2 - UNRELIABLE)  # the same for half the sequences, by Spearman-Brown

_CORRELATIONS = ("lambda_pearson", "lambda_spearman", "norm_pearson", "norm_spearman")
_HEADINGS = ("work", "r with λ", "ρ with λ", "r with norm", "ρ with norm")
_LEGEND = "r is Pearson's and ρ Spearman's, over layers; norm is the residual norm."
_COLUMNS = (
    *("scope", "model", "statistic", "space", *_CORRELATIONS, "in_pool", "layers", "tokens"),
    *("lambda_reliability", "lambda_repeatability", "lambda_negative"),
    *("additivity_r2", "additivity_r2_identity", "format"),
)


def number(value: float | None, format: str = ".2f") -> str:
    return "n/a" if value is None else f"{value:{format}}"


def _sharing_caution(sequences: int, documents: int) -> list[str]:
    """A note, if the sequences cannot be the independent samples that their errors assume."""
    shared = f"{documents} documents" if documents > 1 else "one document"
    note = f"The {sequences} sequences share {shared}, so the uncertainty is understated."
    return [note] if sequences > documents else []


# A profile


def print_profile(out: Console, profile: Profile) -> None:
    out.print(_profile_headline(profile), end="\n\n")
    for columns in _profile_tables(profile):
        layers = map(str, range(1, len(profile.dimension) + 1))
        print_table(out, ["layer", *columns], zip(layers, *columns.values(), strict=True), text="")
        out.print()
    print_notes(out, _profile_notes(profile))
    out.print()


def _profile_headline(profile: Profile) -> str:
    line = profile.model + (f" on {profile.text}" if profile.text else "")
    settings = profile.settings
    if {"cloud_sizes", "length", "dtype"} <= settings.keys():
        sizes = settings["cloud_sizes"]
        points = f"{min(sizes)} to {max(sizes)}" if min(sizes) < max(sizes) else sizes[0]
        line += (
            f"\nClouds: {len(sizes)} × {points} tokens, from sequences of {settings['length']}, "
            f"in {settings['dtype']}"
        )
    return line


def _profile_tables(profile: Profile) -> Iterator[dict[str, list[str]]]:
    """One table for each statistic, and one for the rest."""
    errors = profile.standard_error or Quantities()

    def work(name: str, space: str) -> list[str]:
        return _means_with_errors(profile.work[name][space], errors.work.get(name, {}).get(space))

    for name, spaces in profile.work.items():
        yield {work_name(name, space): work(name, space) for space in spaces}
    yield {
        "dimension": _means_with_errors(profile.dimension, errors.dimension),
        "residual norm": _means_with_errors(profile.residual_norm, errors.residual_norm),
    }


def _means_with_errors(means: list[float], errors: list[float] | None) -> list[str]:
    """A column with one number of decimals, at which its least value keeps three digits."""
    least = min((mean for mean in means if mean > 0), default=1.0)
    decimals = min(9, max(0, 2 - math.floor(math.log10(least))))
    if not errors:
        return [f"{mean:.{decimals}f}" for mean in means]
    width = len(f"{max(errors):.{decimals}f}")
    return [
        f"{mean:.{decimals}f} ± {error:{width}.{decimals}f}"
        for mean, error in zip(means, errors, strict=True)
    ]


def _block_notes(profile: Profile) -> Iterator[str]:
    if blocks := profile.settings.get("blocks"):
        yield f"The layers are the model's blocks with an FFN: {', '.join(map(str, blocks))}."


def _profile_notes(profile: Profile) -> Iterator[str]:
    yield from _block_notes(profile)
    if profile.standard_error:
        yield "± is one standard error over clouds."
    else:
        yield "There are no standard errors: they need two clouds or more (measure.sequences)."
    if gromov := profile.gromov:
        shares = ", ".join(
            f"{space} {np.median(share):.0%}" for space, share in gromov["floor_share"].items()
        )
        settled = np.mean(list(gromov["converged"].values()))
        yield f"Gromov's floor, ε log N, as a median share of its identity bound: {shares}."
        yield f"Its solver converged in {settled:.1%} of the cases."


# A diagnosis


def diagnosis_labels(diagnoses: Sequence[Diagnosis]) -> list[str]:
    """Each model's name, and whatever tells its profiles and their diagnoses apart."""
    profiles = [each.profile for each in diagnoses]
    distinct = [each for index, each in enumerate(profiles) if each not in profiles[:index]]
    labels = profile_labels(distinct)
    names = [labels[distinct.index(profile)] for profile in profiles]
    details = differences(names, [vars(each.settings) for each in diagnoses])
    return [
        f"{name} [{detail}]" if detail else name
        for name, detail in zip(names, details, strict=True)
    ]


def print_diagnosis(out: Console, diagnosis: Diagnosis) -> None:
    settings, profile = diagnosis.settings, diagnosis.profile
    out.print(f"{profile.model} on {profile.text}")
    out.print(
        f"Loss {np.mean(diagnosis.measured.baseline):.4f} on {settings.sequences} × "
        f"{settings.length} tokens; {settings.dtype} weights, float32 arithmetic\n"
    )
    _print_sensitivity(out, diagnosis)
    out.print(f"\n{_additivity_line(diagnosis)}\n")
    _print_correlations(out, [diagnosis])
    print_notes(out, [_LEGEND, *_block_notes(profile), *_noise_notes(diagnosis)])


def print_association(out: Console, diagnoses: Sequence[Diagnosis]) -> None:
    """Print each model's correlations, and then the pooled ones."""
    for label, diagnosis in zip(diagnosis_labels(diagnoses), diagnoses, strict=True):
        out.print(f"\nDiagnostics of {label}\n{_additivity_line(diagnosis)}\n")
        _print_correlations(out, [diagnosis])
        print_notes(out, _noise_notes(diagnosis))
    if len(pool := one_per_model(diagnoses)) > 1:
        out.print(f"\nPooled over {len(pool)} models, each standardised on its own\n")
        _print_correlations(out, pool)
    print_notes(out, [_LEGEND])


def write_association(path: Path, diagnoses: Sequence[Diagnosis]) -> None:
    """Write diagnostics.csv: a row for each diagnosis and kind of work, then the pooled rows."""
    write_sheet(path, _COLUMNS, _sheet_rows(diagnoses))


def _sheet_rows(diagnoses: Sequence[Diagnosis]) -> Iterator[dict[str, Any]]:
    pool = one_per_model(diagnoses)
    for label, each in zip(diagnosis_labels(diagnoses), diagnoses, strict=True):
        about = {
            "scope": "model",
            "model": label,
            "in_pool": any(each is member for member in pool),
            "layers": len(each.rises),
            "tokens": each.tokens,
            "lambda_reliability": each.sensitivity["reliability"],
            "lambda_repeatability": each.sensitivity["repeatability"],
            "lambda_negative": each.sensitivity["negative"],
            "additivity_r2": each.additivity["r2"],
            "additivity_r2_identity": each.additivity["r2_identity"],
            "format": FORMAT,
        }
        yield from (about | row for row in _correlation_rows([each]))
    yield from ({"scope": "pooled", "format": FORMAT} | row for row in _correlation_rows(pool))


def _correlation_rows(diagnoses: Sequence[Diagnosis]) -> Iterator[dict[str, Any]]:
    """A row for each kind of work, over the layers of these models."""
    with_norm = scale(diagnoses)
    for statistic, spaces in association(diagnoses).items():
        for space, with_lambda in spaces.items():
            row: dict[str, Any] = {"statistic": statistic, "space": space}
            row |= {f"lambda_{kind}": value for kind, value in with_lambda.items()}
            yield row | {
                f"norm_{kind}": value for kind, value in with_norm[statistic][space].items()
            }


def _print_correlations(out: Console, diagnoses: Sequence[Diagnosis]) -> None:
    rows = (
        [
            work_name(row["statistic"], row["space"]),
            *(number(row[column]) for column in _CORRELATIONS),
        ]
        for row in _correlation_rows(diagnoses)
    )
    print_table(out, _HEADINGS, rows, text="work")


def _print_sensitivity(out: Console, diagnosis: Diagnosis) -> None:
    fit, fractions = diagnosis.sensitivity, diagnosis.settings.fractions
    shown = sorted({0, diagnosis.settings.fitted - 1, len(fractions) - 1})
    rows = (
        [
            str(layer + 1),
            f"{fit['lambda'][layer]:.4f}",
            f"{fit['standard_error'][layer]:.4f}",
            number(fit["r2"][layer]),
            *(f"{rise:.5f}" for rise in rises[shown]),
        ]
        for layer, rises in enumerate(diagnosis.rises.mean(axis=2))
    )
    headings = ["layer", "λ", "±", "fit R²", *(f"rise at {fractions[i]:g}" for i in shown)]
    print_table(out, headings, rows, text="")
    limit = fractions[diagnosis.settings.fitted - 1]
    note = f"λ is nats per share of rank removed, up to {limit:g}; ± is its standard error."
    print_notes(out, [note])


def _additivity_line(diagnosis: Diagnosis) -> str:
    fit = diagnosis.additivity
    return (
        f"Additivity over {len(fit['joint'])} sets: R² {number(fit['r2'])} with slope "
        f"{number(fit['slope'])}; R² about the identity {number(fit['r2_identity'])}"
    )


def _noise_notes(diagnosis: Diagnosis) -> Iterator[str]:
    fit, settings = diagnosis.sensitivity, diagnosis.settings
    reliability, repeatability = fit["reliability"], fit["repeatability"]
    yield (
        f"λ has reliability {number(reliability)}, which bears on r. Half against half, the "
        f"sequences rank the layers alike at ρ = {number(repeatability)}."
    )
    if reliability is not None and reliability < UNRELIABLE:
        yield (
            f"Sampling noise makes {1 - reliability:.0%} of λ's variance over layers, which pulls "
            "each r with λ towards 0. Raise diagnose.sequences."
        )
    if repeatability is not None and repeatability < UNREPEATABLE:
        yield (
            "The halves disagree on the ranking, so noise pulls each ρ with λ towards 0. Raise "
            "diagnose.sequences."
        )
    count = f"λ is negative in {fit['negative']} of {len(fit['lambda'])} layers."
    meaning = (
        " That points to the first-order part of the rise, which is additive by construction, so "
        "additivity is flattered too."
    )
    yield count + meaning if fit["negative"] else count
    yield from _sharing_caution(settings.sequences, settings.documents)


# A calibration


def print_calibration(out: Console, calibration: Curves, profile: Profile) -> None:
    settings = calibration.settings
    out.print(f"{profile.model} on {profile.text}")
    print_notes(out, [*_sample_notes(settings, calibration.baseline), *_block_notes(profile)])
    out.print()
    _print_fits(out, fit_layers(calibration), profile)
    found = answers(calibration, profile)
    out.print()
    _print_questions(out, found)
    out.print("\nWhat ranks the layers as C and λC do?\n")
    ranking = found["ranking"] | {"repeat: half against half": found["repeatability"]}
    rows = ([name, number(rho["C"]), number(rho["lambda_C"])] for name, rho in ranking.items())
    print_table(out, ["predictor", "ρ with C", "ρ with λC"], rows, text="predictor")
    chance = min(1, 1.96 / max(1, found["fitted_layers"] - 1) ** 0.5)
    note = (
        f"ρ is Spearman's. One shuffle of the layers in twenty reaches about ±{chance:.2f}, and "
        "two smooth curves do so more often. The last row sets half of the sequences against the "
        "rest: where it is low, noise hides any predictor, so raise calibrate.sequences."
    )
    print_notes(out, [note])


def _sample_notes(settings: Refitting, baseline: list[float]) -> list[str]:
    sample = (
        f"Refitted on {settings.fit_tokens:,} tokens, with {settings.dtype} weights. The "
        f"intact loss is {np.mean(baseline):.4f} on {len(baseline)} other sequences of "
        f"{settings.length} tokens."
    )
    return [sample, *_sharing_caution(len(baseline), settings.scored_documents)]


def _print_fits(out: Console, fit: Fit, profile: Profile) -> None:
    def cells(key: str, format: str) -> list[str]:
        return [number(value, format) for value in fit[key]]

    def margins(key: str, format: str) -> list[str]:
        return [number(ends and np.ptp(ends) / 2, format) for ends in fit[f"{key}_interval"]]

    factors = [number(ends and (ends[1] / ends[0]) ** 0.5) for ends in fit["C_interval"]]
    columns = [
        ("layer", [str(layer + 1) for layer in range(len(fit["a"]))]),
        *(("C", cells("C", ".3g")), ("×÷", factors)),
        *(("a", cells("a", ".2f")), ("±", margins("a", ".2f"))),
        ("3/d", [number(value) for value in predicted_exponents(profile)]),
        ("R²", cells("r2", ".3f")),
        *(("λ", cells("lambda", ".1e")), ("±", margins("lambda", ".0e"))),
        ("λ R²", cells("lambda_r2", ".2f")),
        ("λC", cells("lambda_C", ".4f")),
    ]
    headings, values = zip(*columns, strict=True)
    print_table(out, headings, zip(*values, strict=True), text="")
    note = (
        "The error is C w^(-a), with w in the reference's mean width, and λ is nats per unit of "
        "error. ± and ×÷ give 95% intervals over the scored sequences."
    )
    print_notes(out, [note])


def _print_questions(out: Console, found: Mapping[str, Any]) -> None:
    law, exponent = found["power_law"], found["exponent"]

    def layers(count: int) -> str:
        return f"{count} of {found['fitted_layers']}"

    rows = [
        ("Does a power law hold?", ""),
        ("  median R² on log axes", number(law["median_r2"], ".3f")),
        (f"  layers with R² of {STRAIGHT} or more", layers(law["straight"])),
        ("  layers where it fits better than an exponential", layers(law["beats_exponential"])),
        ("  layers with one slope at both ends, within the interval", layers(law["unbent"])),
        ("  median of a at the wide end less a at the narrow end", number(law["median_bend"])),
        ("Does a match 3/d?", ""),
        ("  median a", number(exponent["median_a"])),
        ("  median a between the two narrowest widths", number(exponent["median_a_narrow"])),
        ("  median a between the two widest", number(exponent["median_a_wide"])),
        ("  median 3/d", number(exponent["median_predicted"])),
        ("  layers whose interval for a holds 3/d", layers(exponent["covered"])),
        ("  ρ of a with 3/d", number(exponent["spearman"])),
    ]
    print_table(out, ["question", "answer"], rows, text="question")
    print_notes(out, ["Where the two ends differ, a and its match depend on calibrate.widths."])


def print_check(out: Console, check: ScheduleLosses, rules: Mapping[str, CheckedRule]) -> None:
    """Print each rule's loss, and its paired difference from that of the first rule."""
    losses = {
        name: np.array(check.losses[check.schedules.index(rule.widths)])
        for name, rule in rules.items()
    }
    baseline = next(iter(rules))
    total = sum(rules[baseline].widths)
    out.print(f"\nEvery FFN narrowed at once, to {total:,} neurons in all")
    print_notes(out, _sample_notes(check.settings, check.baseline))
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
