"""The rule table. A new kind of rule is a function and a row here, and nothing else."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, Literal

import numpy as np

from geoalloc.allocation.calibration import Calibration
from geoalloc.allocation.profile import Profile, Quantities
from geoalloc.allocation.shape import basis
from geoalloc.allocation.solver import layer_values
from geoalloc.allocation.widths import Budget, solve_schedule, transfer_work
from geoalloc.errors import UserError, require
from geoalloc.geometry.names import BLOCK_INFLUENCE, EFFECTIVE_RANK, ON_DEMAND

if TYPE_CHECKING:
    from geoalloc.allocation.rules import Rule

Curves = tuple[np.ndarray, np.ndarray]  # work and dimension, each (..., reference layers)


@dataclass(frozen=True)
class Kind:
    # Takes the rule, the budget and what `needs` names. Gives whole widths that spend the budget.
    widths: Callable[["Rule", Budget, Any], np.ndarray]
    reads: tuple[str, ...] = ()  # the `allocation.*` settings that bear on the widths
    needs: Literal["profile", "calibration"] | None = None
    requires: tuple[str, str] | None = None  # a setting without a default, and what it takes
    rounded: bool = True  # to `size.multiple`
    # What it solves from, in a profile or its clouds. A kind that gives this gets intervals.
    curves: Callable[["Rule", Profile | Quantities], Curves] | None = None
    statistic: str | None = None  # the one that it always reads


def _uniform(rule: "Rule", budget: Budget, _: None) -> np.ndarray:
    return np.full(budget.layers, budget.width)


def _manual(rule: "Rule", budget: Budget, _: None) -> np.ndarray:
    widths = rule.options.widths or []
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


def _taper(shape: Callable[[np.ndarray], np.ndarray]) -> Kind:
    """`shape` runs from 1 at the first layer (t = 0) to -1 at the last (t = 1)."""

    def tapered(rule: "Rule", budget: Budget, _: None) -> np.ndarray:
        taper = rule.options.taper * (budget.layers > 1)
        widths = budget.round(budget.width * (1 + taper * shape(np.linspace(0, 1, budget.layers))))
        require(
            widths.min() > 0,
            f"allocation.taper={taper:g} leaves a layer with no neurons. Bring it nearer 0.",
        )
        return widths

    return Kind(tapered, ("taper", *_ORDER))


def shaped_widths(asked: np.ndarray, budget: Budget, floor: float) -> np.ndarray:
    """Widths (..., layers) with weights 1 + tilt·P1 + bow·P2, for (..., 2) tilts and bows."""
    return budget.share((1 + asked @ basis(budget.layers)).clip(0), floor)


def _shape(rule: "Rule", budget: Budget, _: None) -> np.ndarray:
    tilt, bow, layers = rule.options.tilt, rule.options.bow, budget.layers
    require(layers >= 2 or not tilt, "allocation.tilt needs two layers or more.")
    require(layers >= 3 or not bow, "allocation.bow needs three layers or more.")
    return shaped_widths(np.array([tilt, bow]), budget, rule.options.floor)


def _flat_work(rule: "Rule", source: Profile | Quantities) -> Curves:
    dimension = np.asarray(source.dimension, dtype=np.float64)
    return np.ones_like(dimension), dimension


def _measured_work(rule: "Rule", source: Profile | Quantities) -> Curves:
    statistic, space = str(rule.statistic), rule.options.space
    require(
        statistic in source.work or statistic not in ON_DEMAND,
        f"{rule.name} needs the model itself, since the profile holds no {statistic}. Set "
        "reference.source to a model.",
    )
    held = [f"{name}/{each}" for name, spaces in source.work.items() for each in spaces]
    require(
        f"{statistic}/{space}" in held,
        f"The profile holds no work for {statistic}/{space}. Set allocation.statistic and "
        f"allocation.space to one that it holds: {', '.join(held)}.",
    )
    work = np.asarray(source.work[statistic][space], dtype=np.float64)
    return work[..., ::-1] if rule.options.reverse_work else work, _flat_work(rule, source)[1]


def _solved(rule: "Rule", budget: Budget, profile: Profile) -> np.ndarray:
    assert rule.kind.curves
    work, dimension = rule.kind.curves(rule, profile)
    layer_values(f"The {rule.options.statistic} work of {profile.model}", work)
    layer_values(f"The dimension of {profile.model}", dimension, above_zero=True)
    return solve_schedule(work, dimension, budget, rule.options)


def _proportional(rule: "Rule", budget: Budget, profile: Profile) -> np.ndarray:
    what = f"The {rule.statistic} work of {profile.model}"
    work = layer_values(what, _measured_work(rule, profile)[0])
    weights = transfer_work(work, budget, rule.options)
    return budget.share(weights if weights.any() else weights + 1, rule.options.floor)


def _weighted(weights: Callable[[int], np.ndarray]) -> Kind:
    """`weights` takes the number of layers. A layer of weight 0 gets the floor."""
    return Kind(
        lambda rule, budget, _: budget.share(weights(budget.layers), rule.options.floor), _SHARE
    )


def _middle(layers: int) -> np.ndarray:
    ends = round(0.15 * layers)
    return np.pad(np.ones(layers - 2 * ends), ends)


def _calibrated(rule: "Rule", budget: Budget, calibration: Calibration) -> np.ndarray:
    fit, model = calibration.fit, calibration.model
    for layer, (a, cost) in enumerate(zip(fit["a"], fit["lambda_C"], strict=True), start=1):
        require(
            cost is not None,
            f"Layer {layer} of {model} has no fitted λC, since too few of its widths give an "
            "error. Add narrower calibrate.widths and calibrate.spliced, or use another rule.",
        )
        require(
            (a or 0) > 0,
            f"The error of {model}'s layer {layer} does not fall with width (a = {a:.3g}), so no "
            "width is optimal. Raise calibrate.tokens_per_neuron, or use another rule.",
        )
    # The fit stands in for the work, and for the dimension that would give its exponent.
    # A layer whose narrowing lowered the loss costs nothing to narrow.
    work, dimension = np.array(fit["lambda_C"]).clip(0), 1 / np.array(fit["a"])
    return solve_schedule(work, dimension, budget, replace(rule.options, regularity=1))


def _users_own(rule: "Rule", budget: Budget, profile: Profile | None) -> np.ndarray:
    own = rule.function
    assert own
    what = f"What {own.target} returns"

    def weights() -> np.ndarray:
        given = {"profile": profile.as_dict()} if profile else {}
        function = replace(own, options=own.options | given).load("layers")
        try:
            values = function(budget.layers)
        except Exception as error:
            raise UserError(f"{rule.name} raised {type(error).__name__}: {error}") from error
        return layer_values(what, values)

    first = weights()
    require(first.size == budget.layers, f"{what} has {first.size} weights, not {budget.layers}.")
    require(first.any(), f"{what} is 0 in every layer. Give some layer a weight.")
    # A run is found by its widths, so it could be neither resumed nor paired.
    require(np.array_equal(first, weights()), f"{what} varies from call to call. Seed it.")
    return budget.share(first, rule.options.floor)


_ORDER = ("order", "seed")
_SHARE = ("floor", *_ORDER)
_SMOOTHED = ("smoothing", *_SHARE)
_SOLVER = ("regularity", "exponent", "width_unit", *_SHARE)
_WORK = ("statistic", "space", "reverse_work", "smoothing", "sensitivity")
_WIDTHS = ("widths", "one for each layer: 'allocation.widths=[256,192,...]'")
_STATISTIC = ("statistic", "one of topo, gromov, shift or a name in measure.statistics")

KINDS = {
    "uniform": Kind(_uniform, rounded=False),
    "cosine": _taper(lambda t: np.cos(np.pi * t)),
    "linear": _taper(lambda t: 1 - 2 * t),
    "shape": Kind(_shape, ("tilt", "bow", *_SHARE)),
    "manual": Kind(_manual, ("widths", *_ORDER), requires=_WIDTHS, rounded=False),
    "dimension_only": Kind(_solved, _SOLVER, "profile", curves=_flat_work),
    "calibrated": Kind(_calibrated, ("smoothing", "exponent", "floor", *_ORDER), "calibration"),
    "measured": Kind(_solved, (*_WORK, *_SOLVER), "profile", _STATISTIC, curves=_measured_work),
    "function": Kind(_users_own, ("function", *_SHARE)),
    "proportional": Kind(_proportional, ("statistic", "space", *_SMOOTHED), "profile", _STATISTIC),
    "block_influence": Kind(_proportional, _SMOOTHED, "profile", statistic=BLOCK_INFLUENCE),
    "effective_rank": Kind(_proportional, _SMOOTHED, "profile", statistic=EFFECTIVE_RANK),
    "openelm": _weighted(lambda layers: np.linspace(0.5, 4, layers)),
    "middle": _weighted(_middle),
}
