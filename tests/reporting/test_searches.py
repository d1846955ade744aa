from dataclasses import replace

import numpy as np
import pytest
from geoalloc.reporting.comparisons.follow_up import _miss
from scipy import stats

from geoalloc.allocation.widths import Budget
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
            miss = _miss(design.predict(surface, "rule", widths), choice, observed, 8)
            covered.append(miss.low < 0 < miss.high)
    assert 0.925 < np.mean(covered) < 0.975
