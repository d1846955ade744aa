import math

import numpy as np
import pytest
from scipy.spatial.distance import cdist

from geoalloc.geometry.spaces import SPACES, pairwise_distances
from geoalloc.geometry.work import layer_work
from tests.geometry.oracles import cloud_pair, distances

AXES = np.eye(2)


@pytest.mark.parametrize(
    ("space", "opposite", "orthogonal"),
    [
        ("raw", 2, math.sqrt(2)),
        ("sphere", math.pi, math.pi / 2),
        ("hyper", 10.58660965, 9.89351297),
    ],
)
def test_worked_distances(space, opposite, orthogonal):
    assert layer_work(AXES, -AXES, "shift", space) == pytest.approx(opposite, abs=1e-8)
    assert layer_work(AXES, AXES[::-1], "shift", space) == pytest.approx(orthogonal, abs=1e-8)


@pytest.mark.parametrize("space", SPACES)
def test_shift_is_the_mean_distance_of_each_token_to_itself(space):
    z, h = cloud_pair(0)
    expected = distances(z, h, space).diagonal().mean()
    assert layer_work(z, h, "shift", space) == pytest.approx(expected, rel=1e-10)
    assert layer_work(z, z, "shift", space) == 0


@pytest.mark.parametrize(("space", "slope"), [("sphere", 1), ("hyper", 1.98 / (1 - 0.99**2))])
def test_tiny_angles_keep_their_digits(space, slope):
    moved = AXES + 1e-12 * AXES[::-1]
    assert layer_work(AXES, moved, "shift", space) == pytest.approx(slope * 1e-12, rel=1e-9, abs=0)


@pytest.mark.parametrize("offset", [0, 1e9])
def test_distances_are_exact_for_duplicates_and_near_points(offset):
    random = np.random.default_rng(0)
    base = offset + 100 * random.normal(size=(10, 700))
    cloud = np.vstack(
        [base + gap * random.normal(size=base.shape) for gap in (0, 0, 1e-9, 1e-3, 3)]
    )
    found = pairwise_distances(cloud)
    np.testing.assert_allclose(found, cdist(cloud, cloud), rtol=1e-11)
    assert (found == found.T).all()


def test_distances_span_the_whole_range_of_float64():
    line = np.array([0, 1e-250, 3e-250, 1, 1e250])
    found = pairwise_distances(line[:, None] * [0.6, 0.8])
    np.testing.assert_allclose(found, np.abs(line[:, None] - line), rtol=1e-12)
