"""Write down which runs a sweep or search will train, so that `geoalloc status` can show them."""

import shlex
from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from itertools import zip_longest
from pathlib import Path

from geoalloc.config import Config
from geoalloc.dry_run import Planned, plan
from geoalloc.errors import UserError
from geoalloc.inputs import Inputs
from geoalloc.plans import Plan, PlannedRun, at_work
from geoalloc.store import slug


@dataclass
class Announcer:
    words: Sequence[str]  # of the command, as they were typed
    held: ExitStack = field(default_factory=ExitStack)  # the locks that show it to be at work
    roots: set[Path] = field(default_factory=set)

    def announce_sweep(self, configs: Mapping[int, Config], inputs: Inputs, logs: Path) -> None:
        """`configs` are by job number. A job's fault waits for its turn."""
        with suppress(UserError, OSError):  # after one, the rest would only ask the hub again
            for config in configs.values():
                inputs.tokens(config)  # whose revisions name the protocol
        planned = {}
        for number, config in configs.items():
            with suppress(UserError, OSError):
                planned[number] = plan(config, inputs)
        self.announce(list(planned.values()), logs, list(planned))

    def announce(self, jobs: Sequence[Planned], logs: Path, numbers: Sequence[int] = ()) -> None:
        by_root = defaultdict(list)
        for job, number in zip_longest(jobs, numbers):
            by_root[job.job.root].append((job, number))
        command = shlex.join(self.words)
        for root, own in by_root.items():
            named = [job.baseline.identity for job, _ in own if job.baseline]
            protocols = {each.protocol: each.protocol_settings for each in named}
            with suppress(OSError):  # the jobs themselves say why they cannot write there
                if root not in self.roots:
                    self.held.enter_context(at_work(root, command))
                    self.roots.add(root)
                runs = [_record(*each) for each in own]
                Plan(command, str(logs.absolute()), runs, protocols).write(root)


def _record(each: Planned, number: int | None) -> PlannedRun:
    job = each.job
    protocol = each.baseline.identity.protocol if each.baseline else None
    variant = each.run.identity.variant if each.run else None
    names = (job.size.name, protocol, each.rule, variant, job.seed, job.replicate)
    if each.run:
        return PlannedRun(*names, job.steps, number, each.run.identity.rule)
    folders = job.root.glob(f"runs/*-{protocol}/{slug(each.rule)}-*")
    earlier = sorted({folder.name.rpartition("-")[2] for folder in folders})
    return PlannedRun(*names, job.steps, number, earlier=earlier)
