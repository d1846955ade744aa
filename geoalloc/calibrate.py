"""Fit each layer's error-width curve in a reference model, and check schedules without training.

Example: geoalloc calibrate reference=gpt2 data=sample
"""

from collections.abc import Sequence

from geoalloc.allocation.measurements import Calibration, CheckedRule, Profile
from geoalloc.allocation.rules import Rule, resolve_rule
from geoalloc.allocation.settings import Allocation
from geoalloc.allocation.widths import Budget
from geoalloc.cli.command import Command, run_verb
from geoalloc.cli.presets import named_rules
from geoalloc.config import Config
from geoalloc.errors import UserError, require
from geoalloc.inputs import Inputs
from geoalloc.launch import launch
from geoalloc.logs import log
from geoalloc.reference.calibration import ScheduleCheck
from geoalloc.reference.settings import Calibrate
from geoalloc.reporting.labels import numbered
from geoalloc.terminal import console


def calibrate(config: Config, inputs: Inputs) -> None:
    from geoalloc.figures import save_figure
    from geoalloc.reference.figures import calibration_panels
    from geoalloc.reference.tables import print_calibration, print_check

    listed = named_rules("calibrate.rules", config.calibrate.rules)
    rules = [*map(resolve_rule, (Allocation(), *listed)), inputs.rule(config)]
    named = config.allocation.kind == "calibrated" or config.calibrate.rules != Calibrate().rules
    stored, out = inputs.calibration(config, *listed), console()
    with stored.profile.reference.purging():
        profile, calibration = stored.profile.ensure(), stored.ensure()
        print_calibration(out, calibration, profile)
        figure = save_figure(calibration_panels(calibration, profile), stored.path.with_suffix(""))
        out.print(f"\nCalibration: {stored.path}\nFigure: {figure}", soft_wrap=True)

        checked = rules_to_check(rules, config.calibrate.budget, calibration, profile, named)
        if len(checked) > 1:
            check = ScheduleCheck(stored.profile, config.calibrate, checked)
            print_check(out, check.ensure(), checked)
            out.print(f"\nCheck: {check.path}", soft_wrap=True)


def rules_to_check(
    rules: Sequence[Rule],
    share: float,
    calibration: Calibration,
    profile: Profile,
    named: bool = False,
) -> dict[str, CheckedRule]:
    """Each distinct rule's widths, for that `share` of the reference's neurons.

    Curves that give no widths are a finding. That is a failure only if the user `named` the rule.
    """
    originals = [row.width for row in calibration.layers]
    width = int(round(share * sum(originals) / len(originals), 9))
    require(width, f"calibrate.budget={share:g} leaves less than one neuron a layer. Raise it.")
    budget = Budget(len(originals), width, multiple=1)
    distinct = [rule for index, rule in enumerate(rules) if rule not in rules[:index]]
    checked = {}
    for name, rule in zip(numbered([rule.name for rule in distinct]), distinct, strict=True):
        measured = calibration if rule.needs == "calibration" else profile if rule.needs else None
        try:
            asked = rule.widths(budget, measured)
        except UserError as refusal:
            if named or measured is not calibration:
                raise
            log.warning("Warning: %s is left out of the check. %s", name, refusal)
            continue
        widths, capped = budget.cap(asked, originals)
        checked[name] = CheckedRule(widths, [layer + 1 for layer in capped])
    return checked


def main(command: Command) -> None:
    launch(command, calibrate)


if __name__ == "__main__":
    run_verb("calibrate")
