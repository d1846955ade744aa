import csv
from pathlib import Path

import pytest

from geoalloc.allocation.shape import coordinates
from geoalloc.stats.surface import fit_surface

STUDY = Path(__file__).parents[2] / "docs" / "study_runs.csv"


@pytest.fixture(scope="module")
def study():
    with STUDY.open() as file:
        rows = list(csv.DictReader(file))
    widths = [[int(width) for width in row["widths"].split()] for row in rows]
    named = {row["allocation"]: own for row, own in zip(rows, widths, strict=True)}
    seeds, losses = [int(r["seed"]) for r in rows], [float(r["val_loss"]) for r in rows]
    return named, (widths, seeds, losses)


def test_the_study_gives_the_worked_values(study):
    named, runs = study
    fit = fit_surface(*runs)
    assert (fit.runs, fit.df, round(fit.residual_sd, 5), fit.usable) == (48, 39, 0.01285, True)
    topo = coordinates(named["topo_hyper"])
    assert topo == pytest.approx((-0.2074, 0.0960, 0.0540), abs=5e-5)
    rules = [fit.predict(topo), fit.predict(coordinates(named["topo_hyper_reversed"]))]
    assert [(round(e.value, 4), round(e.se, 4)) for e in [*fit.terms.values(), *rules]] == [
        (-0.0483, 0.0155),
        (-0.0573, 0.0249),
        (-0.0385, 0.0518),
        (0.0024, 0.0029),
        (-0.0176, 0.0043),
    ]
    matters, lack = fit.shape_matters, fit.lack_of_fit
    assert (matters.df, matters.residual_df, round(matters.statistic, 2)) == (3, 39, 11.69)
    assert matters.p_value == pytest.approx(1.3e-5, abs=5e-7)
    assert (lack.df, lack.residual_df, round(lack.statistic, 3)) == (4, 35, 0.745)
    assert round(lack.p_value, 2) == 0.57
    assert round(fit.predict(coordinates([152, 92, 68, 84, 140, 232])).value, 3) == -0.039


def test_a_run_given_twice_counts_once(study):
    _, runs = study
    assert fit_surface(*(column * 2 for column in runs)).terms == fit_surface(*runs).terms


def test_one_rule_determines_its_own_delta_and_no_term():
    even, rule = [8, 8, 8, 8], [12, 8, 6, 6]
    fit = fit_surface([even, rule] * 3, [0, 0, 1, 1, 2, 2], [3, 3.1, 4, 4.2, 5, 5.3])
    assert (fit.undetermined, fit.usable) == (["tilt", "bow", "unevenness"], False)
    assert fit.predict(coordinates(rule)).value == pytest.approx(0.2)
    assert fit.lack_of_fit is None


def test_one_run_determines_nothing():
    fit = fit_surface([[8, 8, 8]], [0], [3.0])
    assert (fit.df, fit.residual_sd, fit.shape_matters, fit.usable) == (0, None, None, False)
