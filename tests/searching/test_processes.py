"""`geoalloc search` in real processes. Most of its runs are trained beforehand, in this one."""

import os
import shlex
import shutil
import signal

import pytest

from geoalloc import runs
from geoalloc.searching import stored as searches
from geoalloc.store import locked
from tests.resolved import known_run, train_now
from tests.running import command, geoalloc
from tests.searching.test_search import MadeUp
from tests.toy_runs import Toy, wait_until

pytestmark = pytest.mark.slow

SMALL = (
    *("search.shapes=4", "search.explore_seeds=2", "search.confirm_seeds=2", "search.rules=[]"),
    *("size.multiple=4", "allocation.floor=0.5"),
)


class InThisProcess(MadeUp):
    def train(self, config, run):
        train_now(config)


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    toy = Toy(tmp_path_factory.mktemp("unbroken"))
    (found,) = InThisProcess(toy.arguments(*SMALL)).search().found()
    assert found.confirmation_seeds == [2, 3]
    return toy.root, found


@pytest.fixture
def almost_explored(toy, unbroken):
    """All but one run of the exploration. It gives a function that adds all but one of the rest."""
    shutil.copytree(unbroken[0], toy.root, ignore=shutil.ignore_patterns("searches", "seed[23]"))
    shutil.rmtree(toy.folder("seed=1"))

    def almost_confirm():
        for folder in sorted(unbroken[0].glob("runs/*/*/seed[23]"))[1:]:
            shutil.copytree(folder, toy.root / folder.relative_to(unbroken[0]), dirs_exist_ok=True)

    return almost_confirm


def test_it_waits_for_another_process_takes_over_and_survives_a_kill(
    toy, unbroken, almost_explored
):
    held = locked(toy.root, known_run(toy.config("seed=1")).lock)
    held.__enter__()
    with toy.started(*SMALL, program=command("search")) as process:
        wait_until(lambda: "Waiting for another process" in process.log.read_text(), process)
        held.__exit__(None, None, None)
        wait_until(lambda: "Confirming" in process.log.read_text(), process)
        os.killpg(process.pid, signal.SIGKILL)
    assert searches.find_choices(toy.root) and not searches.find_searches(toy.root)
    almost_explored()
    output = geoalloc("search", *toy.arguments(*SMALL)).output
    assert output.count("10 steps of") == 1 and "no effect" not in output
    assert list(searches.find_searches(toy.root).values()) == [unbroken[1]]


def test_submitit_s_local_executor_trains_both_stages(toy, unbroken, almost_explored):
    geoalloc("search", *toy.arguments(*SMALL, "hydra/launcher=submitit_local"))
    assert list(searches.find_searches(toy.root).values()) == [unbroken[1]]
    assert len(list(toy.root.glob("logs/*/.submitit/*/*_result.pkl"))) == 5


def test_the_printed_command_trains_the_chosen_widths_in_the_same_protocol(toy, tmp_path):
    (tmp_path / "my conf" / "own").mkdir(parents=True)
    (tmp_path / "my conf" / "own" / "rate.yaml").write_text("# @package train\nlr: 0.002\n")
    shared = (*SMALL[:2], *SMALL[3:], "+trainer.log_every_n_steps=2")
    (found,) = MadeUp(toy.arguments(*shared, "train.lr=0.002")).search().found()
    own = ("--config-dir", tmp_path / "my conf", "+own=rate")
    shown = geoalloc("search", *own, *toy.arguments(*shared)).stdout
    (line,) = [line for line in shown.splitlines() if "geoalloc train" in line]
    assert "+trainer.log_every_n_steps=2" in line and "search." not in line
    listed = geoalloc(*shlex.split(line)[1:], "dry_run=true").stdout
    assert f"{found.protocol}/shape-{runs.variant_of(found.widths)}/seed0" in listed


def test_a_failed_run_stops_the_search_before_it_chooses(toy, almost_explored):
    toy.folder("seed=1").mkdir()
    (toy.folder("seed=1") / runs.CHECKPOINT).write_text("damaged")
    output = geoalloc("search", *toy.arguments(*SMALL), succeeds=False).output
    assert "checkpoint.ckpt is damaged" in output and "run the same command again" in output
    assert not searches.find_choices(toy.root)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("allocation=cosine", "A search chooses the allocation"),
        ("seed=0,1,2", "one seed, its first"),
        ("search.confirm_seeds=1", "search.confirm_seeds must be at least 2"),
        ("search.rules=[cosin]", "Each of search.rules must be one of"),
    ],
)
def test_a_bad_setting_gets_one_line(tmp_path, arguments, message):
    process = geoalloc("search", arguments, f"root={tmp_path}", succeeds=False)
    (line,) = process.output.splitlines()
    assert message in line and not list(tmp_path.iterdir())
