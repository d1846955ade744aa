"""A ladder's arithmetic. `python -m tests.searching.test_ladder` prints the simulated shares."""

import math
from dataclasses import replace

import numpy as np
import pytest

from geoalloc.searching import ladder
from geoalloc.searching.design import confirm
from geoalloc.searching.stored import Plan, Rung
from tests.running import make_config

TINY_LLAMA = (
    *("size.layers=22", "size.hidden=2048", "size.heads=32", "size.kv_heads=4", "size.width=5632"),
    *("size.vocab=32000", "size.tied=false", "train.tokens=2e10", "search.confirm_seeds=12"),
)


def planned(hours, *overrides):
    target = make_config(*TINY_LLAMA, f"search.hours={hours}", *overrides)
    return ladder.plan(target, lambda config: ladder._compute(config) / 65e12 / 3600)


def of_compute(target, pairs=(12, 6, 3)):
    unused = {"settings": {}, "parameters": 1, "tokens": 1, "ffn_share": 1, "runs": 1, "hours": 1}
    rungs = [Rung(compute=compute, **unused) for compute in (1, 4, 16)]
    return Plan(rungs=rungs, pairs=list(pairs), target_compute=target, target_ffn_share=1)


def forecast(plan, uniform, deltas):
    rungs = [
        ladder.climbed(
            rung, 1, [], [], [d if d is None else base + d for d in own], [base] * len(own)
        )
        for rung, base, own in zip(plan.rungs, uniform, deltas, strict=True)
    ]
    return ladder.forecast(plan, rungs, [])


WORKED = [(-0.020, -0.026, -0.017, -0.023), (-0.018, -0.013, -0.016), (-0.010, -0.014)]


def test_a_worked_example():
    found = forecast(of_compute(256), (3.9, 3.56, 3.28), WORKED)
    assert [rung.worth for rung in found.rungs] == pytest.approx([0.0916, 0.0726, 0.0612], abs=5e-5)
    interval = (found.worth, found.worth_low, found.worth_high)
    assert interval == pytest.approx((0.0291, -0.0152, 0.0753), abs=5e-5)
    assert found.verdict == "fades"


def test_a_divergence_or_a_loss_that_does_not_fall_leaves_it_unresolved():
    diverged = forecast(of_compute(20), (3.9, 3.56, 3.28), [*WORKED[:2], (-0.01, None)])
    flat = forecast(of_compute(20), (3.9, 3.56, 3.57), WORKED)
    assert forecast(of_compute(20), (3.9, 3.56, 3.28), WORKED).verdict == "use"
    assert [(each.verdict, each.worth) for each in (diverged, flat)] == [("unresolved", None)] * 2


def test_a_target_that_was_trained_is_judged_by_its_own_pairs():
    found = forecast(of_compute(16), (3.9, 3.56, 3.28), [*WORKED[:2], (-0.04, 0.001, -0.03)])
    assert (found.verdict, found.worth) == ("unresolved", found.rungs[2].worth)


@pytest.mark.parametrize("hours", [15, 30, 168, 1000, 3000])
def test_the_rungs_keep_the_targets_proportions_and_fit_the_hours(hours):
    plan = planned(hours)
    assert hours / 2 < plan.hours <= hours
    assert [rung.runs for rung in plan.rungs] == [55, 15, 6]
    for lower, upper in zip(plan.rungs, plan.rungs[1:], strict=False):
        assert 2.5 <= upper.compute / lower.compute <= 6
    for rung in plan.rungs:
        own = rung.settings
        assert own["size.hidden"] == 64 * own["size.heads"]
        assert own["size.width"] / own["size.hidden"] == pytest.approx(2.75, rel=0.02)
        assert rung.ffn_share >= plan.target_ffn_share / 2
        assert own["train.steps"] >= 1000
        ratio = rung.tokens / (rung.parameters - 2 * 32000 * own["size.hidden"])
        assert 5 <= ratio < 20.7 and (hours < 100 or ratio > 20.6)


def test_too_few_hours_are_refused_with_enough():
    with pytest.raises(ValueError, match="too few") as refusal:
        planned(1)
    enough = float(str(refusal.value).rpartition("=")[2].split()[0])
    assert enough / 1.2 < planned(enough).hours <= enough


def test_a_target_that_fits_is_the_top_rung():
    plan = planned(10**6)
    assert plan.reaches_target and plan.pairs == [12, 6, 6] and not plan.rungs[2].settings


@pytest.mark.parametrize("true", [0.0011, 0.0002, 0.011])
def test_the_rate_is_the_minimum_of_a_parabola_and_a_divergence_is_worst(true):
    def losses(rates):
        return [None if rate > 4 * true else math.log(rate / true) ** 2 for rate in rates]

    assert ladder.best_rate(0.001, losses)[1] == pytest.approx(true, rel=0.01)
    with pytest.raises(ValueError, match=r"Set train\.lr below"):
        ladder.best_rate(100 * true, losses)


def test_the_top_rate_lies_between_half_of_the_middle_one_and_all_of_it():
    rungs = [replace(rung, parameters=rung.compute) for rung in of_compute(16).rungs]
    assert [ladder.top_rate(rungs, low, 1) for low in (0.5, 1.25, 4)] == [1, 0.8, 0.5]


def share_used(worth_at, sd, count, target=750):
    """Of ladders whose choice has the log worth `worth_at(ln compute / ln target)`."""
    plan, random, used = of_compute(target), np.random.default_rng(0), 0
    places = np.log([rung.compute for rung in plan.rungs])
    for _ in range(count):
        deltas = [
            random.normal(-0.22 * worth_at(place / math.log(target)), sd, pairs)
            for place, pairs in zip(places, plan.pairs, strict=True)
        ]
        if confirm(4 + deltas[0], [4] * 12).confirmed:
            used += forecast(plan, 4 - 0.22 * places, deltas).verdict == "use"
    return used / count


TRUTHS = {
    "none": lambda x: 0,
    "10%, falling in a line": lambda x: math.log(1.1) * (1 - x),
    "3%": lambda x: math.log(1.03),
    "10%": lambda x: math.log(1.1),
    "10%, falling as a square": lambda x: math.log(1.1) * (1 - x**2),
}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("truth", "share"), [*zip(TRUTHS, [0, 0.028, 0.16, 0.87, 0.5], strict=True)]
)
def test_how_often_it_says_use(truth, share):
    margin = 0.01 + 3 * math.sqrt(share * (1 - share) / 500)
    assert share_used(TRUTHS[truth], 0.005, 500) == pytest.approx(share, abs=margin)


@pytest.mark.slow
def test_the_smallest_worth_is_confirmed_four_times_in_five():
    least = math.log1p(ladder.smallest_worth(of_compute(750), 0.005))
    assert share_used(lambda x: least, 0.005, 500) == pytest.approx(0.8, abs=0.05)


if __name__ == "__main__":
    for name, truth in TRUTHS.items():
        print(name, *(f"{share_used(truth, sd, 4000):.1%}" for sd in (0.003, 0.005, 0.009)))
