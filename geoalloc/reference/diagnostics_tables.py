"""The diagnostics as tables on the terminal, and as diagnostics.csv."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from rich.console import Console

from geoalloc.geometry.work import STATISTICS
from geoalloc.reference.diagnostics import Diagnosis, correlations, one_per_model, sharing_caution
from geoalloc.reporting.labels import differences, profile_labels
from geoalloc.reporting.tables.sheets import write_sheet
from geoalloc.terminal import print_notes, print_table

FORMAT = 1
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


def number(value: float | None) -> str:
    return "n/a" if value is None else f"{value:.2f}"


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
    out.print(f"\n{_additivity(diagnosis)}\n")
    _print_correlations(out, [diagnosis])
    print_notes(out, [_LEGEND, *_noise_notes(diagnosis)])


def print_association(out: Console, diagnoses: Sequence[Diagnosis]) -> None:
    """Each model's correlations, then the pooled ones."""
    for label, diagnosis in zip(diagnosis_labels(diagnoses), diagnoses, strict=True):
        out.print(f"\nDiagnostics of {label}\n{_additivity(diagnosis)}\n")
        _print_correlations(out, [diagnosis])
        print_notes(out, _noise_notes(diagnosis))
    if len(pool := one_per_model(diagnoses)) > 1:
        out.print(f"\nPooled over {len(pool)} models, each standardised on its own\n")
        _print_correlations(out, pool)
    print_notes(out, [_LEGEND])


def write_association(path: Path, diagnoses: Sequence[Diagnosis]) -> None:
    write_sheet(path, _COLUMNS, _records(diagnoses))


def _records(diagnoses: Sequence[Diagnosis]) -> Iterator[dict[str, Any]]:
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
        yield from (about | row for row in _rows([each]))
    yield from ({"scope": "pooled", "format": FORMAT} | row for row in _rows(pool))


def _rows(diagnoses: Sequence[Diagnosis]) -> Iterator[dict[str, Any]]:
    association, scale = correlations(diagnoses, "association"), correlations(diagnoses, "scale")
    for statistic, spaces in association.items():
        for space, with_lambda in spaces.items():
            row: dict[str, Any] = {"statistic": statistic, "space": space}
            row |= {f"lambda_{kind}": value for kind, value in with_lambda.items()}
            yield row | {f"norm_{kind}": value for kind, value in scale[statistic][space].items()}


def _print_correlations(out: Console, diagnoses: Sequence[Diagnosis]) -> None:
    rows = (
        [
            row["statistic"] + (f"_{row['space']}" if row["statistic"] in STATISTICS else ""),
            *(number(row[column]) for column in _CORRELATIONS),
        ]
        for row in _rows(diagnoses)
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


def _additivity(diagnosis: Diagnosis) -> str:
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
    yield from sharing_caution(settings.sequences, settings.documents)
