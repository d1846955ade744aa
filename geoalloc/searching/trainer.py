"""Where a search gets its losses: from ordinary runs, which it trains unless they exist."""

from collections.abc import Sequence
from dataclasses import dataclass

from geoalloc import plans, processes, runs
from geoalloc.cli.command import Command
from geoalloc.errors import UserError, require
from geoalloc.runs import Run
from geoalloc.searching.design import Losses
from geoalloc.store import locked
from geoalloc.train import check_machine, train_all

Overrides = list[str]  # those of one job


class Waiting(Exception):
    """The search can go no further until the user has trained some rows."""


@dataclass(frozen=True)
class Trainer:
    command: Command

    def protocol(self, job: Overrides) -> str:
        """The fingerprint of all that the job shares with the runs that it is compared with."""
        if not self.command.composed.dry_run:
            self.command.inputs.tokens(self.command.config(job))  # may ask the hub for revisions
        return self.run(job).identity.protocol

    def check(self, job: Overrides) -> None:
        """A machine that cannot train must fail before any download or measurement."""
        if self.command.is_local:
            asked = self.command.inputs.job(self.command.config(job))
            processes.in_subprocess(check_machine, asked)

    def seeds_taken(self, job: Overrides) -> set[str]:
        run = self.run(job)
        folders = run.root.glob(f"runs/*-{run.identity.protocol}/*/seed*")
        return {folder.name.partition("-")[0].removeprefix("seed") for folder in folders}

    def run(self, job: Overrides) -> Run:
        """The job's run, or else the same one under another rule's name, if that has ended."""
        run = self.command.inputs.run(self.command.config(job))
        own = run.identity
        pattern = f"runs/*-{own.protocol}/*-{own.variant}/{run.folder.name}/{runs.RESULT}"
        if not run.result and (twin := min(run.root.glob(pattern), default=None)):
            run = runs.read_run(twin.parent)
            own.require_own(twin, run.identity.place)
        return run

    def losses(self, jobs: Sequence[Overrides], planned: Sequence[Run] = ()) -> Losses:
        """Each job's final loss, or None if it diverged. `status` shows the `planned` runs.

        Other processes may be training some of the same runs.
        """
        found = self._paired(jobs)
        self.command.inputs.share(map(self.command.config, jobs))
        unnumbered = [(run, None) for run in planned or found]
        with plans.announced(self.command.text, self.command.logs, unnumbered):
            while waiting := {n: run for n, run in enumerate(found) if not run.result}:
                if free := [n for n, run in waiting.items() if run.state != "running"]:
                    states = train_all(self.command, [jobs[n] for n in free])
                    for n, state in zip(free, states, strict=True):
                        require(
                            state == "running" or self.run(jobs[n]).result,
                            f"A job ended without writing {waiting[n].folder}. The jobs must share "
                            "this root, and no setting may depend on the seed or the allocation.",
                        )
                else:
                    held = next(iter(waiting.values()))
                    with locked(held.root, held.lock):
                        pass  # it has ended by now, or its process has died and left it to us
                found = self._paired(jobs)
        return [run.final_loss for run in found]

    def _paired(self, jobs: Sequence[Overrides]) -> list[Run]:
        found = [self.run(job) for job in jobs]
        if fault := runs.why_unlike(run for run in found if run.result):
            raise UserError(
                f"The search cannot pair its runs: {fault}. Delete the odd run's folder and repeat "
                "the command. Setting trainer.precision starts afresh in one precision."
            )
        return found
