"""What an entry point tells the command line about its verb."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from geoalloc.cli.stages import StageLauncher
from geoalloc.config import Config
from geoalloc.inputs import Inputs

TRAINING_VERBS = ("train", "search")


@dataclass
class Verb:
    name: str
    about: str | None
    # Does one job. What it returns, if anything, is the job's status in a sweep's summary.
    job: Callable[[Any, Inputs], str | None] | None = None
    # Stands in for `job` under -m.
    sweep_job: Callable[[Any, Inputs], str | None] | None = None
    # Or takes all the jobs of a sweep in one call, in this process, with or without -m.
    all_jobs: Callable[[list[Any], Inputs], None] | None = None
    # Or decides on its jobs as it goes, and hands them to `job` through the launcher that it gets.
    stages: Callable[[Any, Inputs, StageLauncher], None] | None = None
    # Stands in for the jobs under dry_run=true. It also gets each one's swept settings.
    preview: Callable[[list[Any], Inputs, list[str]], None] | None = None
    schema: type = Config
    # With another schema: the config groups that it takes, none of them by default.
    groups: Sequence[str] = ()
    # Keys under `only.` that take a list, and that may be given without that prefix.
    filters: Sequence[str] = ()
    inputs: Inputs = field(default_factory=Inputs)  # shared by all the jobs of one command

    def runs_per_card(self, config: Any) -> int:
        return config.train.runs_per_card if self.name in TRAINING_VERBS else 1
