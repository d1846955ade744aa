"""Both launch paths on a real Slurm: each reaches its time limit, is requeued, and must end at
the weights of a run that nothing interrupted. Run it with launch/slurm_checks.sh."""

import argparse
import os
import re
import shutil
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

from geoalloc import runs
from tests.running import command, geoalloc
from tests.toy_runs import Toy, repeatable
from tools.machine.one_node import CPUS, one_node_cluster, output, wait_for

WARNING_SECONDS = 60
SBATCH, LAUNCHER = "launch/sweep.sbatch", "hydra/launcher=slurm"


def run_on_slurm(settings, folder, minutes):
    """Replicate 1 by the script, and 2 and 3 by the launcher, which then submits an array."""
    log, printed = folder / "sbatch.log", folder / "launcher.log"
    request = [f"--time={minutes}", f"--signal=B:USR1@{WARNING_SECONDS}", f"-c{CPUS}", f"-o{log}"]
    job = subprocess.check_output(
        ["sbatch", "--parsable", *request, SBATCH, *settings, "replicate=1"],
        env={**os.environ, "GEOALLOC_PYTHON": sys.executable},
        text=True,
    ).strip()
    request = [
        f"timeout_min={minutes}",
        f"signal_delay_s={WARNING_SECONDS}",
        f"cpus_per_task={CPUS}",
    ]
    request = [LAUNCHER, *(f"hydra.launcher.{each}" for each in request)]
    with printed.open("w") as file:
        launcher = subprocess.Popen(
            command("train", "-m", *settings, "replicate=2,3", *request), stdout=file, stderr=file
        )
    try:
        patience = 60 * minutes * 4
        wait_for(LAUNCHER, lambda: launcher.poll() is not None, patience)
        wait_for(SBATCH, lambda: not output("squeue", "-h"), patience)
    finally:
        launcher.kill()
    named = re.findall(r"Slurm job (\d+_\d): .*\n +Log: (.*)", printed.read_text())
    if launcher.returncode or len(named) != 2:
        raise SystemExit(f"{LAUNCHER} failed, or did not name its jobs:\n{printed.read_text()}")
    return [(SBATCH, job, log), *((LAUNCHER, job, Path(path)) for job, path in named)]


def judge(path, job, log, run, unbroken):
    """Print what became of one job, and say whether all of it is right."""
    text, state = log.read_text(), output("scontrol", "show", "job", job)
    saved = re.findall(r"Saved step (\d+)", text)
    restarts = int(re.search(r"Restarts=(\d+)", state)[1])
    cpus = {int(count) for count in re.findall(r"This task has (\d+) CPUs", text)}
    ended = run.result is not None
    facts = {
        f"saved at step {', '.join(saved)}": bool(saved),
        f"requeues: {restarts}": restarts > 0,
        "resumed from the checkpoint": "Resuming" in text,
        "Slurm calls it completed": "JobState=COMPLETED" in state,
        f"CPUs in the task: {sorted(cpus)} of {CPUS}": cpus == {CPUS},
        f"the same loss: {run.final_loss}": run.final_loss == unbroken.final_loss,
        "the same loss at every step": ended and repeatable(run) == repeatable(unbroken),
        "the same weights": ended and weights(run) == weights(unbroken),
    }
    print(f"{path}, job {job}")
    for fact, holds in facts.items():
        print(f"  {'ok' if holds else 'FAILED':<8}{fact}")
    return all(facts.values())


def weights(run):
    from safetensors.numpy import load_file

    return {name: each.tobytes() for name, each in load_file(run.folder / runs.WEIGHTS).items()}


def check(folder, minutes):
    toy = Toy(folder)
    # At three seconds a step, the first attempt cannot finish.
    own = (f"train.steps={20 * minutes}", "train.optimizer=tools.machine.dawdling.build")
    with one_node_cluster(folder):
        print(f"{output('sinfo', '--version')} is up. The jobs' limit is {minutes} minutes.")
        geoalloc("train", *toy.arguments(*own))
        unbroken = toy.run(*own)
        print(f"An uninterrupted run ends at a loss of {unbroken.final_loss}.")
        jobs = run_on_slurm(toy.arguments(*own), folder, minutes)
        verdicts = [
            judge(*job, toy.run(*own, f"replicate={number}"), unbroken)
            for number, job in enumerate(jobs, 1)
        ]
    if not all(verdicts):
        raise SystemExit("A check failed.")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--minutes", type=int, default=3, help="the jobs' time limit")
    minutes = parser.parse_args().minutes
    if minutes < 3:
        parser.error("a job needs 3 minutes to start training before Slurm's warning")
    for number in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.default_int_handler)
    os.environ["OMP_NUM_THREADS"] = "1"
    folder = Path(tempfile.mkdtemp(prefix="geoalloc-slurm-"))
    folder.chmod(0o755)  # munged insists
    try:
        check(folder, minutes)
    except BaseException:
        print(f"The cluster is stopped. Its logs are kept in {folder}", file=sys.stderr)
        raise
    shutil.rmtree(folder)
    print("Every check passed.")


if __name__ == "__main__":
    main()
