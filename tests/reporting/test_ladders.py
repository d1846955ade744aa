"""A report on a ladder's runs gives the ladder's verdict."""

import json
import math
from pathlib import Path

import pytest

from tests.reporting.sweeps import read_sheet, write_seeds
from tests.running import main
from tests.searching.test_search import MadeUp
from tests.searching.test_table import CONFIG, LADDER, PLAIN, fill, read, to_the_end, write

pytestmark = pytest.mark.slow

OWN_LADDER = (
    *("size.layers=6", "size.multiple=2", "size.hidden=192", "size.heads=24", "size.width=512"),
    *("search.hours=0.3", "search.tune=false", "search.shapes=4", "search.confirm_seeds=3"),
    *("train.steps=null", "train.tokens=1e7"),
)


@pytest.fixture
def search(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    Path("my").mkdir()
    Path("my/config.json").write_text(json.dumps(CONFIG))

    def run(*settings):
        main("search", "table=runs.csv", "root=.", *settings)
        return " ".join(capsys.readouterr().out.split())

    Path("outputs").symlink_to(".")  # `report` reads the root `tmp_path`
    return run


def answer_in(root):
    return json.loads((root / "report/answer.json").read_text())


def assert_same_worths(root, found, rule):
    rows = [row for row in read_sheet(root / "report/across.csv") if row["allocation"] == rule]
    for rung in found["rungs"]:
        shares = [float(row["compute_share"]) for row in rows if row["compute_share"]]
        assert pytest.approx(rung["worth"]) in shares


@pytest.mark.parametrize(
    ("gain", "verdict"),
    [(lambda hidden: 0.1 * math.log(1300 / hidden), "fades"), (lambda hidden: 0, "not resolved")],
)
def test_a_ladders_table_gets_the_ladders_verdict(gain, verdict, search, report, tmp_path):
    shown, found = to_the_end(search, LADDER, gain=gain)
    text, rows = report(table="runs.csv")
    said = answer_in(tmp_path)
    assert (said["verdict"], said["rule"]) == (verdict, None) and said["answer"] in shown
    assert {each["verdict"] for each in said["protocols"]} == {verdict}
    assert text.count("Details: Size") == len(found["rungs"]) < len({e["protocol"] for e in rows})
    if verdict == "fades":
        assert_same_worths(tmp_path, found, "chosen")


def test_a_search_belongs_only_to_the_table_that_holds_its_losses(search, report):
    search(*PLAIN), fill(), search(*PLAIN), fill(), search(*PLAIN)
    assert "The search tested them. Gain confirmed" in report(table="runs.csv")[0]
    write([row | {"val_loss": 2 * float(row["val_loss"])} for row in read()])
    assert "Gain confirmed" not in report(table="runs.csv")[0]


@pytest.mark.parametrize("other", ["search.hours=3", "train.weight_decay=0.03"])
def test_an_ended_ladder_claims_no_run_of_another(other, toy, report, tmp_path):
    given = [*OWN_LADDER, f"root={tmp_path}"]
    MadeUp(toy.arguments(*given)).search()
    report()
    ended = len(answer_in(tmp_path)["protocols"])
    with pytest.raises(KeyboardInterrupt):
        MadeUp(toy.arguments(*given, other), dies_after=26).search()
    report()
    verdicts = [each["verdict"] for each in answer_in(tmp_path)["protocols"]]
    assert verdicts.count("better") == ended < len(verdicts)


def test_a_ladder_of_our_own_runs_is_unfinished_until_its_verdict(toy, report, tmp_path, capsys):
    given = toy.arguments(*OWN_LADDER, f"root={tmp_path}")
    with pytest.raises(KeyboardInterrupt):
        MadeUp(given, dies_after=26).search()
    report()
    assert answer_in(tmp_path)["verdict"] == "unfinished"
    MadeUp(given).search()
    shown = " ".join(capsys.readouterr().out.split())
    report()
    (path,) = tmp_path.glob("searches/*/search.json")
    said, found = answer_in(tmp_path), json.loads(path.read_text())
    assert (said["verdict"], said["target_widths"]) == ("better", found["target_widths"])
    assert said["answer"].partition(" Train your model")[0] in shown
    assert_same_worths(tmp_path, found, "shape")
    first_screen = (tmp_path / "report/deltas.md").read_text().split("\n## ")[0]
    assert first_screen.count("| shape") == 3
    write_seeds(tmp_path, "uniform", [3.0, 3.1], size="other")
    write_seeds(tmp_path, "bad", [3.5, 3.601], size="other")
    assert "Outside that search, at other: Keep uniform" in report()[0]
    assert answer_in(tmp_path)["answer"] == said["answer"]
    report(baseline="bad")
    assert answer_in(tmp_path)["target_widths"] is None
