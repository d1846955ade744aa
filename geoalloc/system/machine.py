"""What this process may use, and for how long."""

import atexit
import ctypes
import gc
import os
import platform
import signal
import threading
import time

# Slurm warns of its time limit with SIGUSR1 (launch/sweep.sbatch) or SIGUSR2 (submitit).
STOP_SIGNALS = (
    *(signal.SIGTERM, signal.SIGINT, signal.SIGUSR1, signal.SIGUSR2),
    # nohup has the hang-up ignored, and a handler of ours would undo that.
    *([] if signal.getsignal(signal.SIGHUP) == signal.SIG_IGN else [signal.SIGHUP]),
)


def is_leader() -> bool:
    """False in the extra processes that Lightning starts for DDP."""
    return os.environ.get("LOCAL_RANK", "0") == "0"


def cores() -> int:
    """The cores that this job was given: by affinity, cgroup, Slurm or OMP_NUM_THREADS."""
    from joblib import cpu_count

    limits = (os.environ.get(name, "") for name in ("SLURM_CPUS_PER_TASK", "OMP_NUM_THREADS"))
    return max(1, min([cpu_count(), *(int(limit) for limit in limits if limit.isdigit())]))


def collect_garbage_rarely() -> None:
    """Searching Hydra's and torch's many objects costs up to seconds, at import and at exit."""
    gc.set_threshold(50_000)
    atexit.register(gc.freeze)


def yield_idle_cores() -> None:
    """OpenMP's threads spin while they wait, which starves each other beside a busy neighbour.

    It reads this when torch is first imported.
    """
    os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")


def keep_freed_memory() -> None:
    """Stop glibc from returning activations to the kernel, to fault them in again next step."""
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_threshold = -1, -3  # mallopt's names for them
        libc = ctypes.CDLL(None)
        libc.mallopt(trim_threshold, 2**31 - 1)
        libc.mallopt(mmap_threshold, 2**25)  # the most that it accepts


def exit_with_parent(parent: int) -> None:
    """End this process once `parent` is gone, even if it went by SIGKILL."""

    def watch() -> None:
        while os.getppid() == parent:
            time.sleep(0.2)
        os._exit(1)

    threading.Thread(target=watch, daemon=True).start()
