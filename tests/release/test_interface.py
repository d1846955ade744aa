"""Names, arguments, keys and options may be added. None may go, move or change its default."""

import pytest

from tests.release import usage
from tests.release.released import GEOMETRY_ROUNDING, RELEASED, ROUNDING, assert_holds


def test_every_verb_is_still_listed(tmp_path):
    assert set(usage.verbs(tmp_path)) >= set(RELEASED["defaults"])


@pytest.mark.slow
@pytest.mark.parametrize("verb", RELEASED["defaults"])
def test_every_key_keeps_its_default(tmp_path, verb):
    assert_holds(usage.defaults(tmp_path, verb), RELEASED["defaults"][verb])


@pytest.mark.slow
def test_every_group_keeps_its_options(tmp_path):
    now = usage.group_options(tmp_path)
    for group, options in RELEASED["options"].items():
        assert set(now[group]) >= set(options), group


@pytest.mark.slow
@pytest.mark.parametrize("name", RELEASED["signatures"])
def test_a_released_call_still_means_the_same(name):
    now, released = usage.signatures()[name], RELEASED["signatures"][name]
    assert [each for each in now if each in released] == released
    positional = [each for each in released if each[1] != "KEYWORD_ONLY"]
    assert now[: len(positional)] == positional
    for added, kind, default in (each for each in now if each not in released):
        assert default != "required" or kind.startswith("VAR_"), added


def test_the_array_functions_return_the_released_values():
    assert_holds(usage.function_values(), RELEASED["function_values"], ROUNDING)


@pytest.mark.slow
def test_measure_profile_returns_a_dict_with_the_released_keys_and_values():
    profile = usage.measured_profile(usage.STORED)
    assert_holds(profile, RELEASED["measure_profile"], GEOMETRY_ROUNDING)
