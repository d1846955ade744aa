"""The stages of a search. Training gives no control over losses, so a launcher makes them up."""

import json
from dataclasses import replace
from unittest import mock

import numpy as np
import pytest

from geoalloc import runs
from geoalloc.allocation.settings import Allocation
from geoalloc.allocation.widths import coordinates
from geoalloc.errors import UserError
from geoalloc.plans import find_plans
from geoalloc.searching import stored as searches
from tests.allocation.profiles import noisy_profile, stored
from tests.made_up_runs import write_result
from tests.references import save_reference
from tests.resolved import known_run
from tests.running import main, make_config

pytestmark = pytest.mark.slow


class MadeUp:
    """The real command, with made-up losses in place of training."""

    def __init__(self, arguments, slopes=(-0.1, -0.2, 0), dies_after=None):
        self.arguments, self.slopes, self.dies_after = arguments, slopes, dies_after
        self.config, self.trained = make_config(*arguments), []

    def train_all(self, command, jobs):
        planned = {(run.variant, run.seed) for run in find_plans(self.config.root_path)[0].runs}
        for config in map(command.config, jobs):
            if len(self.trained) == self.dies_after:
                raise KeyboardInterrupt
            assert config.allocation in command.inputs.sweep_rules
            run = command.inputs.run(config)
            assert (run.identity.variant, config.seed) in planned
            self.train(config, run)
        return ["finished"] * len(jobs)

    def train(self, config, run=None):
        run = run or known_run(config)
        widths = run.identity.widths
        noise = np.random.default_rng([config.seed, *widths]).normal(0, 0.005)
        base = 3 + config.seed / 100 - np.log(config.size.hidden / 32)
        write_result(run, base + np.dot(coordinates(widths), self.slopes) + noise)
        self.trained.append(run.identity)

    def search(self):
        with mock.patch("geoalloc.searching.trainer.train_all", self.train_all):
            main("search", *self.arguments)
        return self

    def found(self):
        return list(searches.find_searches(self.config.root_path).values())


@pytest.fixture
def configure(toy, tmp_path):
    reference = stored(tmp_path / "profile.json", noisy_profile())
    shared = ("size.layers=6", "size.multiple=2", reference, "search.rules=[cosine,topo_hyper]")
    return lambda *overrides: toy.arguments(*shared, *overrides)


def test_it_explores_chooses_and_confirms_on_other_seeds(configure, capsys):
    launcher = MadeUp(configure()).search()
    assert [run.seed for run in launcher.trained] == sorted([*range(4)] * 7 + [*range(4, 10)] * 2)
    (path,) = launcher.config.root_path.glob("searches/tiny-*/search.json")
    found = json.loads(path.read_text())
    assert found["confirmed"] is True and found["on_rim"]
    assert (found["tilt"], found["bow"]) == pytest.approx((0.18, 0.36), abs=0.04)
    assert found["exploration_seeds"] + found["confirmation_seeds"] == [*range(10)]
    losses = {
        (run.identity.seed, *run.identity.widths): run.final_loss
        for run in runs.find_runs(launcher.config.root_path)
    }
    pairs = [losses[seed, *found["widths"]] - losses[seed, *[64] * 6] for seed in range(4, 10)]
    assert found["t_low"] < found["delta"] == pytest.approx(np.mean(pairs))
    assert [rule["allocation"] for rule in found["predictions"]] == ["cosine", "topo_hyper"]
    for rule in found["predictions"]:
        true = np.dot(coordinates(rule["widths"]), launcher.slopes)
        assert rule["delta"] == pytest.approx(true, abs=0.005)
    shown = capsys.readouterr().out
    assert "Gain confirmed" in shown and "search.radius above 0.4" in shown
    assert f"allocation.tilt={found['asked_tilt']} allocation.bow={found['asked_bow']}" in shown
    assert not MadeUp(configure()).search().trained
    assert capsys.readouterr().out == shown


@pytest.mark.parametrize(
    ("setting", "cause"),
    [
        ("reference.source=./absent", "does not exist"),
        ("reference.source={}", "has no model.safetensors"),
        ("search.rules=[cosine,block_influence]", "needs the model itself"),
    ],
)
def test_a_rule_without_widths_stops_it_before_training(configure, tmp_path, setting, cause):
    (save_reference(tmp_path / "model") / "model.safetensors").unlink()
    launcher = MadeUp(configure(setting.format(tmp_path / "model")))
    with pytest.raises(UserError, match=rf"{cause}.*search\.rules"):
        launcher.search()
    assert not launcher.trained and not searches.find_choices(launcher.config.root_path)


def test_by_default_a_profiles_file_predicts_the_rules_that_it_can(configure):
    (found,) = MadeUp([each for each in configure() if "rules" not in each]).search().found()
    predicted = {rule.allocation for rule in found.predictions}
    assert {"topo_hyper", "cosine"} <= predicted and "block_influence" not in predicted


def test_a_stored_choice_outlives_the_runs_that_would_now_choose_otherwise(configure):
    given = configure()
    config = make_config(*given)
    with pytest.raises(KeyboardInterrupt):
        MadeUp(given, dies_after=28).search()
    (choice,) = searches.find_choices(config.root_path).values()
    assert not searches.find_searches(config.root_path)
    opposite = MadeUp(given, slopes=(0.1, 0.2, 0))
    for run in runs.find_runs(config.root_path):
        rule = Allocation(**{k: v for k, v in run.identity.rule.items() if "." not in k})
        opposite.train(replace(config, allocation=rule, seed=run.identity.seed))
    (found,) = opposite.search().found()
    assert (found.widths, found.predictions) == (choice.widths, choice.predictions)
    assert not found.confirmed and found.t_low > 0


def test_it_reuses_runs_of_any_name_and_confirms_on_seeds_that_nothing_has_used(configure, capsys):
    given = configure()
    config = make_config(*given)
    earlier = MadeUp(given)
    earlier.train(replace(config, allocation=Allocation(kind="shape", tilt=0.4, label="mine")))
    earlier.train(replace(config, allocation=Allocation(kind="cosine"), seed=5, replicate=1))
    stopped = MadeUp(given, dies_after=27)
    with pytest.raises(KeyboardInterrupt):
        stopped.search()
    (first,) = searches.find_choices(config.root_path).values()
    assert first.confirmation_seeds == [4, 6, 7, 8, 9, 10]
    later = MadeUp(configure("search.confirm_seeds=3")).search()
    assert [run.seed for run in later.trained] == [11, 11, 12, 12, 13, 13]
    assert "This protocol has 2 searches" in capsys.readouterr().out


def test_choosing_uniform_ends_the_search(configure, capsys):
    launcher = MadeUp(configure(), slopes=(0, 0, 2)).search()
    (found,) = launcher.found()
    assert (len(launcher.trained), found.confirmed, found.delta) == (28, False, None)
    shown = capsys.readouterr().out
    assert "No gain confirmed" in shown and "Train them" not in shown


def test_a_dry_run_lists_both_stages_and_builds_nothing(configure, capsys):
    given = configure("dry_run=true")
    config = make_config(*given)
    assert not MadeUp(given).search().trained
    shown = capsys.readouterr().out
    assert shown.endswith("40 new\n")
    assert "6 fresh seeds confirm a chosen shape that truly gains 0.022 nats" in shown
    assert {path.name for path in config.root_path.iterdir()} <= {"cache"}
    with pytest.raises(KeyboardInterrupt):
        MadeUp(configure(), dies_after=31).search()
    MadeUp(given).search()
    assert capsys.readouterr().out.splitlines()[-1] == "31 finished, 9 new"


@pytest.mark.parametrize("trained", [7, 30])
def test_runs_in_other_precisions_give_no_choice_and_no_verdict(trained, configure):
    given = configure()
    config = make_config(*given)
    with pytest.raises(KeyboardInterrupt):
        MadeUp(given, dies_after=trained).search()
    odd = max(config.root_path.glob("runs/*/uniform-*/*/result.json"))
    odd.write_text(odd.read_text().replace("32-true", "bf16-mixed"))
    later = MadeUp(given)
    with pytest.raises(UserError, match=f"cannot pair its runs: {odd.parent} ran in bf16-mixed"):
        later.search()
    assert not later.trained and not later.found()
    odd.unlink()
    assert later.search().found()[0].confirmed


@pytest.fixture
def ladder(configure):
    target = ("size.hidden=192", "size.heads=24", "size.width=512", "train.steps=null")
    brief = ("search.hours=0.3", "search.tune=false", "search.shapes=4", "search.rules=[]")
    return configure(*target, *brief, "search.confirm_seeds=3", "train.tokens=1e7")


def test_a_begun_ladder_keeps_its_rungs_and_is_priced_by_its_own_runs(ladder, tmp_path, capsys):
    def rungs():
        MadeUp([*ladder, "dry_run=true"]).search()
        rows = map(str.split, capsys.readouterr().out.splitlines())
        return [row for row in rows if len(row) == 8 and row[0].isdigit()]

    before = rungs()
    with pytest.raises(KeyboardInterrupt):
        MadeUp(ladder, dies_after=3).search()
    for path in tmp_path.glob("outputs/runs/*/*/*/result.json"):
        hour_long = {"seconds": 3000, "overhead_seconds": 600}
        path.write_text(json.dumps(json.loads(path.read_text()) | hour_long))
    after = rungs()
    assert [row[:-1] for row in after] == [row[:-1] for row in before]
    assert after[0][-2:] == ["26", "26"]


def test_a_ladder_that_is_stopped_twice_ends_as_an_undisturbed_one(ladder, tmp_path, capsys):
    for runs_done in (7, 25):
        with pytest.raises(KeyboardInterrupt):
            MadeUp(ladder, dies_after=runs_done).search()
    main("status", f"root={tmp_path}/outputs")
    assert "26 of 26, 6 of 12, 0 of 6 runs on its three models" in capsys.readouterr().out
    assert len(MadeUp(ladder).search().trained) == 12
    MadeUp([*ladder, f"root={tmp_path}/whole"]).search()
    broken, whole = (json.loads(p.read_text()) for p in tmp_path.glob("*/searches/*/search.json"))
    assert broken == whole and whole["verdict"] == "use"


def test_a_job_that_trains_some_other_run_is_an_error(configure):
    launcher = MadeUp(configure())
    launcher.train_all = lambda _, jobs: ["finished"] * len(jobs)
    with pytest.raises(UserError, match="ended without writing"):
        launcher.search()
