"""The runs that each sweep or search means to train, in `cache/plans/`, and each job's outcome."""

import os
import platform
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path

from geoalloc.errors import UserError
from geoalloc.runs import Halt, Identity, Run
from geoalloc.store import (
    Settings,
    as_record,
    fingerprint,
    is_locked,
    lock_file,
    locked,
    read_json,
    slug,
    write_json,
)

FORMAT = 1
OUTCOME = "outcome.json"  # in a job's folder of logs


@dataclass(frozen=True)
class PlannedRun:
    """A run as a plan's file holds it."""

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
        return fingerprint({"command": self.command})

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


def record_outcome(job_folder: Path, number: int | None, status: str, detail: str = "") -> None:
    """A job that is in no sweep has no number, and nobody to report to."""
    if number is not None:
        outcome = Outcome(number, status, detail, str(job_folder))
        write_json(job_folder / OUTCOME, vars(outcome), format=FORMAT)


def read_outcome(job_folder: Path) -> Outcome | None:
    path = job_folder / OUTCOME
    with suppress(UserError, OSError):
        return as_record(read_json(path, format=FORMAT), Outcome, path)
    return None


@contextmanager
def announced(command: str, logs: Path, runs: Sequence[tuple[Run, int | None]]) -> Iterator[None]:
    """Tell `geoalloc status` which runs `command` is at work on, each with its job's number."""
    holder = fingerprint({platform.node(): os.getpid()})
    with ExitStack() as held:
        for root in {run.root for run, _ in runs}:
            own = [(run, job) for run, job in runs if run.root == root]
            names = [run.identity for run, _ in own if run.identity.protocol]
            protocols = {each.protocol: each.protocol_settings for each in names}
            plan = Plan(command, str(logs.absolute()), [_planned(*each) for each in own], protocols)
            with suppress(OSError):  # the jobs themselves say why they cannot write there
                held.enter_context(locked(root, f"sweep-{plan.name}-{holder}"))
                plan.write(root)
        yield


def _planned(run: Run, job: int | None) -> PlannedRun:
    own = run.identity
    namesakes = run.root.glob(f"runs/*-{own.protocol}/{slug(own.allocation)}-*")
    earlier = [] if own.variant else sorted({f.name.rpartition("-")[2] for f in namesakes})
    names = (own.size, own.protocol or None, own.allocation, own.variant or None)
    return PlannedRun(*names, own.seed, own.replicate, own.steps_asked, job, own.rule, earlier)


def with_planned(root: Path, begun: list[Run]) -> tuple[list[Run], list[Plan]]:
    """The runs that have begun and those only planned, and the plans with runs still to train."""
    by_seed = defaultdict(list)
    for each in begun:
        by_seed[_seed_key(each.identity)].append(each)
    waiting: list[tuple[Run, PlannedRun]] = []
    unfinished = []
    for plan in find_plans(root):
        taken: dict[int, Run] = {}
        for planned in plan.runs:
            namesakes = by_seed[_seed_key(planned)]
            # Runs that wait for their widths differ in their reference, so each takes its own.
            free = (run for run in namesakes if planned.variant or id(run) not in taken)
            run = next((run for run in free if _may_be(planned, run.identity.variant)), None)
            if run is None:
                logs = Path(plan.logs, str(planned.job))
                outcome = None if planned.job is None else read_outcome(logs)
                has_ended = outcome and outcome.status in ("finished", "diverged")
                if has_ended and namesakes and not planned.variant:
                    continue  # its measurement gave the widths of another
                namesakes.append(run := _not_begun(root, plan, planned, outcome))
                waiting.append((run, planned))
            taken[id(run)] = run
        unfinished += [plan] * any(not run.result for run in taken.values())
    return begun + [_with_likely_widths(*each, begun) for each in waiting], unfinished


def _seed_key(run: PlannedRun | Identity) -> tuple[object, ...]:
    return (run.protocol or run.size, run.allocation, run.seed, run.replicate)


def _may_be(planned: PlannedRun, variant: str) -> bool:
    if planned.variant and variant:
        return planned.variant == variant
    return variant not in planned.earlier


def _not_begun(root: Path, plan: Plan, planned: PlannedRun, outcome: Outcome | None) -> Run:
    protocol = planned.protocol or ""
    settings = plan.protocols.get(protocol, {}) | {"train.steps": planned.steps}
    names = (planned.allocation, planned.variant or "", planned.rule, planned.size)
    identity = Identity(*names, planned.seed, planned.replicate, [], 0, protocol, settings)
    halt = None
    if outcome and outcome.status == "failed":
        halt = Halt("failed", f"{outcome.detail} (log in {outcome.log})", "", identity)
    return Run(root / "runs" / identity.place, identity, None, halt=halt)


def _with_likely_widths(run: Run, planned: PlannedRun, begun: list[Run]) -> Run:
    """A run that was planned before its measurement joins the one variant that came of it."""
    if planned.variant:
        return run
    new = {
        own.variant: own.rule
        for own in (each.identity for each in begun)
        if _seed_key(own)[:2] == _seed_key(planned)[:2] and _may_be(planned, own.variant)
    }
    if len(new) != 1:
        return run
    ((variant, rule),) = new.items()
    return replace(run, identity=replace(run.identity, variant=variant, rule=rule))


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
