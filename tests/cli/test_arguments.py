from operator import attrgetter

import pytest
from hydra import compose

from geoalloc.cli.arguments import for_hydra
from geoalloc.cli.command import parse
from geoalloc.cli.schema import checked
from geoalloc.config import Config
from geoalloc.errors import UserError
from tests.running import make_config


@pytest.mark.slow
@pytest.mark.parametrize(
    "text",
    [
        *("données/", "语料", "~/my texts (2)/a[1].txt", "007", "1e3", "1.10", "true"),
        *("it's", "<|endoftext|>", "a=b#c", "{x}", "\\n\\n", "\n\n", "text(1)", "é\\"),
    ],
)
def test_text_arrives_as_it_was_typed(text):
    assert make_config(for_hydra(f"size.name={text}", Config)).size.name == text


@pytest.mark.parametrize(
    ("argument", "value"),
    [
        ("train.steps=1e1", 10),
        ("train.val_every=2.5E+3", 2500),
        ("size.layers=6.0", 6),
        ("train.tokens=20B", 2e10),
        ("train.val_tokens=1.5m", 1.5e6),
        ("train.steps=10K", 10_000),
        ("allocation.widths=[1e2,64]", [100, 64]),
        ("allocation.widths=100,64", [100, 64]),
        ("search.rules=cosine", ["cosine"]),
        ("search.rules=[é,cosine]", ["é", "cosine"]),
        ("allocation.function.note=é", {"_target_": None, "note": "é"}),
    ],
)
def test_a_value_takes_the_type_of_its_key(argument, value):
    key = argument.partition("=")[0].removesuffix(".note")
    rule = ["allocation=manual", "size.layers=2"] if "widths" in key else []
    config = make_config(*rule, for_hydra(argument, Config))
    assert attrgetter(key)(config) == value


@pytest.mark.parametrize(
    "argument",
    [
        *("size=440m", "data.path=null", "data.path='a,b'", "data.path=a,'b,c'", "~size"),
        *("size.name=choice(a,b)", "root=${oc.env:HOME}/é", "train.lr=1e-3", "seed=range(1,9)"),
        *("train.steps=1e-1", "data.path=", r"data.path=a\,b"),
        *(r"size.name=a\,1", r"size.name=a\, b", "allocation.widths=NULL", "size={name:'é'}"),
        *("calibrate.rules=[uniform,cosine],[middle],[]", "allocation.widths=null,[1,2]"),
        *("++allocation.function.options={a:'é'}", "++allocation.function.names=[['é'],[1]]"),
    ],
)
def test_what_hydra_reads_rightly_is_left_alone(argument):
    assert for_hydra(argument, Config) == argument


def test_each_value_of_a_sweep_is_rewritten():
    assert for_hydra("data.path=é,b, 7", Config) == "data.path='é',b,'7'"
    assert for_hydra("search.rules=[é,b],[7]", Config) == "search.rules=['é',b],['7']"
    assert for_hydra("seed=range(1e1),2e1", Config) == "seed=range(10),20"


@pytest.mark.slow
def test_jobs_that_share_a_composition_get_what_hydra_would_give_each():
    jobs = [
        ["seed=1", "size=tiny", "data.seed=${seed}"],
        ["seed=2", "size=tiny", "data.seed=${seed}"],
        ["size.layers=2", "size=tiny", "recipe=muon", "train.lr=1", "dry_run=true"],
        ["train.lr=0.5", "train={lr:0.25}"],
        ["size.tokenizer=???", "train.tokens=100000", "size.rope_theta=500"],
        ["train.steps=3", "++train.steps=4"],
    ]
    command = parse("train", ["-m"])
    for job in jobs:
        assert repr(command.config(job)) == repr(checked(compose("train", job), Config))


@pytest.mark.parametrize("rule", [[], ["allocation=function"]])
def test_a_function_is_named_directly_beside_its_options(rule):
    given = ["allocation.function.dip=0.75", "allocation.function=ideas.valley"]
    (config,) = parse("allocate", [*rule, *given]).configs()
    assert config.allocation.kind == "function"
    assert config.allocation.function == {"_target_": "ideas.valley", "dip": 0.75}


def test_a_sweep_of_uniform_and_functions_draws_no_remark(caplog):
    command = parse("train", ["-m", "allocation=uniform,function", "allocation.function=a.b,a.c"])
    assert [each.allocation.function["_target_"] for each in command.configs()] == [
        "a.b",
        "a.c",
    ] * 2
    assert not caplog.text


@pytest.mark.parametrize(
    "content",
    [b"[0, 384]", b'{"format": 1, "widths": [0.0, 384.0]}', "[0,\r\n384]".encode("utf-16")],
)
def test_widths_come_from_a_file(content, tmp_path):
    (first := tmp_path / "my widths, 1.json").write_bytes(content)
    (second := tmp_path / "2.JSON").write_text("[192, 192]")
    command = parse("train", ["-m", f"allocation.widths={first},{second}"])
    rules = [(each.allocation.kind, each.allocation.widths) for each in command.configs()]
    assert rules == [("manual", [0, 384]), ("manual", [192, 192])]


@pytest.mark.parametrize("content", [None, "", "[0.5, 1.5]", "[[1]]", "[true]", '{"width": 3}'])
def test_a_file_without_widths_is_named(content, tmp_path):
    if content is not None:
        (tmp_path / "w.json").write_text(content)
    with pytest.raises(UserError, match=r"Cannot read allocation\.widths=.*w\.json"):
        parse("train", [f"allocation.widths={tmp_path / 'w.json'}"])
