"""New rules and statistics: built in, as a preset, or as the user's own function."""

import json
import sys

import numpy as np
import pytest

from geoalloc import machine, measure_profile, schedule
from geoalloc.allocation.measurements import read_profile
from geoalloc.allocation.rules import KINDS, Kind, resolve_rule
from geoalloc.allocation.settings import Allocation
from geoalloc.allocation.widths import Budget
from geoalloc.errors import UserError
from geoalloc.geometry.work import STATISTICS
from tests import running
from tests.allocation.profiles import noisy_profile, stored
from tests.references import SMALL, TEXTS, tiny_model, tiny_tokenizer

BUDGET = Budget(4, 100, 1)


@pytest.fixture
def rule(tmp_path, monkeypatch):
    """Writes the user's module, and resolves its function `mine`."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr(sys, "dont_write_bytecode", True)

    def resolve(source, options=None, **settings):
        sys.modules.pop("ideas", None)
        (tmp_path / "ideas.py").write_text(source)
        function = {"_target_": "ideas.mine", **(options or {})}
        return resolve_rule(Allocation(kind="function", function=function, **settings))

    yield resolve
    sys.modules.pop("ideas", None)


@pytest.mark.slow
def test_one_row_makes_a_rule(monkeypatch):
    def rising(rule, budget, _):
        return budget.share(np.arange(1.0, budget.layers + 1), rule.options.floor)

    monkeypatch.setitem(KINDS, "rising", Kind(rising, ("floor", "order", "seed")))
    config = running.make_config("allocation=rising", "allocation.order=reversed")
    found = resolve_rule(config.allocation)
    assert (found.name, found.widths(BUDGET, None)) == ("rising_reversed", [160, 120, 80, 40])


@pytest.mark.slow
def test_one_entry_makes_a_statistic_that_is_measured_and_allocated_from(monkeypatch, tmp_path):
    monkeypatch.setattr(machine, "cores", lambda: 1)  # a worker would not see the entry
    monkeypatch.setitem(
        STATISTICS, "spread", lambda pair: pair.space.distance(pair.h.distances).std()
    )
    profile = measure_profile(tiny_model(), tiny_tokenizer(), TEXTS, **SMALL, progress=False)
    (file := tmp_path / "profile.json").write_text(json.dumps(profile))
    found = resolve_rule(running.make_config("allocation=spread_hyper").allocation)
    expected = schedule(profile["work"]["spread"]["hyper"], profile["dimension"], 4, 100, 1)
    assert (found.name, found.widths(BUDGET, read_profile(file))) == ("spread_hyper", expected)


@pytest.mark.slow
def test_a_users_preset_can_extend_a_built_in_one(tmp_path):
    (tmp_path / "allocation").mkdir()
    (tmp_path / "allocation/sharp.yaml").write_text("defaults: [topo_hyper, _self_]\nsmoothing: 0")
    reference, out = stored(tmp_path / "profile.json", noisy_profile()), tmp_path / "widths.json"
    settings = ["allocation=sharp", f"root={tmp_path}", reference, f"out={out}"]
    running.geoalloc("allocate", *settings, "--config-dir", str(tmp_path))
    rule = json.loads(out.read_text())["rule"]
    assert (rule["statistic"], rule["space"], rule["smoothing"]) == ("topo", "hyper", 0)


@pytest.mark.slow
def test_an_unknown_kind_is_refused_with_the_settings():
    with pytest.raises(UserError, match=r"allocation\.kind must be one of uniform, .* 'spiral'"):
        running.make_config("allocation.kind=spiral")


@pytest.mark.parametrize(
    ("weights", "settings", "widths"),
    [
        ("[1, 2, 3, 4]", {}, [40, 80, 120, 160]),
        ("[1e300, 2e300, 3e300, 4e300]", {"order": "reversed"}, [160, 120, 80, 40]),
        ("[0, 1, 2, 2]", {}, [25, 75, 150, 150]),
        ("[1, 9, 10, 20]", {"floor": 0.9}, [90, 90, 90, 130]),
        ("[1, 1, 1, 0]", {"floor": 1e-9}, [133, 133, 133, 1]),
        ("[1, 1, 1, 0]", {"floor": 0}, [134, 133, 133, 0]),
    ],
)
def test_weights_are_floored_and_rounded_within_the_budget(rule, weights, settings, widths):
    own = rule(f"mine = lambda layers: {weights}", **settings)
    assert own.needs is None
    assert own.widths(BUDGET, None) == widths


def test_a_function_that_names_a_profile_gets_the_public_one_and_its_options(rule):
    own = rule(
        "def mine(layers, profile, cap): return [min(cap, d) for d in profile['dimension'][:4]]",
        {"cap": float("inf")},
    )
    profile = noisy_profile(noise=0)  # its dimensions start 4.3, 3.4, 4.2, 5.5
    assert (own.name, own.needs) == ("mine", "profile")
    assert own.widths(BUDGET, profile) == [99, 78, 97, 126]
    assert (own.settings["function"], own.settings["function.cap"]) == ("ideas.mine", "inf")


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("mine = lambda layers: [1, 2]", "has 2 weights, not 4"),
        ("mine = lambda layers: [1, -1, 1, 1]", "one finite, non-negative number"),
        ("mine = lambda layers: [1, float('nan'), 1, 1]", "one finite, non-negative number"),
        ("mine = lambda layers: None", "one finite, non-negative number"),
        ("mine = lambda layers: [0] * layers", "is 0 in every layer"),
        ("mine = lambda layers: 1 / 0", "mine raised ZeroDivisionError"),
        ("mine = lambda layers, power: [1] * layers", "missing a required argument: 'power'"),
        ("import random\nmine = lambda n: [random.random() for _ in range(n)]", "Seed it"),
        ("mine = 3", "is not a function"),
        ("other = 3", "has no attribute 'mine'"),
        ("import absent", "No module named 'absent'"),
    ],
)
def test_a_function_that_gives_no_weights_is_named(rule, source, message):
    with pytest.raises(UserError, match=message):
        rule(source).widths(BUDGET, None)


def test_a_function_that_is_edited_before_its_import_is_refused(rule, tmp_path):
    own = rule("mine = lambda layers: [1, 2, 3, 4]")
    (tmp_path / "ideas.py").write_text("mine = lambda layers: [4, 3, 2, 1]")
    with pytest.raises(UserError, match=r"ideas\.py changed"):
        own.widths(BUDGET, None)


def test_an_imported_function_keeps_the_identity_that_it_was_imported_with(rule, tmp_path):
    first = rule("mine = lambda layers, k=1: [1, 2, 3, 4]")
    widths = first.widths(BUDGET, None)
    (tmp_path / "ideas.py").write_text("mine = lambda layers, k=1: [4, 3, 2, 1]")
    again = resolve_rule(Allocation(kind="function", function={"_target_": "ideas.mine", "k": 2}))
    assert again.widths(BUDGET, None) == widths
    assert again.settings["function source"] == first.settings["function source"]


@pytest.mark.parametrize("arguments", ["power=1, profile=None", "*, profile, power=1"])
def test_the_profile_is_passed_by_name(rule, arguments):
    own = rule(f"def mine(layers, {arguments}): return profile['dimension'][:layers] * power")
    assert own.widths(BUDGET, noisy_profile(noise=0)) == [99, 78, 97, 126]
