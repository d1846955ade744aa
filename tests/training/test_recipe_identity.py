"""What a recipe's settings make of a run's protocol and variant, and which are refused."""

import sys

import pytest
from hydra.core.config_store import ConfigStore

from geoalloc import runs
from geoalloc.errors import UserError
from geoalloc.inputs import Inputs
from geoalloc.prepare import prepare
from tests.reporting.sweeps import read_sheet
from tests.resolved import known_run
from tests.running import geoalloc, make_config

FAN_IN = "train.width_scaling=fan_in"


def identity(toy, *overrides):
    return known_run(toy.config(*overrides)).identity


@pytest.mark.slow
def test_the_command_line_wins_over_an_experiment_a_recipe_and_a_size_in_that_order():
    node = {"train": {"lr": 0.5, "warmup": 0.3}}
    ConfigStore.instance().store("own_rates", node, group="experiment", package="_global_")
    chosen = ["size=study", "recipe=muon", "experiment=own_rates", "train.lr=0.7"]
    trains = [make_config(*chosen[:count]).train for count in (1, 2, 3, 4)]
    expected = [(0.01, 0.05), (0.02, 0.02), (0.5, 0.3), (0.7, 0.3)]
    assert [(train.lr, train.warmup) for train in trains] == expected
    assert make_config("recipe=muon", "size=440m").train.lr == make_config("size=440m").train.lr


@pytest.mark.parametrize("group", ["size", "recipe"])
def test_a_group_that_chooses_the_rates_can_be_removed(group):
    assert make_config(f"~{group}").train.optimizer == "adamw"


@pytest.mark.slow
def test_a_recipe_is_the_keys_that_it_sets_and_its_name_does_not_count(toy):
    parts = "size.family=qwen3 size.tied=false train.optimizer=muon train.schedule=wsd "
    parts += "train.warmup=0.02 train.final_lr=0 train.zero_init=true"
    muon = identity(toy, "recipe=muon", "train.lr=0.003")
    assert muon == identity(toy, *parts.split())
    assert muon.protocol != identity(toy).protocol
    assert identity(toy, "recipe=adamw") == identity(toy)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("idle", "beside"),
    [
        ("train.muon_lr_scale=0.3", ()),
        ("train.decay=0.2", ()),
        ("train.final_lr=0.5", ("train.schedule=wsd", "train.decay=0")),
        ("train.beta2=0.5", ("train.optimizer=examples.lion.build",)),
    ],
)
def test_an_idle_key_opens_no_protocol(toy, idle, beside):
    assert identity(toy, idle, *beside).protocol == identity(toy, *beside).protocol
    assert identity(toy, "recipe=muon", idle).protocol != identity(toy, "recipe=muon").protocol


def test_the_users_optimiser_counts_by_its_source_as_the_command_found_it(toy, monkeypatch):
    monkeypatch.setattr(sys, "path", [str(toy.text.parent), *sys.path])
    (toy.text.parent / "own_rule_of_steps.py").write_text("from own_constants import BETA")
    (constants := toy.text.parent / "own_constants.py").write_text("BETA = 0.9")
    config, command = toy.config("train.optimizer=own_rule_of_steps.build"), Inputs()
    first = command.run(config).identity.protocol
    constants.write_text("BETA = 0.95")
    assert command.run(config).identity.protocol == first
    assert known_run(config).identity.protocol != first


@pytest.mark.slow
def test_a_scaled_run_is_a_variant_of_its_own_with_the_same_partner(toy):
    uniform, plain = toy.train(FAN_IN), toy.train("allocation=cosine")
    scaled = toy.train("allocation=cosine", FAN_IN)
    assert uniform.identity.rule == identity(toy).rule and uniform.folder == toy.folder()
    assert uniform.result.weights_sha256 == toy.train("replicate=1").result.weights_sha256
    assert runs.uniform_partner(toy.root, scaled.identity) == uniform.folder
    assert (plain.identity.width_scaling, scaled.identity.width_scaling) == ("none", "fan_in")
    assert plain.final_loss != scaled.final_loss
    with pytest.raises(UserError, match="belongs to"):
        scaled.identity.require_own(scaled.folder / runs.CHECKPOINT, plain.identity.place)
    report = geoalloc("report", f"root={toy.root}").output
    assert f"({FAN_IN})" in report
    deltas = {row["variant"]: row["delta"] for row in read_sheet(toy.root / "report/deltas.csv")}
    for run in (plain, scaled):
        assert float(deltas[run.identity.variant]) == run.final_loss - uniform.final_loss


@pytest.mark.slow
@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("train.optimizer=sgd", "must be adamw, muon or your own module.function, not 'sgd'"),
        ("train.optimizer=absent.build", "found no module absent"),
        ("train.optimizer=tests.optimisers.absent", "cannot import tests.optimisers.absent"),
        ("train.optimizer=tests.optimisers.two", "one torch.optim.Optimizer, not a list"),
        ("train.optimizer=tests.optimisers.blocks_only", "never train model.embed_tokens"),
        ("train.optimizer=tests.optimisers.without_a_rate", "group with no lr"),
        ("train.optimizer=tests.optimisers.without_a_closure", "takes no closure"),
        ("train.optimizer=tests.optimisers.without_decay", "cannot call"),
        ("train.optimizer=tests.optimisers.stock_muon", "failed .ValueError: Muon only supports"),
        (f"train.optimizer=tests.optimisers.noisy {FAN_IN}", "for adamw and muon only"),
        ("train.width_scaling=mup", "must be one of none, fan_in"),
        ("train.schedule=linear", "must be one of cosine, wsd"),
        ("train.schedule=wsd train.decay=1", "overlap. Set train.decay to at most 0.95"),
        ("recipe=muon size.family=gemma3", "gemma3 normalises.*train.zero_init=false"),
        ("recipe=muon size.family=olmo2", "olmo2 normalises"),
        ("size.kv_heads=3", "must divide size.heads=2"),
    ],
)
def test_a_fault_gets_one_line_before_any_data_is_prepared(toy, overrides, message):
    for verb in (toy.train, lambda *given: prepare([toy.config(*given)], Inputs())):
        with pytest.raises(UserError, match=message) as refusal:
            verb(*overrides.split())
        assert "\n" not in str(refusal.value)
    assert {path.name for path in toy.root.glob("*")} <= {"cache", "runs"}
    assert {path.name for path in toy.root.glob("runs/*/*/*/*")} <= {"halt.json"}  # for status
