from dataclasses import replace

import pytest

from geoalloc.allocation.settings import Allocation
from geoalloc.runs import Stretch
from tests.made_up_runs import write_result
from tests.resolved import known_run, preview
from tests.running import geoalloc

pytestmark = pytest.mark.slow


def test_an_empty_root_prices_the_paper_s_table_from_stated_assumptions(tmp_path):
    process = geoalloc("train", "-m", "experiment=paper_440m", "dry_run=true", f"root={tmp_path}")
    shown = " ".join(process.stdout.split())
    assert shown.startswith("In all: 302 hours") and shown.endswith("lists each job. 25 new")
    for part in (
        "7.0 GB for weights and optimiser",
        "440,212,608 parameters",
        "train.lr=0.0004",
        "assuming 65 TFLOP/s",
        "for 4 rules",
        "is 25%",
        "sd of 0.015, assumed",
    ):
        assert part in shown
    # 25 models and two checkpoints of three times their size, in float32, and 1e9 tokens.
    assert f"{(31 * 4 * 440_212_608 + 2e9) / 1e9:.1f} GB more disk" in shown


def test_a_swept_key_is_shown_between_the_seed_and_the_folder(toy):
    arguments = toy.arguments("train.lr=1e-3,2e-3", "seed=0,1", "dry_run=true")
    *lines, total = geoalloc("train", "-m", *arguments).stdout.splitlines()[-5:]
    assert [line.split()[3:-1] for line in lines] == [
        [f"seed={seed}", f"train.lr={rate}"] for rate in (0.001, 0.002) for seed in (0, 1)
    ]
    assert total == "4 new"


def test_the_root_s_own_runs_give_the_speed_and_the_spread(toy, capsys):
    def sweep(seeds, *overrides):
        config = toy.config(*overrides)
        rules = (Allocation(), Allocation(kind="cosine"))
        return [replace(config, seed=seed, allocation=rule) for seed in seeds for rule in rules]

    def price(jobs):
        preview(jobs)
        return " ".join(capsys.readouterr().out.split())

    for config, loss in zip(sweep(range(3)), [3, 3.1, 4, 4.2, 5, 5.3], strict=True):
        write_result(known_run(config), loss, seconds=1500.0, overhead_seconds=300.0)
    (toy.folder("seed=0").with_name("seed9")).mkdir()
    (toy.folder("seed=0").with_name("seed9") / "result.json").write_text("damaged")
    shown = price(sweep(range(6)))
    assert "3 hours, at the speed of 6 finished runs of this protocol" in shown
    assert "of 0.14 nats 80% of the time." in shown
    assert "sd of 0.1, from paired runs of this protocol (degrees of freedom: 2, so only" in shown
    shown = price(sweep(range(6), "train.steps=20"))
    assert "6 finished runs of this size" in shown and "paired runs of this size" in shown
    assert "TFLOP/s on one GPU" in price(sweep(range(2), "trainer.accelerator=gpu"))
    assert "finished runs of other sizes" in price(sweep(range(2), "size.layers=6"))
    assert "assuming" in price(sweep(range(2), "size.layers=6", "size.hidden=512"))
    assert "one seed gives no interval" in price(sweep([0], "train.steps=20"))
    assert "4 seeds resolve" in price(sweep([3]))
    # An output layer of its own adds parameters, and no work.
    shown = price(sweep(range(6), "size.tied=false"))
    assert " 6 hours" in shown and "paired runs of this size" in shown


def test_sharing_a_card_saves_only_the_time_that_it_was_seen_to(toy, capsys):
    def price(seeds, count):
        config = toy.config(f"train.runs_per_card={count}")
        preview([replace(config, seed=seed) for seed in seeds])
        return " ".join(capsys.readouterr().out.split())

    write_result(known_run(toy.config()), 3, seconds=3600.0, overhead_seconds=0.0)
    shown = price(range(10, 16), 3)
    assert "In all: 6 hours on one card" in shown and "counts no gain" in shown
    shared = [Stretch(1, 10, "Some CPU, 1 thread", "32-true", None, runs_per_card=3)]
    write_result(
        known_run(toy.config("seed=1")), 3, seconds=7200.0, overhead_seconds=0.0, stretches=shared
    )
    shown = price(range(10, 16), 3)
    assert "In all: 4 hours on one card" in shown and "for 3 runs at a time" in shown
    assert "In all: 2 hours" in price(range(10, 12), 3)
    assert "In all: 6 hours if the runs go one at a time" in price(range(10, 16), 1)


def test_a_scaled_rule_is_a_test_of_its_own_and_uniform_trains_once(tmp_path):
    sweep = ("allocation=uniform,topo_hyper", "train.width_scaling=none,fan_in", "seed=0,1")
    shown = geoalloc("train", "-m", *sweep, "dry_run=true", f"root={tmp_path}").stdout
    shown = " ".join(shown.split())
    assert "with 6 of 6 runs to train" in shown and "correction for 2 rules" in shown


def test_the_power_is_corrected_for_the_rules_that_the_protocol_already_holds(toy, capsys):
    config = toy.config()

    def jobs(kind, seeds):
        return [replace(config, seed=seed, allocation=Allocation(kind=kind)) for seed in seeds]

    earlier = jobs("uniform", range(3)) + jobs("cosine", range(3)) + jobs("middle", [0])
    for index, job in enumerate(earlier):
        write_result(known_run(job), 3 + index**2 / 100)
    preview(jobs("openelm", range(3)))
    assert "correction for 2 rules" in " ".join(capsys.readouterr().out.split())  # none for middle
