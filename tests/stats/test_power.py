import numpy as np
import pytest
from scipy import stats

from geoalloc.stats.paired import seeds_needed
from geoalloc.stats.power import detectable_effect, paired_spread, power


@pytest.mark.parametrize(("seeds", "alpha"), [(2, 0.05), (2, 0.004), (5, 0.0125), (40, 0.05)])
def test_the_detectable_effect_is_found_in_four_simulated_sweeps_of_five(seeds, alpha):
    effect = detectable_effect(0.015, seeds, alpha)
    differences = np.random.default_rng(0).normal(effect, 0.015, (20_000, seeds))
    found = stats.ttest_1samp(differences, 0, axis=1).pvalue < alpha
    assert found.mean() == pytest.approx(0.8, abs=0.01)
    assert seeds_needed(1.001 * effect, 0.015, alpha) == seeds


def test_power_runs_from_half_the_level_to_one():
    assert power(0, 1, 6) == pytest.approx(0.025)
    assert power(0.019, 1e-6, 6) == pytest.approx(1)


def test_the_spread_is_pooled_within_protocols_over_shared_seeds():
    first = [{0: 3.1, 1: 4.3, 7: 9.0}, {0: 3.0, 1: 4.0, 2: 5.0, 3: 6.0}]
    second = [{0: 1.0, 1: 2.0, 2: 3.0}, {0: 1.0, 1: 2.1, 2: 3.2}, {9: 1.0}]
    spread = paired_spread([first, second])
    assert (spread.sd, spread.df, spread.paired) == (pytest.approx((0.04 / 3) ** 0.5), 3, True)
    alone = paired_spread([[{0: 3.0, 1: 3.1, 2: 3.2}]])
    assert (alone.sd, alone.df, alone.paired) == (pytest.approx(0.1 * 2**0.5), 2, False)
    assert paired_spread([[{0: 3.0}, {0: 3.1}]]) is None
