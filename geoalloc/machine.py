"""What this process may use, and for how long."""

import atexit
import ctypes
import gc
import os
import platform
import resource
import signal
import threading
import time
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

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


_PROC, _CGROUPS = Path("/proc/self"), Path("/sys/fs/cgroup")


@dataclass(frozen=True, order=True)
class Room:
    size: int  # bytes
    source: str  # such as "this machine's memory"


def host_room(sharers: int = 1) -> Room:
    """The tightest limit, less what this process holds. `sharers` processes divide the memory."""
    held = _held()
    machine = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    shared = [Room(machine, "this machine's memory")]
    shared += [Room(cap, "the memory limit of this job or container") for cap in _cgroup_caps()]
    # Mapped files, such as CUDA's libraries, are shared among processes and can be paged out.
    own = held.get("VmRSS", 0) - held.get("RssFile", 0)
    rooms = [Room(each.size // sharers - own, each.source) for each in shared]
    for kind, flag, counted in (
        (resource.RLIMIT_AS, "-v", "VmSize"),
        (resource.RLIMIT_DATA, "-d", "VmData"),
    ):
        if (cap := resource.getrlimit(kind)[0]) != resource.RLIM_INFINITY:
            rooms.append(Room(cap - held.get(counted, 0), f"`ulimit {flag}`"))
    tightest = min(rooms)
    return Room(max(0, tightest.size), tightest.source)


def _lines(path: Path) -> list[str]:
    """None on a system that has no such file."""
    with suppress(OSError):
        return path.read_text().splitlines()
    return []


def _held() -> dict[str, int]:
    rows = (line.split() for line in _lines(_PROC / "status") if line.startswith(("Vm", "Rss")))
    return {name.rstrip(":"): 1024 * int(kib) for name, kib, *_ in rows}


def _cgroup_caps() -> Iterator[int]:
    """Of this process's group and all those above it: Slurm caps the job, not the step."""
    for line in _lines(_PROC / "cgroup"):
        _, controllers, group = line.split(":", 2)
        if controllers and "memory" not in controllers.split(","):
            continue
        name = "memory.limit_in_bytes" if controllers else "memory.max"  # version 1, or 2
        inner = Path(group.lstrip("/"))
        for folder in (inner, *inner.parents):
            yield from map(int, filter(str.isdigit, _lines(_CGROUPS / controllers / folder / name)))
