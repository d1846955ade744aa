"""What each `allocation=` rule makes of a budget, and of the measurements that it reads."""

import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from geoalloc.allocation.profile import Profile
from geoalloc.allocation.solver import layer_values
from geoalloc.allocation.widths import Budget, solve_schedule
from geoalloc.config.allocation import Allocation
from geoalloc.system.errors import require

# From 1 at the first layer (t = 0) to -1 at the last (t = 1).
_TAPERS = {"cosine": lambda t: np.cos(np.pi * t), "linear": lambda t: 1 - 2 * t}


def fixed_widths(rule: Allocation, budget: Budget) -> list[int]:
    """The widths of a rule that reads no profile."""
    if rule.kind == "manual":
        widths = _manual(rule.widths or [], budget)
    elif rule.kind in _TAPERS and budget.layers > 1:
        widths = _tapered(rule, budget)
    else:
        widths = np.full(budget.layers, budget.width)
    return widths[layer_order(rule, budget.layers)].tolist()


def _manual(widths: list[int], budget: Budget) -> np.ndarray:
    require(
        len(widths) == budget.layers,
        f"allocation.widths has {len(widths)} values. Give one for each of the size's "
        f"{budget.layers} layers.",
    )
    excess = sum(widths) - budget.total
    require(
        not excess,
        f"allocation.widths sums to {sum(widths)}, and the budget is {budget.layers} × "
        f"{budget.width} = {budget.total}. {'Remove' if excess > 0 else 'Add'} {abs(excess)}.",
    )
    return np.array(widths)


def _tapered(rule: Allocation, budget: Budget) -> np.ndarray:
    shape = _TAPERS[rule.kind](np.linspace(0, 1, budget.layers))
    widths = budget.round(budget.width * (1 + rule.taper * shape))
    require(
        widths.min() > 0,
        f"allocation.taper={rule.taper:g} leaves a layer with no neurons. Bring it nearer 0.",
    )
    return widths


def measured_widths(rule: Allocation, budget: Budget, profile: Profile) -> list[int]:
    """The widths of a rule that reads a profile."""
    work, dimension = curves(rule, profile)
    layer_values(f"The {rule.statistic} work of {profile['model']}", work)
    layer_values(f"The dimension of {profile['model']}", dimension, above_zero=True)
    return widths_from_curves(rule, budget, work, dimension).tolist()


def calibrated_widths(
    rule: Allocation, budget: Budget, calibration: Mapping[str, Any]
) -> list[int]:
    """The widths from the fitted λC and a. A negative λ counts as 0."""
    fit, model = calibration["fit"], calibration["model"]
    for layer, (a, cost) in enumerate(zip(fit["a"], fit["lambda_C"], strict=True), start=1):
        require(
            cost is not None,
            f"Layer {layer} of {model} has no fitted λC, since too few of its widths give an "
            "error. Add narrower calibrate.widths and calibrate.spliced, or use another rule.",
        )
        require(
            a > 0,
            f"The error of {model}'s layer {layer} does not fall with width (a = {a:.3g}), so no "
            "width is optimal. Raise calibrate.tokens_per_neuron, or use another rule.",
        )
    # The fit stands in for the work, and for the dimension that would give its exponent.
    cost, dimension = np.maximum(fit["lambda_C"], 0), 1 / np.array(fit["a"])
    read = replace(Allocation(**rule.settings()), regularity=1)
    widths = solve_schedule(cost, dimension, budget, read)
    return widths[layer_order(rule, budget.layers)].tolist()


def capped_widths(
    widths: Sequence[int], limits: Sequence[int], budget: Budget
) -> tuple[list[int], list[int]]:
    """The same total with no width above its limit, and the layers that were capped.

    The excess goes to the other layers, in proportion to their widths.
    """
    asked, most = np.array(widths, dtype=np.float64), np.array(limits)
    shared, capped = asked, np.zeros(len(asked), dtype=bool)
    while (shared > most).any():
        capped |= shared > most
        scale = (budget.total - most[capped].sum()) / asked[~capped].sum()
        shared = np.where(capped, most, asked * scale)
    return budget.round(shared).tolist(), np.flatnonzero(capped).tolist()


def curves(rule: Allocation, source: Mapping[str, Any]) -> tuple[np.ndarray, np.ndarray]:
    """The work and dimension that `rule` reads, from a profile or from its `clouds`."""
    dimension = np.asarray(source["dimension"], dtype=np.float64)
    if rule.kind == "dimension_only":
        return np.ones_like(dimension), dimension
    space = rule.settings().get("space", "raw")
    held = [f"{name}/{each}" for name, spaces in source["work"].items() for each in spaces]
    require(
        space in source["work"].get(rule.statistic, ()),
        f"The profile holds no work for {rule.statistic}/{space}. Set allocation.statistic and "
        f"allocation.space to one that it holds: {', '.join(held)}.",
    )
    return np.asarray(source["work"][rule.statistic][space], dtype=np.float64), dimension


def widths_from_curves(
    rule: Allocation, budget: Budget, work: np.ndarray, dimension: np.ndarray
) -> np.ndarray:
    """Shape (..., reference layers) in, (..., target layers) out."""
    read = Allocation(**rule.settings())  # so that an ignored setting really is ignored
    widths = solve_schedule(work[..., ::-1] if read.reverse_work else work, dimension, budget, read)
    return widths[..., layer_order(rule, budget.layers)]


def layer_order(rule: Allocation, layers: int) -> list[int]:
    """For each layer, the layer whose width it takes."""
    if rule.order == "permuted":
        # NumPy's generators may change between versions, and SHA-256 cannot.
        return sorted(
            range(layers),
            key=lambda layer: hashlib.sha256(f"{rule.seed}:{layer}".encode()).digest(),
        )
    return list(range(layers))[:: -1 if rule.order == "reversed" else 1]


def share_moved(widths: Sequence[int]) -> float:
    """The share of all FFN neurons that lie in another layer than they do at uniform width."""
    return float(np.abs(np.subtract(widths, np.mean(widths))).sum() / (2 * sum(widths)))
