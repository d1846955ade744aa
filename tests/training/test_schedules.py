import pytest

from geoalloc.training.optimisers import learning_rate
from geoalloc.training.settings import Train


def rates(steps, at, **settings):
    return [learning_rate(2.0, step, steps, Train(**settings)) for step in at]


def test_cosine_warms_up_then_falls_to_a_tenth():
    assert rates(100, (1, 10, 20, 60, 100), warmup=0.2) == pytest.approx([0.1, 1, 2, 1.1, 0.2])
    assert rates(1, [1], warmup=1.0) == [2]


def test_wsd_warms_up_holds_then_falls_in_a_line():
    found = rates(100, (10, 20, 60, 61, 70, 100), schedule="wsd", warmup=0.2, decay=0.4)
    assert found == pytest.approx([1, 2, 2, 1.955, 1.55, 0.2])


def test_wsd_may_have_no_flat_part_or_no_fall():
    # Both halves of three steps round up to two.
    assert rates(3, (1, 2, 3), schedule="wsd", warmup=0.5, decay=0.5) == pytest.approx([1, 2, 0.2])
    assert rates(3, (1, 2, 3), schedule="wsd", warmup=0, decay=0) == pytest.approx([2, 2, 2])
