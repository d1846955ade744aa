import numpy as np
import pytest

from geoalloc.geometry.spaces import SPACES
from geoalloc.geometry.work import STATISTICS, cloud_work, layer_work
from tests.geometry.gpt2 import KEPT_LAYERS, kept_clouds
from tests.geometry.oracles import cloud_pair, rotated


@pytest.fixture(
    scope="module",
    params=[*(("random", seed) for seed in range(5)), *(("gpt2", n) for n in KEPT_LAYERS)],
    ids=str,
)
def case(request):
    kind, number = request.param
    z, h = kept_clouds(number) if kind == "gpt2" else cloud_pair(number, 20 + 15 * number, 12, 0.15)
    return z, h, cloud_work(z, h).values


def assert_same(values, z, h, statistics, spaces=SPACES, rel=1e-6):
    moved = cloud_work(z, h).values
    for statistic in statistics:
        for space in spaces:
            expected = pytest.approx(values[statistic][space], rel=rel)
            assert moved[statistic][space] == expected, (statistic, space)


def test_normalised_spaces_ignore_each_tokens_scale(case):
    z, h, values = case
    first, second = 10 ** np.random.default_rng(0).uniform(-30, 30, size=(2, len(z), 1))
    assert_same(values, first * z, second * h, STATISTICS, ["sphere", "hyper"])


def test_topo_and_gromov_ignore_a_rotation_of_either_cloud(case):
    z, h, values = case
    random = np.random.default_rng(1)
    assert_same(values, rotated(z, random), rotated(h, random), ["topo", "gromov"])


def test_every_statistic_ignores_the_order_of_tokens(case):
    z, h, values = case
    order = np.random.default_rng(2).permutation(len(z))
    assert_same(values, z[order], h[order], STATISTICS)


def test_topo_and_gromov_ignore_the_order_of_each_cloud(case):
    z, h, values = case
    random = np.random.default_rng(3)
    z, h = random.permutation(z), random.permutation(h)
    assert_same(values, z, h, ["topo"])
    # The identity start is lost, so another local minimum may be the best one found.
    assert_same(values, z, h, ["gromov"], rel=1e-3)


def test_the_raw_space_ignores_a_translation(case):
    z, h, values = case
    assert_same(values, z + 1e5, h + 1e5, STATISTICS, ["raw"])


@pytest.mark.parametrize("scale", [1e-250, 1e-45, 1e45, 1e250])
@pytest.mark.parametrize("statistic", ["topo", "shift"])
def test_extreme_scales(statistic, scale):
    z, h = cloud_pair(0)
    for space in SPACES:
        expected = layer_work(z, h, statistic, space) * (scale if space == "raw" else 1)
        found = layer_work(scale * z, scale * h, statistic, space)
        assert found == pytest.approx(expected, rel=1e-10, abs=0)


@pytest.mark.parametrize("scale", [1e-100, 1e100])
def test_gromov_scales_with_squared_distance_when_epsilon_does(scale):
    z, h = cloud_pair(0)
    found = layer_work(scale * z, scale * h, "gromov", "raw", epsilon=0.3 * scale**2)
    assert found / scale**2 == pytest.approx(layer_work(z, h, "gromov", "raw", epsilon=0.3))
