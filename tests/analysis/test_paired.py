import math
from dataclasses import astuple

import numpy as np
import pytest

from geoalloc.analysis.paired import Paired, holm, paired


def test_three_seeds_against_the_closed_form():
    # With two degrees of freedom, P(|T| > t) = 1 - t / sqrt(2 + t²).
    found = paired([3.0, 4.9, 3.6], [3.1, 5.1, 4.2])
    sd = math.sqrt(0.07)
    error = sd / math.sqrt(3)
    t, critical = 0.3 / error, 0.95 * math.sqrt(2 / (1 - 0.95**2))
    bounds = [-0.3 + sign * width * error for width in (1.96, critical) for sign in (-1, 1)]
    assert astuple(found) == pytest.approx((-0.3, sd, *bounds, 1 - t / math.sqrt(2 + t**2)))


def test_the_t_interval_covers_95_percent_and_the_papers_does_not():
    rng = np.random.default_rng(0)
    baselines = rng.normal(3.449, 0.022, (2000, 3))
    found = [paired(losses + rng.normal(-0.019, 0.01, 3), losses) for losses in baselines]
    covered = np.mean([each.t_low <= -0.019 <= each.t_high for each in found])
    normal = np.mean([each.normal_low <= -0.019 <= each.normal_high for each in found])
    assert covered == pytest.approx(0.95, abs=0.015)
    assert normal == pytest.approx(1.96 / math.sqrt(2 + 1.96**2), abs=0.025)  # 81%


@pytest.mark.filterwarnings("error")
def test_one_seed_or_no_spread_gives_no_interval():
    assert paired([3.5], [3.0]) == Paired(0.5)
    assert paired([3.0, 4.0], [3.0, 4.0]) == Paired(0, delta_sd=0)
    assert paired([3.1, 4.1, 9.1], [3.0, 4.0, 9.0]) == Paired(pytest.approx(0.1), delta_sd=0)
    assert paired([3 + 1e-9, 4 + 2e-9], [3.0, 4.0]).p_value == pytest.approx(0.2048, abs=1e-3)


def test_holm():
    assert holm([0.01, 0.04, 0.03, 0.005]) == pytest.approx([0.03, 0.06, 0.06, 0.02])
    assert holm([0.7, 0.6]) == [1, 1]
    assert holm([0.02, 0.02]) == [0.04, 0.04]
    assert holm([]) == []
