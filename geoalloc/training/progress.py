"""Where an unfinished run stands, from its files alone. It takes no lock and needs no torch."""

import csv
import pickletools
import statistics
import zipfile
import zlib
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path
from typing import Literal

from geoalloc import runs
from geoalloc.store import as_record, read_json, write_json

HALT = "halt.json"
FORMAT = 1
_RECENT_STEPS = 20


def lock_key(identity: runs.Identity) -> str:
    """The lock that is held while the run trains."""
    return f"run-{identity.protocol}-{identity.subfolder.replace('/', '-')}"


@dataclass(frozen=True)
class Halt:
    """halt.json: why a run's last attempt ended early. A run that never began has only this."""

    status: Literal["failed", "stopped"]
    reason: str
    time: str  # ISO 8601
    identity: runs.Identity


def write_halt(
    folder: Path, identity: runs.Identity, status: Literal["failed", "stopped"], reason: str
) -> None:
    now = datetime.now(UTC).isoformat(timespec="seconds")
    write_json(folder / HALT, vars(Halt(status, reason, now, identity)), format=FORMAT)


def read_halt(folder: Path) -> Halt | None:
    with suppress(FileNotFoundError):
        return as_record(read_json(folder / HALT, format=FORMAT), Halt, folder / HALT)
    return None


@dataclass(frozen=True)
class Progress:
    step: int  # the last that was logged
    steps: int  # of the whole run
    seconds_per_step: float | None  # of late, without validation and checkpoints
    checkpoint_step: int | None  # where it would resume


def read_progress(folder: Path) -> Progress:
    halt = None if runs.is_run(folder) else read_halt(folder)
    settings = (halt or runs.read_run(folder)).identity.protocol_settings
    lines: list[str] = []
    with suppress(FileNotFoundError):
        # What follows the last line break is a row that is still being written.
        *lines, _ = (folder / runs.METRICS).read_text("utf-8-sig", "replace").split("\n")
    step, seconds = 0, []
    for row in csv.DictReader([*lines[:1], *lines[1:][-_RECENT_STEPS:]]):
        with suppress(KeyError, TypeError, ValueError, ZeroDivisionError):  # for the report to name
            step = int(row["step"])
            seconds.append(float(row["tokens"]) / step / float(row["tokens_per_second"]))
    pace = statistics.median(seconds) if seconds else None
    return Progress(step, settings["train.steps"], pace, checkpoint_step(folder))


def checkpoint_step(folder: Path) -> int | None:
    """None if there is no readable checkpoint. It scans the pickle's first values, running none."""
    with (
        suppress(OSError, zipfile.BadZipFile, zlib.error, ValueError, StopIteration),
        zipfile.ZipFile(folder / runs.CHECKPOINT) as archive,
        archive.open(next(n for n in archive.namelist() if n.endswith("/data.pkl"))) as file,
    ):
        operations = pickletools.genops(file)
        next(value for _, value, _ in operations if value == "global_step")
        return next(value for code, value, _ in operations if code.name.startswith("BININT"))
    return None
