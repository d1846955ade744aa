"""Kill a toy run outright, resume it, and compare it with one that nothing interrupted.
Arguments are settings of `geoalloc train`."""

import contextlib
import re
import subprocess
import sys
import tempfile
from pathlib import Path

import psutil

from tools.commands import command, geoalloc
from tools.machine.toy import Toy, wait_for

STEPS = 100
GPU_TOLERANCE = 1e-2  # some of its kernels add in no fixed order


def steps_logged(toy):
    metrics = toy.file("metrics.csv")
    return metrics.read_text().count("\n") - 1 if metrics else 0


def train_and_kill(toy):
    """Kill the run once it has a checkpoint and has logged a few steps."""

    def is_under_way():
        if process.poll() is not None:
            sys.exit(f"The run ended with status {process.returncode} before it could be killed.")
        return toy.file("checkpoint.ckpt") and steps_logged(toy) > 5

    process = subprocess.Popen(command("train", *toy.settings, "train.checkpoint_minutes=0"))
    try:
        wait_for("the first steps", is_under_way, 600, pause=0.005)
    finally:
        with contextlib.suppress(psutil.NoSuchProcess):
            parent = psutil.Process(process.pid)
            for each in [parent, *parent.children(recursive=True)]:
                with contextlib.suppress(psutil.NoSuchProcess):
                    each.kill()
        process.wait(60)
    print(f"\nKilled after {steps_logged(toy)} of {STEPS} steps.")


def check(toy):
    train_and_kill(toy)
    output = geoalloc("train", *toy.settings)
    resuming = re.search("Resuming .*", output)
    assert resuming, f"The run did not resume from its checkpoint:\n{output}"
    print(resuming[0])
    geoalloc("train", *toy.settings, "replicate=1")
    resumed, unbroken = toy.curve(), toy.curve(replicate=1)
    losses = [curve[-1]["final_val_loss"] for curve in (resumed, unbroken)]
    print(f"Final loss {losses[0]}, and {losses[1]} without the kill.")
    tolerance = 0 if "trainer.accelerator=cpu" in toy.settings else GPU_TOLERANCE
    for row, twin in zip(resumed, unbroken, strict=True):
        for key in {"step", "lr", "train_loss", "final_val_loss"} & twin.keys():
            limit = tolerance if key.endswith("loss") else 0
            assert abs(row[key] - twin[key]) <= limit, f"The runs differ:\n{row}\n{twin}"


if __name__ == "__main__":
    with tempfile.TemporaryDirectory(prefix="geoalloc-") as scratch:
        check(Toy(Path(scratch), "trainer.accelerator=cpu", *sys.argv[1:], f"train.steps={STEPS}"))
