import math

import numpy as np
import pytest
from scipy import stats

from geoalloc.allocation.rules import resolve_rule
from geoalloc.allocation.settings import Allocation
from geoalloc.allocation.widths import Budget, coordinates
from geoalloc.errors import UserError
from geoalloc.searching.design import Design, confirm

STUDY = Design(Budget(6, 128, 4), floor=0.25, radius=0.4, shapes=6)


def losses(shapes, slopes, seeds, rng, sd=0.013):
    """By shape and seed, with an effect of the seed that is larger than any shape's."""
    means = np.array([coordinates(shape.widths) for shape in shapes]) @ slopes
    noise = sd * rng.standard_normal((len(shapes), seeds))
    return (3.5 + means[:, None] + 0.1 * rng.standard_normal(seeds) + noise).tolist()


def share_confirmed(slopes, searches, seed=0):
    rng, confirmed = np.random.default_rng(seed), 0
    for _ in range(searches):
        shape = STUDY.choose(losses(STUDY.explored, slopes, 4, rng)).shape
        if not shape.is_uniform:
            confirmed += confirm(*losses([shape, STUDY.explored[0]], slopes, 6, rng)).confirmed
    return confirmed / searches


@pytest.mark.slow
def test_a_flat_surface_confirms_a_gain_at_the_stated_rate():
    low, high = stats.binom.interval(0.999, 3000, 0.025)
    assert low <= 3000 * share_confirmed((0, 0, 0), 3000) <= high


@pytest.mark.slow
def test_a_surface_like_the_study_s_is_mostly_confirmed():
    assert 0.85 < share_confirmed((-0.039, -0.072, 0), 300) < 0.97


def test_it_explores_uniform_and_a_circle_that_the_floor_pulls_in():
    asked = [(shape.asked_tilt, shape.asked_bow) for shape in STUDY.explored]
    upper = [(0.4, 0), (0.2, 0.3464), (-0.2, 0.3464)]
    assert asked == [(0, 0), *upper, *((-tilt, -bow) for tilt, bow in upper)]
    radii = [math.hypot(shape.tilt, shape.bow) for shape in STUDY.explored]
    assert radii[:4] == pytest.approx([0, 0.4, 0.4, 0.4], abs=0.01)
    floored = Design(STUDY.budget, 0.75, 0.4, 6).explored[1:]
    assert all(math.hypot(shape.tilt, shape.bow) < 0.35 for shape in floored)


@pytest.mark.parametrize(
    ("slopes", "best", "on_rim"),
    [((-0.03, -0.04, 0), (0.24, 0.32), True), ((0.04, -0.02, 0.2), (-0.1, 0.05), False)],
)
def test_the_choice_is_the_optimum_and_its_asked_coordinates_give_its_widths(slopes, best, on_rim):
    pick = STUDY.choose(losses(STUDY.explored, slopes, 4, np.random.default_rng(0), sd=1e-6))
    shape = pick.shape
    assert pick.surface and (shape.tilt, shape.bow) == pytest.approx(best, abs=0.04)
    assert STUDY.on_rim(shape) == on_rim
    rule = Allocation(kind="shape", tilt=shape.asked_tilt, bow=shape.asked_bow)
    assert resolve_rule(rule).widths(STUDY.budget, None) == shape.widths


def test_uniform_is_chosen_where_any_departure_costs():
    table = losses(STUDY.explored, (0, 0, 0.5), 4, np.random.default_rng(0), sd=1e-6)
    assert STUDY.choose(table).shape.is_uniform
    assert STUDY.choose([[3.0, 3.1]] * 7).shape.is_uniform


def test_without_a_fit_it_takes_the_best_shape_observed_that_never_diverged():
    table = np.array(losses(STUDY.explored, (0, 0, 0), 4, np.random.default_rng(0), sd=0.001))
    table[[2, 5]] -= [[0.1], [0.05]]
    pick = STUDY.choose(table.tolist())
    assert (pick.shape, pick.surface) == (STUDY.explored[2], None) and "rejects" in pick.fault
    table = table.tolist()
    table[2][1] = table[0][3] = None
    pick = STUDY.choose(table)
    assert (pick.shape, pick.deltas[2]) == (STUDY.explored[5], None) and "diverged" in pick.fault
    with pytest.raises(UserError, match="Uniform diverged on every seed"):
        STUDY.choose([[None] * 4, *table[1:]])


def test_only_an_interval_below_zero_without_a_divergence_confirms():
    uniform, better = [3.0, 3.2, 3.1, 3.3], [2.9, 3.09, 3.01, 3.2]
    verdict = confirm(better, uniform)
    assert verdict.confirmed
    expected = stats.ttest_rel(better, uniform).confidence_interval()
    assert (verdict.t_low, verdict.t_high) == pytest.approx(expected)
    assert not confirm(uniform, better).confirmed
    assert not confirm([2.9, 3.25, 3.0, 3.3], uniform).confirmed
    assert not confirm([loss - 0.1 for loss in uniform], uniform).confirmed
    for rows in ([[*better, None], [*uniform, 3.0]], [[*better, 2.9], [*uniform, None]]):
        assert (confirm(*rows).confirmed, confirm(*rows).diverged) == (False, 1)


@pytest.mark.parametrize(
    ("budget", "message"), [(Budget(2, 128, 4), "three layers"), (Budget(4, 64, 64), "to uniform")]
)
def test_a_size_with_no_room_for_shapes_is_refused(budget, message):
    with pytest.raises(UserError, match=message):
        Design(budget, 0.25, 0.4, 6)
