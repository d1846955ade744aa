"""`search table=`, with and without a ladder. A formula stands in for the user's trainer."""

import csv
import json
import math
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from geoalloc.allocation.widths import coordinates
from tests.running import CHECKOUT, main

pytestmark = pytest.mark.slow

CONFIG = {
    **{"model_type": "llama", "num_hidden_layers": 6, "hidden_size": 2048, "vocab_size": 32000},
    **{"intermediate_size": 5632, "num_attention_heads": 32, "num_key_value_heads": 4},
}
LADDER = ("size.like=my/config.json", "train.tokens=20B", "search.hours=168")
PLAIN = ("size=tiny", "search.shapes=4", "search.explore_seeds=2", "search.confirm_seeds=3")


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("my").mkdir()
    Path("my/config.json").write_text(json.dumps(CONFIG))


@pytest.fixture
def search(capsys):
    def run(*settings):
        main("search", "table=runs.csv", *settings)
        return " ".join(capsys.readouterr().out.split())

    return run


def read():
    return list(csv.DictReader(Path("runs.csv").read_text().splitlines()))


def write(rows):
    pd.DataFrame(rows).to_csv("runs.csv", index=False)


def fill(gain=lambda hidden: 0.05, uneven=0):
    """The best rate is 0.002, and a tilt gains."""
    rows = read()
    for row in (row for row in rows if not row["val_loss"]):
        widths, hidden = [*map(int, row["widths"].split())], int(row["size.hidden"])
        loss = 9 - 0.8 * math.log(hidden) + 0.05 * math.log(float(row["train.lr"]) / 0.002) ** 2
        noise = np.random.default_rng([int(row["seed"]), *widths]).normal(0, 0.001)
        shape = coordinates(widths)
        row["val_loss"] = loss - gain(hidden) * shape.tilt + uneven * shape.unevenness + noise
    write(rows)


def to_the_end(search, settings, **truth):
    while "waiting in runs.csv" in (shown := search(*settings)):
        fill(**truth)
    (path,) = Path("outputs").glob("searches/*/search.json")
    return shown, json.loads(path.read_text())


def test_a_ladder_that_chooses_uniform_says_so(search):
    shown, found = to_the_end(search, LADDER, gain=lambda hidden: 0, uneven=1)
    assert "Keep uniform" in shown and "For the shapes tried" in shown
    assert found["verdict"] == "uniform" and found["confirmation_seeds"] == []


def test_a_preset_may_name_the_config_and_an_untuned_rate_is_kept(search):
    Path("presets/size").mkdir(parents=True)
    Path("presets/size/mine.yaml").write_text("# @package _global_\nsize:\n  like: my/config.json")
    own = ("--config-dir=presets", "size=mine", "search.tune=false", "train.lr=0.001234")
    assert to_the_end(search, [*own, *LADDER[1:]])[1]["verdict"] == "use"
    assert {row["train.lr"] for row in read()} == {"0.001234"}


def test_a_mistyped_folder_stores_no_plan():
    with pytest.raises(ValueError, match="no folder that exists"):
        main("search", "table=nowhere/runs.csv", *LADDER)
    assert not list(Path().glob("outputs/searches/*"))


def test_from_a_config_to_widths_for_the_target(search):
    shown, found = to_the_end(search, LADDER)
    assert "Use these 6 widths: worth" in shown and "if the trend holds" in shown
    assert found["verdict"] == "use" and found["worth_low"] < found["worth"] < found["worth_high"]
    assert found["worth"] == pytest.approx(math.expm1(0.05 * 0.4 / 0.2), rel=0.25)
    widths = found["target_widths"]
    assert sum(widths) == 6 * 5632 and not any(w % 64 for w in widths) and widths == sorted(widths)
    assert [rung["lr"] for rung in found["rungs"]] == pytest.approx([0.002] * 3, rel=0.1)
    seeds = [seed for rung in found["rungs"] for seed in rung["seeds"]]
    assert len(set(seeds) - set(found["exploration_seeds"])) == 12 + 6 + 3
    (file,) = Path("outputs").glob("searches/*/widths.json")
    assert json.loads(file.read_text())["widths"] == widths
    assert search(*LADDER) == shown
    main("report", "table=runs.csv", "out=report")
    assert "chosen" in Path("report/deltas.csv").read_text()


@pytest.mark.parametrize(
    ("gain", "verdict", "words"),
    [
        (lambda hidden: 0, "uniform", "nats is ruled out"),
        (lambda hidden: 0.1 * math.log(1300 / hidden), "fades", "Keep uniform: the gain fades"),
    ],
)
def test_when_to_keep_uniform(search, gain, verdict, words):
    shown, found = to_the_end(search, LADDER, gain=gain)
    assert found["verdict"] == verdict and words in shown and "Widths" not in shown
    assert len({row["size"] for row in read()}) == (1 if verdict == "uniform" else 3)


def test_a_dry_run_shows_the_rungs_and_writes_nothing(search):
    shown = search(*LADDER, "--dry-run")
    assert "for 76 runs" in shown and "more compute at every size" in shown
    assert sorted(path.name for path in Path().iterdir()) == ["my"]


def test_size_like_wins_over_the_recipe_and_what_is_typed_over_both(search, caplog):
    search("size.like=my", "recipe=muon", "size.kv_heads=8")
    assert "size.family='llama'" in caplog.text and "size.tied=false" in caplog.text
    assert {(row["size"], row["size.hidden"], row["size.kv_heads"]) for row in read()} == {
        ("my", "2048", "8")
    }


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "cp1252"])
def test_what_the_user_and_a_spreadsheet_did_to_the_table_survives(search, encoding):
    assert "10 runs are waiting" in search(*PLAIN)
    fill()
    frame = pd.read_csv("runs.csv").assign(Notes="é; =1").iloc[::-1, ::-1]
    frame.loc[99] = {**frame.iloc[0], "allocation": "mine", "seed": 2}
    options = {"sep": ";", "decimal": ",", "float_format": "%.5E", "lineterminator": "\r\n"}
    before = frame.to_csv(index=False, **options).rstrip().encode(encoding)
    Path("runs.csv").write_bytes(before)
    assert "6 runs are waiting" in search(*PLAIN)
    assert Path("runs.csv").read_bytes().startswith(before)
    after = pd.read_csv("runs.csv", sep=";", encoding=encoding)
    assert after.seed[11:].tolist() == [3, 3, 4, 4, 5, 5]
    assert "6 runs are waiting" in search(*PLAIN)


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda rows: rows.pop(3), "has lost 1 of its rows"),
        (lambda rows: rows[3].update(widths="192 192 176 208"), "has lost 1 of its rows"),
        (lambda rows: rows.append(rows[3]), "line 18: it is the run of line 5 again"),
        (lambda rows: rows[3].update({"size.hidden": 128}), "line 5: size.hidden is 128"),
        (lambda rows: rows[3].update(val_loss=1), "line 5: val_loss was .* when the search used"),
        (lambda rows: rows[12].update(val_loss=0), "line 14: val_loss is 0"),
        (lambda rows: rows[12].update(val_loss="n.a"), "line 14: val_loss must be a number"),
    ],
)
def test_an_edited_table_is_refused_and_left_alone(search, edit, message):
    search(*PLAIN), fill(), search(*PLAIN)
    edit(rows := read())
    write(rows)
    before = Path("runs.csv").read_bytes()
    with pytest.raises(ValueError, match=message):
        search(*PLAIN)
    assert Path("runs.csv").read_bytes() == before


def test_a_copy_gives_the_same_verdict_and_another_model_does_not(search):
    shown, _ = to_the_end(search, PLAIN)
    before = Path("runs.csv").read_text()
    assert search(*PLAIN, "root=elsewhere").split("For alloc")[0][50:] in shown
    assert Path("runs.csv").read_text() == before
    assert "10 runs are waiting" in search(*PLAIN, "size.width=176")
    with pytest.raises(ValueError, match=r"size\.family is llama, and this search needs gelu"):
        search(*PLAIN, "size.family=gelu")


def test_a_nanogpt_config_has_ffns_of_four_times_its_hidden_size(search):
    Path("nano.json").write_text('{"n_layer": 3, "n_head": 2, "n_embd": 64, "vocab_size": 512}')
    search("size.like=nano.json")
    assert (read()[0]["widths"], read()[0]["size.family"]) == ("256 256 256", "gelu")


def test_a_diverged_run_confirms_nothing(search):
    search(*PLAIN), fill(), search(*PLAIN), fill()
    (rows := read())[-1]["val_loss"] = "Diverged"
    write(rows)
    assert "No gain confirmed: 1 of the runs" in search(*PLAIN)


def test_the_example_trains_a_table_to_its_verdict():
    toy = ("size.hidden=16", "size.width=64", "size.context=16", "size.vocab=257", "train.steps=5")
    text = CHECKOUT / "README.md"
    example = [sys.executable, CHECKOUT / "examples/own_trainer.py", text, "runs.csv", *PLAIN, *toy]
    assert "confirmed" in subprocess.check_output(example, text=True, timeout=600)
    assert len({float(row["val_loss"]) for row in read()}) >= 10
