import numpy as np
import pytest
from scipy import spatial, stats

from geoalloc.geometry.work import block_influence, effective_rank


def test_block_influence_is_the_mean_cosine_distance_across_the_block():
    before, z, h = np.random.default_rng(0).normal(1, 1, (3, 20, 8))
    expected = np.mean([spatial.distance.cosine(*pair) for pair in zip(before, h, strict=True)])
    assert block_influence(z, h, before) == pytest.approx(expected)
    assert 0 <= block_influence(z, 3 * before, before) < 1e-25


def test_effective_rank_counts_directions_of_equal_variance():
    assert effective_rank(
        None, None, 5 + np.vstack([np.eye(3, 9), -np.eye(3, 9)])
    ) == pytest.approx(3)
    assert effective_rank(None, None, np.ones((4, 9))) == 0
    wide = np.random.default_rng(0).normal(2, np.arange(1, 41), (12, 40))
    spectrum = np.linalg.eigvalsh(np.cov(wide.T)).clip(0)
    assert effective_rank(None, None, wide) == pytest.approx(np.exp(stats.entropy(spectrum)))
