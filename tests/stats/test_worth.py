import math

import numpy as np
import pytest
import statsmodels.api as sm

from geoalloc.stats.worth import loss_slopes, trend, worth

COMPUTE, UNIFORM = [1, 4, 16], [3.900, 3.560, 3.280]
DELTAS = [[-0.020, -0.026, -0.017, -0.023], [-0.018, -0.013, -0.016], [-0.010, -0.014]]


def test_the_worked_ladder():
    slopes = loss_slopes(COMPUTE, UNIFORM)
    assert slopes == pytest.approx([-0.2453, -0.2236, -0.2020], abs=5e-5)
    worths = [worth(*rung).value for rung in zip(DELTAS, slopes, strict=True)]
    assert worths == pytest.approx([0.0916, 0.0726, 0.0612], abs=5e-5)
    line = trend(COMPUTE, DELTAS, slopes)
    assert line.slope == pytest.approx((-0.0105, -0.0200, -0.0009), abs=5e-5)
    assert line.forecast(256) == pytest.approx((0.0291, -0.0152, 0.0753), abs=5e-5)


def test_the_intervals_are_those_of_statsmodels_in_any_unit_of_compute():
    compute = [3 * 10**21 * each for each in COMPUTE]  # more than a 64-bit integer holds
    slopes = loss_slopes(compute, UNIFORM)
    line = trend(compute, DELTAS, slopes)
    fitted = sm.OLS(line.g, sm.add_constant(line.log_compute)).fit()
    assert line.slope[1:] == pytest.approx(fitted.conf_int()[1])
    expected = fitted.get_prediction([1, math.log(1e24)]).conf_int()[0]
    assert line.forecast(1e24)[1:] == pytest.approx(np.expm1(expected))
    mean = sm.OLS(DELTAS[0] / slopes[0], np.ones(4)).fit()
    assert worth(DELTAS[0], slopes[0])[1:] == pytest.approx(np.expm1(mean.conf_int()[0]))


def test_there_is_no_worth_where_more_compute_does_not_help():
    slopes = loss_slopes(COMPUTE, [3.9, 3.5, 3.6])
    assert np.isnan(slopes).tolist() == [False, False, True]
    assert np.isnan(worth(DELTAS[2], slopes[2])).all()
    assert len(trend(COMPUTE, DELTAS, slopes).g) == 7


def test_too_few_pairs_give_no_interval_and_no_trend():
    for deltas in ([-0.02], [-0.02, -0.02]):
        assert worth(deltas, -0.2) == pytest.approx(
            (math.expm1(0.1), math.nan, math.nan), nan_ok=True
        )
    assert trend([1, 4], [[-0.02], [-0.01]], [-0.2, -0.2]) is None
    assert trend([1, 4], [DELTAS[0], []], [-0.2, -0.2]) is None
