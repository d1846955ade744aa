import csv
from pathlib import Path

import numpy as np
import pytest
import statsmodels.api as sm

from geoalloc.allocation.widths import coordinates
from geoalloc.stats.surface import fit_surface
from tests.reporting.sweeps import shaped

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


SHAPES = [shaped(*at) for at in [(0, 0), (0.3, 0), (-0.3, 0.1), (0, 0.3), (0.1, -0.2), (0.1, 0.1)]]
TRUTH = np.array([-0.04, -0.07, 0.05])


def unbalanced(rng, seeds=5):
    """Widths, seeds and coordinates, with about a quarter of the runs lost."""
    kept = [(own, seed) for own in SHAPES for seed in range(seeds) if rng.random() > 0.25]
    widths, seeds = zip(*kept, strict=True)
    return widths, np.array(seeds), np.array([coordinates(own) for own in widths])


@pytest.mark.filterwarnings("ignore:The design matrix is rank-deficient")
@pytest.mark.parametrize("design", ["few seeds", "many seeds", "two groups of seeds"])
def test_an_unbalanced_fit_is_that_of_statsmodels(design):
    rng = np.random.default_rng(1)
    widths, seeds, x = unbalanced(rng, 12 if design == "many seeds" else 5)
    if design == "two groups of seeds":  # which share no shape
        seeds += 100 * np.array([SHAPES.index(own) > 2 for own in widths])
    losses = 3 + 0.01 * seeds + x @ TRUTH + rng.normal(0, 0.01, len(x))
    by_seed = (seeds[:, None] == np.unique(seeds)).astype(float)
    by_shape = np.array([[own == other for other in SHAPES[1:]] for own in widths], dtype=float)
    flat, theirs, free = (
        sm.OLS(losses, np.hstack([*more, by_seed])).fit() for more in ([], [x], [by_shape])
    )
    ours = fit_surface(widths, seeds, losses)
    assert (ours.df, ours.residual_sd) == pytest.approx((theirs.df_resid, theirs.scale**0.5))
    point = np.array(coordinates(shaped(0.2, 0.3)))
    for contrast in (*np.eye(3), point):
        test = theirs.t_test(np.r_[contrast, np.zeros(by_seed.shape[1])])
        expected = np.r_[test.effect, test.sd.ravel(), test.conf_int()[0], test.pvalue]
        assert list(vars(ours.predict(contrast)).values()) == pytest.approx(expected)
    for test, larger, smaller in (
        (ours.shape_matters, theirs, flat),
        (ours.lack_of_fit, free, theirs),
    ):
        assert (test.statistic, test.p_value, test.df) == pytest.approx(
            larger.compare_f_test(smaller)
        )
        assert test.residual_df == larger.df_resid


@pytest.mark.slow
def test_intervals_cover_and_tests_err_at_their_stated_rates():
    """2,000 unbalanced studies, so each rate has a standard error of 0.005."""
    rng, points = np.random.default_rng(0), [*np.eye(3), coordinates(shaped(0.2, 0.3))]
    outcomes = []
    while len(outcomes) < 2000:
        widths, seeds, x = unbalanced(rng, 4)
        noise = rng.normal(3, 0.05, 4)[seeds] + rng.normal(0, 0.013, len(x))
        fit = fit_surface(widths, seeds, noise + x @ TRUTH)
        if fit.lack_of_fit and not fit.undetermined:
            covered = [(e := fit.predict(at)).t_low < TRUTH @ at < e.t_high for at in points]
            flat = fit_surface(widths, seeds, noise)
            outcomes.append([*covered, fit.rejected, flat.shape_matters.p_value < 0.05])
    rates = np.mean(outcomes, axis=0)
    print(rates)
    assert rates == pytest.approx([0.95] * 4 + [0.05] * 2, abs=0.015)
