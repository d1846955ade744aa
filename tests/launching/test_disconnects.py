"""Real pipes, terminals and signals: no step that was trained is lost to them."""

import os
import pty
import shlex
import signal
import subprocess
from contextlib import contextmanager, suppress

import psutil
import pytest

from geoalloc import runs
from tests.running import command
from tests.toy_runs import all_gone, steps_logged, wait_until

pytestmark = pytest.mark.slow

ENDLESS = "train.steps=100000"
IGNORE_HANG_UP = "trap '' HUP;"


@contextmanager
def running(arguments, **options):
    process = subprocess.Popen(arguments, start_new_session=True, **options)
    try:
        yield process
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def assert_saved(folder):
    import torch

    checkpoint = torch.load(folder / runs.CHECKPOINT, weights_only=True)
    assert checkpoint["global_step"] == steps_logged(folder) > 0


def test_ctrl_c_in_a_pipeline_saves_although_tee_dies_first(toy, tmp_path):
    folder = toy.folder(ENDLESS)
    train = shlex.join(command("train", *toy.arguments(ENDLESS)))
    pipeline = f"{train} 2>&1 | tee {tmp_path}/log; exit ${{PIPESTATUS[0]}}"
    with running(["bash", "-c", pipeline], stdout=subprocess.DEVNULL) as shell:
        wait_until(lambda: steps_logged(folder) >= 2)
        family = psutil.Process(shell.pid).children(recursive=True)
        os.killpg(shell.pid, signal.SIGINT)
        wait_until(lambda: all_gone(family))
    assert_saved(folder)
    (log,) = toy.root.glob("logs/*/train.log")
    assert "Saved step" in log.read_text()
    assert "Error" not in log.read_text()


def test_a_sweep_goes_on_when_its_pipe_closes(toy):
    arguments = command("train", "-m", *toy.arguments("seed=0,1"))
    with running(arguments, stdout=subprocess.PIPE, stderr=subprocess.STDOUT) as process:
        process.stdout.readline()
        process.stdout.close()
        assert process.wait() == 0
    assert [toy.run(f"seed={seed}").outcome for seed in (0, 1)] == ["finished"] * 2


@pytest.mark.parametrize("nohup", [False, True], ids=["plain", "nohup"])
def test_a_terminal_that_hangs_up(toy, nohup):
    """As when ssh drops: the kernel sends SIGHUP, and every later write fails."""
    folder, (ours, theirs) = toy.folder(ENDLESS), pty.openpty()
    # Opening a terminal makes it the session's own. nohup itself would redirect the output.
    shell = f'{IGNORE_HANG_UP * nohup} exec "$@" <>{os.ttyname(theirs)} >&0 2>&0'
    train = command("train", "-m", *toy.arguments(ENDLESS, "seed=0,1"))
    with running(["bash", "-c", shell, "-", *train]) as process:
        os.set_blocking(ours, False)

        def has_begun():
            with suppress(BlockingIOError):
                os.read(ours, 2**16)
            return steps_logged(folder) >= 2

        wait_until(has_begun)
        os.close(theirs)
        os.close(ours)
        if nohup:
            later = steps_logged(folder) + 100  # the bar is redrawn meanwhile
            wait_until(lambda: steps_logged(folder) > later or process.poll() is not None)
            process.terminate()
        assert process.wait(300) == 128 + (signal.SIGTERM if nohup else signal.SIGHUP)
    assert_saved(folder)
    assert not toy.folder(ENDLESS, "seed=1").exists()
