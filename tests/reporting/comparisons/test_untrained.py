import pytest

from geoalloc.allocation.rules import KINDS, resolve_rule, rule_presets
from geoalloc.allocation.widths import Budget
from geoalloc.reporting.fit import known_rules
from tests.allocation.profiles import noisy_profile
from tests.running import make_config


@pytest.mark.slow
def test_every_preset_that_needs_only_a_profile_is_known_at_its_own_widths():
    budget, profile = Budget(12, 2176, 64), noisy_profile()
    known = {rule.allocation: rule.widths for rule in known_rules(budget, [profile])}
    presets = rule_presets().keys() - KINDS.keys() - {"custom"}
    assert len(presets) >= 15
    for name in presets:
        rule = resolve_rule(make_config(f"allocation={name}").allocation)
        assert known[rule.name] == rule.widths(budget, profile), name
