"""Test both launch paths on a private Slurm cluster of one node. Run launch/slurm_checks.sh.

Each job reaches its time limit, is requeued, and must end at the weights of an unbroken run. The
cluster listens on the loopback, and lives in one folder.
"""

import argparse
import contextlib
import getpass
import os
import re
import secrets
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

from tools.commands import command, geoalloc
from tools.machine.toy import Toy, wait_for

CPUS = 2
JOBS_AT_ONCE = 4
WARNING_SECONDS = 60
SBATCH, LAUNCHER = "launch/sweep.sbatch", "hydra/launcher=slurm"

# The node claims the GPU and memory that the launch paths ask for. Its CPUs are real, and autobind
# holds each task to those that it was given.
CONFIG = """\
ClusterName=geoalloc
SlurmctldHost={host}(127.0.0.1)
SlurmctldPort={controller_port}
SlurmdPort={node_port}
CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
SlurmUser={user}
AuthInfo=socket={folder}/munge.socket,cred_expire=30
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/slurmd.pid
SlurmdParameters=config_overrides
ProctrackType=proctrack/linuxproc
TaskPlugin=task/affinity
TaskPluginParam=autobind=threads
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SchedulerParameters=sched_interval=5,bf_interval=5
MinJobAge=3600
MailProg=/bin/true
GresTypes=gpu
NodeName={host} NodeAddr=127.0.0.1 CPUs={cpus} RealMemory=65536 Gres=gpu:{jobs}
PartitionName=all Nodes=ALL Default=YES OverSubscribe=FORCE:{jobs}
"""


def output(*command):
    return subprocess.run(command, capture_output=True, text=True, timeout=60).stdout.strip()


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


@contextlib.contextmanager
def daemon(folder, *command):
    with (folder / f"{command[0]}.log").open("w") as log:
        # In its own session, so that it outlives a Ctrl-C and can still cancel the jobs.
        process = subprocess.Popen(command, stdout=log, stderr=log, start_new_session=True)
    try:
        yield
    finally:
        process.terminate()
        process.wait(60)


def write_config(folder):
    (folder / "state").mkdir()
    (folder / "spool").mkdir()
    (folder / "munge.key").touch(mode=0o600)
    (folder / "munge.key").write_bytes(secrets.token_bytes(128))
    for number in range(JOBS_AT_ONCE):
        (folder / f"gpu{number}").touch()
    (folder / "gres.conf").write_text(f"Name=gpu File={folder}/gpu[0-{JOBS_AT_ONCE - 1}]\n")
    config = CONFIG.format(
        folder=folder,
        host=socket.gethostname().partition(".")[0],
        controller_port=free_port(),
        node_port=free_port(),
        user=getpass.getuser(),
        cpus=CPUS,
        jobs=JOBS_AT_ONCE,
    )
    (folder / "slurm.conf").write_text(config)


@contextlib.contextmanager
def one_node_cluster(folder):
    """Within it, Slurm's commands reach this cluster and no other."""
    if os.geteuid() != 0 or not all(map(shutil.which, ("munged", "slurmctld", "slurmd"))):
        raise SystemExit("This needs root, and Slurm's daemons: apt-get install slurm-wlm")
    if len(os.sched_getaffinity(0)) < CPUS:
        raise SystemExit(f"This needs {CPUS} CPUs.")
    write_config(folder)
    for name in [name for name in os.environ if name.startswith(("SLURM_", "SBATCH_", "SRUN_"))]:
        del os.environ[name]
    os.environ["SLURM_CONF"] = str(folder / "slurm.conf")
    files = {"socket": "socket", "key-file": "key", "pid-file": "pid", "seed-file": "seed"}
    munge = [f"--{option}={folder}/munge.{suffix}" for option, suffix in files.items()]
    with daemon(folder, "munged", "--foreground", *munge):
        wait_for("munged", (folder / "munge.socket").exists, 30)
        with daemon(folder, "slurmctld", "-D"), daemon(folder, "slurmd", "-D"):
            wait_for("the node", lambda: output("sinfo", "-ho%t") == "idle", 90)
            try:
                yield
            finally:
                output("scancel", "--partition=all")
                wait_for("the jobs to end", lambda: not output("squeue", "-h"), 120)


def run_on_slurm(settings, folder, minutes):
    """Replicate 1 by the script, and 2 and 3 by the launcher, which then submits an array."""
    log, printed = folder / "sbatch.log", folder / "launcher.log"
    request = [f"--time={minutes}", f"--signal=B:USR1@{WARNING_SECONDS}", f"-c{CPUS}", f"-o{log}"]
    job = subprocess.check_output(
        ["sbatch", "--parsable", *request, SBATCH, *settings, "replicate=1"],
        env={**os.environ, "GEOALLOC_PYTHON": sys.executable},
        text=True,
        timeout=60,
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


def judge(path, job, log, toy, replicate):
    """Print what became of one job, and say whether all of it is right."""
    text, state = log.read_text(), output("scontrol", "show", "job", job)
    saved = re.findall(r"Saved step (\d+)", text)
    restarts = int(re.search(r"Restarts=(\d+)", state)[1])
    cpus = {int(count) for count in re.findall(r"This task has (\d+) CPUs", text)}
    ended = toy.file("result.json", replicate) is not None
    facts = {
        f"saved at step {', '.join(saved)}": bool(saved),
        f"requeues: {restarts}": restarts > 0,
        "resumed from the checkpoint": "Resuming" in text,
        "Slurm calls it completed": "JobState=COMPLETED" in state,
        f"CPUs in the task: {sorted(cpus)} of {CPUS}": cpus == {CPUS},
        "the same loss at every step, and at the end": ended
        and toy.curve(replicate) == toy.curve(),
        "the same weights": ended and toy.weights(replicate) == toy.weights(),
    }
    print(f"{path}, job {job}")
    for fact, holds in facts.items():
        print(f"  {'ok' if holds else 'FAILED':<8}{fact}")
    return all(facts.values())


def check(folder, minutes):
    # At three seconds a step, the first attempt cannot finish.
    slow = (f"train.steps={20 * minutes}", "train.optimizer=tools.machine.dawdling.build")
    toy = Toy(folder, "trainer.accelerator=cpu", *slow)
    with one_node_cluster(folder):
        print(f"{output('sinfo', '--version')} is up. The jobs' limit is {minutes} minutes.")
        geoalloc("train", *toy.settings)
        print(f"An uninterrupted run ends at a loss of {toy.curve()[-1]['final_val_loss']}.")
        jobs = run_on_slurm(toy.settings, folder, minutes)
        verdicts = [judge(*job, toy, replicate) for replicate, job in enumerate(jobs, 1)]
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
