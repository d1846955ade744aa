"""A private Slurm cluster of one node, on the loopback, which lives in one folder."""

import contextlib
import getpass
import os
import secrets
import shutil
import socket
import subprocess
import time

CPUS = 2
JOBS_AT_ONCE = 4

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
    return subprocess.run(command, capture_output=True, text=True).stdout.strip()


def wait_for(what, condition, seconds):
    deadline = time.monotonic() + seconds
    while not condition():
        if time.monotonic() > deadline:
            raise SystemExit(f"Waited {seconds} s for {what}.")
        time.sleep(1)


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
        process.wait()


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
