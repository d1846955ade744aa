"""Where each run under a root stands, from its files and from the plans of the sweeps."""

import statistics
from collections import defaultdict
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

from geoalloc import runs
from geoalloc.errors import UserError
from geoalloc.plans import Outcome, Plan, PlannedRun, find_plans, read_outcome
from geoalloc.store import Settings, is_locked
from geoalloc.training.progress import lock_key, read_halt, read_progress

State = Literal["done", "diverged", "running", "stopped", "failed", "waiting"]
_ENDED = ("finished", "diverged")  # as a job's outcome says it


@dataclass(frozen=True)
class Standing:
    run: PlannedRun
    state: State
    step: int = 0  # that it has reached, or from which it will resume
    seconds_per_step: float | None = None
    loss: float | None = None
    why: str = ""
    folder: Path | None = None

    @property
    def steps_left(self) -> int:
        return 0 if self.state in ("done", "diverged") else self.run.steps - self.step


@dataclass(frozen=True)
class Survey:
    standings: list[Standing]
    protocols: dict[str, Settings]
    unreadable: list[str]  # what is wrong with each folder that is left out
    unfinished: list[Plan]  # those with runs still to train


def survey(root: Path) -> Survey:
    standings, protocols, unreadable = [], {}, []
    for folder in sorted(root.glob("runs/*/*/seed*")):
        try:
            if identity_and_standing := _of_folder(root, folder):
                identity, standing = identity_and_standing
                standings.append(standing)
                protocols[identity.protocol] = identity.protocol_settings
        except (UserError, OSError) as fault:
            unreadable.append(str(fault))
    by_seed = defaultdict(list)
    for standing in standings:
        by_seed[_seed_key(standing.run)].append(standing)
    unfinished = []
    for plan in find_plans(root):
        protocols |= plan.protocols
        left, taken = 0, set()
        for run in plan.runs:
            namesakes = by_seed[_seed_key(run)]
            free = (each for each in namesakes if run.variant or id(each) not in taken)
            own = next((each for each in free if _is_same(run, each.run)), None)
            if own is None:
                outcome = None if run.job is None else read_outcome(Path(plan.logs, str(run.job)))
                if not run.variant and namesakes and outcome and outcome.status in _ENDED:
                    continue  # its measurement gave the widths of another
                standings.append(own := _not_begun(run, outcome))
                namesakes.append(own)
            if not run.variant:
                taken.add(id(own))  # two references give two runs
            left += own.state not in ("done", "diverged")
        unfinished += [plan] * bool(left)
    return Survey(standings, protocols, unreadable, unfinished)


def _seed_key(run: PlannedRun) -> tuple[object, ...]:
    return (run.protocol or run.size, run.allocation, run.seed, run.replicate)


def _is_same(planned: PlannedRun, other: PlannedRun) -> bool:
    if planned.variant and other.variant:
        return planned.variant == other.variant
    return other.variant not in planned.earlier and planned.variant not in other.earlier


def _not_begun(run: PlannedRun, outcome: Outcome | None) -> Standing:
    if outcome and outcome.status == "failed":
        return Standing(run, "failed", why=f"{outcome.detail} (log in {outcome.log})")
    return Standing(run, "waiting")


def _of_folder(root: Path, folder: Path) -> tuple[runs.Identity, Standing] | None:
    stored = runs.read_run(folder) if runs.is_run(folder) else None
    halt = None if stored and stored.result else read_halt(folder)
    if not (source := stored or halt):
        return None
    own = source.identity
    steps = own.protocol_settings["train.steps"]
    names = (own.size, own.protocol, own.allocation, own.variant, own.seed, own.replicate)
    base = Standing(PlannedRun(*names, steps, None, own.rule), "stopped", folder=folder)
    if stored and (result := stored.result):
        pace = result.seconds / result.steps if result.steps else None
        base = replace(base, step=result.steps, seconds_per_step=pace)
        if stored.status == "diverged":
            why = f"The loss was not finite at step {result.steps:,}."
            return own, replace(base, state="diverged", why=why)
        return own, replace(base, state="done", loss=stored.final_loss)
    progress = read_progress(folder)
    base = replace(base, seconds_per_step=progress.seconds_per_step)
    if is_locked(root, lock_key(own)):
        return own, replace(base, state="running", step=progress.step)
    if (folder / runs.RESULT).exists():  # it ended while we looked
        return _of_folder(root, folder)
    saved = progress.checkpoint_step or 0
    cause = halt.reason if halt else "It was killed, or its machine went down."
    resumes = f"It resumes from step {saved:,} of {steps:,}." if saved else "It has no checkpoint."
    state = halt.status if halt else "stopped"
    return own, replace(base, state=state, step=saved, why=f"{cause} {resumes}")


def seconds_left(standings: list[Standing]) -> list[float | None]:
    """For each run, at its own pace or else at its protocol's. None if neither is known."""
    paces = defaultdict(list)
    for each in standings:
        if each.seconds_per_step:
            paces[each.run.protocol].append(each.seconds_per_step)
    usual = {protocol: statistics.median(known) for protocol, known in paces.items()}

    def left(each: Standing) -> float | None:
        pace = each.seconds_per_step or usual.get(each.run.protocol)
        return each.steps_left and pace and each.steps_left * pace

    return [left(each) for each in standings]
