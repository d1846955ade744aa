import numpy as np
import pytest

from geoalloc.allocation.measurements import Calibration, Profile
from geoalloc.allocation.rules import resolve_rule
from geoalloc.allocation.settings import Allocation
from geoalloc.allocation.widths import Budget
from geoalloc.errors import UserError


def widths(cost, a, width=30, **settings):
    rule = Allocation(kind="calibrated", smoothing=0, **settings)
    fit = {"lambda": cost, "lambda_C": cost, "a": a}
    calibration = Calibration(None, [], [], "toy", "abc", "prose", fit)
    return resolve_rule(rule).widths(Budget(len(a), width, 1), calibration)


def test_calibrated_widths_minimise_the_fitted_rise_in_loss():
    first = np.arange(100, 701)
    rise = 0.3 * (first / 400) ** -0.9 + 0.1 * ((800 - first) / 400) ** -0.2
    best = first[rise.argmin()]
    assert widths([0.3, 0.1], [0.9, 0.2], 400) == [best, 800 - best]
    assert widths([8, 1], [2, 2], order="reversed", width_unit="neurons") == [20, 40]


def test_a_negative_lambda_counts_as_zero():
    assert widths([4, -9, 1], [1, 1, 1], 40) == [73, 10, 37]
    assert widths([-1, -2], [1, 0.5]) == [30, 30]


@pytest.mark.parametrize(
    ("cost", "a", "message"),
    [(1, 0, "layer 2 does not fall"), (1, -0.1, "a = -0.1"), (None, None, "Layer 2 .* no fitted")],
)
def test_a_law_that_does_not_fall_is_refused(cost, a, message):
    with pytest.raises(UserError, match=message):
        widths([1, cost], [1, a])


def test_a_cap_passes_its_excess_on_and_keeps_the_total():
    budget = Budget(4, 25, 1)
    assert budget.cap([60, 25, 10, 5], [60] * 4) == ([60, 25, 10, 5], [])
    assert budget.cap([60, 25, 10, 5], [35] * 4) == ([35, 35, 20, 10], [0, 1])
    generator = np.random.default_rng(0)
    for _ in range(200):
        asked = 1 + generator.multinomial(96, generator.dirichlet([0.5] * 4))
        limits = 1 + generator.multinomial(generator.integers(97, 160), [0.1, 0.2, 0.3, 0.4])
        given, capped = budget.cap(asked, limits)
        assert sum(given) == 100 and (given <= limits).all() and min(given) > 0
        assert all(given[layer] == limits[layer] for layer in capped)


def weighted(kind, layers, width, multiple=1, profile=None, **settings):
    rule = resolve_rule(Allocation(kind=kind, **settings))
    return rule.widths(Budget(layers, width, multiple), profile)


@pytest.mark.parametrize(
    ("tilt", "bow", "expected"),
    [
        (0.2, 0.3, [141.8, 95.3, 79.5, 94.4, 140.2, 216.8]),
        (0, -0.7, [32.0, 142.3, 209.7, 209.7, 142.3, 32.0]),
    ],
)
def test_a_shape_is_held_at_the_floor_and_rescaled(tilt, bow, expected):
    found = weighted("shape", 6, 128_000, tilt=tilt, bow=bow)
    assert np.divide(found, 1000) == pytest.approx(expected, abs=0.051)


def test_a_bow_of_two_layers_is_refused():
    with pytest.raises(UserError, match="three layers"):
        weighted("shape", 2, 128, bow=0.1)


def test_openelm_rises_and_middle_starves_the_ends():
    assert weighted("openelm", 8, 90, floor=0) == [20, 40, 60, 80, 100, 120, 140, 160]
    assert weighted("openelm", 3, 100, floor=0.5) == [50, 90, 160]
    assert weighted("middle", 12, 64) == [16, 16, *[88] * 8, 16, 16]
    assert weighted("middle", 3, 64) == [64] * 3


def test_proportional_follows_the_statistic_and_ignores_the_dimension():
    def proportional(work, layers=4, **settings):
        profile = Profile(
            model="toy", work={"mine": {"raw": work}}, dimension=[1, 9, 2, 50], residual_norm=[]
        )
        return weighted("proportional", layers, 100, 1, profile, statistic="mine", **settings)

    assert proportional([1, 2, 3, 4], smoothing=0) == [40, 80, 120, 160]
    assert proportional([1, 2, 3, 6], layers=2, smoothing=0) == [50, 150]
    assert proportional([0, 1, 1, 1], smoothing=0) == [25, 125, 125, 125]
    assert proportional([1, 2, 3, 4], smoothing=100) == proportional([0] * 4) == [100] * 4
