"""How much host memory this process may still take, and what sets that limit."""

import os
import resource
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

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
