"""The rules, which turn a budget and perhaps a measurement into widths.

A new rule is a function and a row in `KINDS`. That gives it an option of `allocation=`, a name, its
stored settings and a prediction in the report.
"""

import hashlib
import inspect
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np

from geoalloc.allocation.measurements import Calibration, Profile, Quantities
from geoalloc.allocation.settings import Allocation
from geoalloc.allocation.solver import layer_values
from geoalloc.allocation.widths import Budget, shaped_widths, solve_schedule, transfer_work
from geoalloc.errors import UserError, require
from geoalloc.geometry.spaces import SPACES
from geoalloc.geometry.work import ON_DEMAND, STATISTICS
from geoalloc.logs import warn_once
from geoalloc.store import Settings, fingerprint
from geoalloc.user_code import UserFunction, check_target, pin_function

_DEFAULT = Allocation()
# The settings that have no default, and what each takes.
_REQUIRED = {
    "widths": "one for each layer: 'allocation.widths=[256,192,...]', or a .json file",
    "statistic": f"one of {', '.join(STATISTICS)} or a name in measure.statistics",
}


@dataclass(frozen=True)
class Rule:
    """Checked `allocation.*` settings, with the user's function if they name one."""

    name: str
    options: Allocation  # with every setting that the rule does not read back at its default
    function: UserFunction | None = None

    @property
    def kind(self) -> "Kind":
        return KINDS[self.options.kind]

    @property
    def statistic(self) -> str | None:
        return statistic_of(self.options)

    @property
    def needs(self) -> str | None:
        """What `widths` takes as its measurement: "profile", "calibration" or None."""
        if self.function and "profile" in inspect.signature(self.function.imported()).parameters:
            return "profile"
        return self.kind.needs

    @property
    def settings(self) -> Settings:
        """The settings that bear on the widths, as a run stores them."""
        settings = read_settings(self.options)
        if self.function:
            own = self.function.identity
            settings |= {f"function.{key}": own["entry"][key] for key in self.function.options}
            settings["function"] = self.function.target
            settings["function source"] = fingerprint(own["sources"])
        return settings

    def widths(self, budget: Budget, measurement: Profile | Calibration | None) -> list[int]:
        """Each layer's FFN width. They sum to the budget."""
        plain = self.kind.widths(self, budget, measurement)
        widths = plain[self.layer_order(budget.layers)].tolist()
        assert sum(widths) == budget.total and len(plain) == budget.layers, "the budget is not kept"
        if (order := self.options.order) != _DEFAULT.order and widths == plain.tolist():
            warn_once(
                f"Warning: allocation.order={order} leaves {self.name}'s widths as they were."
            )
        return widths

    def floor_note(self, budget: Budget, measurement: Any) -> str:
        """A sentence that names the layers whose weight of 0, from the user, the floor raises."""
        if not (self.function and self.options.floor):
            return ""
        weights = _own_weights(self, budget, measurement)[self.layer_order(budget.layers)]
        if not (layers := [str(layer + 1) for layer in np.flatnonzero(weights == 0)]):
            return ""
        return (
            f"allocation.floor raised the weight of 0 in layer{'s' * (len(layers) > 1)} "
            f"{', '.join(layers)} to {budget.floor(self.options.floor)} neurons. For no FFN there, "
            "set allocation.floor=0."
        )

    def layer_order(self, layers: int) -> list[int]:
        """For each layer, the layer whose width it takes."""
        if self.options.order == "permuted":
            # NumPy's generators may change between versions, and SHA-256 cannot.
            return sorted(
                range(layers),
                key=lambda layer: hashlib.sha256(f"{self.options.seed}:{layer}".encode()).digest(),
            )
        return list(range(layers))[:: -1 if self.options.order == "reversed" else 1]


def resolve_rule(given: Allocation) -> Rule:
    check_rule(given)
    name, read = rule_name(given), read_settings(given)
    function = pin_function("allocation.function", given.function) if "function" in read else None
    return Rule(name, replace(_DEFAULT, **read), function)


def check_rule(given: Allocation) -> None:
    """Stop at an unknown kind, or one that lacks a setting. The user's code is not imported."""
    require(
        given.kind in KINDS,
        f"allocation.kind must be one of {', '.join(KINDS)}, not {given.kind!r}.",
    )
    reads = KINDS[given.kind].reads
    for key, what in _REQUIRED.items():
        require(
            key not in reads or getattr(given, key), f"This rule needs allocation.{key}=, {what}."
        )
    if "function" in reads:
        check_target("allocation.function", given.function)


def statistic_of(given: Allocation) -> str | None:
    """The statistic that the rule reads, if any."""
    return KINDS[given.kind].statistic or read_settings(given).get("statistic")


def read_settings(given: Allocation) -> Settings:
    """The settings that this rule reads, by key. The others have no effect on it."""
    idle = {
        "seed": given.order != "permuted",
        "width_unit": given.exponent == "mean",  # one exponent makes the solution free of units
        "space": given.statistic not in STATISTICS,
    }
    keys = ("kind", *KINDS[given.kind].reads)
    return {key: getattr(given, key) for key in keys if not idle.get(key)}


def rule_name(given: Allocation) -> str:
    """The label if there is one. Otherwise a name built from the settings, such as `topo_hyper`."""
    read = read_settings(given)
    function = read.get("function", {}).get("_target_") or ""
    keys = ("exponent", "width_unit", "order")
    parts = [
        "anti" if read.get("reverse_work") else None,
        given.kind if given.kind == "proportional" else None,
        read.get("statistic") or function.rpartition(".")[2] or given.kind,
        read.get("space"),
        *(read.get(key) for key in keys if getattr(given, key) != getattr(_DEFAULT, key)),
    ]
    return given.label or "_".join(filter(None, parts))


_Curves = tuple[np.ndarray, np.ndarray]  # work and dimension, each (..., reference layers)


@dataclass(frozen=True)
class Kind:
    """A row of `KINDS`: how a rule finds its widths, and what it reads to do so."""

    # Takes the rule, the budget and what `needs` names. Gives whole widths that spend the budget.
    widths: Callable[[Rule, Budget, Any], np.ndarray]
    reads: tuple[str, ...] = ()  # the `allocation.*` settings that bear on the widths
    needs: Literal["profile", "calibration"] | None = None
    rounded: bool = True  # to `size.multiple`
    # Picks the work and dimension from a profile or its clouds. `allocate` bootstraps with it.
    curves: Callable[[Rule, Profile | Quantities], _Curves] | None = None
    statistic: str | None = None  # one of `ON_DEMAND`, which it always reads


def _uniform(rule: Rule, budget: Budget, _: None) -> np.ndarray:
    return np.full(budget.layers, budget.width)


def _manual(rule: Rule, budget: Budget, _: None) -> np.ndarray:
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
    """A rule that follows `shape`, from 1 at the first layer (t = 0) to -1 at the last (t = 1)."""

    def tapered(rule: Rule, budget: Budget, _: None) -> np.ndarray:
        taper = rule.options.taper * (budget.layers > 1)
        widths = budget.round(budget.width * (1 + taper * shape(np.linspace(0, 1, budget.layers))))
        require(
            widths.min() > 0,
            f"allocation.taper={taper:g} leaves a layer with no neurons. Bring it nearer 0.",
        )
        return widths

    return Kind(tapered, ("taper", *_ORDER))


def _shape(rule: Rule, budget: Budget, _: None) -> np.ndarray:
    tilt, bow, layers = rule.options.tilt, rule.options.bow, budget.layers
    require(layers >= 2 or not tilt, "allocation.tilt needs two layers or more.")
    require(layers >= 3 or not bow, "allocation.bow needs three layers or more.")
    return shaped_widths(np.array([tilt, bow]), budget, rule.options.floor)


def _flat_work(rule: Rule, source: Profile | Quantities) -> _Curves:
    dimension = np.asarray(source.dimension, dtype=np.float64)
    return np.ones_like(dimension), dimension


def _measured_work(rule: Rule, source: Profile | Quantities) -> _Curves:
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


def _solved(rule: Rule, budget: Budget, profile: Profile) -> np.ndarray:
    """The paper's rule: the widths that minimise the total error, by Lemma 1."""
    assert rule.kind.curves
    work, dimension = rule.kind.curves(rule, profile)
    layer_values(f"The {rule.options.statistic} work of {profile.model}", work)
    layer_values(f"The dimension of {profile.model}", dimension, above_zero=True)
    return solve_schedule(work, dimension, budget, rule.options)


def _proportional(rule: Rule, budget: Budget, profile: Profile) -> np.ndarray:
    what = f"The {rule.statistic} work of {profile.model}"
    work = layer_values(what, _measured_work(rule, profile)[0])
    weights = transfer_work(work, budget, rule.options)
    return budget.share(weights if weights.any() else weights + 1, rule.options.floor)


def _weighted(weights: Callable[[int], np.ndarray]) -> Kind:
    """A rule with widths in proportion to `weights(layers)`. A weight of 0 gets the floor."""
    return Kind(
        lambda rule, budget, _: budget.share(weights(budget.layers), rule.options.floor), _SHARE
    )


def _middle(layers: int) -> np.ndarray:
    ends = round(0.15 * layers)
    return np.pad(np.ones(layers - 2 * ends), ends)


def _calibrated(rule: Rule, budget: Budget, calibration: Calibration) -> np.ndarray:
    """Lemma 1, with each layer's fitted error law in place of its work and dimension."""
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


def _users_own(rule: Rule, budget: Budget, profile: Profile | None) -> np.ndarray:
    return budget.share(_own_weights(rule, budget, profile), rule.options.floor)


def _own_weights(rule: Rule, budget: Budget, profile: Profile | None) -> np.ndarray:
    """The checked weights that `allocation.function` returns."""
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
    return first


_ORDER = ("order", "seed")
_SHARE = ("floor", *_ORDER)
_SMOOTHED = ("smoothing", *_SHARE)
_SOLVER = ("regularity", "exponent", "width_unit", *_SHARE)
_WORK = ("statistic", "space", "reverse_work", "smoothing", "sensitivity")

KINDS = {
    "uniform": Kind(_uniform, rounded=False),
    "cosine": _taper(lambda t: np.cos(np.pi * t)),
    "linear": _taper(lambda t: 1 - 2 * t),
    "shape": Kind(_shape, ("tilt", "bow", *_SHARE)),
    "manual": Kind(_manual, ("widths", *_ORDER), rounded=False),
    "dimension_only": Kind(_solved, _SOLVER, "profile", curves=_flat_work),
    "calibrated": Kind(_calibrated, ("smoothing", "exponent", "floor", *_ORDER), "calibration"),
    "measured": Kind(_solved, (*_WORK, *_SOLVER), "profile", curves=_measured_work),
    "function": Kind(_users_own, ("function", *_SHARE)),
    "proportional": Kind(_proportional, ("statistic", "space", *_SMOOTHED), "profile"),
    "block_influence": Kind(_proportional, _SMOOTHED, "profile", statistic="block-influence"),
    "effective_rank": Kind(_proportional, _SMOOTHED, "profile", statistic="effective-rank"),
    "openelm": _weighted(lambda layers: np.linspace(0.5, 4, layers)),
    "middle": _weighted(_middle),
}

# The paper's control, and ours. Each changes one setting of a measured rule.
_TOPO = {"kind": "measured", "statistic": "topo"}
CONTROLS: dict[str, Settings] = {
    "anti_topo_raw": {**_TOPO, "space": "raw", "reverse_work": True},
    "topo_hyper_reversed": {**_TOPO, "space": "hyper", "order": "reversed"},
    "topo_hyper_permuted": {**_TOPO, "space": "hyper", "order": "permuted"},
    "topo_hyper_mean": {**_TOPO, "space": "hyper", "exponent": "mean"},
    "topo_hyper_neurons": {**_TOPO, "space": "hyper", "width_unit": "neurons"},
}


def rule_presets() -> dict[str, Settings]:
    """Each built-in option of `allocation=`, with the settings that it gives."""
    measured = {
        f"{statistic}_{space}": {"kind": "measured", "statistic": statistic, "space": space}
        for statistic in STATISTICS
        for space in SPACES
    }
    return {
        **{kind: {"kind": kind} for kind in KINDS},
        **measured,
        **CONTROLS,
        "anti-topo-raw": CONTROLS["anti_topo_raw"],  # the paper's spelling
        "custom": {"kind": "measured"},  # the user gives allocation.statistic
    }
