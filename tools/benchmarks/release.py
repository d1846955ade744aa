"""Whole commands, timed in this checkout and in another, such as that of the last release.

    git worktree add /tmp/release 70fd7f4
    python -m tools.benchmarks.release /tmp/release --rows job,compile,study

Both run in this Python's environment, from copies, with a new root and an empty compiler cache
for each row. Keep the machine idle, and run the quickstart once before so that GPT-2 is here.
"""

import argparse
import compileall
import csv
import json
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

from tools.commands import TIMEOUT

HERE = Path(__file__).parents[2]
TOY = ("size=tiny", "data=sample", "recipe=muon")
# What launch/install.sh leaves behind, so that it has nothing to do.
INSTALLED = """mkdir -p .venv/bin; touch .venv/bin/activate; ln -s "$0" .venv/bin/python
echo "$PWD $(cat pyproject.toml constraints.txt | cksum)" | tee .venv/installed{,-test}"""


@dataclass
class Checkout:
    folder: Path
    is_ours: bool
    quickstart_seconds: float | None = None

    def install(self, source):
        left_out = shutil.ignore_patterns(".git", ".venv", "outputs", ".*_cache", "__pycache__")
        shutil.copytree(source, self.folder, ignore=left_out)
        compileall.compile_dir(self.folder / "geoalloc", quiet=1)
        self.start_afresh()
        self.seconds("bash", "-c", INSTALLED, sys.executable)

    def start_afresh(self):
        self.scratch = Path(tempfile.mkdtemp(dir=self.folder.parent))
        self.root = self.scratch / "outputs"

    def seconds(self, *command):
        variables = {
            "PATH": os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]]),
            "PYTHONPATH": str(self.folder),
            "TMPDIR": str(self.scratch),  # for the compiler's headers too
            "TORCHINDUCTOR_CACHE_DIR": str(self.scratch / "compiled"),
            "WANDB_MODE": "offline",
            "WANDB_ERROR_REPORTING": "false",
        }
        options = {"cwd": self.folder, "env": os.environ | variables, "timeout": TIMEOUT}
        started = time.perf_counter()
        process = subprocess.run(command, capture_output=True, text=True, **options)
        if process.returncode:
            sys.exit(f"{' '.join(command)} failed:\n{process.stdout}{process.stderr}")
        return time.perf_counter() - started

    def geoalloc(self, verb, *settings):
        return self.seconds("geoalloc", verb, *settings, f"root={self.root}")

    def results(self):
        """The result.json of each run, in the order in which they ended."""
        return sorted(self.root.glob("runs/*/*/*/result.json"), key=os.path.getmtime)

    def step_seconds(self):
        """Of each step of the last run."""
        with self.results()[-1].with_name("metrics.csv").open() as file:
            rows = list(csv.DictReader(file))
        return [float(rows[0]["tokens"]) / float(row["tokens_per_second"]) for row in rows]


def job(checkout):
    least = ("train.steps=1", "train.val_tokens=128")
    checkout.geoalloc("train", "--multirun", "seed=0,1,2,3", *TOY, *least)
    first, *later = checkout.results()
    training = sum(json.loads(path.read_text())["seconds"] for path in later)
    whole = later[-1].stat().st_mtime - first.stat().st_mtime
    return {"One more job, beyond its training, s": (whole - training) / len(later)}


def quickstart(checkout):
    checkout.quickstart_seconds = checkout.seconds("launch/quickstart.sh", f"root={checkout.root}")
    return {"The quickstart, s": checkout.quickstart_seconds}


def busy(checkout):
    if not checkout.is_ours:  # 70fd7f4 could take most of an hour
        return {}
    figures = {} if checkout.quickstart_seconds else quickstart(checkout)
    checkout.start_afresh()
    neighbour = subprocess.Popen([sys.executable, "-c", "while True: pass"])
    try:
        seconds = checkout.seconds("launch/quickstart.sh", f"root={checkout.root}")
    finally:
        neighbour.kill()
        neighbour.wait()
    slowing = seconds / checkout.quickstart_seconds
    return figures | {"The quickstart beside a busy process, over its time alone": slowing}


def search(checkout):
    settings = (*TOY, "train.steps=100", "train.runs_per_card=2")
    return {"The README's toy search, s": checkout.geoalloc("search", *settings)}


def cold_compile(checkout):
    settings = ("size=small", "data=sample", "train.compile=true", "train.batch_size=8")
    brief = ("train.steps=6", "train.val_tokens=256")
    figures = {}
    for rule in ("uniform", "cosine"):
        checkout.start_afresh()
        checkout.geoalloc("train", f"allocation={rule}", *settings, *brief)
        first, *later = checkout.step_seconds()
        figures[f"First step at `size=small`, `{rule}`, s"] = first
        figures[f"A later step, `{rule}`, s"] = statistics.median(later)
    return figures


def study(checkout):
    settings = ("size=study", "data=sample")
    checkout.geoalloc("prepare", *settings)
    first = checkout.geoalloc("train", *settings)
    steps = checkout.step_seconds()
    result = json.loads(checkout.results()[-1].read_text())
    if result["compiled"]:  # a later run differs only in its first step
        checkout.geoalloc("train", *settings, "train.steps=1", "train.compile=true")
    return {
        "`size=study`, whole command, s": first,
        "The same, less the compiling that a later run finds done, s": (
            first - steps[0] + checkout.step_seconds()[0]
        ),
        "Its median step, s": statistics.median(steps),
        "Its validation loss": result["val_loss"],
    }


def tests(checkout):
    return {"`launch/test.sh`, s": checkout.seconds("launch/test.sh")}


ROWS = {
    "job": job,
    "quickstart": quickstart,
    "busy": busy,
    "search": search,
    "compile": cold_compile,
    "study": study,
    "tests": tests,
}
# These compare this checkout with other code, and print tables of their own.
PEER_ROWS = {
    "small": ("--peers=stock compiled,litgpt compiled",),
    "eager": ("--peers=stock eager", "train.compile=false"),
}


def print_row(row, checkouts):
    sides = []
    for checkout in checkouts:
        checkout.start_afresh()
        sides.append(ROWS[row](checkout))
    theirs, ours = sides if len(sides) == 2 else ({}, *sides)
    for name, now in ours.items():
        before, ratio = "", ""
        if name in theirs:
            before, ratio = f"{theirs[name]:.4g}", f"{now / theirs[name]:.3f}"
        print(f"| {name} | {before} | {now:.4g} | {ratio} |", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("other", nargs="?", type=Path, help="without it, only this one is timed")
    names = [*ROWS, *PEER_ROWS]
    parser.add_argument("--rows", default=",".join(names), help="by default %(default)s")
    parser.add_argument("--litgpt", default=HERE / ".venv/litgpt", help="see launch/benchmark.sh")
    options = parser.parse_args()
    rows = options.rows.split(",")
    if unknown := set(rows).difference(names):
        parser.error(f"There is no row {min(unknown)}. Choose from {', '.join(names)}.")

    threads = os.environ.get("OMP_NUM_THREADS", "unset")
    print(f"{os.cpu_count()} cores, OMP_NUM_THREADS {threads}, load {os.getloadavg()[0]:.1f}\n")
    print("| Work | Before | Now | Now / before |\n| --- | --- | --- | --- |", flush=True)
    with tempfile.TemporaryDirectory() as scratch:
        checkouts = []
        for name, source in (("before", options.other), ("now", HERE)):
            if source:
                checkouts.append(Checkout(Path(scratch, name), is_ours=name == "now"))
                checkouts[-1].install(source)
        for row in filter(ROWS.get, rows):
            print_row(row, checkouts)
    for row in filter(PEER_ROWS.get, rows):
        print(flush=True)
        program = [sys.executable, "-m", "tools.benchmarks.training", f"--litgpt={options.litgpt}"]
        settings = ["size=small", "data=sample", "--rules=", *PEER_ROWS[row]]
        subprocess.run([*program, *settings], cwd=HERE, check=True, timeout=TIMEOUT)


if __name__ == "__main__":
    main()
