from dataclasses import replace

import numpy as np
import pytest

from geoalloc import allocate, schedule
from geoalloc.allocate import width_intervals
from geoalloc.allocation.measurements import Quantities
from geoalloc.allocation.rules import resolve_rule
from geoalloc.allocation.settings import Allocation
from geoalloc.allocation.widths import Budget
from tests.allocation.profiles import DIMENSION, WORK, noisy_profile, profile_of

RULE = {"kind": "measured", "statistic": "topo", "space": "hyper"}
BUDGET = Budget(12, 2176, 1)


def intervals(profile, **settings):
    return width_intervals(resolve_rule(Allocation(**RULE | settings)), BUDGET, profile)


@pytest.mark.slow
def test_intervals_cover_the_true_widths(monkeypatch):
    monkeypatch.setattr(allocate, "RESAMPLES", 700)
    truth = np.array(schedule(WORK, DIMENSION, 12, 2176, 1))
    low, high = np.array([intervals(noisy_profile(seed)) for seed in range(150)]).transpose(2, 0, 1)
    assert 0.92 < ((low <= truth) & (truth <= high)).mean() < 0.98


def test_a_clouds_work_and_dimension_are_resampled_together():
    # With two clouds, the extremes are the clouds themselves. Here more work offsets a higher
    # dimension, so one's work with the other's dimension would lie far outside.
    work, dimension = [[1, 1], [2, 1]], [[3, 3], [6, 3]]
    profile = profile_of({"topo": {"hyper": work}}, dimension)
    rule = resolve_rule(Allocation(**RULE, smoothing=0))
    found = width_intervals(rule, Budget(2, 1000, 1), profile)
    assert found.tolist() == [[1000, 1000], [1000, 1000]]
    assert schedule(work[1], dimension[0], 2, 1000, 1, smoothing=0)[0] > 1150


def test_intervals_repeat_and_follow_the_rules_order():
    profile = noisy_profile()
    assert intervals(profile, order="reversed").tolist() == intervals(profile)[::-1].tolist()


@pytest.mark.parametrize(
    "clouds",
    [Quantities(dimension=[[1]]), replace(noisy_profile(clouds=2).clouds, dimension=[[1] * 12])],
)
def test_damaged_clouds(clouds):
    with pytest.raises(ValueError, match="made-up is damaged"):
        intervals(replace(noisy_profile(), clouds=clouds))
