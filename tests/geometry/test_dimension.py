import numpy as np
import pytest
from skdim.id import TwoNN

from geoalloc import twonn
from geoalloc.errors import UserError
from tests.geometry.gpt2 import kept_clouds
from tests.geometry.oracles import cloud_pair, rotated

CLOUD = cloud_pair(0, points=80, coordinates=7)[0]
GRID = np.indices((6, 6)).reshape(2, -1).T


@pytest.mark.parametrize(
    "cloud",
    [*(cloud_pair(n, n, d)[0] for n, d in [(10, 2), (80, 7), (511, 40)]), kept_clouds(7)[0]],
    ids=lambda cloud: str(cloud.shape),
)
def test_agrees_with_scikit_dimension(cloud):
    assert twonn(cloud) == pytest.approx(TwoNN().fit(cloud).dimension_, rel=1e-9)


@pytest.mark.parametrize("dimension", [1, 2, 4])
def test_finds_the_dimension_of_a_flat_in_a_larger_space(dimension):
    random = np.random.default_rng(dimension)
    flat = np.pad(random.normal(size=(1000, dimension)), [(0, 0), (0, 30)])
    assert twonn(rotated(flat, random)) == pytest.approx(dimension, rel=0.12)


@pytest.mark.parametrize("scale", [1e-200, 1, 1e200])
@pytest.mark.parametrize("gap", [0, 1e-7])
def test_near_duplicates_count_once_at_any_scale(gap, scale):
    cloud = np.vstack([CLOUD, CLOUD[:8] * (1 + gap)])
    assert twonn(scale * cloud) == pytest.approx(twonn(CLOUD), rel=1e-6)


def test_points_just_outside_the_merging_radius_are_kept():
    assert twonn(np.vstack([CLOUD, CLOUD[:8] * (1 + 2e-6)])) < 0.5


def test_order_and_rotation_do_not_matter_with_a_chain_of_near_duplicates():
    random = np.random.default_rng(0)
    cloud = np.vstack([CLOUD, *(CLOUD[:8] * (1 + step * 8e-7) for step in (1, 2, 3))])
    assert twonn(rotated(random.permutation(cloud), random)) == pytest.approx(
        twonn(CLOUD), rel=1e-9
    )


@pytest.mark.parametrize(
    ("cloud", "message"),
    [
        (CLOUD[:2], "too few points"),
        (np.zeros((20, 3)), "too few distinct points"),
        (np.tile(CLOUD[:2], (10, 1)), "too few distinct points"),
        (GRID, "too regular"),
        (rotated(GRID, np.random.default_rng(0)).astype(np.float32), "too regular"),
        (np.eye(12), "too regular"),
        (np.where(CLOUD > 2, np.nan, CLOUD), "NaN"),
        (CLOUD[0], "shape"),
    ],
)
def test_a_cloud_that_cannot_be_fitted_is_refused(cloud, message):
    with pytest.raises(UserError, match=message):
        twonn(cloud)
