import subprocess
import sys

import numpy as np
import pytest
from scipy import spatial, stats

from geoalloc import layer_work
from geoalloc.errors import UserError
from geoalloc.geometry.spaces import SPACES
from geoalloc.geometry.work import STATISTICS, block_influence, cloud_work, effective_rank
from tests.geometry.oracles import cloud_pair

Z, H = cloud_pair(0)
Z.flags.writeable = H.flags.writeable = False  # so any write to an input fails a test


def with_row(value):
    cloud = H.copy()
    cloud[3] = value
    return cloud


def test_cloud_work_is_layer_work_nine_times():
    work = cloud_work(Z, H, epsilon=0.01)
    assert work.values == {
        name: {space: layer_work(Z, H, name, space, epsilon=0.01) for space in SPACES}
        for name in STATISTICS
    }
    assert {type(value) for row in work.values.values() for value in row.values()} == {float}
    assert all(work.converged[space] is True for space in SPACES)
    assert cloud_work(Z, Z).floor_share == dict.fromkeys(SPACES, 1.0)


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.longdouble, np.int16])
def test_any_real_dtype_is_read_as_float64(dtype):
    z, h = (np.asfortranarray(1000 * cloud).astype(dtype) for cloud in (Z, H))
    assert cloud_work(z, h) == cloud_work(z.astype(float).tolist(), h.astype(float).tolist())


def test_tensors_are_read_in_bfloat16_and_from_a_graph():
    import torch

    z, h = (torch.tensor(cloud, requires_grad=True).bfloat16() for cloud in (Z, H))
    assert cloud_work(z, h) == cloud_work(z.tolist(), h.tolist())


@pytest.mark.parametrize("statistic", STATISTICS)
@pytest.mark.parametrize(
    ("z", "h", "message"),
    [
        (Z, with_row(np.nan), "h holds NaN or infinity, first in row 3"),
        (with_row(-np.inf), H, "z holds NaN or infinity"),
        (Z, with_row(0), "h has a zero vector in row 3"),
        (Z, with_row(1e308), "scale it down"),
        (Z, H[1:], "same tokens"),
        (Z, H[:, 1:], "same tokens"),
        (Z[0], H[0], r"shape \(5,\)"),
        (Z[None], H[None], r"shape \(1, 30, 5\)"),
        (Z[:, :0], H[:, :0], r"shape \(30, 0\)"),
        (Z[:1], H[:1], "too few points"),
        (Z[:0], H[:0], "too few points"),
        (Z + 1j, H, "real numbers"),
        ([[1, 2], [3]], H, "real numbers"),
        (Z.astype(str), H, "real numbers"),
        (None, H, "real numbers"),
    ],
)
def test_bad_clouds_are_refused(z, h, message, statistic):
    with pytest.raises(UserError, match=message):
        layer_work(z, h, statistic, "sphere")


def test_the_raw_space_takes_zero_vectors_and_a_collapsed_cloud():
    zeros = np.zeros_like(Z)
    assert [layer_work(zeros, zeros, name, "raw") for name in STATISTICS] == [0, 0, 0]


@pytest.mark.parametrize("epsilon", [0, -1, np.nan, np.inf, 1e308, None, "1e-4"])
def test_bad_epsilon_is_refused(epsilon):
    with pytest.raises(UserError, match="epsilon"):
        layer_work(Z, H, "gromov", "raw", epsilon=epsilon)


def test_gromov_refuses_distances_that_it_cannot_square():
    with pytest.raises(UserError, match="overflow"):
        layer_work(1e200 * Z, H, "gromov", "raw")


def test_unknown_names_are_refused_with_the_choices():
    with pytest.raises(UserError, match="topo, gromov, shift"):
        layer_work(Z, H, "metric", "raw")
    with pytest.raises(UserError, match="raw, sphere, hyper"):
        layer_work(Z, H, "topo", "flat")


@pytest.mark.slow
def test_only_topo_imports_ripser_and_pot():
    script = (
        "import sys, geoalloc; z = [[1, 0], [0, 2], [4, 4]]; geoalloc.twonn(z);"
        "geoalloc.layer_work(z, z, 'gromov', 'raw');"
        "print(*{'ripser', 'ot', 'torch'} & set(sys.modules))"
    )
    assert (
        subprocess.check_output([sys.executable, "-c", script], text=True, timeout=120).strip()
        == ""
    )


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
