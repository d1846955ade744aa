"""What the allocator promises of any input, checked on seeded random ones."""

import numpy as np
import pytest

from geoalloc import schedule
from geoalloc.allocation.measurements import Profile
from geoalloc.allocation.rules import resolve_rule
from geoalloc.allocation.settings import Allocation
from geoalloc.allocation.widths import Budget


def cases(count):
    """A generator, a budget and a floor for each seed."""
    for seed in range(count):
        rng = np.random.default_rng(seed)
        layers, steps = rng.integers(1, 40, 2).tolist()
        multiple = int(rng.choice([1, 16, 64]))
        floor = float(rng.choice([0, 0.25, 1, rng.random()]))
        yield rng, Budget(layers, steps * multiple, multiple), floor


def curves(rng):
    """Work and dimension at any depth. The work spans many scales, and is often zero."""
    layers = rng.integers(1, 40)
    return rng.lognormal(0, 3, layers) * (rng.random(layers) > 0.3), rng.uniform(0.2, 30, layers)


def settings_of(kind, rng, layers):
    shape = rng.normal(size=2) * [layers > 1, layers > 2]
    return {
        "kind": kind,
        "statistic": "topo",
        "smoothing": rng.choice([0, 0.08, 10]).item(),
        "exponent": rng.choice(["layer", "mean"]).item(),
        "width_unit": rng.choice(["uniform", "neurons"]).item(),
        "order": rng.choice(["original", "reversed", "permuted"]).item(),
        **dict(zip(("tilt", "bow"), shape.tolist(), strict=True)),
    }


@pytest.mark.parametrize(
    "kind", ["measured", "dimension_only", "proportional", "shape", "openelm", "middle"]
)
def test_a_rule_keeps_the_budget_the_multiple_and_the_floor(kind):
    for rng, budget, floor in cases(60):
        work, dimension = (curve.tolist() for curve in curves(rng))
        profile = Profile(
            model="toy", work={"topo": {"raw": work}}, dimension=dimension, residual_norm=[]
        )
        rule = resolve_rule(Allocation(floor=floor, **settings_of(kind, rng, budget.layers)))
        widths = rule.widths(budget, profile)
        assert (len(widths), sum(widths)) == (budget.layers, budget.total)
        assert all(type(width) is int and width % budget.multiple == 0 for width in widths)
        assert min(widths) >= floor * budget.width


def test_the_floor_is_the_least_multiple_that_reaches_its_share():
    for _, budget, share in cases(200):
        floor = budget.floor(share)
        assert floor % budget.multiple == 0
        assert floor - budget.multiple < share * budget.width <= floor


def test_rounding_keeps_the_total_and_rounds_up_the_largest_remainders():
    for rng, budget, _ in cases(200):
        exact = rng.dirichlet(np.ones(budget.layers)) * budget.total
        rounded = budget.round(exact)
        assert rounded.sum() == budget.total and not (rounded % budget.multiple).any()
        # No move of one multiple from a layer to another would bring the widths any closer.
        assert np.ptp(rounded - exact) <= budget.multiple * (1 + 1e-9)
        assert budget.round(rounded).tolist() == rounded.tolist()


def test_a_heavier_layer_is_never_narrower():
    for rng, budget, floor in cases(100):
        weights = np.sort(rng.lognormal(0, 1, budget.layers))
        widths = budget.share(weights, floor)
        assert (np.diff(widths) >= 0).all()


def test_the_unit_of_work_does_not_matter():
    for rng, budget, floor in cases(60):
        work, dimension = curves(rng)
        plain, scaled = (
            schedule(work * unit, dimension, **vars(budget), floor=floor)
            for unit in (1, 10.0 ** rng.integers(-290, 290))
        )
        assert plain == scaled
