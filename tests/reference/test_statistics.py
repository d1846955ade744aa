import sys

import numpy as np
import pytest

from geoalloc.errors import UserError
from geoalloc.probes.settings import Measure
from geoalloc.reference.profile import statistic_file, stored_profiles
from geoalloc.user_code import pin_function
from tests.references import measuring, save_reference
from tests.resolved import ensure_profile, ensure_widths, find_profile, find_widths, profile_folder
from tests.running import imported_by, make_config

MOVED = """
import numpy as np
from .units import UNIT

def moved(z, h, scale=1):
    return UNIT * scale * np.linalg.norm(h - z, axis=1).mean()
"""
OWN = [
    "+measure.statistics.moved._target_=mine.work.moved",
    "+measure.statistics.rows._target_=theirs.rows",
]


@pytest.fixture(autouse=True)
def write(tmp_path, monkeypatch):
    """Writes the user's modules into the working folder, to be imported afresh."""

    def forget():
        for name in ("mine", "mine.work", "mine.units", "theirs"):
            sys.modules.pop(name, None)

    def write(name, source):
        (tmp_path / name).write_text(source)
        forget()

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    (tmp_path / "mine").mkdir()
    write("mine/__init__.py", "import torch")
    write("mine/units.py", "UNIT = 1")
    write("mine/work.py", MOVED)
    write("theirs.py", "import torch\nrows = lambda z, h: len(z)")
    yield write
    forget()


@pytest.fixture
def overrides(tmp_path):
    return measuring(tmp_path, save_reference(tmp_path / "model"), *OWN)


@pytest.mark.slow
def test_an_edit_remeasures_that_statistic_and_nothing_else(overrides, write):
    def measure(*more):
        config = make_config(*overrides, *more)
        assert find_profile(config) is None
        profile = ensure_profile(config)
        assert profile.clouds.work["rows"]["raw"] == [[24] * 3] * 2
        ratios = [
            np.divide(part.work["moved"]["raw"], part.work["shift"]["raw"])
            for part in (profile, profile.standard_error)
        ]
        return ratios, {
            (path, path.stat().st_mtime_ns) for path in profile_folder(config).iterdir()
        }

    def remeasured(before, factor, *more):
        ratios, after = measure(*more)
        assert np.allclose(ratios, factor)
        assert before < after and len(after - before) == 1
        return after

    ratios, files = measure()
    assert np.allclose(ratios, 1) and len(files) == 3
    root = make_config(*overrides).root_path
    assert list(stored_profiles(root).values()) == [find_profile(make_config(*overrides))]
    files = remeasured(files, 2, "+measure.statistics.moved.scale=2")
    write("mine/work.py", MOVED.replace("UNIT * ", "3 * UNIT * "))
    files = remeasured(files, 3)
    write("mine/units.py", "UNIT = 5")
    remeasured(files, 15)
    (stored,) = stored_profiles(root).values()
    assert sum(name.startswith("moved-") for name in stored.work) == 4


@pytest.mark.slow
def test_a_stored_statistic_is_found_without_importing_it(overrides):
    ensure_profile(make_config(*overrides))
    rule = ["size=tiny", "allocation=topo_raw", "allocation.statistic=moved"]
    imported = imported_by("allocate", *overrides, *rule)
    assert "numpy" in imported and not imported & {"torch", "transformers", "mine", "theirs"}


@pytest.mark.slow
def test_a_failing_statistic_loses_no_profile(overrides, write):
    write("theirs.py", "rows = lambda z, h: None")
    config = make_config(*overrides)
    with pytest.raises(UserError, match="rows returned None"):
        ensure_profile(config)
    assert [path.name for path in profile_folder(config).iterdir()] == ["profile.json"]


def test_the_fingerprint_is_pinned(tmp_path):
    function = pin_function("any", {"_target_": "mine.work.moved", "scale": float("inf")})
    assert statistic_file(function) == "statistic-cff22aaa1f.json"


@pytest.mark.parametrize(
    ("entry", "message"),
    [
        ("mine.work.moved", "needs _target_: module.function"),
        ({"_target_": "moved"}, "needs _target_: module.function"),
        ({"_target_": "mine.absent.moved"}, "found no module mine.absent"),
        ({"_target_": "mine.work.absent"}, "has no attribute 'absent'"),
        ({"_target_": "mine.work.moved", "scael": 2}, "unexpected keyword argument 'scael'"),
        ({"_target_": "broken.f"}, r"broken\.py, line 1"),
    ],
)
def test_a_bad_entry_is_refused_before_any_model_loads(entry, message, write, tmp_path):
    write("broken.py", "def f(")
    with pytest.raises(UserError, match=message):
        Measure(statistics={"own": entry})
        pin_function("own", entry).load("z", "h")


def test_the_example_counts_replaced_neighbours():
    from examples.neighbours import turnover

    def at(*degrees):
        return np.stack([np.cos(np.radians(degrees)), np.sin(np.radians(degrees))], axis=1)

    z = at(0, 10, 90, 100)
    assert turnover(z, 7 * z[:, ::-1], k=1) == 0
    assert turnover(z, at(0, 10, 25, 100), k=1) == 0.25


@pytest.mark.slow
def test_a_rival_s_statistic_joins_a_stored_profile_beside_a_user_s_of_the_same_name(
    overrides, write
):
    write("theirs.py", "rows = lambda z, h, activations, block_input: activations.shape[1]")
    overrides += ["size=tiny", "+measure.statistics.effective_rank._target_=theirs.rows"]
    ensure_profile(make_config(*overrides))
    folder = profile_folder(make_config(*overrides))
    before = {path: path.stat().st_mtime_ns for path in folder.iterdir()}
    for rule in ("effective_rank", "block_influence"):
        config = make_config(*overrides, f"allocation={rule}")
        assert find_profile(config) is None
        widths, work = ensure_widths(config), find_profile(config).work
        name = rule.replace("_", "-")
        assert work["effective_rank"]["raw"] == [48] * 3 != work[name]["raw"]
        same = make_config(*overrides, "allocation=proportional", f"allocation.statistic={name}")
        assert (widths.name, widths.values) == (rule, find_widths(same).values)
    assert {path: path.stat().st_mtime_ns for path in before} == before
    assert len(list(folder.iterdir())) == len(before) + 2


@pytest.mark.slow
def test_an_option_named_like_further_states_stays_an_option(overrides, write):
    write("theirs.py", "rows = lambda z, h, block_input, activations=3: block_input * activations")
    config = make_config(*overrides, "+measure.statistics.rows.block_input=2")
    assert ensure_profile(config).work["rows"]["raw"] == [6] * 3
