"""Runs of a fraction of a second, on real text, in this process or in a real one."""

import contextlib
import csv
import os
import signal
import subprocess
import time
from pydoc_data.topics import topics

import psutil

from geoalloc import runs
from tests.resolved import known_run, train_now
from tests.running import command, make_config

SHAPE = (
    "size=tiny size.layers=3 size.hidden=32 size.width=64 size.context=32 size.vocab=400 "
    "train.steps=10 train.batch_size=8 train.microbatch=8 train.val_tokens=1056 logger=csv "
    "trainer.accelerator=cpu"
)
REPEATABLE = ("step", "tokens", "train_loss", "val_loss", "final_val_loss", "lr", "grad_norm")


class Toy:
    """A corpus and a root in one folder. Later overrides win over those of `SHAPE`."""

    def __init__(self, folder, *settings):
        # The text repeats itself, which matters only where a test scores held-out text.
        self.settings = settings or ["data.allow_overlap=true"]
        self.root = folder / "outputs"
        self.text = folder / "text"
        self.text.mkdir()
        paragraphs = "\n\n".join(dict.fromkeys(topics.values())).split("\n\n")
        for start in range(0, 1200, 6):
            document = "\n\n".join(paragraphs[start : start + 6])
            (self.text / f"{start:04}.txt").write_text(document, encoding="utf-8")

    def arguments(self, *overrides):
        given = [*SHAPE.split(), "data=files", f"data.path={self.text}", f"root={self.root}"]
        given += self.settings
        by_key = {str(item).partition("=")[0]: str(item) for item in [*given, *overrides]}
        return list(by_key.values())

    def config(self, *overrides):
        return make_config(*self.arguments(*overrides))

    def folder(self, *overrides):
        return known_run(self.config(*overrides)).folder

    def run(self, *overrides):
        return runs.read_run(self.folder(*overrides))

    def train(self, *overrides):
        train_now(self.config(*overrides))
        return self.run(*overrides)

    @contextlib.contextmanager
    def started(self, *overrides, program=None, env=None):
        """`train` in the background. Its output is in `process.log`."""
        log = self.text.parent / f"output-{time.monotonic_ns()}.txt"
        with log.open("w") as file:
            process = subprocess.Popen(
                [*(program or command("train")), *self.arguments(*overrides)],
                stdout=file,
                stderr=subprocess.STDOUT,
                env={**os.environ, **(env or {})},
                start_new_session=True,
            )
        process.log = log
        try:
            yield process
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()


def metric_rows(run):
    """An empty cell is None."""
    with (run.folder / runs.METRICS).open(newline="") as file:
        rows = csv.DictReader(file)
        return [{key: float(cell) if cell else None for key, cell in row.items()} for row in rows]


def repeatable(run):
    """The columns of metrics.csv that do not depend on the clock."""
    return [
        {key: row[key] for key in REPEATABLE if row[key] is not None} for row in metric_rows(run)
    ]


def steps_logged(folder):
    metrics = folder / runs.METRICS
    return metrics.read_text().count("\n") - 1 if metrics.exists() else 0


def wait_until(condition, process=None, pause=0.005):
    deadline = time.monotonic() + 300
    while not condition():
        assert process is None or process.poll() is None or condition(), process.log.read_text()
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(pause)


def all_gone(processes):
    def gone(process):
        try:
            return process.status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    return all(map(gone, processes))
