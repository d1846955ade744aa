import math
from dataclasses import astuple

import numpy as np
import pytest
from scipy import stats
from statsmodels.stats.multitest import multipletests
from statsmodels.stats.power import TTestPower

from geoalloc.stats.paired import Paired, holm, paired, seeds_needed


def test_three_seeds_against_the_closed_form():
    # With two degrees of freedom, P(|T| > t) = 1 - t / sqrt(2 + t²).
    found = paired([3.0, 4.9, 3.6], [3.1, 5.1, 4.2])
    sd = math.sqrt(0.07)
    error = sd / math.sqrt(3)
    t, critical = 0.3 / error, 0.95 * math.sqrt(2 / (1 - 0.95**2))
    bounds = [-0.3 + sign * width * error for width in (1.96, critical) for sign in (-1, 1)]
    p_values = 1 - t / math.sqrt(2 + t**2), 2 / 8
    assert astuple(found) == pytest.approx((-0.3, sd, *bounds, *p_values))


@pytest.mark.slow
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


@pytest.mark.slow
def test_holm():
    assert holm([0.01, 0.04, 0.03, 0.005]) == pytest.approx([0.03, 0.06, 0.06, 0.02])
    assert holm([0.7, 0.6]) == [1, 1]
    assert holm([0.02, 0.02]) == [0.04, 0.04]
    assert holm([]) == []
    many = np.random.default_rng(0).uniform(0, 0.2, 11)
    assert holm(many) == pytest.approx(multipletests(many, method="holm")[1])


@pytest.mark.parametrize("n", [2, 3, 6, 11])
def test_sign_flips_are_scipys_exact_ones_ties_included(n):
    rng = np.random.default_rng(n)
    for _ in range(5):
        # Whole hundredths tie exactly for SciPy, and only up to rounding as losses.
        hundredths = np.append(rng.integers(-3, 5, n - 1), 5)
        baseline = rng.normal(3.4, 0.1, n)
        exact = stats.permutation_test((hundredths,), np.sum, permutation_type="samples").pvalue
        assert paired(baseline + hundredths / 100, baseline).p_sign_flip == pytest.approx(exact)


def test_sign_flips_at_their_extremes():
    def p(differences):
        return paired(np.add(differences, 3.0), [3.0] * len(differences)).p_sign_flip

    assert [p(np.arange(1, n + 1)) for n in (5, 6, 32)] == [2 / 32, 2 / 64, 2 / 2**32]
    assert p([0.1, -0.1, 0.2, -0.2]) == 1
    signs = [1] * 26 + [-1] * 14  # sampled, where the exact answer is the binomial's
    assert p(signs) == pytest.approx(stats.binomtest(26, 40).pvalue, abs=0.015)


@pytest.mark.parametrize("alpha", [0.05, 0.05 / 11])
@pytest.mark.parametrize("sd", [0.01, 0.022, 0.04, 0.5])
def test_seeds_needed_is_the_least_with_80_percent_power_in_statsmodels(sd, alpha):
    n = seeds_needed(0.019, sd, alpha)
    assert TTestPower().power(0.019 / sd, n - 1, alpha) < 0.8
    assert TTestPower().power(0.019 / sd, n, alpha) >= 0.8


def test_seeds_needed_at_its_extremes():
    assert [seeds_needed(0.019, sd) for sd in (1e-12, 1e-6, 1e-3)] == [2, 2, 2]
    assert seeds_needed(1e-6, 10) == pytest.approx(7.8489e14, rel=1e-4)
