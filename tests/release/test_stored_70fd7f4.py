"""What the second release added to the stored files opens, and resumes to that release's result."""

import json
import shlex
import shutil

import pytest

from tests.release import usage
from tests.release.released import artefacts, assert_holds, untouched
from tests.release.usage import SECOND_STORED, only, read_json, read_table, run

pytestmark = pytest.mark.slow

RELEASED = read_json(usage.SECOND_EXPECTED)
ROUNDING = 1e-4  # Newton-Schulz and an interval from two pairs magnify another CPU's


@pytest.fixture
def folder(tmp_path):
    copy = shutil.copytree(SECOND_STORED, tmp_path / "stored")
    shutil.copy(usage.STORED / "corpus.jsonl", copy)
    return copy


def test_held_out_text_is_opened_and_gives_the_released_tokens(folder):
    for side in ("probe", "validation"):
        state = only(folder, f"outputs/text/*/{side}.jsonl").read_bytes().splitlines()[0]
        assert json.loads(state)["format"] == 2
    shutil.rmtree(folder / "outputs/tokens")
    with untouched(folder, but="tokens/"):
        run(folder, "prepare", *usage.MUON)
    for name in ("validation.bin", "train-00000.bin"):
        released = only(SECOND_STORED, f"outputs/tokens/*/{name}")
        assert (folder / released.relative_to(SECOND_STORED)).read_bytes() == released.read_bytes()


def test_the_plans_give_the_run_that_never_began_and_the_commands_that_resume(folder):
    assert not list(folder.glob("outputs/runs/muon-*/uniform-*/seed1"))
    with untouched(folder):
        status = usage.status(folder, "muon")
    assert status == RELEASED["status"]
    assert status["states"] == {"uniform": ["done", "waiting"], "cosine": ["done", "stopped"]}


def test_the_evaluation_opens_and_is_not_scored_again(folder):
    with untouched(folder):
        run(folder, "evaluate", *usage.EVALUATE)
        scores, deltas = usage.scores(folder), usage.deltas(folder, "other")
    assert scores == {name: RELEASED["scores"][name] for name in ("cosine 0", "uniform 0")}
    columns = ("protocol", "allocation", "n", "loss", "delta", "metric", "unit", "better")
    released = [{key: row[key] for key in columns} for row in RELEASED["score_deltas"]]
    assert_holds(deltas, released, 1e-9)


def test_the_planned_muon_sweep_and_its_evaluation_resume_to_the_unbroken_ones(folder):
    stopped = only(folder, "outputs/runs/muon-*/cosine-*/seed1")
    done = read_table(stopped / "metrics.csv")
    assert 20 < len(done) < 40 and (stopped / "checkpoint.ckpt").exists()
    (command,) = (each for each in RELEASED["status"]["commands"] if " train " in each)
    with untouched(folder, but="/seed1"):
        run(folder, *shlex.split(command)[1:])
        run(folder, "evaluate", *usage.EVALUATE)
    # The rows hold each step's speed, which a run that started again would not repeat.
    assert_holds(read_table(stopped / "metrics.csv")[: len(done)], done)
    assert_holds(usage.outcomes(folder, "muon"), RELEASED["muon_runs"], ROUNDING)
    assert_holds(usage.scores(folder), RELEASED["scores"], ROUNDING)
    assert command not in usage.status(folder, "muon")["commands"]


def test_the_search_keeps_its_choice_and_reaches_the_unbroken_verdict(folder):
    verdict = only(folder, "outputs/searches/*/choice.json").with_name("search.json")
    before = artefacts(folder)
    assert not verdict.exists()
    run(folder, "search", *usage.SEARCH)
    after = artefacts(folder)
    assert {path: after[path] for path in before} == before
    new = [path.split("/")[-2] for path in after.keys() - before if path.endswith("result.json")]
    assert sorted(new) == ["seed2", "seed3", "seed3"]
    assert_holds(read_json(verdict), RELEASED["search"], ROUNDING)
