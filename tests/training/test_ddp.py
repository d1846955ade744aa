import signal

import psutil
import pytest

from geoalloc import runs
from geoalloc.inputs import job_of
from geoalloc.training.fit import build_trainer
from geoalloc.training.hardware import choose_hardware
from tests.running import geoalloc
from tests.toy_runs import all_gone, repeatable, steps_logged, wait_until
from tests.training.test_checkpoints import stop_at

# Neither the 7 rows of a batch nor the 33 validation windows divide evenly.
UNEVEN = ("allocation=cosine", "train.batch_size=7", "train.microbatch=3")


def assert_same_losses(run, expected):
    assert run.result.val_tokens == 33 * 32
    for row, other in zip(repeatable(run), repeatable(expected), strict=True):
        assert row == pytest.approx(other, abs=1e-5)


@pytest.mark.slow
def test_two_processes_train_as_one_does_from_the_start_or_from_its_checkpoint(toy):
    alone = toy.train(*UNEVEN, "replicate=2")
    stop_at(toy, 4, *UNEVEN, "replicate=1")
    geoalloc("train", "-m", *toy.arguments(*UNEVEN, "replicate=0,1", "trainer.devices=2"))
    fresh, resumed = toy.run(*UNEVEN), toy.run(*UNEVEN, "replicate=1")
    assert fresh.result.hardware.startswith("2 x ")
    assert " + 2 x " in resumed.result.hardware
    assert_same_losses(fresh, alone)
    assert_same_losses(resumed, alone)


@pytest.mark.slow
def test_a_signal_saves_both_processes_and_one_resumes(toy):
    long = (*UNEVEN, "train.steps=100", "train.lr=1e-4")
    folder = toy.folder(*long)
    with toy.started(*long, "trainer.devices=2") as process:
        wait_until(lambda: steps_logged(folder) >= 3, process)
        family = psutil.Process(process.pid).children(recursive=True)
        process.terminate()
        assert process.wait(120) == 128 + signal.SIGTERM
        wait_until(lambda: all_gone(family))
    assert (folder / runs.CHECKPOINT).exists()
    assert_same_losses(toy.train(*long), toy.train(*long, "replicate=1"))


@pytest.mark.slow
def test_the_strategy_is_used_on_one_device_too(toy):
    def strategy(name):
        job = job_of(toy.config(f"trainer.strategy={name}"))
        return type(build_trainer(job, choose_hardware(job), toy.root, []).strategy).__name__

    assert (strategy("auto"), strategy("ddp")) == ("SingleDeviceStrategy", "DDPStrategy")
    geoalloc("train", *toy.arguments("trainer.strategy=ddp"))
    assert_same_losses(toy.run(), toy.train("replicate=1"))
