import numpy as np
import pytest
from scipy.stats import chisquare

from geoalloc.data.order import window_order


def test_the_order_is_pinned():
    assert window_order(0, 0, 6, 1_000_000).tolist() == [
        559853,
        834309,
        982731,
        9220,
        554525,
        221296,
    ]
    assert window_order(3, 8, 6, 10).tolist() == [3, 8, 5, 8, 1, 3]


@pytest.mark.parametrize("windows", [1, 2, 63, 64, 65, 1000, 100_003])
def test_each_pass_is_a_fresh_shuffle_without_replacement(windows):
    passes = window_order(1, 0, 3 * windows, windows).reshape(3, windows)
    assert (np.sort(passes) == np.arange(windows)).all()
    if windows > 2:
        assert (passes[0] != passes[1]).mean() > 0.8
        assert (passes[0] != window_order(2, 0, windows, windows)).mean() > 0.8


def test_a_draw_does_not_depend_on_those_before_it():
    whole = window_order(5, 0, 250, 100)
    assert (window_order(5, 93, 120, 100) == whole[93:213]).all()
    # No table of this size could be built.
    assert len(set(window_order(5, 10**13, 256, 10**12).tolist())) == 256


def test_place_and_neighbour_say_nothing_about_a_window():
    windows = 100_000
    order = window_order(0, 0, windows, windows)
    for known in (np.arange(windows), np.roll(order, 1)):
        table = np.bincount(known * 20 // windows * 20 + order * 20 // windows)
        assert chisquare(table, ddof=38).pvalue > 0.001
