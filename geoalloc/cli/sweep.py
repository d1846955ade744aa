"""What became of each job of a sweep."""

from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path

from geoalloc.cli.settings import key_of
from geoalloc.logs import log
from geoalloc.plans import OUTCOME, Outcome, read_outcome

FAILED = "failed"
STOPPED = "stopped"
_NO_WORD = "not run"


def distinguishing(jobs: list[list[str]]) -> list[str]:
    """For each job, the overrides that not every job shares."""
    shared = set.intersection(*map(set, jobs)) if len(jobs) > 1 else set()
    return [" ".join(override for override in job if override not in shared) for job in jobs]


def swept(jobs: list[list[str]], shown: Collection[str]) -> list[str]:
    """For each job, its values of the swept keys, but for those that are `shown` already."""
    rest = [[each for each in job if key_of(each) not in shown] for job in jobs]
    return distinguishing(rest) if len(jobs) > 1 else [""]


@dataclass
class Sweep:
    folder: Path
    jobs: list[list[str]]

    def statuses(self) -> list[str]:
        outcomes = self._outcomes()
        return [outcomes[n].status if n in outcomes else _NO_WORD for n in range(len(self.jobs))]

    def complete(self) -> bool:
        return not {FAILED, STOPPED, _NO_WORD} & set(self.statuses())

    def summarise(self) -> bool:
        """Log one line for each job, and say whether all of them ran to their end."""
        statuses, outcomes = self.statuses(), self._outcomes()
        counts = ", ".join(f"{count} {status}" for status, count in Counter(statuses).items())
        log.info("\nSweep of %d jobs: %s.", len(statuses), counts)
        for number, label in enumerate(distinguishing(self.jobs)):
            log.info("  %-9s %s", statuses[number], label)
            if statuses[number] == FAILED:
                log.info("            %(detail)s (log in %(log)s)", vars(outcomes[number]))
        return self.complete()

    def _outcomes(self) -> dict[int, Outcome]:
        recorded = (read_outcome(path.parent) for path in self.folder.rglob(OUTCOME))
        return {outcome.job: outcome for outcome in recorded if outcome}
