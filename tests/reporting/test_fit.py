"""The pooled fit, as a report gives it."""

import numpy as np
import pytest

from geoalloc.allocation.rules import KINDS, Kind, resolve_rule, rule_presets
from geoalloc.allocation.settings import Allocation
from geoalloc.allocation.widths import Budget, coordinates
from geoalloc.reporting.fit import known_rules
from geoalloc.reporting.settings import Filters
from tests.allocation.profiles import noisy_profile, stored
from tests.reporting.sweeps import read_sheet, shaped, write_run, write_search, write_shape
from tests.running import make_config

PLACES = {"uniform": (0, 0), "late": (0.3, 0), "early": (-0.36, 0), "ends": (0, 0.3)}
PLACES |= {"middle": (0, -0.2)}
TRUTH = (-0.04, -0.07, 0.05)


@pytest.fixture
def root(tmp_path):
    for name, place in PLACES.items():
        write_shape(tmp_path, name, shaped(*place), range(3 if name == "ends" else 4), TRUTH)
    return tmp_path


def by(key, rows):
    return {row[key]: row for row in rows}


def sheet(root, name):
    return read_sheet(root / f"report/{name}.csv")


@pytest.mark.slow
def test_a_known_surface_is_found_and_said(root, report):
    text, rows = report()
    for term, slope in zip(sheet(root, "surface"), TRUTH, strict=True):
        assert float(term["t_low"]) < slope < float(term["t_high"])
        assert (term["status"], term["runs"], term["df"]) == ("fitted", "19", "12")
    late = by("allocation", rows)["late"]
    assert (
        float(late["fit_low"])
        < np.dot(TRUTH, coordinates(shaped(0.3, 0)))
        < float(late["fit_high"])
    )
    assert "19 runs of 5 shapes show that shape matters" in text
    assert "lower with wider late layers, wider ends and more even widths" in text
    for name in ("deltas.md", "report.html"):
        assert "show that shape matters" in (root / "report" / name).read_text()


@pytest.mark.slow
def test_fitted_deltas_share_the_baseline_of_the_paired_ones(root, report):
    usual = {row["allocation"]: float(row["fit_delta"] or 0) for row in report()[1]}
    for row in report(baseline="late")[1][1:]:
        assert float(row["fit_delta"]) == pytest.approx(usual[row["allocation"]] - usual["late"])
    text, rows = report(baseline="absent")
    assert {row["allocation"]: float(row["fit_delta"]) for row in rows} == pytest.approx(usual)
    assert "Fitted deltas are against equal widths" in text


@pytest.mark.slow
def test_scaled_runs_copies_and_replicates_leave_the_fit_as_it_was(root, report):
    report()
    before = [row["estimate"] for row in sheet(root, "surface")]
    scaled = {"rule": {"train.width_scaling": "fan_in"}}
    write_shape(root, "scaled", shaped(0.2, 0.2), range(4), shift=1, **scaled)
    write_shape(root, "twin", shaped(0.3, 0), range(4))
    write_shape(root, "late", shaped(0.3, 0), [0], shift=1, replicate=1)
    write_run(root, "broken", 0, "diverged", widths=shaped(0.5, 0))
    text, rows = report()
    assert [row["estimate"] for row in sheet(root, "surface")] == before
    assert by("allocation", rows)["scaled"]["fit_delta"] == ""
    assert "stay out of the fit: scaled." in text
    assert "leaves out diverged runs, which flatters broken" in text
    assert "broken †‡" in text


@pytest.mark.slow
def test_a_rejected_fit_gives_no_fitted_verdict(root, report):
    report()
    write_shape(root, "odd", shaped(0.1, 0.1), range(4), shift=0.1)
    text, rows = report()
    assert "The fit is rejected, so there is no fitted verdict" in text
    assert "shape matters" not in text
    assert {row["status"] for row in sheet(root, "surface")} == {"rejected"}
    assert not any(row["fit_delta"] for row in rows)
    assert by("allocation", rows)["odd"]["verdict"] == "worse"
    assert not sheet(root, "predictions")
    assert not (root / "report/surface.png").exists()


def test_an_undetermined_term_is_named(root, report):
    text, rows = report(only=Filters(allocation="ends,middle"))
    assert "cannot determine tilt, so there is no fitted verdict" in text
    assert [bool(row["estimate"]) for row in sheet(root, "surface")] == [False, True, True]
    assert not any(row["fit_delta"] for row in rows)


def test_a_flat_surface_is_not_resolved(tmp_path, report):
    for name, place in PLACES.items():
        write_shape(tmp_path, name, shaped(*place), range(4), (0, 0, 0))
    assert "do not resolve whether shape matters" in report()[0]


@pytest.mark.slow
def test_untrained_rules_are_predicted_from_the_rule_table(root, report, monkeypatch):
    monkeypatch.setitem(KINDS, "new", Kind(lambda *_: np.array(shaped(0.1, 0.1))))
    stored(root / "profiles/model/profile.json", profile := noisy_profile(0))
    text, _ = report()
    found = by("allocation", sheet(root, "predictions"))
    assert {"cosine", "linear", "new", "dimension_only", "gromov_sphere"} <= found.keys()
    assert not {"uniform", "manual", "function", "calibrated"} & found.keys()
    rule = resolve_rule(Allocation(kind="measured", statistic="topo", space="hyper"))
    widths = rule.widths(Budget(6, 128, 4), profile)
    assert found["topo_hyper"]["widths"] == " ".join(map(str, widths))
    slopes = [float(row["estimate"]) for row in sheet(root, "surface")]
    assert float(found["topo_hyper"]["fit_delta"]) == pytest.approx(
        np.dot(slopes, coordinates(widths))
    )
    outside = [found[name]["outside"] for name in ("new", "linear", "cosine")]
    assert outside == ["False", "False", "True"]  # the hull reaches a tilt of -0.36
    assert "‡ lies outside the explored region" in text
    write_shape(root, "new", shaped(0.1, 0.1), [0])
    report()
    assert "new" not in by("allocation", sheet(root, "predictions"))


@pytest.mark.slow
def test_a_searchs_region_is_its_circle(tmp_path, report, monkeypatch):
    monkeypatch.setitem(KINDS, "new", Kind(lambda *_: np.array([168, 120, 96, 96, 120, 168])))
    write_search(tmp_path)
    for outside in ("False", "True"):  # a bow of 0.23 lies between the hexagon and the circle
        report()
        assert by("allocation", sheet(tmp_path, "predictions"))["new"]["outside"] == outside
        next(tmp_path.glob("searches/*")).joinpath("choice.json").unlink(missing_ok=True)


@pytest.mark.slow
def test_every_preset_that_needs_only_a_profile_is_known_at_its_own_widths():
    budget, profile = Budget(12, 2176, 64), noisy_profile()
    known = {rule.allocation: rule.widths for rule in known_rules(budget, [profile])}
    presets = rule_presets().keys() - KINDS.keys() - {"custom"}
    assert len(presets) >= 15
    for name in presets:
        rule = resolve_rule(make_config(f"allocation={name}").allocation)
        assert known[rule.name] == rule.widths(budget, profile), name
