"""The first screen: what to use, how sure that is, and what to run next."""

import json
import math
import shlex
from dataclasses import asdict, replace

import numpy as np
import pandas
import pytest
import yaml

from geoalloc.allocation.rules import resolve_rule
from geoalloc.allocation.widths import Budget, coordinates
from geoalloc.cli.command import parse
from geoalloc.model.size import Size
from geoalloc.plans import announced
from geoalloc.runs import Run, find_runs
from tests.reporting.sweeps import shaped, write_run, write_search, write_seeds, write_shape
from tests.running import make_config

UNIFORM = [3.10, 3.15, 3.12, 3.08]
NOISE = np.array([0.001, -0.001, 0.002, -0.002])
AROUND = {"uniform": (0, 0), "late": (0.3, 0), "early": (-0.3, 0), "ends": (0, 0.3)}
AROUND |= {"middle": (0, -0.3), "both": (0.2, 0.2)}


@pytest.fixture
def answer(tmp_path, report):
    """answer.json, after checking that the terminal and the page say the same."""

    def run(**settings):
        text, _ = report(**settings)
        said = json.loads((tmp_path / "report/answer.json").read_text())
        assert said["answer"] in text.partition(" ───")[0]
        assert (said["command"] or "") in text
        return said

    return run


def write_deltas(root, name, delta, noise=1, **fields):
    write_seeds(root, "uniform", UNIFORM, **fields | {"widths": [24, 24]})
    write_seeds(root, name, (UNIFORM + noise * NOISE + delta).tolist(), **fields)


def write_surface(root, slopes, seeds=3):
    for name, place in AROUND.items():
        write_shape(root, name, shaped(*place), range(seeds), slopes)


def test_a_clear_gain_is_recommended_and_ranked_first(tmp_path, report, answer, capsys):
    for name, delta in {"a": 0.02, "b": -0.01, "c": -0.03}.items():
        write_deltas(tmp_path, name, delta)
    said = answer()
    assert (said["verdict"], said["rule"]) == ("better", "c")
    assert said["answer"].startswith(
        "Use c: the widths 16 32. c is better than uniform: Δ is -0.0300 nats (95% interval "
        "-0.0329 to -0.0271, 4 seeds, p = 0.00019 after allowing for 3 rules)."
    )
    assert "c 4 -0.0300 -0.0329 to -0.0271 better b 4 -0.0100" in report()[0]


def test_a_better_mean_that_is_not_resolved_or_can_diverge_is_not_recommended(tmp_path, answer):
    write_deltas(tmp_path, "wild", -0.5)
    write_run(tmp_path, "wild", 4, "diverged")
    said = answer()
    assert said["answer"].startswith("Keep uniform: wild does better when it trains, but it can")
    write_deltas(tmp_path, "steady", -0.02)
    assert "wild has a better mean, but can diverge" in answer()["answer"]
    write_deltas(tmp_path, "noisy", -0.6, noise=900)
    said = answer()
    assert said["rule"] == "steady"
    assert "noisy has a better mean, but is not resolved" in said["answer"]


def test_a_clear_loss_needs_no_more_seeds(tmp_path, answer):
    write_deltas(tmp_path, "bad", 0.02)
    said = answer()
    assert (said["verdict"], said["rule"]) == ("worse", None)
    assert said["answer"].startswith("Keep uniform: bad is worse.")
    assert said["answer"].endswith("No more seeds are needed.")


def test_noise_says_how_large_a_gain_is_ruled_out(tmp_path, answer):
    write_deltas(tmp_path, "a", -0.001)
    write_deltas(tmp_path, "b", 0.001, noise=3)
    said = answer()
    assert said["verdict"] == "not resolved"
    assert "rule out a gain above 0.0077 nats for the rules that were tested" in said["answer"]
    assert "Stop here" in said["answer"]
    said = answer(effect=0.005)
    assert "too few to rule out a gain. b is not resolved" in said["answer"]
    assert "seed=range(4,20)" in said["command"] and "widths=[16,32]" in said["command"]


def test_one_seed_rules_nothing_out(tmp_path, answer):
    write_seeds(tmp_path, "uniform", [3.0])
    write_seeds(tmp_path, "a", [3.5])
    said = answer()
    assert "one seed gives no interval" in said["answer"] and "Stop" not in said["answer"]
    assert "seed=1,2,3,4,5,6" in said["command"]


def test_a_flat_surface_has_no_best_shape_and_bounds_every_shape(tmp_path, answer):
    write_surface(tmp_path, (0, 0, 0))
    said = answer()
    (protocol,) = said["protocols"]
    assert [protocol[f"best_{key}"] for key in ("widths", "tilt", "bow")] == [None] * 3
    assert "nats for these rules and any shape between them, by the fit" in said["answer"]
    assert "chance alone can explain the lead of late" in said["answer"]
    assert said["command"].startswith("geoalloc search")
    write_shape(tmp_path, "zigzag", [96, 160] * 3, [0], (0, 0, 0))  # the fit knows little of it
    assert "too few to rule out a gain. zigzag" in answer()["answer"]


@pytest.mark.parametrize(
    ("slopes", "place"),
    [((-0.2, -0.1, 1), (0.1, 0.05)), ((0.2, 0, 0), (-0.3, 0)), ((0, 0, 1), (0, 0))],
)
def test_the_best_shape_is_the_fits_minimum_in_the_explored_region(slopes, place, tmp_path, answer):
    write_surface(tmp_path, slopes)
    (protocol,) = answer()["protocols"]
    widths, point = protocol["best_widths"], (protocol["best_tilt"], protocol["best_bow"])
    assert point == pytest.approx(place, abs=0.02)
    assert sum(widths) == 6 * 128 and point == coordinates(widths)[:2]


def test_a_gain_that_only_the_fit_sees_is_called_a_prediction(tmp_path, answer, report):
    write_surface(tmp_path, (-0.2, -0.1, 1))  # every trained shape overshoots the minimum
    said = answer()
    widths = said["protocols"][0]["best_widths"]
    assert (said["verdict"], said["rule"]) == ("not resolved", None)
    assert (
        f"Keep uniform for now, and test the widths {' '.join(map(str, widths))}" in said["answer"]
    )
    assert "No rule is better by its own test" in said["answer"]
    assert "only a prediction" in said["answer"] and "seed=3,4,5,6,7,8" in said["command"]
    assert "That is no contradiction" in report()[0]
    write_shape(tmp_path, "manual", widths, range(3, 9), (-0.2, -0.1, 1))
    write_shape(tmp_path, "uniform", [128] * 6, range(3, 9), (-0.2, -0.1, 1))
    assert answer()["rule"] == "manual"


def test_a_sweep_is_unfinished_until_its_planned_runs_have_ended(tmp_path, answer):
    write_deltas(tmp_path, "good", -0.03)
    begun = find_runs(tmp_path)
    later = [Run(run.folder, replace(run.identity, seed=4), None) for run in begun[::4]]
    with announced(
        "geoalloc train -m seed=0,1,2,3,4", tmp_path, [(e, None) for e in begun + later]
    ):
        said = answer()
    assert (said["verdict"], said["rule"]) == ("unfinished", None)
    assert said["answer"].startswith("Do not choose yet: 2 of 10 runs are unfinished. So far, good")
    assert said["command"] == "geoalloc train -m seed=0,1,2,3,4"
    write_run(tmp_path, "uniform", 4, 3.0, widths=[24, 24])
    write_run(tmp_path, "good", 4, 2.97)
    assert answer()["verdict"] == "better"
    write_run(tmp_path, "good", 5, "unfinished")
    assert answer()["command"] == f"geoalloc status root={tmp_path}"


@pytest.mark.parametrize(
    ("confirmed", "high", "begins"),
    [(True, -0.012, "Use shape #"), (False, 0.001, "Keep uniform. No gain confirmed")],
)
def test_a_searchs_own_test_outranks_the_fit(
    confirmed, high, begins, tmp_path, answer, monkeypatch
):
    monkeypatch.setattr("geoalloc.reporting.comparison.ALPHA", 1e-9)  # no rule wins on its own
    write_search(tmp_path, confirmed=confirmed, delta=-0.016, t_low=-0.02, t_high=high, diverged=0)
    said = answer()
    assert said["answer"].startswith(begins) and said["protocols"][0]["best_widths"]
    assert "widths 144 112 96 104 132 180" in said["answer"]


def ladder(deltas, **columns):
    """Three sizes, each with four times the compute of the last, whose names sort otherwise."""
    rows = []
    for rung, (size, loss) in enumerate({"small": 3.9, "medium": 3.56, "large": 3.28}.items()):
        scale, width = 2**rung, 64 * 2**rung
        shared = {"size": size, "parameters": 10**6 * scale, "tokens": 10**7 * scale}
        shared |= {key: values[rung] for key, values in columns.items()}
        for seed, delta in enumerate(deltas[rung]):
            own = shared | {"seed": seed}
            rows.append(own | {"rule": "uniform", "val_loss": loss, "widths": [width] * 2})
            rows.append(
                own | {"rule": "late", "val_loss": loss + delta, "widths": [32, 2 * width - 32]}
            )
    return pandas.DataFrame(rows)


WORKED = [[-0.020, -0.026, -0.017, -0.023], [-0.018, -0.013, -0.016], [-0.010, -0.014]]


@pytest.mark.parametrize("retuned", [{}, {"lr": [3, 2, 1], "weight_decay": [0.3, 0.2, 0.1]}])
def test_the_worked_ladder_fades(retuned, tmp_path, answer):
    ladder(WORKED, **retuned).to_csv(table := tmp_path / "mine.csv")
    said = answer(table=str(table))
    assert (said["verdict"], said["rule"]) == ("fades", None)
    assert said["answer"].startswith("Keep uniform beyond medium")
    assert said["command"].startswith("geoalloc search size.like=")
    assert said["command"].endswith(f"root={tmp_path} table=search.csv --dry-run")
    (trend,) = said["trends"]
    slope = [trend[key] for key in ("slope", "slope_low", "slope_high")]
    assert slope == pytest.approx([-0.0105, -0.0200, -0.0009], abs=5e-5)
    late = pandas.read_csv(tmp_path / "report/across.csv").query("allocation == 'late'")
    assert [*late["size"]] == ["small", "medium", "large"]
    assert [*late.compute_share] == pytest.approx([0.0916, 0.0726, 0.0612], abs=5e-5)


def test_a_gain_that_holds_is_recommended_with_its_worth(tmp_path, answer):
    deltas = [slope * math.log(1.1) + NOISE for slope in (-0.2453, -0.2236, -0.2020)]
    ladder(deltas).to_csv(table := tmp_path / "mine.csv")
    said = answer(table=str(table))
    assert (said["verdict"], said["rule"]) == ("better", "late")
    assert said["answer"].startswith("At large: Use late")
    assert "+10.0% at small, +10.0% at medium and +10.0% at large: no trend is" in said["answer"]


def test_a_gain_that_lasts_is_preferred_to_a_larger_one_that_fades(tmp_path, answer):
    fading = ladder([delta + NOISE / 9 for delta in (-0.09, -0.05, -0.021)])
    steady = ladder([slope * math.log(1.1) + NOISE / 9 for slope in (-0.2453, -0.2236, -0.2020)])
    steady = steady.query("rule == 'late'").assign(rule="steady")
    pandas.concat([fading, steady]).to_csv(table := tmp_path / "mine.csv")
    said = answer(table=str(table))
    assert (said["verdict"], said["rule"]) == ("better", "steady")
    assert "late has a better mean, but its gain fades" in said["answer"]


@pytest.mark.parametrize("heads", [2, 5, "many"])
def test_a_table_that_describes_its_models_is_worth_their_flops(heads, tmp_path, answer):
    shape = {
        "hidden": [32, 64, 128],
        "heads": [heads] * 3,
        "vocab": [9000] * 3,
        "context": [64] * 3,
    }
    rows = ladder(WORKED, **{f"size.{key}": values for key, values in shape.items()})
    rows.to_csv(table := tmp_path / "mine.csv")
    answer(table=str(table))
    small, medium = (
        Size(layers=2, hidden=hidden, heads=2, width=2 * hidden, vocab=9000, context=64)
        for hidden in (32, 64)
    )
    ratio = medium.flops_per_token / small.flops_per_token if heads == 2 else 2  # or parameters
    late = pandas.read_csv(tmp_path / "report/across.csv").query("allocation == 'late'")
    assert late.compute_share.iloc[0] == pytest.approx((2 * ratio) ** (0.0215 / 0.34) - 1)


def test_an_interval_that_misses_0_without_a_verdict_is_explained(tmp_path, report):
    write_deltas(tmp_path, "a", 0.003)
    assert "Verdicts allow for the number of rules" not in report()[0]
    write_deltas(tmp_path, "b", 0.001)
    assert "Verdicts allow for the number of rules" in report()[0]


def test_an_unfinished_sweep_is_offered_no_second_command(tmp_path, report):
    write_surface(tmp_path, (-0.2, -0.1, 1))
    write_run(tmp_path, "uniform", 9, "unfinished", widths=[128] * 6, rule={"widths": [128] * 6})
    text, _ = report()
    assert "The best shape is a prediction" in text and "fresh seeds" not in text


def test_compute_that_a_table_does_not_give_is_said_to_be_assumed(tmp_path, report):
    ladder(WORKED).drop(columns=["parameters", "tokens"]).to_csv(table := tmp_path / "mine.csv")
    first_screen = report(table=str(table))[0].partition("What the gain is worth")[0]
    assert "+9.2% at small, +7.3% at medium and +6.1% at large" in first_screen
    assert "estimated from the widths" in first_screen and "No tokens are given" in first_screen


def write_trained(root, overrides, losses):
    """Runs with the config.yaml that these overrides would leave. Returns their config."""
    config = make_config(*overrides, f"root={root}")
    size, rule = config.size, resolve_rule(config.allocation)
    widths = rule.widths(Budget(size.layers, size.width, size.multiple), None)
    scaled = {"train.width_scaling": "fan_in"} if config.train.width_scaling != "none" else {}
    for seed, loss in enumerate(losses):
        folder = write_run(root, rule.name, seed, loss, rule=rule.settings | scaled, widths=widths)
        (folder / "config.yaml").write_text(yaml.safe_dump(asdict(config)))
    return config


def valley(layers, dip=0.5):
    return [1 - dip * (0 < layer < layers - 1) for layer in range(layers)]


def jobs_of(command):
    """The config of each job that the command would train."""
    for one in command.split(" && "):
        _, verb, *arguments = shlex.split(one)
        yield from parse(verb, arguments).configs()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("protocol", "rule"),
    [
        ([], ["allocation=cosine"]),
        (
            ["size=study", "recipe=muon", "data=fineweb_edu", "logger=csv", "train.steps=70"],
            ["allocation=shape", "allocation.tilt=0.2", "train.width_scaling=fan_in"],
        ),
        (
            ["size=tiny", "size.name='007'", "data=files", "data.path='my texts, ü/*.txt'"],
            ["allocation=linear", "allocation.taper=-0.3", "allocation.label=mine"],
        ),
        (
            ["size=tiny", "data=sample", "+trainer.deterministic=true", "train.lr=1e-5"],
            [
                *("allocation=function", "+allocation.function.dip=0.2"),
                "allocation.function._target_=tests.reporting.test_answer.valley",
            ],
        ),
    ],
)
def test_the_next_command_trains_under_the_same_settings(protocol, rule, tmp_path, answer):
    uniform = write_trained(tmp_path, protocol, UNIFORM)
    own = write_trained(tmp_path, protocol + rule, (UNIFORM + NOISE - 0.03).tolist())
    jobs = [*jobs_of(answer()["command"])]
    key = "steps" if own.train.steps else "tokens"
    longer = replace(own.train, **{key: 4 * getattr(own.train, key)})
    ruled = [job for job in jobs if job.allocation.kind != "uniform"]
    assert ruled == [replace(own, train=longer, seed=seed) for seed in range(4)]
    assert [resolve_rule(job.allocation).name for job in jobs].count("uniform") == 4

    write_trained(tmp_path, protocol + rule, (UNIFORM + 30 * NOISE).tolist())
    jobs = [*jobs_of(answer()["command"])]
    (widths,) = {
        tuple(run.identity.widths)
        for run in find_runs(tmp_path)
        if run.identity.allocation != "uniform"
    }
    assert {job.allocation.kind for job in jobs} == {"uniform", "manual"}
    assert {tuple(job.allocation.widths) for job in jobs} == {widths}
    assert min(job.seed for job in jobs) == 4
    rest = {"seed": 0, "allocation": uniform.allocation}
    assert all(replace(job, **rest) == replace(own, **rest) for job in jobs)
