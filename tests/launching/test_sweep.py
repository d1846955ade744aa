"""Real processes, really killed."""

import os
import random
import signal
import time

import psutil
import pytest

from geoalloc import runs
from tests.running import geoalloc
from tests.toy_runs import all_gone, repeatable, steps_logged, wait_until

LONG = ("train.steps=150",)


def kill_in_mid_checkpoint(process, folder):
    while True:
        wait_until(lambda: any(folder.glob(".checkpoint*.partial")), process, pause=0)
        os.killpg(process.pid, signal.SIGSTOP)
        if any(folder.glob(".checkpoint*.partial")):
            return os.killpg(process.pid, signal.SIGKILL)
        os.killpg(process.pid, signal.SIGCONT)


@pytest.mark.slow
def test_sigkill_at_any_moment_changes_no_bit(toy):
    overrides = (*LONG, "train.checkpoint_minutes=0")
    folder, chance = toy.folder(*overrides), random.Random(0)
    with toy.started(*overrides) as process:
        wait_until(lambda: any(toy.root.glob("text/*")), process)  # while preparing the data
    for target, torn in zip(sorted(chance.sample(range(5, 120), 3)), (0, 1, 0), strict=True):
        with toy.started(*overrides) as process:
            wait_until(lambda target=target: steps_logged(folder) > target, process)
            time.sleep(chance.uniform(0, 0.05))
            if torn:
                kill_in_mid_checkpoint(process, folder)
        assert not (folder / runs.RESULT).exists()
    assert "Resuming" in geoalloc("train", *toy.arguments(*overrides)).output
    broken, unbroken = toy.run(*overrides), toy.train(*LONG, "replicate=1")
    assert repeatable(broken) == repeatable(unbroken)
    assert broken.result.val_loss == unbroken.result.val_loss
    assert broken.result.weights_sha256 == unbroken.result.weights_sha256
    assert not list(folder.glob(".*"))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("number", "send"), [(signal.SIGTERM, os.kill), (signal.SIGINT, os.killpg)], ids=["term", "^C"]
)
def test_a_signal_saves_the_step_and_stops_the_sweep(toy, number, send):
    import torch

    endless = "train.steps=100000"
    folder = toy.folder(endless)
    with toy.started("-m", endless, "seed=0,1") as process:
        wait_until(lambda: steps_logged(folder) >= 2, process)
        send(process.pid, number)
        assert process.wait() == 128 + number
    checkpoint = torch.load(folder / runs.CHECKPOINT, weights_only=True)
    assert checkpoint["global_step"] == steps_logged(folder)
    assert not toy.folder(endless, "seed=1").exists()
    assert "1 stopped, 1 not run" in process.log.read_text()
    assert "Traceback" not in process.log.read_text()


@pytest.mark.slow
def test_a_save_that_fails_at_a_signal_is_reported(toy):
    endless = "train.steps=100000"
    folder = toy.folder(endless)
    with toy.started(endless) as process:
        wait_until(lambda: steps_logged(folder) >= 1, process)
        (worker,) = psutil.Process(process.pid).children()
        worker.rlimit(psutil.RLIMIT_FSIZE, (200_000, 200_000))
        process.terminate()
        assert process.wait() == 128 + signal.SIGTERM
    assert "Error while stopping" in process.log.read_text()
    assert "checkpoint.ckpt" in process.log.read_text()


@pytest.mark.slow
def test_jobs_keep_their_memory_to_themselves_and_die_with_the_sweep(toy):
    with toy.started("-m", "train.steps=2,3,100000", "logger=wandb") as process:
        sweep, workers, memory = psutil.Process(process.pid), [], []
        for folder in (toy.folder("train.steps=3"), toy.folder("train.steps=100000")):
            wait_until(lambda folder=folder: steps_logged(folder) >= 1, process)
            workers += sweep.children()
            memory.append(sweep.memory_info().rss)
        assert workers[0].pid != workers[1].pid
        assert all_gone(workers[:1])
        assert memory[1] - memory[0] < 10 * 2**20
        family = sweep.children(recursive=True)
        process.kill()
        wait_until(lambda: all_gone(family))


@pytest.mark.slow
def test_a_failed_job_is_logged_in_full_and_the_rest_go_on(toy):
    toy.folder("seed=0").mkdir(parents=True)
    (toy.folder("seed=0") / runs.CHECKPOINT).write_text("damaged")
    toy.train("seed=2")
    output = geoalloc("train", "-m", *toy.arguments("seed=0,-1,1,2"), succeeds=False).output
    summary = output[output.index("Sweep of 4 jobs: 2 failed, 2 finished.") :]
    assert "checkpoint.ckpt is damaged" in summary
    assert "seed must be at least 0" in summary
    assert toy.run("seed=1").outcome == "finished"
    (log,) = toy.root.glob("logs/*/0/train.log")
    assert "Traceback" in log.read_text()
    assert "BadZipFile" in log.read_text()


@pytest.mark.slow
def test_two_commands_for_one_run_build_and_train_it_once(toy):
    with toy.started(*LONG) as first, toy.started(*LONG) as second:
        assert (first.wait(), second.wait()) == (0, 0)
    output = first.log.read_text() + second.log.read_text()
    assert output.count("Training a byte-level BPE") == 1
    assert output.count("150 steps of") == 1
    assert repeatable(toy.run(*LONG)) == repeatable(toy.train(*LONG, "replicate=1"))


@pytest.mark.slow
def test_a_diverged_run_fails_its_command_and_is_in_the_report(toy):
    toy.train("train.lr=1e30")
    assert "Diverged" in geoalloc("train", *toy.arguments("train.lr=1e30"), succeeds=False).output
    assert "diverged" in geoalloc("report", f"root={toy.root}").output


@pytest.mark.slow
def test_a_root_that_cannot_be_made_is_one_line(toy):
    process = geoalloc("train", *toy.arguments(f"root={toy.text}/0000.txt/x"), succeeds=False)
    (line,) = process.output.splitlines()
    assert "0000.txt" in line
