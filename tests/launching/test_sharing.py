"""`train.runs_per_card`, in real processes."""

import os
import signal

import psutil
import pytest
from safetensors.numpy import load_file

from geoalloc import runs
from tests.running import geoalloc
from tests.toy_runs import steps_logged, wait_until

pytestmark = pytest.mark.slow

ENDLESS, TWO = "train.steps=100000", "train.runs_per_card=2"
ONE_THREAD = {"OMP_NUM_THREADS": "1"}


def test_two_train_at_once_a_crash_frees_its_lane_and_ctrl_c_saves_all(toy):
    folders = [toy.folder(ENDLESS, f"seed={seed}") for seed in range(4)]
    with toy.started("-m", ENDLESS, TWO, "seed=0,1,2,3") as process:
        wait_until(lambda: all(steps_logged(each) >= 2 for each in folders[:2]), process)
        assert not folders[2].exists()
        min(psutil.Process(process.pid).children(), key=psutil.Process.create_time).kill()
        wait_until(lambda: steps_logged(folders[2]) >= 2, process)
        os.killpg(process.pid, signal.SIGINT)
        assert process.wait() == 128 + signal.SIGINT
    assert [(each / runs.CHECKPOINT).exists() for each in folders] == [False, True, True, False]
    assert "1 failed, 2 stopped, 1 not run" in process.log.read_text()
    assert "Traceback" not in process.log.read_text()


def test_sharing_a_card_changes_no_weight(toy):
    arguments = toy.arguments(TWO, "seed=0,-1,1")
    output = geoalloc("train", "-m", *arguments, succeeds=False, env=ONE_THREAD).output
    assert "Sweep of 3 jobs: 2 finished, 1 failed." in output
    alone = toy.arguments("seed=1", "replicate=1")
    geoalloc("train", *alone, env=ONE_THREAD)
    shared, own = toy.run("seed=1").result, toy.run("seed=1", "replicate=1").result
    assert shared.weights_sha256 == own.weights_sha256


def test_a_rule_that_uses_torch_neither_hangs_the_sweep_nor_reaches_its_runs(toy, tmp_path):
    (tmp_path / "heavy.py").write_text(
        "def rule(layers):\n"
        "    import torch\n"
        "    torch.set_default_dtype(torch.float64)\n"
        "    return (torch.ones(600, 600) @ torch.ones(600, 600))[0, :layers].tolist()\n"
    )
    given = toy.arguments(TWO, "allocation=function,uniform", "allocation.function=heavy.rule")
    geoalloc("train", "-m", *given, env={"OMP_NUM_THREADS": "2", "RANK": "1"}, cwd=tmp_path)
    weights = load_file(toy.folder() / runs.WEIGHTS)
    assert {str(each.dtype) for each in weights.values()} == {"float32"}
