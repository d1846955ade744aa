"""The searches, as a report gives them."""

from dataclasses import replace

import numpy as np
import pytest
from scipy import stats

from geoalloc.allocation.widths import Budget
from geoalloc.reporting.searches import prediction_miss
from geoalloc.searching.design import Design
from geoalloc.searching.stored import Explored, find_choices
from geoalloc.stats.paired import paired
from tests.reporting.sweeps import read_sheet, shaped, write_search, write_shape

VERDICT = {"confirmed": True, "delta": -0.016, "t_low": -0.02, "t_high": -0.012, "diverged": 0}


@pytest.mark.slow
def test_rules_on_the_fresh_seeds_are_set_against_uniform_and_the_choice(tmp_path, report):
    write_search(tmp_path, **VERDICT)
    write_shape(tmp_path, "cosine", shaped(-0.38, 0), range(6))
    write_shape(
        tmp_path, "shape", shaped(0.1, 0.2), range(3, 6), rule={"train.width_scaling": "fan_in"}
    )
    text, _ = report()
    losses = {
        rule: [
            float(r["val_loss"])
            for r in read_sheet(tmp_path / "report/runs.csv")
            if r["allocation"] == rule
        ][3:]
        for rule in ("cosine", "uniform")
    }
    low, high = stats.ttest_rel(*losses.values()).confidence_interval()
    delta = np.subtract(*losses.values()).mean()
    said = f"worse than uniform ({delta:+.4f} nats, {low:+.4f} to {high:+.4f}), and worse than the"
    assert f"On 3 of those seeds, cosine is {said}" in text
    assert "at +0.0000 nats against the search's choice, with no interval" in text  # scaled
    assert said in report(table=str(tmp_path / "report/runs.csv"))[0]


@pytest.mark.slow
def test_the_interval_around_a_prediction_covers_a_true_fit_95_times_in_100(tmp_path):
    write_search(tmp_path)
    design, widths = Design(Budget(6, 128, 4), 0.25, 0.4, 6), shaped(-0.3, 0.2)
    explored = [Explored(**vars(shape), delta=0.0) for shape in design.explored]
    (stored,) = find_choices(tmp_path).values()
    choice, random, covered = replace(stored, explored=explored), np.random.default_rng(0), []
    while len(covered) < 600:
        if surface := design.choose(random.normal(3, 0.013, (7, 3)).tolist()).surface:
            observed = paired(*random.normal(3, 0.013, (2, 8)))
            miss = prediction_miss(design.predict(surface, "rule", widths), choice, observed, 8)
            covered.append(miss.low < 0 < miss.high)
    assert 0.925 < np.mean(covered) < 0.975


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
    assert "not corrected for this protocol's 2 searches" in text
