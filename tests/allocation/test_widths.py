import numpy as np
import pytest
from scipy.ndimage import gaussian_filter1d

from geoalloc import schedule
from geoalloc.allocation.widths import Budget, basis, coordinates, smooth, transfer
from tests.allocation.profiles import DIMENSION, WORK


@pytest.mark.parametrize(
    ("work", "options", "expected"),
    [
        (WORK, {}, "3520 3456 2880 2432 1984 1728 1600 1664 1728 1728 1792 1600"),
        (
            WORK,
            {"width_unit": "neurons"},
            "1280 640 960 1664 2496 2752 2816 2752 2624 2688 2496 2944",
        ),
        (WORK, {"exponent": "mean"}, "2944 2560 2304 2176 2112 2048 1984 1984 1984 2048 1984 1984"),
        ([1] * 12, {}, "2752 3008 2752 2368 2048 1920 1792 1856 1920 1920 1984 1792"),
    ],
)
def test_worked_values(work, options, expected):
    assert schedule(work, DIMENSION, 12, 2176, 64, **options) == list(map(int, expected.split()))


def test_the_dimension_alone_gives_nearly_the_default_shape():
    default, flat = (schedule(work, DIMENSION, 12, 2176, 64) for work in (WORK, [1] * 12))
    assert np.corrcoef(default, flat)[0, 1] == pytest.approx(0.98, abs=0.005)


def test_smoothing_is_scipys_gaussian_filter_renormalised():
    def filtered(values):
        return gaussian_filter1d(values, 0.08 * 12, mode="constant", radius=12)

    work = np.array(WORK)
    assert smooth(work, 0.08) == pytest.approx(filtered(work) / filtered(np.ones(12)))
    assert smooth(work, 0).tolist() == smooth(work, 1e-300).tolist() == WORK


def test_transfer_interpolates_over_relative_depth_and_holds_the_ends():
    assert transfer(np.array([2.0, 4]), 4).tolist() == [2, 2, 3, 4]
    assert transfer(np.array([1.0, 2, 3, 4]), 2).tolist() == [2, 4]
    assert transfer(np.array([7.0]), 3).tolist() == [7, 7, 7]


def test_the_mean_exponent_is_over_the_targets_layers():
    # The target sees dimensions 2 and 4, so a = 1 and the widths go as the root of the work.
    widths = schedule([1, 9, 1, 1], [50, 2, 50, 4], 2, 100, 1, exponent="mean", smoothing=0)
    assert widths == [150, 50]


def test_regularity_and_sensitivity():
    assert schedule([8, 1], [1, 1], 2, 30, 1, smoothing=0, regularity=2) == [40, 20]
    assert schedule([1, 1], [3, 3], 2, 30, 1, sensitivity=np.array([1, 4])) == [20, 40]


def test_rounding_is_by_largest_remainder_with_ties_to_the_earlier_layer():
    budget = Budget(4, 20, 10)
    assert budget.round(np.array([14, 27, 16, 23])).tolist() == [10, 30, 20, 20]
    assert budget.round(np.array([15, 15, 25 + 1e-11, 25 - 1e-11])).tolist() == [20, 20, 20, 20]
    assert budget.round(np.array([20 - 1e-11, 20 + 1e-11, 20, 20])).tolist() == [20] * 4


def test_the_floor_is_rounded_up_to_a_multiple():
    assert Budget(12, 2176, 64).floor(0.25) == 576
    assert Budget(12, 2176, 64).floor(1e-12) == 64
    assert Budget(12, 2176, 64).floor(0) == 0
    assert Budget(2, 100, 1).floor(0.07) == 7


def test_zero_work():
    assert schedule([0, 0, 0], [2, 5, 9], 3, 64, 16) == [64] * 3
    assert schedule([1, 0, 1], [4, 4, 4], 3, 80, 16, smoothing=0, floor=0.2) == [112, 16, 112]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"width": 100}, "multiple of 64"),
        ({"layers": 0}, "layers must"),
        ({"multiple": 6.4}, "multiple must"),
        ({"work": [1, 2]}, "must agree"),
        ({"work": [np.inf] * 12}, "work must"),
        ({"dimension": [0] * 12}, "dimension must"),
        ({"floor": 1.01}, "below the floor"),
        ({"smoothing": -1}, "smoothing"),
        ({"exponent": "median"}, "exponent"),
        ({"sensitivity": [1, 2]}, "12 layers"),
    ],
)
def test_bad_input(changes, message):
    good = {"work": WORK, "dimension": DIMENSION, "layers": 12, "width": 2176, "multiple": 64}
    with pytest.raises(ValueError, match=message):
        schedule(**good | changes)


def test_a_shallower_model_reads_the_work_at_its_own_depths():
    assert schedule([100] + [1] * 11, [6] * 12, 6, 192, 16, smoothing=0) == [192] * 6
    assert schedule([1] * 11 + [100], [6] * 12, 6, 192, 16, smoothing=0)[-1] > 192
    assert schedule([100] + [1] * 11, [6] * 12, 24, 192, 16, smoothing=0)[0] > 192
    for layers in (4, 6, 8):
        assert schedule(WORK, DIMENSION, layers, 192, 16)[0] > 192


@pytest.mark.parametrize("layers", [3, 6, 25])
def test_the_basis_is_orthonormal_and_keeps_the_budget(layers):
    rows = basis(layers)
    np.testing.assert_allclose(rows @ rows.T / layers, np.eye(2), atol=1e-12)
    np.testing.assert_allclose(rows.sum(axis=1), 0, atol=1e-12)


def test_the_worked_widths_have_their_tilt_and_bow():
    widths = 128 * (1 + np.array([0.2, 0.3]) @ basis(6))
    np.testing.assert_allclose(widths, [141.8, 95.3, 79.5, 94.4, 140.2, 216.8], atol=0.05)
    assert coordinates(widths) == pytest.approx((0.2, 0.3, 0.13))
    assert coordinates(widths).share == pytest.approx(1)


def test_a_zigzag_lies_outside_tilt_and_bow():
    assert coordinates([96, 160] * 6).share < 0.03
    assert coordinates([128] * 6) == (0, 0, 0)
    assert coordinates([128] * 6).share is None


def test_tilt_needs_two_layers_and_bow_three():
    assert coordinates([64]) == (0, 0, 0)
    assert coordinates([32, 96]) == (0.5, 0, 0.25)
