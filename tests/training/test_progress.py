import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest
import torch

from geoalloc import runs
from geoalloc.store import locked
from tests.resolved import known_run
from tests.toy_runs import metric_rows, steps_logged, wait_until
from tests.training.test_checkpoints import at_step, stop_at

pytestmark = pytest.mark.slow


def test_a_failed_run_shows_its_step_its_checkpoint_and_its_cause(toy, monkeypatch):
    def fail():
        raise OSError("The disk\nis gone.")

    folder = stop_at(toy, 3).parent
    at_step(monkeypatch, 7, fail)
    with pytest.raises(OSError, match="gone"):
        toy.train()
    seconds = sorted(256 / row["tokens_per_second"] for row in metric_rows(toy.run()))
    with (folder / runs.METRICS).open("a") as file:
        file.write("7,17")
    run = runs.read_attempt(folder)
    halt = run.halt
    assert (run.state, run.metrics.steps, run.step, run.steps_left) == ("failed", 6, 3, 7)
    assert seconds[2] <= run.seconds_per_step <= seconds[3]
    assert (halt.status, halt.reason) == ("failed", "The disk is gone.")
    (folder / runs.CHECKPOINT).write_bytes(b"damaged")
    assert runs.read_attempt(folder).step == 0


def test_a_run_that_fails_before_it_begins_leaves_only_the_cause(toy):
    with pytest.raises(ValueError, match="does not fit this machine"):
        toy.train("trainer.devices=[0]")
    assert [path.name for path in toy.folder().iterdir()] == ["halt.json"]
    assert "trainer.devices" in known_run(toy.config()).halt.reason
    assert (runs.read_attempt(toy.folder()).step, runs.find_runs(toy.root)) == (0, [])


def test_a_run_in_other_hands_is_not_marked_as_failed(toy):
    run = known_run(toy.config("trainer.devices=[0]"))
    with locked(toy.root, run.lock), pytest.raises(ValueError, match="does not fit this machine"):
        toy.train("trainer.devices=[0]")
    assert run.again().state == "new"


def test_a_released_checkpoint_gives_its_step_without_torch():
    (path,) = Path(__file__).parents[1].glob("release/stored/outputs/runs/*/*/*/checkpoint.ckpt")
    program = (
        "import sys, pathlib; from geoalloc.runs import read_attempt; "
        "print(read_attempt(pathlib.Path(sys.argv[1])).step, 'torch' in sys.modules)"
    )
    said = subprocess.check_output([sys.executable, "-c", program, path.parent], text=True)
    assert said.split() == [str(torch.load(path, weights_only=True)["global_step"]), "False"]


def test_a_killed_worker_is_noted_and_what_it_was_writing_is_cleared(toy):
    settings = ("train.steps=30", "train.checkpoint_minutes=0")
    folder = toy.folder(*settings)
    with toy.started(*settings) as process:
        wait_until(lambda: steps_logged(folder) > 2, process)
        (worker,) = psutil.Process(process.pid).children()
        worker.send_signal(signal.SIGKILL)
        assert process.wait() == 1
    assert "SIGKILL" in runs.read_attempt(folder).halt.reason
    (folder / "geometry").mkdir()
    for name in (".model.safetensors", ".checkpoint.ckpt", "geometry/.step-3.json"):
        (folder / f"{name}.0123abcd.partial").write_bytes(b"half")
    assert toy.train("train.steps=30").outcome == "finished"
    assert not list(folder.rglob(".*")) and not (folder / runs.HALT).exists()


def test_a_finished_run_that_lacks_an_extra_fails_and_says_how_to_get_it(toy):
    toy.train()
    toy.train("replicate=1", "train.keep_optimizer=true")
    toy.train("replicate=1", "train.keep_optimizer=true")
    with pytest.raises(ValueError, match=r"train\.geometry=true.*replicate=2.*geoalloc measure"):
        toy.train("train.geometry=true")
    with pytest.raises(ValueError, match=r"train\.keep_optimizer=true.*replicate=2"):
        toy.train("train.keep_optimizer=true")


def test_the_result_gives_the_last_attempts_time_outside_its_steps(toy, monkeypatch):
    with monkeypatch.context() as patch:
        at_step(patch, 1, lambda: time.sleep(1))
        stop_at(toy, 3)
    with toy.started() as process:
        assert process.wait(300) == 0
    result = toy.run().result
    named, ended = [(toy.folder() / name).stat().st_mtime for name in (runs.RUN, runs.RESULT)]
    steps = sum(256 / row["tokens_per_second"] for row in metric_rows(toy.run())[3:])
    # Preparing the data comes before run.json, and is no cost of the next run.
    assert 0 < result.overhead_seconds < ended - named - steps + 0.1
