import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
import torch
from geoalloc.training.progress import read_halt, read_progress

from geoalloc import runs
from geoalloc.runs import checkpoint_step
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
    progress, halt = read_progress(folder), read_halt(folder)
    assert (progress.step, progress.steps, progress.checkpoint_step) == (6, 10, 3)
    assert progress.seconds_per_step == pytest.approx(sum(seconds[2:4]) / 2)
    assert (halt.status, halt.reason) == ("failed", "The disk is gone.")
    (folder / runs.CHECKPOINT).write_bytes(b"damaged")
    assert checkpoint_step(folder) is None


def test_a_run_that_fails_before_it_begins_leaves_only_the_cause(toy):
    with pytest.raises(ValueError, match="does not fit this machine"):
        toy.train("trainer.devices=[0]")
    assert [path.name for path in toy.folder().iterdir()] == ["halt.json"]
    assert "trainer.devices" in read_halt(toy.folder()).reason
    assert (read_progress(toy.folder()).step, runs.find_runs(toy.root)) == (0, [])


def test_a_run_in_other_hands_is_not_marked_as_failed(toy):
    run = known_run(toy.config())
    with run.building():
        run.note_halt("failed", "Not this run's fault.")
    assert read_halt(run.path) is None


def test_a_released_checkpoint_gives_its_step_without_torch():
    (path,) = Path(__file__).parents[1].glob("release/stored/outputs/runs/*/*/*/checkpoint.ckpt")
    program = (
        "import sys, pathlib; from geoalloc.training.progress import read_progress; "
        "print(read_progress(pathlib.Path(sys.argv[1])).checkpoint_step, 'torch' in sys.modules)"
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
    assert "SIGKILL" in read_halt(folder).reason
    (folder / "geometry").mkdir()
    for name in (".model.safetensors", ".checkpoint.ckpt", "geometry/.step-3.json"):
        (folder / f"{name}.0123abcd.partial").write_bytes(b"half")
    assert toy.train("train.steps=30").status == "finished"
    assert not list(folder.rglob(".*")) and read_halt(folder) is None


def test_a_finished_run_that_lacks_an_extra_fails_and_says_how_to_get_it(toy):
    toy.train()
    toy.train("replicate=1", "train.keep_optimizer=true")
    toy.train("replicate=1", "train.keep_optimizer=true")
    with pytest.raises(ValueError, match=r"train\.geometry=true.*replicate=2.*geoalloc measure"):
        toy.train("train.geometry=true")
    with pytest.raises(ValueError, match=r"train\.keep_optimizer=true.*replicate=2"):
        toy.train("train.keep_optimizer=true")
