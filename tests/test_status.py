import os
import re
import signal
from pathlib import Path

import pytest

from geoalloc import runs
from geoalloc.inputs import Inputs
from geoalloc.plans import Plan, PlannedRun, announced, find_plans, record_outcome
from geoalloc.reporting.settings import Filters
from geoalloc.status import StatusConfig
from geoalloc.status import status as print_status
from tests.reporting.sweeps import write_run, write_seeds
from tests.running import geoalloc, imported_by
from tests.toy_runs import steps_logged, wait_until

REFERENCE = Path(__file__).parent / "release/stored/reference"


@pytest.fixture
def status(capsys):
    def run(root, **filters):
        capsys.readouterr()
        print_status(StatusConfig(str(root), Filters(**filters)))
        return re.sub(r" +", " ", capsys.readouterr().out)

    return run


def listing(root):
    return {path: path.stat().st_mtime_ns for path in (root, *root.rglob("*"))}


def test_each_protocol_gets_a_table_of_rules_by_seeds(tmp_path, status):
    write_seeds(tmp_path, "uniform", [3.5, 3.25, "unfinished"])
    write_seeds(tmp_path, "cosine", ["diverged", 3.125])
    write_run(tmp_path, "uniform", 0, 4.0, settings={"train.lr": 0.5})
    (write_run(tmp_path, "cosine", 2, 3.0) / runs.RESULT).write_text("{")
    shown = status(tmp_path)
    assert "(train.lr=0.5)\n seed 0\n uniform done 4.0000\n" in shown
    assert " uniform done 3.5000 done 3.2500 stopped\n cosine diverged done 3.1250\n" in shown
    assert "Stopped: size=tiny uniform seed 2. It was killed" in shown
    assert re.search(r"Unreadable: .*seed2/result.json is damaged", shown)
    assert "Runs: 4 done, " in shown
    assert "Runs: 2 done.\n" in status(tmp_path, seed="1")
    with pytest.raises(ValueError, match="Choose from: cosine, uniform"):
        status(tmp_path, allocation="linear")


def test_the_time_left_counts_the_runs_that_have_not_begun(tmp_path, status):
    own = runs.read_run(
        write_run(tmp_path, "uniform", 0, 3.5, seconds=3000.0, overhead_seconds=600.0)
    ).identity
    planned = [
        PlannedRun("tiny", own.protocol, "uniform", own.variant, 0, 0, 10, 0),
        *(PlannedRun("tiny", own.protocol, "topo_hyper", None, n, 0, 10, n) for n in (1, 2, 3)),
        PlannedRun("440m", None, "uniform", None, 0, 0, 10, 4),
    ]
    Plan("geoalloc train -m x", str(tmp_path), planned, {}).write(tmp_path)
    shown = status(tmp_path)
    assert "Runs: 4 waiting, 1 done.\nTime left: about 3 hours" in shown
    assert "The time of 1 more is not known" in shown
    assert "Not at work. To resume: geoalloc train -m x" in shown


def test_a_run_that_waits_for_its_widths_is_not_one_from_another_reference(tmp_path, status):
    def begun(reference, seed):
        folder = write_run(tmp_path, "topo_hyper", seed, 3.5, rule={"reference": reference})
        return runs.read_run(folder).identity

    old, _ = begun("a", 0), begun("a", 1)
    planned = [
        PlannedRun("tiny", old.protocol, "topo_hyper", None, seed, 0, 10, job, {}, [old.variant])
        for job, seed in enumerate([0, 0, 1, 1])
    ]
    Plan("geoalloc train -m reference.source=b,c", str(tmp_path), planned, {}).write(tmp_path)
    shown = status(tmp_path)
    assert "Runs: 4 waiting, 2 done." in shown and "To resume" in shown
    assert " topo_hyper (widths to come) waiting, waiting waiting, waiting\n" in shown
    new = begun("b", 0), begun("b", 1), begun("c", 0)
    shown = status(tmp_path)
    assert "Runs: 5 done, 1 waiting." in shown
    assert f" topo_hyper-{new[0].variant} (reference=b) done 3.5000 done 3.5000\n" in shown
    record_outcome(tmp_path / "3", 3, "finished")  # as when two references give the same widths
    shown = status(tmp_path)
    assert "Runs: 5 done." in shown and "To resume" not in shown


@pytest.mark.slow
def test_a_plan_notes_the_variants_that_came_before_it(toy):
    config = toy.config("allocation=topo_hyper", f"reference.source={REFERENCE}")
    old = toy.folder().parents[1] / "topo_hyper-0123456789"
    old.mkdir(parents=True)
    with announced("geoalloc train", toy.root / "logs", [(Inputs().run(config), 0)]):
        (run,) = find_plans(toy.root)[0].runs
    assert (run.variant, run.earlier) == (None, ["0123456789"])


def test_only_what_no_run_needs_is_called_safe_to_delete(tmp_path, status):
    ended = write_run(tmp_path, "uniform", 0, 3.0)
    stopped = write_run(tmp_path, "uniform", 1, "unfinished")
    megabytes = {
        ended / runs.WEIGHTS: 1,
        ended / runs.CHECKPOINT: 2,
        stopped / runs.CHECKPOINT: 4,
        stopped / ".checkpoint.ckpt.0a1b2c3d.partial": 8,
        tmp_path / "report/report.html": 16,
        tmp_path / "report-notes/mine.txt": 32,
    }
    for path, size in megabytes.items():
        path.parent.mkdir(exist_ok=True)
        path.touch()
        os.truncate(path, size * 10**6)
    shown = status(tmp_path)
    assert "Disk: 63.0 MB used, of which 24.0 MB is safe to delete." in shown
    assert "4.0 MB checkpoints of unfinished runs keep" in shown
    assert "2.0 MB checkpoints of ended runs" in shown


@pytest.mark.slow
def test_a_real_sweep_while_it_runs_and_after_it_is_stopped(toy, status):
    endless = "train.steps=100000"
    toy.folder(endless).mkdir(parents=True)
    (toy.folder(endless) / runs.CHECKPOINT).write_text("damaged")
    second = toy.folder(endless, "seed=1")
    with toy.started("-m", endless, "seed=0,1,2") as process:
        wait_until(lambda: steps_logged(second) >= 3, process)
        shown = status(toy.root)
        assert " uniform failed running 0% waiting\n" in shown
        assert re.search(r"Failed: size=tiny uniform seed 0. .*checkpoint.ckpt is damaged", shown)
        assert ", 1 at a time" in shown
        assert "At work: geoalloc train size=tiny " in shown
        process.terminate()
        assert process.wait() == 128 + signal.SIGTERM
    before = listing(toy.root)
    shown = geoalloc("status", f"root={toy.root}").stdout
    assert re.search(r"Stopped: .*seed 1\. .*SIGTERM", shown)
    assert f"It resumes from step {steps_logged(second):,} of 100,000." in shown
    assert "Not at work. To resume: geoalloc train size=tiny " in shown
    assert not imported_by("status", f"root={toy.root}") & {"torch", "scipy", "pandas"}
    assert listing(toy.root) == before
