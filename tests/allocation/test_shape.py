import numpy as np
import pytest

from geoalloc.allocation.widths import basis, coordinates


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
