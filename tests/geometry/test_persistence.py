import math

import gudhi
import numpy as np
import pytest
from gudhi.wasserstein import wasserstein_distance

from geoalloc.geometry.spaces import SPACES, pairwise_distances
from geoalloc.geometry.work import diagram_distance, layer_work, loop_diagram
from tests.geometry.gpt2 import kept_clouds
from tests.geometry.oracles import cloud_pair, distance_matrix

SQUARE = np.array([[0.0, 0], [0, 1], [1, 0], [1, 1]])
EMPTY = np.empty((0, 2))


def gudhi_diagram(distances):
    tree = gudhi.RipsComplex(distance_matrix=distances).create_simplex_tree(max_dimension=2)
    tree.compute_persistence(homology_coeff_field=2)
    return tree.persistence_intervals_in_dimension(1).reshape(-1, 2)


def test_a_unit_square_has_one_bar():
    np.testing.assert_allclose(
        loop_diagram(pairwise_distances(SQUARE)), [[1, math.sqrt(2)]], rtol=1e-15
    )


def test_worked_diagram_distances():
    bars = np.array([[0.0, 2], [0, 4]])
    assert diagram_distance(bars, EMPTY) == pytest.approx(math.sqrt(5))
    assert diagram_distance(EMPTY, bars) == pytest.approx(math.sqrt(5))
    assert diagram_distance(bars, bars[::-1]) == diagram_distance(EMPTY, EMPTY) == 0


@pytest.mark.parametrize("space", SPACES)
@pytest.mark.parametrize("clouds", ["random", "duplicates", "gpt2"])
def test_topo_agrees_with_gudhi_in_each_space(clouds, space):
    z, h = kept_clouds(1)[:, :64] if clouds == "gpt2" else cloud_pair(1, points=50)
    if clouds == "duplicates":
        z[:10] = z[10:20]
    diagrams = [gudhi_diagram(distance_matrix(cloud, space)) for cloud in (z, h)]
    expected = wasserstein_distance(*diagrams, order=2, internal_p=np.inf)
    assert expected > 0
    assert layer_work(z, h, "topo", space) == pytest.approx(expected, rel=1e-9)


def test_a_change_below_float32_resolution_is_seen():
    found = layer_work(SQUARE, SQUARE * (1 + 1e-10), "topo", "raw")
    assert found == pytest.approx(math.sqrt(2) * 1e-10, rel=1e-4, abs=0)


@pytest.mark.parametrize("points", [2, 3])
def test_too_few_points_for_a_loop_do_no_topological_work(points):
    assert layer_work(*cloud_pair(0, points), "topo", "raw") == 0
