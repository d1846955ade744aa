"""Kill a toy run outright, resume it, and compare it with one that nothing interrupted.
Arguments are settings of `geoalloc train`."""

import os
import re
import signal
import sys
import tempfile
from pathlib import Path

from geoalloc import runs
from tests.running import geoalloc
from tests.toy_runs import Toy, repeatable, steps_logged, wait_until

STEPS = 100
GPU_TOLERANCE = 1e-2  # some of its kernels add in no fixed order


def check(toy, settings):
    settings = [*settings, f"train.steps={STEPS}"]
    folder = toy.folder(*settings)
    with toy.started(*settings, "train.checkpoint_minutes=0") as process:
        wait_until(
            lambda: (folder / runs.CHECKPOINT).exists() and steps_logged(folder) > 5, process
        )
        os.killpg(process.pid, signal.SIGKILL)
    print(f"Killed after {steps_logged(folder)} of {STEPS} steps.")
    output = geoalloc("train", *toy.arguments(*settings)).output
    resuming = re.search("Resuming .*", output)
    assert resuming, f"The run did not resume from its checkpoint:\n{output}"
    print(resuming[0])
    geoalloc("train", *toy.arguments(*settings, "replicate=1"))
    resumed, unbroken = toy.run(*settings), toy.run(*settings, "replicate=1")
    print(f"Final loss {resumed.final_loss}, and {unbroken.final_loss} without the kill.")
    tolerance = 0 if toy.config(*settings).trainer["accelerator"] == "cpu" else GPU_TOLERANCE
    for row, twin in zip(repeatable(resumed), repeatable(unbroken), strict=True):
        for key in {"step", "lr", "train_loss", "final_val_loss"} & twin.keys():
            limit = tolerance if key.endswith("loss") else 0
            assert abs(row[key] - twin[key]) <= limit, f"The runs differ:\n{row}\n{twin}"


if __name__ == "__main__":
    with tempfile.TemporaryDirectory(prefix="geoalloc-") as scratch:
        check(Toy(Path(scratch)), sys.argv[1:])
