import logging
from dataclasses import replace

import pytest

from geoalloc import schedule
from geoalloc.allocation.rules import resolve_rule, rule_name, rule_presets
from geoalloc.allocation.settings import Allocation
from geoalloc.errors import UserError
from geoalloc.logs import warn_once
from geoalloc.settings import CONF
from tests.allocation.profiles import noisy_profile, stored
from tests.resolved import ensure_widths, find_widths
from tests.running import make_config

RULES = sorted(rule_presets())
PARAMETERS = {"128m": 127_126_272, "256m": 257_065_984, "440m": 440_212_608}
PROFILE = noisy_profile(settings={"epsilon": 1e-4, "points": 256, "seed": 0})
# Looking for this reference is an error of its own.
ABSENT = "reference.source=/no/such/profile.json"


@pytest.fixture(scope="module")
def configure(tmp_path_factory):
    root = tmp_path_factory.mktemp("root")
    reference = stored(root / "profile.json", PROFILE)
    return lambda *overrides: make_config(f"root={root}", reference, *overrides)


@pytest.fixture(scope="module")
def sizes():
    return [make_config(f"size={path.stem}").size for path in (CONF / "size").glob("*.yaml")]


@pytest.fixture
def warnings(caplog, monkeypatch):
    warn_once.cache_clear()
    monkeypatch.setattr(logging.getLogger("geoalloc"), "propagate", True)
    return caplog


# These need a model or a module, so other files cover them. custom is measured.
ELSEWHERE = {"calibrated", "block_influence", "effective_rank", "function", "measured"}


@pytest.mark.slow
@pytest.mark.parametrize("rule", sorted(set(RULES) - ELSEWHERE))
def test_every_rule_has_the_uniform_parameter_count_at_every_size(rule, configure, sizes):
    needs = {"manual": ["allocation.widths=[1]"], "custom": ["allocation.statistic=shift"]}
    needs |= {"proportional": needs["custom"], "shape": ["allocation.tilt=0.3"]}
    config = configure(f"allocation={rule}", *needs.get(rule, []))
    names = {"custom": "shift_raw", "proportional": "proportional_shift_raw"}
    assert rule_name(config.allocation) == names.get(rule, rule.replace("-", "_"))
    for size in sizes:
        uniform = [size.width] * size.layers
        if rule == "manual":
            config.allocation.widths = [size.width + 16, size.width - 16, *uniform[2:]]
        widths = ensure_widths(replace(config, size=size)).values
        assert len(widths) == size.layers
        assert (widths == uniform) == (rule == "uniform")
        assert size.parameters(widths) == PARAMETERS.get(size.name, size.parameters(uniform))


def test_tapers(configure):
    cosine = "3264 3200 3072 2880 2624 2304 2048 1728 1472 1280 1152 1088"
    config = configure("allocation=cosine")
    widths = ensure_widths(config)
    assert widths.headline(config.size) == "cosine, size 128m: 127,126,272 parameters"
    assert " ".join(map(str, widths.values)) == cosine
    config = configure("allocation=linear", "size=tiny", "allocation.taper=-0.75")
    assert ensure_widths(config).values == [48, 144, 240, 336]
    assert ensure_widths(configure("allocation=cosine", "size.layers=1")).values == [2176]


def test_measured_rules_read_their_own_curve(configure):
    def expected(work, **options):
        return schedule(work, PROFILE.dimension, 12, 2176, 64, **options)

    def actual(rule):
        return ensure_widths(configure(f"allocation={rule}")).values

    work = PROFILE.work
    assert actual("gromov_sphere") == expected(work["gromov"]["sphere"])
    assert actual("anti_topo_raw") == expected(work["topo"]["raw"][::-1])
    assert actual("dimension_only") == expected([1] * 12)
    assert actual("topo_hyper_mean") == expected(work["topo"]["hyper"], exponent="mean")
    assert actual("topo_hyper_neurons") == expected(work["topo"]["hyper"], width_unit="neurons")
    assert actual("topo_hyper_reversed") == expected(work["topo"]["hyper"])[::-1]
    assert sorted(actual("topo_hyper_permuted")) == sorted(expected(work["topo"]["hyper"]))


def test_both_spellings_of_the_control_are_one_config(configure):
    assert configure("allocation=anti-topo-raw") == configure("allocation=anti_topo_raw")


@pytest.mark.slow
def test_the_shuffle_is_pinned_and_follows_only_its_own_seed(configure):
    def shuffled(*overrides):
        manual = ["allocation=manual", "size=small", "size.width=16", "allocation.order=permuted"]
        widths = "allocation.widths=[1,2,3,4,5,6,7,100]"
        return ensure_widths(configure(*manual, widths, *overrides)).values

    # The order of `printf 0:N | sha256sum`, for N from 0 to 7.
    assert shuffled() == shuffled("seed=5") == [100, 5, 4, 3, 7, 1, 6, 2]
    assert shuffled("allocation.seed=1") != shuffled()


def test_the_name_follows_the_settings():
    topo = {"kind": "measured", "statistic": "topo", "space": "hyper"}
    assert rule_name(Allocation(**topo | {"space": "sphere"})) == "topo_sphere"
    assert rule_name(Allocation(**topo | {"statistic": "mine"})) == "mine"
    assert rule_name(Allocation(**topo, smoothing=0)) == "topo_hyper"
    assert rule_name(Allocation(**topo, label="sharp")) == "sharp"
    assert rule_name(Allocation(kind="cosine", order="reversed")) == "cosine_reversed"
    assert rule_name(Allocation(order="reversed")) == "uniform"


def test_the_rule_holds_only_what_bears_on_it(configure):
    def rule(name):
        return ensure_widths(configure(f"allocation={name}")).rule

    assert rule("uniform") == {"kind": "uniform"}
    assert rule("cosine") == {
        "kind": "cosine",
        "taper": 0.5,
        "order": "original",
        "size.multiple": 64,
    }
    topo = rule("topo_hyper")
    assert (topo["reference"], topo["smoothing"], topo["measure.points"]) == ("made-up", 0.08, 256)
    assert rule("gromov_raw").keys() - topo.keys() == {"measure.epsilon"}
    assert rule("topo_hyper_permuted").keys() - topo.keys() == {"seed"}
    assert topo.keys() - rule("topo_hyper_mean").keys() == {"width_unit"}
    assert not {"statistic", "smoothing", "measure.points"} & rule("dimension_only").keys()


@pytest.mark.parametrize(
    ("rule", "setting"),
    [
        ("uniform", "order=reversed"),
        ("cosine", "floor=0.9"),
        ("topo_hyper", "seed=3"),
        ("topo_hyper", "taper=0.2"),
        ("topo_hyper_mean", "width_unit=neurons"),
        ("dimension_only", "sensitivity=[2.0]"),
    ],
)
def test_a_setting_meant_for_another_rule_changes_nothing(rule, setting, configure):
    plain = ensure_widths(configure(f"allocation={rule}"))
    config = configure(f"allocation={rule}", f"allocation.{setting}")
    assert find_widths(config) == ensure_widths(config) == plain


def test_an_order_that_moves_nothing_is_named(configure, warnings):
    widths = "allocation.widths=[100,284,284,100]"
    ensure_widths(configure("allocation=manual", "size=tiny", widths, "allocation.order=reversed"))
    assert "leaves manual_reversed's widths as they were" in warnings.text


def test_a_users_statistic(tmp_path):
    profile = noisy_profile()
    profile.work["mine"] = {"raw": list(range(12))}
    reference = stored(tmp_path / "profile.json", profile)
    config = make_config(
        f"root={tmp_path}", reference, "allocation=custom", "allocation.statistic=mine"
    )
    assert ensure_widths(config).values == schedule(range(12), profile.dimension, 12, 2176, 64)
    config.allocation.statistic = "yours"
    with pytest.raises(UserError, match=r"no work for yours/raw.*mine/raw"):
        ensure_widths(config)


def test_an_unmeasured_reference_gives_none_and_a_mistyped_statistic_an_error(tmp_path):
    (tmp_path / "config.json").write_text("{}")
    (tmp_path / "text.txt").write_text("Some text.")
    data = ["data=files", f"data.path={tmp_path / 'text.txt'}"]
    config = make_config(
        f"root={tmp_path}", f"reference.source={tmp_path}", *data, "allocation=topo_raw"
    )
    assert find_widths(config) is None
    config.allocation.statistic = "tpoo"
    with pytest.raises(UserError, match=r"one of topo, gromov, shift, .*, not 'tpoo'"):
        ensure_widths(config)


@pytest.mark.slow
def test_rules_without_a_profile_leave_the_reference_alone(tmp_path):
    for rule in ("uniform", "cosine", "linear"):
        widths = ensure_widths(make_config(f"root={tmp_path}", ABSENT, f"allocation={rule}"))
        assert sum(widths.values) == 12 * 2176 and "reference" not in widths.rule
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("allocation=topo_hyper allocation.floor=1.1", "budget is below the floor"),
        ("allocation=manual allocation.widths=[384,384]", "has 2 values.*4 layers"),
        ("allocation=manual allocation.widths=[192,192,192,190]", "= 768. Add 2"),
        ("allocation=cosine allocation.taper=0.99", "no neurons"),
    ],
)
def test_faults_of_size_come_before_the_reference(overrides, message, tmp_path):
    config = make_config(f"root={tmp_path}", ABSENT, "size=tiny", *overrides.split())
    for function in (find_widths, ensure_widths):
        with pytest.raises(UserError, match=message):
            function(config)


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("kind", "spiral"),
        ("space", "flat"),
        ("smoothing", -1),
        ("regularity", 0),
        ("exponent", "median"),
        ("width_unit", "bytes"),
        ("floor", float("nan")),
        ("taper", 1),
        ("order", "sorted"),
        ("seed", -1),
        ("widths", [192, -1]),
        ("widths", [[192]]),
        ("sensitivity", [-1]),
    ],
)
def test_impossible_settings(key, value):
    with pytest.raises(UserError, match=f"allocation.{key}"):
        resolve_rule(Allocation(**{key: value}))


@pytest.mark.parametrize(("kind", "key"), [("manual", "widths"), ("measured", "statistic")])
def test_rules_that_need_a_setting(kind, key):
    with pytest.raises(UserError, match=f"allocation.{key}="):
        resolve_rule(Allocation(kind=kind))
