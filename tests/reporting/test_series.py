"""Protocols that differ in one setting."""

import math
from dataclasses import asdict

import pytest

from geoalloc.reporting.comparison import compare
from geoalloc.reporting.metric import OWN_LOSS
from geoalloc.reporting.series import find_series
from geoalloc.reporting.settings import ReportConfig
from geoalloc.runs import find_runs
from geoalloc.settings import CONF, hashed_settings
from tests.reporting.sweeps import read_sheet, write_run, write_seeds
from tests.running import make_config


def rates(root, losses):
    for rate, own in zip((3e-4, 6e-4, 1.2e-3, 2.4e-3), losses, strict=False):
        write_seeds(root, "uniform", own, settings={"train.lr": rate})


def series_of(root):
    found = find_series(compare(find_runs(root), ReportConfig(root=str(root)), OWN_LOSS))
    return {each.title: [*each.points] for each in found}


@pytest.mark.parametrize(
    ("losses", "best", "end"),
    [
        ([[3.5, 3.6], [3.3, 3.4], [3.4, 3.5]], "0.0006, with a mean loss of 3.3500", None),
        ([[3.5], [3.4], [3.3]], "0.0012, with a mean loss of 3.3000", "highest"),
        ([[3.1], [3.4], [3.3]], "0.0003, with a mean loss of 3.1000", "lowest"),
        ([[3.5], [3.4], ["unfinished"]], "0.0006, with a mean loss of 3.4000", "highest"),
        # A rate that diverged bounds the sweep, and its surviving seed cannot win.
        ([[3.5, 3.6], [3.3, 3.4], [3.0, "diverged"]], "0.0006, with a mean loss of 3.3500", None),
        # A lucky seed that only one rate has does not count.
        ([[3.5, 1.0], [3.3], [3.4]], "0.0006, with a mean loss of 3.3000", None),
    ],
)
def test_a_rate_sweep_names_its_winner(losses, best, end, tmp_path, report):
    rates(tmp_path, losses)
    text, _ = report()
    assert f"The best rate for uniform is train.lr={best}" in text
    assert f"That is the {end} rate" in text if end else "Extend the sweep" not in text
    rows = read_sheet(tmp_path / "report/across.csv")
    assert [row["value"] for row in rows if row["best_rate"] == "True"] == [best[:6]]
    assert not any(row["delta"] for row in rows)


@pytest.mark.slow
def test_a_delta_is_stated_as_compute(tmp_path, report):
    for steps in (100, 200, 800):
        loss, settings = 4 - 0.1 * math.log(steps), {"train.steps": steps, "data.max_tokens": steps}
        write_seeds(tmp_path, "uniform", [loss, loss + 0.5], settings=settings)
        write_seeds(tmp_path, "good", [loss - 0.019, loss + 0.479], settings=settings)
    text, _ = report()
    good = read_sheet(tmp_path / "report/across.csv")[3:]
    for row in good:
        assert float(row["compute_share"]) == pytest.approx(math.expm1(0.02 / 0.1))
        assert float(row["compute_low"]) == pytest.approx(math.expm1(-float(row["t_high"]) / 0.1))
    assert [row["extrapolated"] for row in good] == ["False", "False", "True"]
    assert "good is worth +22.1% at 100 steps, +22.1% at 200 steps and +22.1% at 800" in text
    write_seeds(tmp_path, "uniform", [9.0, 9.5], settings={"train.steps": 1600})
    assert "Some Δ are not stated as compute: more compute does not improve" in report()[0]
    shares = [row["compute_share"] for row in read_sheet(tmp_path / "report/across.csv")[4:]]
    assert [*map(bool, shares)] == [True, True, False]
    write_seeds(tmp_path, "uniform", [3.0, 3.5], settings={"train.steps": 1601})
    assert "No Δ is stated as compute: that takes the baseline at amounts" in report()[0]


@pytest.mark.slow
def test_our_own_sizes_are_worth_their_flops_unless_their_tokens_differ(tmp_path, report):
    flops = []
    for size, loss in (("128m", 3.6), ("440m", 3.3)):
        write_preset(tmp_path, f"size={size}", losses={"uniform": loss, "cosine": loss - 0.01})
        flops.append(make_config(f"size={size}").size.flops_per_token)
    report()
    share = float(read_sheet(tmp_path / "report/across.csv")[-1]["compute_share"])
    assert share == pytest.approx((flops[1] / flops[0]) ** (0.01 / 0.3) - 1)
    write_preset(tmp_path, "size=tiny", losses={"uniform": 4.0, "cosine": 3.9})
    assert "No Δ is stated as compute: these losses are measured on different" in report()[0]


def write_preset(root, *overrides, losses=None):
    """A run with the protocol that these real presets give."""
    config = make_config(*overrides)
    size, train = config.size, config.train
    settings = {f"size.{key}": value for key, value in hashed_settings(size).items()}
    settings |= {f"train.{key}": value for key, value in hashed_settings(train).items()}
    settings |= {"train.steps": int(train.tokens / train.batch_size / size.context)}
    settings |= {"data.max_tokens": train.tokens, "size.tokenizer": asdict(size)["tokenizer"]}
    parameters = size.parameters([size.width] * size.layers)
    for rule, loss in (losses or {"uniform": 3.0, "cosine": 3.0}).items():
        write_run(root, rule, 0, loss, size=size.name, settings=settings, parameters=parameters)


@pytest.mark.slow
def test_a_size_is_one_setting_whatever_its_preset_sets(tmp_path):
    for path in CONF.glob("size/*.yaml"):
        write_preset(tmp_path, f"size={path.stem}")
    sizes = ["tiny", "study", "small", "128m", "256m", "440m"]  # in order of compute
    assert series_of(tmp_path) == {"Across size": sizes}
    write_preset(tmp_path, "size=128m", "train.lr=5e-4", losses={"uniform": 3.0})
    assert series_of(tmp_path) == {
        "Across train.lr, at size 128m": ["0.0005", "0.0006"],
        "Across size": sizes,
    }


@pytest.mark.slow
def test_a_recipe_is_one_setting_whatever_its_preset_sets(tmp_path):
    for path in CONF.glob("recipe/*.yaml"):
        write_preset(tmp_path, "size=study", f"recipe={path.stem}")
    assert series_of(tmp_path) == {"Across recipe": ["adamw", "muon"]}


def test_a_grid_gives_a_series_along_each_line(tmp_path):
    for size, layers, rate in (("a", 2, 0.1), ("b", 4, 0.2)):
        for muon in ({}, {"train.optimizer": "muon", "size.tied": False, "train.lr": 3 * rate}):
            settings = {"size.layers": layers, "train.lr": rate} | muon
            write_run(tmp_path, "uniform", 0, 3.0, size=size, settings=settings, parameters=layers)
    found = series_of(tmp_path)
    assert [labels for title, labels in found.items() if "Across size" in title] == [["a", "b"]] * 2
    for size in "ab":
        assert "muon" in found[f"Across recipe, at size {size}"]
    assert len(found) == 4


def test_two_settings_at_once_make_no_series(tmp_path):
    write_run(tmp_path, "uniform", 0, 3.0, settings={"train.lr": 1, "train.clip": 1})
    write_run(tmp_path, "uniform", 0, 3.0, settings={"train.lr": 2, "train.clip": 2})
    assert not series_of(tmp_path)
    write_run(tmp_path, "uniform", 0, 3.0, settings={"train.lr": 2, "train.clip": 5})
    assert series_of(tmp_path) == {"Across train.clip": ["2", "5"]}
