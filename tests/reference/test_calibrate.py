"""Calibrating a tiny model, the calibrated rule, and the check of schedules."""

import json
import logging
import math
import shutil
from dataclasses import replace

import numpy as np
import pytest

from geoalloc import schedule
from geoalloc.allocate import allocate
from geoalloc.allocation.rules import resolve_rule
from geoalloc.allocation.settings import Allocation
from geoalloc.calibrate import calibrate, rules_to_check
from geoalloc.cli import command as app
from geoalloc.cli.presets import named_rules
from geoalloc.errors import UserError
from geoalloc.inputs import Inputs
from geoalloc.logs import warn_once
from geoalloc.probes.narrowing import WidthCurves
from geoalloc.reference.calibration import ScheduleCheck
from geoalloc.reference.profile import PROFILE
from geoalloc.reference.settings import Calibrate
from geoalloc.reference.tables import print_check
from geoalloc.terminal import console
from tests.references import SMALL_OVERRIDES, measuring, save_reference
from tests.resolved import (
    calibration_of,
    ensure_profile,
    ensure_widths,
    find_widths,
    profile_folder,
)
from tests.running import imported_by, make_config

SMALL = ["reference.device=cpu", "calibrate.sequences=4", "calibrate.length=32"]
SMALL += ["calibrate.check_sequences=4"]
CALIBRATED = Allocation(kind="calibrated")


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    """The overrides of a finished calibration. The first is its root."""
    folder = tmp_path_factory.mktemp("calibrate")
    overrides = measuring(folder, save_reference(folder / "toy"), *SMALL, "data.probe_share=0.6")
    calibration_of(make_config(*overrides)).ensure()
    return overrides


@pytest.fixture
def copied(finished, tmp_path):
    """A config with its own copy of that root."""
    config = make_config(*finished)
    shutil.copytree(config.root_path, tmp_path / "root")
    return replace(config, root=str(tmp_path / "root"))


@pytest.fixture
def warnings(caplog, monkeypatch):
    warn_once.cache_clear()
    monkeypatch.setattr(logging.getLogger("geoalloc"), "propagate", True)
    return caplog


def rules_named(names):
    app.register("calibrate")
    return named_rules("calibrate.rules", names)


def checked_rules(config, listed):
    rules = [resolve_rule(each) for each in (Allocation(), *listed, config.allocation)]
    measured = calibration_of(config).ensure(), ensure_profile(config)
    return rules_to_check(rules, config.calibrate.budget, *measured)


def ensure_check(config, rules):
    check = ScheduleCheck(Inputs().measured_profile(config), config.calibrate, rules)
    check.ensure()
    return check


def plant(config, **fit):
    path = calibration_of(config).path
    stored = json.loads(path.read_text())
    stored["fit"] |= fit
    path.write_text(json.dumps(stored))


@pytest.mark.slow
def test_the_command_prints_the_stored_numbers_and_repeats_nothing(finished, capsys, caplog):
    config = make_config(*finished)
    listed = [Allocation(kind="cosine"), Allocation(kind="measured", statistic="topo"), CALIBRATED]
    rules = checked_rules(config, listed)
    check = json.loads(ensure_check(config, rules).path.read_text())
    caplog.clear()
    named = make_config(*finished, "calibrate.rules=[calibrated,topo_raw,cosine]")
    calibrate(named, Inputs())
    assert "Loading" not in caplog.text
    printed, path = capsys.readouterr().out, calibration_of(config).path
    stored = json.loads(path.read_text())
    assert (stored["format"], stored["model"], len(stored["answers"]["ranking"])) == (1, "toy", 13)
    assert f"{stored['fit']['C'][2]:.3g}" in printed
    assert path.with_suffix(".png").read_bytes().startswith(b"\x89PNG")
    assert list(check["rules"]) == ["uniform", "cosine", "topo_raw", "calibrated"]
    assert {sum(widths) for widths in check["schedules"]} == {36}
    uniform, cosine = (
        check["losses"][check["schedules"].index(w)] for w in ([12] * 3, [18, 12, 6])
    )
    paired = np.subtract(cosine, uniform)
    cells = [f"{np.mean(cosine):.4f}", f"{paired.mean():+.4f}", f"{paired.std(ddof=1) / 2:.4f}"]
    assert ["cosine", *cells, "6", "to", "18", "0"] in map(str.split, printed.splitlines())


def test_an_unknown_rule_is_named():
    with pytest.raises(UserError, match=r"Each of calibrate\.rules must be .* not cosin\."):
        rules_named([*Calibrate().rules, "cosin"])


def test_an_interrupt_costs_one_layer(copied, monkeypatch):
    path, measured, real = calibration_of(copied).path, [], WidthCurves.measure
    expected = path.read_text()
    path.unlink()

    def measure(curves, layer):
        measured.append(layer)
        if len(measured) == 3:
            raise KeyboardInterrupt
        return real(curves, layer)

    monkeypatch.setattr(WidthCurves, "measure", measure)
    with pytest.raises(KeyboardInterrupt):
        calibration_of(copied).ensure()
    calibration_of(copied).ensure()
    assert measured == [0, 1, 2, 2] and path.read_text() == expected
    assert not list(path.parent.glob("unfinished-*"))


def test_layers_from_other_weights_are_not_mixed_in(copied):
    path = calibration_of(copied).path
    expected = path.read_text()
    path.unlink()
    other = json.loads(expected)
    other["settings"]["dtype"] = "bfloat16"
    other["layers"].reverse()
    path.with_name(f"unfinished-{path.name}").write_text(json.dumps(other))
    calibration_of(copied).ensure()
    assert path.read_text() == expected


def test_the_rule_calibrates_on_first_need(copied, capsys):
    config = replace(copied, allocation=make_config("allocation=calibrated").allocation)
    calibration_of(config).path.unlink()
    assert find_widths(config) is None
    widths, fit = ensure_widths(config), calibration_of(config).ensure().fit
    expected = schedule(np.maximum(fit["lambda_C"], 0), np.divide(3, fit["a"]), 12, 2176, 64)
    assert widths == find_widths(config) and widths.values == expected
    assert (widths.rule["reference"], widths.rule["calibrate.sequences"]) == ("toy", 4)
    allocate(config, Inputs())
    assert "calibrated from toy, size 128m: 127,126,272 parameters" in capsys.readouterr().out


@pytest.mark.slow
def test_stored_widths_need_no_heavy_import(finished):
    imported = imported_by("train", *finished, "allocation=calibrated", "dry_run=true")
    assert "numpy" in imported and not {"torch", "scipy", "matplotlib"} & imported


def test_a_negative_lambda_gets_the_floor_and_a_rising_error_is_refused(copied, warnings):
    config = replace(copied, allocation=CALIBRATED)
    plant(config, **{"lambda": [1, -1, 1], "lambda_C": [1, -1, 1]})
    assert min(ensure_widths(config).values) == 576
    plant(config, a=[1, 1, -0.2])
    with pytest.raises(UserError, match="layer 3 does not fall with width"):
        find_widths(config)
    rules = checked_rules(config, [])
    assert list(rules) == ["uniform"] and "calibrated is left out" in warnings.text
    with pytest.raises(UserError, match="layer 3 does not fall with width"):
        calibrate(config, Inputs())


def test_the_check_takes_your_own_rule_and_reports_its_caps(copied, capsys):
    config = replace(
        copied,
        allocation=Allocation(kind="cosine", taper=0.75),
        calibrate=replace(copied.calibrate, budget=0.75),
    )
    listed = [Allocation(kind="cosine", taper=0.25)]
    rules = checked_rules(config, listed)
    assert [rule.widths for rule in rules.values()] == [[36] * 3, [45, 36, 27], [48, 48, 12]]
    check = ensure_check(config, rules)
    assert check.path.name == "check-7c1510133c.json"
    print_check(console(), check.ensure(), rules)
    printed = capsys.readouterr().out
    assert "cosine #2 is capped at the original width in these layers: 1." in printed


@pytest.mark.slow
def test_a_run_of_unequal_widths_calibrates_a_run_that_trains(toy):
    manual = ("allocation=manual", "allocation.widths=[128,48,16]")
    toy.train(*manual)
    source = [f"reference.source={toy.folder(*manual)}", *SMALL_OVERRIDES, *SMALL]
    overrides = [*source, "data.probe_share=0.3", "allocation=calibrated", "calibrate.budget=0.5"]
    result = toy.train(*overrides).result
    assert (result.status, result.allocation) == ("finished", "calibrated")
    assert sum(result.widths) == 3 * 64
    config = toy.config(*overrides)
    calibration = calibration_of(config).ensure()
    assert [row.kept[-1] for row in calibration.layers] == [64, 24, 8]
    uniform = checked_rules(config, [])["uniform"]
    assert vars(uniform) == {"widths": [40, 40, 16], "capped": [3]}


@pytest.mark.slow
def test_a_profile_alone_is_refused(finished, tmp_path):
    profile = profile_folder(make_config(*finished)) / PROFILE
    config = make_config(f"reference.source={profile}", f"root={tmp_path}", "allocation=calibrated")
    with pytest.raises(UserError, match=r"is only its profile\. Name the model"):
        find_widths(config)


def test_the_fingerprint_is_pinned_and_holds_the_curves_settings_only(copied):
    def name(**settings):
        return calibration_of(replace(copied, calibrate=Calibrate(**settings))).path.name

    assert name() == name(rules=[], budget=0.5, check_sequences=2) == "calibrate-0bc4000db0.json"
    changes = dict.fromkeys(["sequences", "length", "tokens_per_neuron", "seed"], 40)
    changes |= {"widths": [0.125, 0.25, 0.5], "spliced": [0.5]}
    assert len({name(), *(name(**{key: value}) for key, value in changes.items())}) == 7


@pytest.mark.parametrize(
    ("key", "values"),
    [
        ("widths", [[0.125, 0.5], [0, 0.125, 0.5], [0.125, 0.5, 1], [0.5, 0.25, 0.125], [[1]] * 3]),
        ("spliced", [[], [0.3], [0.5, 0.5], [math.nan]]),
        ("tokens_per_neuron", [19]),
        ("sequences", [3]),
        ("length", [2]),
        ("seed", [-1]),
        ("rules", [[["cosine"]]]),
        ("budget", [0, 1, math.nan]),
        ("check_sequences", [1]),
    ],
)
def test_bad_settings_name_their_key(key, values):
    for value in values:
        with pytest.raises(UserError, match=f"calibrate.{key}"):
            Calibrate(**{key: value})
