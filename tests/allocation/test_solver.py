import numpy as np
import pytest
from scipy.optimize import minimize

from geoalloc import optimal_widths
from geoalloc.allocation.solver import solve


def problem(seed):
    rng = np.random.default_rng(seed)
    layers = rng.integers(2, 25)
    c = rng.lognormal(0, 1.5, layers) * (rng.random(layers) > 0.15)
    c[rng.integers(layers)] = 1
    return c, rng.uniform(0.1, 2, layers), float(layers), rng.uniform(0.05, 0.95)


def assert_optimal(c, a, budget, floor):
    """The KKT conditions, which suffice because the problem is convex."""
    widths = optimal_widths(c, a, budget, floor)
    assert widths.sum() == pytest.approx(budget, rel=1e-11)
    assert (widths >= floor).all()
    assert (widths[c == 0] == floor).all()
    live = c > 0
    log_gain = np.log(a[live]) + np.log(c[live]) - (a[live] + 1) * np.log(widths[live])
    free = widths[live] > floor
    assert np.ptp(log_gain[free]) < 1e-9
    assert (log_gain[~free] <= log_gain[free].max() + 1e-9).all()


def test_worked_value():
    assert optimal_widths([4, 1, 0], 1, 7, 1) == pytest.approx([4, 2, 1], rel=1e-12)


@pytest.mark.parametrize("seed", range(12))
def test_agrees_with_scipys_constrained_optimiser(seed):
    c, a, budget, floor = problem(seed)
    oracle = minimize(
        lambda w: (c * w**-a).sum(),
        np.ones_like(c),
        jac=lambda w: -a * c * w ** (-a - 1),
        method="SLSQP",
        bounds=[(floor, None)] * c.size,
        constraints={"type": "eq", "fun": lambda w: w.sum() - budget},
        options={"ftol": 1e-12, "maxiter": 1000},
    )
    assert optimal_widths(c, a, budget, floor) == pytest.approx(oracle.x, rel=1e-4)


@pytest.mark.slow
def test_random_problems_meet_the_kkt_conditions():
    for seed in range(300):
        assert_optimal(*problem(seed))


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("cost", [1e-300, 1, 1e300])
@pytest.mark.parametrize("unit", [1e-100, 1, 1e100])
@pytest.mark.parametrize("power", [1e-6, 1, 50])
def test_extreme_scales(cost, unit, power):
    c, a, budget, floor = problem(0)
    assert_optimal(c * cost, a * power, budget * unit, floor * unit)


def test_costs_may_span_the_whole_range_of_floats():
    assert_optimal(np.array([1e-300, 1, 1e300]), np.array([1, 0.01, 30]), 10, 0.5)


def test_one_exponent_without_a_floor_is_a_power_law():
    c = np.array([5, 0, 1, 0.2])
    assert optimal_widths(c, 0.5, 10, 0) == pytest.approx(10 * c ** (2 / 3) / (c ** (2 / 3)).sum())


def test_degenerate_problems():
    assert optimal_widths([0, 0, 0], [1, 2, 3], 9, 1).tolist() == [3, 3, 3]
    assert optimal_widths([9, 1, 0], 1, 0.3, 0.1) == pytest.approx([0.1] * 3)
    assert optimal_widths([2], 1, 5, 1) == pytest.approx([5])


def test_a_batch_is_solved_row_by_row():
    c, a = np.array([[4.0, 1, 0], [0, 0, 0], [1, 1e9, 3]]), np.array([0.5, 1, 2])
    rows = [optimal_widths(row, a, 7, 1) for row in c]
    np.testing.assert_allclose(solve(c, a, 7, 1), rows, rtol=1e-12)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (([1, 1, 1], 1, 2, 1), "below 3 layers at the floor"),
        (([1, -1], 1, 4, 1), "c must"),
        (([1, np.nan], 1, 4, 1), "c must"),
        (([], 1, 4, 1), "c must"),
        (([[1, 2]], 1, 4, 1), "c must"),
        (("many", 1, 4, 1), "c must"),
        (([1, 1], 0, 4, 1), "a must"),
        (([1, 1], [1, 1, 1], 4, 1), "a must be one number or 2"),
        (([1, 1], 1, np.inf, 1), "budget must"),
        (([1, 1], 1, 0, 0), "budget must"),
        (([1, 1], 1, 4, -1), "floor must"),
        (([1, 1], 1, 4, None), "floor must"),
    ],
)
def test_bad_input(arguments, message):
    with pytest.raises(ValueError, match=message):
        optimal_widths(*arguments)
