"""A rule: `allocation.*` settings that were checked against the table of kinds."""

import hashlib
import inspect
from dataclasses import dataclass, replace

from geoalloc.allocation.calibration import Calibration
from geoalloc.allocation.kinds import KINDS, Kind
from geoalloc.allocation.profile import Profile
from geoalloc.allocation.settings import Allocation
from geoalloc.allocation.widths import Budget
from geoalloc.errors import require
from geoalloc.geometry.names import STATISTICS
from geoalloc.logs import warn_once
from geoalloc.settings import one_of
from geoalloc.store import Settings, fingerprint
from geoalloc.user_code import UserFunction, check_target, pin_function

_DEFAULT = Allocation()


@dataclass(frozen=True)
class Rule:
    name: str
    options: Allocation  # with every setting that the rule does not read back at its default
    function: UserFunction | None = None

    @property
    def kind(self) -> Kind:
        return KINDS[self.options.kind]

    @property
    def statistic(self) -> str | None:
        return statistic_of(self.options)

    @property
    def needs(self) -> str | None:
        """The measurement that `widths` takes, if any."""
        if self.function and "profile" in inspect.signature(self.function.imported()).parameters:
            return "profile"
        return self.kind.needs

    @property
    def settings(self) -> Settings:
        """Those that bear on the widths, as they are stored."""
        settings = read_settings(self.options)
        if self.function:
            own = self.function.identity
            settings |= {f"function.{key}": own["entry"][key] for key in self.function.options}
            settings["function"] = self.function.target
            settings["function source"] = fingerprint(own["sources"])
        return settings

    def widths(self, budget: Budget, measurement: Profile | Calibration | None) -> list[int]:
        plain = self.kind.widths(self, budget, measurement)
        widths = plain[self.layer_order(budget.layers)].tolist()
        assert sum(widths) == budget.total and len(plain) == budget.layers, "the budget is not kept"
        if (order := self.options.order) != _DEFAULT.order and widths == plain.tolist():
            warn_once(
                f"Warning: allocation.order={order} leaves {self.name}'s widths as they were."
            )
        return widths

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
    one_of("allocation.kind", given.kind, KINDS)
    if required := KINDS[given.kind].requires:
        require(
            getattr(given, required[0]), "This rule needs allocation.{}=, {}.".format(*required)
        )
    if "function" in KINDS[given.kind].reads:
        check_target("allocation.function", given.function)


def statistic_of(given: Allocation) -> str | None:
    """The statistic that the rule reads, if any."""
    return KINDS[given.kind].statistic or read_settings(given).get("statistic")


def read_settings(given: Allocation) -> Settings:
    idle = {
        "seed": given.order != "permuted",
        "width_unit": given.exponent == "mean",  # one exponent makes the solution free of units
        "space": given.statistic not in STATISTICS,
    }
    keys = ("kind", *KINDS[given.kind].reads)
    return {key: getattr(given, key) for key in keys if not idle.get(key)}


def rule_name(given: Allocation) -> str:
    """The label, or else a name that follows the settings, so that no override belies it."""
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
