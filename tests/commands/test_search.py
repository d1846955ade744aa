"""The stages of a search. Training gives no control over losses, so a launcher makes them up."""

import json
from dataclasses import replace

import numpy as np
import pytest

from geoalloc import runs, searches
from geoalloc.allocation.settings import Allocation
from geoalloc.allocation.widths import coordinates
from geoalloc.errors import UserError
from geoalloc.inputs import Inputs
from geoalloc.search import search
from geoalloc.searches import SearchSettings
from tests.allocation.profiles import noisy_profile, stored
from tests.made_up_runs import write_result
from tests.references import save_reference
from tests.resolved import in_this_process

pytestmark = pytest.mark.slow

RULES = {
    "cosine": Allocation(kind="cosine"),
    "topo_hyper": Allocation(kind="measured", statistic="topo", space="hyper"),
    "block_influence": Allocation(kind="block_influence"),
}


def with_overrides(config, overrides):
    """What Hydra would compose from a job's overrides, in a hundredth of the time."""
    given = dict(each.split("=") for each in overrides)
    seed, kind = int(given.pop("seed")), given.pop("allocation")
    options = {key.removeprefix("allocation."): float(value) for key, value in given.items()}
    return replace(config, seed=seed, allocation=Allocation(kind=kind, **options))


class MadeUp:
    local, swept = False, ""

    def __init__(self, config, slopes=(-0.1, -0.2, 0), dies_after=None):
        self.config, self.slopes, self.dies_after = config, slopes, dies_after
        self.inputs, self.trained = Inputs(), []

    def announce(self, planned):
        self.announced = planned

    def launch(self, jobs):
        for job in jobs:
            if len(self.trained) == self.dies_after:
                raise KeyboardInterrupt
            config = with_overrides(self.config, job)
            assert config.allocation in self.inputs.sweep_rules
            assert self.inputs.known_run(config).key in [
                p.run and p.run.key for p in self.announced
            ]
            self.train(config)
        return ["finished"] * len(jobs)

    def train(self, config):
        run = self.inputs.known_run(config)
        noise = np.random.default_rng([config.seed, *run.widths.values]).normal(0, 0.005)
        loss = 3 + config.seed / 10 + np.dot(coordinates(run.widths.values), self.slopes) + noise
        write_result(run, loss)
        self.trained.append(run.identity)

    def command(self, overrides):
        return " ".join(overrides)

    def search(self):
        def presets(key, names):
            return [RULES[name] for name in names if name in RULES]

        search(self.config, self.inputs, self, in_this_process, presets)
        return self

    def found(self):
        return list(searches.find_searches(self.config.root_path).values())


@pytest.fixture
def configure(toy, tmp_path):
    reference = stored(tmp_path / "profile.json", noisy_profile())
    shared = ("size.layers=6", "size.multiple=2", reference, "search.rules=[cosine,topo_hyper]")
    return lambda *overrides: toy.config(*shared, *overrides)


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
    config = replace(configure(), search=SearchSettings())
    (found,) = MadeUp(config).search().found()
    assert [rule.allocation for rule in found.predictions] == ["topo_hyper", "cosine"]


def test_a_stored_choice_outlives_the_runs_that_would_now_choose_otherwise(configure):
    config = configure()
    with pytest.raises(KeyboardInterrupt):
        MadeUp(config, dies_after=28).search()
    (choice,) = searches.find_choices(config.root_path).values()
    assert not searches.find_searches(config.root_path)
    opposite = MadeUp(config, slopes=(0.1, 0.2, 0))
    for run in runs.find_runs(config.root_path):
        rule = Allocation(**{k: v for k, v in run.identity.rule.items() if "." not in k})
        opposite.train(replace(config, allocation=rule, seed=run.identity.seed))
    (found,) = opposite.search().found()
    assert (found.widths, found.predictions) == (choice.widths, choice.predictions)
    assert not found.confirmed and found.t_low > 0


def test_it_reuses_runs_of_any_name_and_confirms_on_seeds_that_nothing_has_used(configure, capsys):
    config = configure()
    earlier = MadeUp(config)
    earlier.train(replace(config, allocation=Allocation(kind="shape", tilt=0.4, label="mine")))
    earlier.train(replace(config, allocation=RULES["cosine"], seed=5, replicate=1))
    stopped = MadeUp(config, dies_after=27)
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


def test_a_dry_run_lists_both_stages_and_builds_nothing(configure, capsys, caplog):
    config = configure("dry_run=true")
    assert not MadeUp(config).search().trained
    assert capsys.readouterr().out.splitlines()[-1] == "40 new"
    assert "6 fresh seeds confirm a chosen shape that truly gains 0.022 nats" in caplog.text
    assert {path.name for path in config.root_path.iterdir()} <= {"cache"}
    with pytest.raises(KeyboardInterrupt):
        MadeUp(configure(), dies_after=31).search()
    MadeUp(config).search()
    assert capsys.readouterr().out.splitlines()[-1] == "31 finished, 9 new"


@pytest.mark.parametrize("trained", [7, 30])
def test_runs_in_other_precisions_give_no_choice_and_no_verdict(trained, configure):
    config = configure()
    with pytest.raises(KeyboardInterrupt):
        MadeUp(config, dies_after=trained).search()
    odd = max(config.root_path.glob("runs/*/uniform-*/*/result.json"))
    odd.write_text(odd.read_text().replace("32-true", "bf16-mixed"))
    later = MadeUp(config)
    with pytest.raises(UserError, match=f"cannot pair its runs: {odd.parent} ran in bf16-mixed"):
        later.search()
    assert not later.trained and not later.found()
    odd.unlink()
    assert later.search().found()[0].confirmed


def test_a_job_that_trains_some_other_run_is_an_error(configure):
    launcher = MadeUp(configure())
    launcher.launch = lambda jobs: ["finished"] * len(jobs)
    with pytest.raises(UserError, match="ended without writing"):
        launcher.search()
