"""No Slurm is to be had: submitit's local executor and a recording `scontrol` stand in for it."""

import signal
import socket
import sys
from pathlib import Path

import psutil

from geoalloc import runs
from tests.commands import geoalloc, imported_by
from tests.references import SMALL_OVERRIDES
from tests.toy_runs import repeatable, steps_logged, wait_until

SBATCH = Path(__file__).parents[2] / "launch" / "sweep.sbatch"
LONG = "train.steps=200"


def test_the_shipped_launcher_config_requeues():
    shown = geoalloc("train", "hydra/launcher=slurm", "--cfg", "hydra", "-p", "hydra.launcher")
    for line in ("SlurmLauncher", "max_num_timeout: 100", "requeue: true", "signal_delay_s: 300"):
        assert line in shown.stdout


def test_submitit_saves_at_the_warning_and_the_requeued_job_finishes(toy):
    local = (
        "hydra/launcher=slurm",
        "hydra.launcher._target_=hydra_plugins.hydra_submitit_launcher.submitit_launcher"
        ".LocalLauncher",
        "hydra.launcher.gpus_per_node=0",
    )
    toy.train(LONG, "replicate=1")
    folder = toy.folder(LONG)
    with toy.started("-m", LONG, "replicate=0,1", *local) as process:
        wait_until(lambda: steps_logged(folder) >= 2, process)
        family = psutil.Process(process.pid).children(recursive=True)
        (worker,) = [one for one in family if "geoalloc.stages.isolation" in one.cmdline()]
        worker.parent().send_signal(signal.SIGUSR2)
        assert process.wait() == 0, process.log.read_text()
    assert "Sweep of 2 jobs: 2 finished." in process.log.read_text()
    log = "".join(path.read_text() for path in toy.root.rglob("train.log"))
    assert log.index("Saved step") < log.index("Resuming")
    assert repeatable(toy.run(LONG)) == repeatable(toy.run(LONG, "replicate=1"))


def test_the_sbatch_script_saves_requeues_and_reports(toy, tmp_path):
    scontrol, folder = tmp_path / "bin" / "scontrol", toy.folder(LONG)
    scontrol.parent.mkdir()
    scontrol.write_text(f'#!/bin/sh\nls "{folder}" > "$0.saw"\necho "$@" >> "$0.saw"\n')
    scontrol.chmod(0o755)
    slurm = {
        "PATH": f"{scontrol.parent}:/usr/bin:/bin",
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
    seen = scontrol.with_suffix(".saw").read_text().splitlines()
    assert runs.CHECKPOINT in seen
    assert seen[-1] == "requeue 77"

    toy.train(LONG)
    with toy.started(LONG, program=["bash", SBATCH], env=slurm) as process:
        assert process.wait() == 0, process.log.read_text()
    assert (toy.root / "report" / "deltas.csv").exists()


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
        listed = geoalloc("train", "-m", *arguments, "dry_run=true").stdout
        assert listed.count(str(toy.root / "runs")) == 25
        imported = imported_by("train", "-m", *arguments, "seed=3", "allocation=topo_hyper")
    assert "lightning" in imported
    assert not imported & {"datasets", "wandb", "ot", "ripser"}
    (run,) = runs.find_runs(toy.root)
    assert (run.status, run.identity["allocation"]) == ("finished", "topo_hyper")
