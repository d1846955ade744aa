"""The runs that each sweep or search means to train, in `cache/plans/`, and each job's outcome."""

import os
import platform
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path

from geoalloc.errors import UserError
from geoalloc.store import (
    Settings,
    as_record,
    fingerprint,
    is_locked,
    lock_file,
    locked,
    read_json,
    write_json,
)

FORMAT = 1
OUTCOME = "outcome.json"  # in a job's folder of logs


@dataclass(frozen=True)
class PlannedRun:
    size: str
    protocol: str | None  # None if its data could not be resolved
    allocation: str
    variant: str | None  # None until the reference is measured
    seed: int
    replicate: int
    steps: int
    job: int | None  # its number in a sweep, which names its folder of logs
    rule: Settings = field(default_factory=dict)  # those behind its widths, if it has them
    # Without a variant: those of its rule that had begun before, and so came from other settings.
    earlier: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class Plan:
    """Each start of a command replaces its plan."""

    command: str
    logs: str
    runs: list[PlannedRun]
    protocols: dict[str, Settings]  # the settings behind each fingerprint

    @property
    def name(self) -> str:
        return _name(self.command)

    def write(self, root: Path) -> None:
        write_json(self.path(root), vars(self), format=FORMAT)

    def path(self, root: Path) -> Path:
        return _folder(root) / f"{self.name}.json"

    def is_at_work(self, root: Path) -> bool:
        """Whether a copy of its command is running."""
        locks = Path(lock_file(root, "any").lock_file).parent.glob(f"sweep-{self.name}-*.lock")
        return any(is_locked(root, lock.stem) for lock in locks)


@dataclass(frozen=True)
class Outcome:
    """What became of one job. Jobs may run on other nodes, so they report by file."""

    job: int
    status: str
    detail: str  # the cause of a failure
    log: str


def record_outcome(job_folder: Path, number: int, status: str, detail: str = "") -> None:
    outcome = Outcome(number, status, detail, str(job_folder))
    write_json(job_folder / OUTCOME, vars(outcome), format=FORMAT)


def read_outcome(job_folder: Path) -> Outcome | None:
    path = job_folder / OUTCOME
    with suppress(UserError, OSError):
        return as_record(read_json(path, format=FORMAT), Outcome, path)
    return None


@contextmanager
def at_work(root: Path, command: str) -> Iterator[None]:
    with locked(root, f"sweep-{_name(command)}-{fingerprint({platform.node(): os.getpid()})}"):
        yield


def find_plans(root: Path) -> list[Plan]:
    """The newest first. They are only a cache, so one that cannot be read is passed over."""
    found = []
    for path in _folder(root).glob("*.json"):
        with suppress(UserError, OSError):
            plan = as_record(read_json(path, format=FORMAT), Plan, path)
            found.append((path.stat().st_mtime, plan))
    return [plan for _, plan in sorted(found, key=lambda each: -each[0])]


def _folder(root: Path) -> Path:
    return root / "cache" / "plans"


def _name(command: str) -> str:
    return fingerprint({"command": command})
