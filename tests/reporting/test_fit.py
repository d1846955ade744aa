"""The pooled fit and the searches, as a report gives them."""

import numpy as np
import pytest

from geoalloc.allocation.rules import KINDS, Kind, resolve_rule
from geoalloc.allocation.settings import Allocation
from geoalloc.allocation.widths import Budget, coordinates
from geoalloc.reporting.settings import Filters
from tests.allocation.profiles import noisy_profile, stored
from tests.reporting.sweeps import read_sheet, shaped, write_run, write_search, write_shape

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


INTERVAL = {"delta": -0.016, "t_low": -0.02, "diverged": 0}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("verdict", "said"),
    [
        ({}, "No verdict yet: the search chose widths 144 112 96 104 132 180"),
        (INTERVAL | {"confirmed": True, "t_high": -0.012}, "Gain confirmed: against uniform"),
        (INTERVAL | {"confirmed": False, "t_high": 0.001}, "No gain confirmed: against uniform"),
        (
            dict.fromkeys(["delta", "t_low", "t_high"]) | {"confirmed": False, "diverged": 2},
            "No gain confirmed: 2 of the runs that tested",
        ),
    ],
)
def test_a_search_has_its_own_verdict_and_misses_no_seeds(verdict, said, tmp_path, report):
    write_search(tmp_path, **verdict)
    write_shape(tmp_path, "cosine", shaped(-0.38, 0), [0, 1])
    text, rows = report()
    assert f"Search tiny-0123456789, in protocol {rows[0]['protocol']} {said}" in text
    assert said in (tmp_path / "report/report.html").read_text()
    assert not any(row["missing"] for row in rows)


@pytest.mark.slow
def test_the_seeds_that_chose_a_shape_do_not_test_it(tmp_path, report):
    write_search(tmp_path, confirmed=False, t_high=0.001, **INTERVAL)
    write_shape(tmp_path, "shape", shaped(0.1, 0.2), [1, 2])
    text, rows = report()
    assert "1 2 3 4 5" not in [row["seeds"] for row in rows]
    assert [(row["seeds"], row["unpaired"]) for row in rows if row["unpaired"]] == [
        ("3 4 5", "1 2")
    ]
    assert "is not paired where a search chose its widths, on seeds 1, 2." in text


@pytest.mark.slow
def test_a_run_in_another_precision_enters_no_fit_and_no_verdict_of_a_search(tmp_path, report):
    write_search(tmp_path, confirmed=True, t_high=-0.012, **INTERVAL)
    assert "Gain confirmed" in report()[0]

    def slopes():
        return [float(row["estimate"]) for row in read_sheet(tmp_path / "report/surface.csv")]

    before = slopes()
    write_shape(tmp_path, "odd", shaped(0.3, 0.1), range(6), shift=-1, precision="bf16-mixed")
    assert "odd is better" not in report()[0]
    assert slopes() == pytest.approx(before)
    write_shape(tmp_path, "shape", shaped(0.1, 0.2), [4], precision="bf16-mixed")
    text, _ = report()
    assert "Gain confirmed" not in text and "No verdict: " in text


@pytest.mark.slow
def test_a_scaled_run_of_the_chosen_widths_is_no_part_of_the_search(tmp_path, report):
    write_search(tmp_path)
    write_shape(tmp_path, "shape", shaped(0.1, 0.2), [0, 1], rule={"train.width_scaling": "fan_in"})
    _, rows = report()
    assert not any(row["missing"] for row in rows)
    assert not any(row["unpaired"] for row in rows)


@pytest.mark.slow
def test_several_searches_of_a_protocol_are_not_each_called_the_one_test(tmp_path, report):
    write_search(tmp_path, confirmed=True, t_high=-0.012, **INTERVAL)
    assert "needs no correction" in report()[0]
    write_search(tmp_path, "tiny-9876543210", confirmed=False, t_high=0.001, **INTERVAL)
    text, _ = report()
    assert "needs no correction" not in text
    assert text.count("not corrected for this protocol's 2 searches") == 2
