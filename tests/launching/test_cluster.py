"""Slurm through stand-ins: submitit's local executor, and commands that record their calls.
launch/slurm_checks.sh runs the real one."""

import re
import signal
import socket
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from geoalloc import runs
from tests.references import SMALL_OVERRIDES
from tests.running import geoalloc, imported_by
from tests.toy_runs import repeatable, steps_logged, wait_until

SBATCH = Path(__file__).parents[2] / "launch" / "sweep.sbatch"
LONG = "train.steps=200"


def stand_in(folder, name, script):
    """Put a program on a PATH of its own. It can record to "$0.saw"."""
    folder.mkdir(exist_ok=True)
    (folder / name).write_text(f"#!/bin/sh\n{script}\n")
    (folder / name).chmod(0o755)
    return {"PATH": f"{folder}:/usr/bin:/bin"}


@pytest.mark.slow
def test_the_shipped_launcher_asks_slurm_for_a_warning_and_a_requeue(toy, tmp_path):
    stand_in(tmp_path / "bin", "srun", "exit 1")
    path = stand_in(tmp_path / "bin", "sbatch", 'cp "$1" "$0.saw"; exit 1')
    arguments = toy.arguments("seed=0,1", "hydra/launcher=slurm")
    assert "2 not run" in geoalloc("train", "-m", *arguments, env=path, succeeds=False).output
    script = (tmp_path / "bin" / "sbatch.saw").read_text().splitlines()
    for option in ("--requeue", "--signal=USR2@300", "--time=1440", "--gpus-per-node=1"):
        assert f"#SBATCH {option}" in script
    stand_in(tmp_path / "bin", "srun", 'echo "$SRUN_CPUS_PER_TASK"')
    job = ["bash", tmp_path / "bin" / "sbatch.saw"]
    assert subprocess.check_output(job, env={**path, "SLURM_CPUS_PER_TASK": "8"}) == b"8\n"


@pytest.mark.slow
def test_the_launcher_names_each_job_and_its_log(toy, tmp_path):
    stand_in(tmp_path / "bin", "srun", "exit 1")
    stand_in(tmp_path / "bin", "sacct", "echo 'JobID|State|NodeList'")
    path = stand_in(tmp_path / "bin", "sbatch", "echo Submitted batch job 77")
    with toy.started("-m", "seed=4,5", "hydra/launcher=slurm", env=path) as process:
        wait_until(lambda: "`scancel 77`" in process.log.read_text(), process)
    named = r"Slurm job 77_1: seed=5\n  Log: (.*)/77_1_0_log.err"
    assert Path(re.search(named, process.log.read_text())[1]).is_dir()


@pytest.mark.slow
@pytest.mark.parametrize(("restarts", "requeued"), [(0, True), (99, False)])
def test_the_sbatch_script_names_its_log_and_does_not_requeue_for_ever(
    tmp_path, restarts, requeued
):
    stand_in(tmp_path, "scontrol", 'touch "$0.saw"')
    path = stand_in(tmp_path, "warned", 'trap "" USR1; sleep 0.3; kill -USR1 $PPID; exit 138')
    slurm = {"SLURM_JOB_ID": "77", "SLURM_RESTART_COUNT": str(restarts)}
    log = tmp_path / "slurm-77.out"
    with log.open("w") as file:
        env = {**path, **slurm, "GEOALLOC_PYTHON": "warned"}
        assert subprocess.run(["bash", SBATCH], env=env, stdout=file).returncode == 138
    assert f"job 77, attempt {restarts + 1}," in log.read_text()
    assert f"Log: {log}" in log.read_text()
    assert (tmp_path / "scontrol.saw").exists() == requeued


@pytest.mark.slow
def test_submitit_saves_at_the_warning_and_the_requeued_job_finishes(toy):
    toy.train(LONG, "replicate=1")
    folder = toy.folder(LONG)
    with toy.started("-m", LONG, "replicate=0,1", "hydra/launcher=submitit_local") as process:
        wait_until(lambda: steps_logged(folder) >= 2, process)
        family = psutil.Process(process.pid).children(recursive=True)
        worker = max(family, key=lambda one: len(one.parents()))
        worker.parent().send_signal(signal.SIGUSR2)
        assert process.wait() == 0, process.log.read_text()
    assert "Sweep of 2 jobs: 2 finished." in process.log.read_text()
    log = "".join(path.read_text() for path in toy.root.rglob("train.log"))
    assert log.index("Saved step") < log.index("Resuming")
    assert repeatable(toy.run(LONG)) == repeatable(toy.run(LONG, "replicate=1"))


@pytest.mark.slow
def test_the_sbatch_script_saves_requeues_and_reports(toy, tmp_path):
    folder = toy.folder(LONG)
    slurm = {
        **stand_in(tmp_path / "bin", "scontrol", f'(ls "{folder}"; echo "$@") > "$0.saw"'),
        "GEOALLOC_PYTHON": sys.executable,
        "SLURM_JOB_ID": "77",
        "SLURM_JOB_NAME": "geoalloc",
        "SLURM_NTASKS": "1",
        "SLURM_PROCID": "0",
    }
    with toy.started(LONG, program=["bash", SBATCH], env=slurm) as process:
        wait_until(lambda: steps_logged(folder) >= 2, process)
        process.send_signal(signal.SIGUSR1)
        assert process.wait() != 0
    seen = (tmp_path / "bin" / "scontrol.saw").read_text().splitlines()
    assert runs.CHECKPOINT in seen
    assert seen[-1] == "requeue 77"

    toy.train(LONG)
    with toy.started(LONG, program=["bash", SBATCH], env=slurm) as process:
        assert process.wait() == 0, process.log.read_text()
    assert (toy.root / "report" / "deltas.csv").exists()


@pytest.mark.slow
@pytest.mark.network
def test_after_prepare_an_experiment_needs_no_network_and_few_libraries(toy, tmp_path, monkeypatch):
    from_the_hub = ("size.tokenizer=openai-community/gpt2", "size.vocab=50304", "reference=gpt2")
    arguments = toy.arguments(
        "experiment=paper_440m", "train.steps=2", *from_the_hub, *SMALL_OVERRIDES
    )
    geoalloc("prepare", *arguments)
    with socket.socket() as unanswered:
        unanswered.bind(("127.0.0.1", 0))
        monkeypatch.setenv("HF_ENDPOINT", f"http://127.0.0.1:{unanswered.getsockname()[1]}")
        monkeypatch.setenv("HF_HOME", str(tmp_path / "empty"))
        listed = geoalloc("train", "-m", *arguments, "dry_run=list").stdout
        assert listed.count(str(toy.root / "runs")) == 25
        imported = imported_by("train", "-m", *arguments, "seed=3", "allocation=topo_hyper")
    assert "lightning" in imported
    assert not imported & {"datasets", "ot", "ripser"}
    (run,) = runs.find_runs(toy.root)
    assert (run.outcome, run.identity.allocation) == ("finished", "topo_hyper")
