import itertools
import math

import numpy as np
import ot
import pytest

from geoalloc.geometry import gromov, transport
from geoalloc.geometry.gromov import annealed_matching, gromov_wasserstein
from geoalloc.geometry.spaces import SPACES
from geoalloc.geometry.transport import entropic_transport
from geoalloc.geometry.work import layer_work
from tests.geometry.gpt2 import KEPT_LAYERS, kept_clouds
from tests.geometry.oracles import cloud_pair, distance_matrix, equation_9


def matrices(clouds, space="raw"):
    return [distance_matrix(cloud, space) for cloud in clouds]


def checked(a, b, epsilon):
    """Solve, and require a feasible coupling that scores the value and beats both bounds."""
    found, n = gromov_wasserstein(a, b, epsilon, annealed_matching(a, b)), len(a)
    assert found.coupling.min() >= 0
    for axis in (0, 1):
        np.testing.assert_allclose(found.coupling.sum(axis=axis), 1 / n, rtol=1e-13)
    expected = equation_9(a, b, found.coupling, epsilon)
    assert found.value == pytest.approx(expected, rel=1e-8, abs=1e-15 * epsilon)
    identity_bound = np.mean((a - b) ** 2) + epsilon * math.log(n)
    product_bound = np.mean(a**2) + np.mean(b**2) - 2 * a.mean() * b.mean()
    assert found.value <= min(identity_bound, product_bound * (1 + 1e-12))
    assert found.floor_share == pytest.approx(epsilon * math.log(n) / identity_bound)
    return found


@pytest.mark.parametrize("space", SPACES)
@pytest.mark.parametrize("layer", KEPT_LAYERS)
def test_the_value_is_equation_9_at_a_feasible_coupling_on_gpt2(layer, space):
    assert checked(*matrices(kept_clouds(layer)[:, :72], space), 1e-4).converged


@pytest.mark.parametrize("seed", range(60))
def test_the_value_is_equation_9_at_any_scale_and_epsilon(seed):
    random = np.random.default_rng(seed)
    points = random.choice([2, 3, 8, 24])
    z, h = cloud_pair(seed, points, random.choice([1, 3, 16]), random.choice([0, 1e-6, 0.1, 3]))
    rows = random.integers(points, size=points) if seed % 2 else np.arange(points)
    scale = random.choice([1e-8, 1, 300, 1e6, 1e100])
    a, b = (scale * matrix for matrix in matrices([z[rows], h[rows]]))
    assert checked(a, b, float(random.choice([1e-12, 1e-4, 1e-2, 0.3, 1e3]))).converged


@pytest.mark.filterwarnings("error")  # POT only warns when it fails, and is then no oracle
@pytest.mark.parametrize("epsilon", [1.2, 3, 20])
def test_agrees_with_pot_at_large_epsilon(epsilon):
    a, b = matrices(cloud_pair(2, points=20))
    theirs = ot.gromov.entropic_gromov_wasserstein(a, b, epsilon=epsilon, tol=1e-12)
    found = checked(a, b, epsilon)
    assert found.value == pytest.approx(equation_9(a, b, theirs, epsilon), rel=1e-6)
    assert np.abs(found.coupling - theirs).sum() < 0.01


@pytest.mark.parametrize("seed", range(5))
def test_distances_in_the_hundreds_reach_the_best_of_all_matchings(seed):
    z, h = cloud_pair(seed, points=7, noise=0.2)
    a, b = matrices([100 * z, 100 * h[::-1]])
    orders = itertools.permutations(range(7))
    lowest = min(np.mean((a - b[np.ix_(order, order)]) ** 2) for order in orders)
    assert checked(a, b, 1e-4).value == pytest.approx(lowest + 1e-4 * math.log(7), rel=1e-9)


@pytest.mark.parametrize("scale", [1, 300, 1e7])
def test_duplicates_share_their_mass(scale):
    z = scale * np.repeat(cloud_pair(0, points=8)[0], 3, axis=0)
    assert layer_work(z, z, "gromov", "raw") == pytest.approx(1e-4 * math.log(8), rel=1e-6)


@pytest.mark.parametrize("space", SPACES)
def test_a_shuffle_scores_the_floor(space):
    z = kept_clouds(7)[0]
    shuffled = np.random.default_rng(0).permutation(z)
    assert layer_work(z, shuffled, "gromov", space) == pytest.approx(1e-4 * math.log(96), rel=1e-3)


def test_a_shuffled_polygon_scores_the_floor_though_its_mean_distances_tie():
    turns = np.exp(2j * np.pi * np.arange(40) / 40)
    z = np.column_stack([turns.real, turns.imag])
    shuffled = np.random.default_rng(0).permutation(z)
    assert layer_work(z, shuffled, "gromov", "raw") == pytest.approx(1e-4 * math.log(40), rel=1e-3)


@pytest.mark.parametrize(
    ("module", "limit", "value"), [(gromov, "MAX_STEPS", 1), (transport, "_NEWTON_STEPS", 0)]
)
def test_a_descent_cut_short_says_so_and_stays_feasible(monkeypatch, module, limit, value):
    a, b = matrices(kept_clouds(11)[:, :48], "sphere")
    whole = checked(a, b, 1e-3)
    monkeypatch.setattr(module, limit, value)
    short = checked(a, b, 1e-3)
    assert whole.converged
    assert not short.converged


@pytest.mark.parametrize("epsilon", [1, 0.03])
def test_a_transport_step_agrees_with_pot(epsilon):
    cost = np.random.default_rng(0).random((20, 20))
    found = entropic_transport(cost, epsilon, np.zeros(20), 1e-12)
    expected = ot.sinkhorn(np.ones(20), np.ones(20), cost, epsilon, stopThr=1e-13, numItermax=10**5)
    np.testing.assert_allclose(found.plan, expected, atol=1e-9)


def test_a_transport_step_becomes_an_assignment_where_sinkhorn_stalls():
    cost = 1e4 * np.random.default_rng(0).random((60, 60))
    found = entropic_transport(cost, 1e-4, np.zeros(60), 1e-12)
    assert found.error <= 1e-12
    np.testing.assert_allclose(found.plan, ot.emd(np.ones(60), np.ones(60), cost), atol=1e-9)
