"""Show which runs are done, running, stopped, failed or waiting, the time left and the disk used.

Example: geoalloc status root=outputs size=440m

size=, protocol=, allocation= and seed= choose the runs. It writes nothing, and disturbs no job.
"""

import shutil
import statistics
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from rich.filesize import decimal as size_on_disk

from geoalloc.cli.command import Command, run_verb
from geoalloc.disk import disk_use
from geoalloc.errors import UserError, require
from geoalloc.plans import Plan, with_planned
from geoalloc.pricing import validation_steps, whole_seconds
from geoalloc.reporting.labels import differences
from geoalloc.reporting.settings import Filters
from geoalloc.runs import Identity, Run, read_attempt
from geoalloc.searching.stored import unfinished_ladders
from geoalloc.settings import unhashed
from geoalloc.terminal import duration


@dataclass
class StatusConfig:
    root: str = unhashed("outputs", "The folder that the runs are trained under.")
    only: Filters = field(default_factory=Filters)

    def __post_init__(self) -> None:
        require(
            self.root_path.is_dir(),
            f"root={self.root} is not a folder. Give the root= that the runs are trained with.",
        )

    @property
    def root_path(self) -> Path:
        return Path(self.root).expanduser()


_SEEDS_ACROSS = 6
_LONGEST_LABEL = 40


SCHEMA = StatusConfig


def main(command: Command) -> None:
    for config in command.configs():
        status(config)


def status(config: StatusConfig) -> None:
    root, begun, unreadable = config.root_path, [], []
    for folder in sorted(root.glob("runs/*/*/seed*")):
        try:
            if run := read_attempt(folder):
                _ = run.state, run.seconds_per_step  # reads its files
                begun.append(run)
        except (UserError, OSError) as fault:
            unreadable.append(f"Unreadable: {fault}")
    runs, unfinished = with_planned(root, begun)
    shown = config.only.select(runs, lambda run: run.identity)
    parts = (
        _tables(shown),
        [*_troubles(shown), *unreadable],
        _time_left(shown, runs) if shown else [f"There are no runs under {root}."],
        _ladders(root, begun),
        _commands(root, unfinished),
        _disk(root),
    )
    print(*filter(None, ("\n".join(part).strip("\n") for part in parts)), sep="\n\n")


def _tables(runs: list[Run]) -> Iterator[str]:
    groups: dict[tuple[str, str], list[Run]] = defaultdict(list)
    for run in runs:
        groups[run.identity.size, run.identity.protocol].append(run)
    keys = sorted(groups)
    settings = [groups[key][0].identity.protocol_settings for key in keys]
    labels = differences([size for size, _ in keys], settings)
    for (size, protocol), label in zip(keys, labels, strict=True):
        name = f"protocol {protocol}" if protocol else "data not resolved"
        yield f"\nsize={size}, {name}{f' ({label})' * bool(label and protocol)}"
        yield from _table(groups[size, protocol])


def _table(runs: list[Run]) -> Iterator[str]:
    rows = _row_names([run.identity for run in runs])
    cells = defaultdict(list)  # runs that wait for their widths may share one
    for run in runs:
        own = run.identity
        cells[rows[_full_rule(own)], (own.seed, own.replicate)].append(_cell(run))
    rules = sorted(rows.values(), key=lambda rule: (rule != "uniform", rule))
    seeds = sorted({seed for _, seed in cells})
    for start in range(0, len(seeds), _SEEDS_ACROSS):
        block = seeds[start : start + _SEEDS_ACROSS]
        lines = [[rule, *(", ".join(cells[rule, seed]) for seed in block)] for rule in rules]
        headings = ["", *(_seed_name(*seed) for seed in block)]
        yield from _aligned([headings, *(line for line in lines if any(line[1:]))])


def _row_names(runs: list[Identity]) -> dict[str, str]:
    """By RULE-FP: the rule's name, and if it has several rows, what tells them apart."""
    rows = {_full_rule(own): own for own in runs}
    counts = Counter(own.allocation for own in rows.values())
    known = {key: own for key, own in rows.items() if own.variant}
    labels = differences([o.allocation for o in known.values()], [o.rule for o in known.values()])
    long = {key: f"{key} (widths to come)" for key in rows}
    for key, label in zip(known, labels, strict=True):
        long[key] = f"{key} ({label})" if 0 < len(label) <= _LONGEST_LABEL else key
    return {
        k: own.allocation if counts[own.allocation] == 1 else long[k] for k, own in rows.items()
    }


def _full_rule(own: Identity) -> str:
    return f"{own.allocation}-{own.variant}" if own.variant else own.allocation


def _seed_name(seed: int, replicate: int) -> str:
    return f"seed {seed}, replicate {replicate}" if replicate else f"seed {seed}"


def _word(run: Run) -> str:
    return {"finished": "done", "new": "waiting"}.get(run.state, run.state)


def _cell(run: Run) -> str:
    if run.state == "finished":
        return f"done {run.final_loss:.4f}"
    if run.state == "running" or (run.step and run.steps_left):
        return f"{run.state} {100 * run.step // run.identity.steps_asked}%"
    return _word(run)


def _aligned(rows: list[list[str]]) -> Iterator[str]:
    # rich would take a second to lay out a thousand cells.
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        yield "  ".join(["", *map(str.ljust, row, widths)]).rstrip()


def _troubles(runs: list[Run]) -> Iterator[str]:
    for run in runs:
        own = run.identity
        if run.state == "diverged":
            why = f"The loss was not finite at step {run.step:,}."
        elif run.state == "damaged":
            why = f"{run.disagreement}."
        elif run.state in ("stopped", "failed"):
            why = run.halt.reason if run.halt else "It was killed, or its machine went down."
            resumes = f"It resumes from step {run.step:,} of {own.steps_asked:,}."
            why += f" {resumes if run.step else 'It has no checkpoint.'}"
        else:
            continue
        name = f"size={own.size} {own.allocation} {_seed_name(own.seed, own.replicate)}"
        yield f"{run.state.capitalize()}: {name}. {why}"
        if run.folder.exists():
            yield f"  {run.folder}"


def _time_left(shown: list[Run], runs: list[Run]) -> Iterator[str]:
    """A run costs what the finished ones of its protocol did, or else what its pace implies."""
    counts = Counter(map(_word, shown))
    yield f"Runs: {', '.join(f'{count} {word}' for word, count in counts.most_common())}."
    finished, begun = defaultdict(list), defaultdict(list)
    for run in runs:
        own = run.identity
        if run.result and run.state == "finished":
            finished[own.protocol].append(whole_seconds(run.result))
        elif pace := run.seconds_per_step:
            steps = own.steps_asked + validation_steps(own.protocol_settings)
            begun[own.protocol].append(steps * pace)
    usual = {protocol: statistics.median(each) for protocol, each in (begun | finished).items()}
    left = [run for run in shown if not run.result]
    known = [
        usual[run.identity.protocol] * run.steps_left / run.identity.steps_asked
        for run in left
        if run.identity.protocol in usual
    ]
    if known:
        at_once = max(1, counts["running"])
        hours = max(sum(known) / at_once, *known) / 3600
        how = f"{at_once} at a time" if counts["running"] else "one at a time; none is training now"
        yield f"Time left: about {duration(hours)}, {how}."
    if unknown := len(left) - len(known):
        yield (
            f"The time of {unknown} {'more ' * bool(known)}is not known before a run of their "
            "protocol has begun. dry_run=true estimates it."
        )


def _ladders(root: Path, runs: list[Run]) -> Iterator[str]:
    """A ladder names its later runs only when it reaches them, so its plan gives its time."""
    for folder, plan in unfinished_ladders(root).items():
        ended = [
            sum(map(rung.holds, (r.identity for r in runs if r.result))) for rung in plan.rungs
        ]
        shares = zip(plan.rungs, ended, strict=True)
        left = sum(rung.hours * max(0, 1 - count / rung.runs) for rung, count in shares)
        if any(ended):
            counts = ", ".join(f"{n} of {r.runs}" for r, n in zip(plan.rungs, ended, strict=True))
            yield f"Search {folder.name}: {counts} runs on its three models have ended."
            yield f"  By its plan, {duration(left)} are left if the smallest confirms a gain."


def _commands(root: Path, unfinished: list[Plan]) -> Iterator[str]:
    for plan in unfinished:
        if plan.is_at_work(root):
            yield f"At work: {plan.command}"
        else:
            yield f"Not at work. To resume: {plan.command}"
            yield f"  To forget it, delete {plan.path(root)}"


def _disk(root: Path) -> Iterator[str]:
    use = disk_use(root)
    safe = sum(size for kind, size in use.items() if kind.safe)
    yield (
        f"Disk: {size_on_disk(use.total())} used, of which {size_on_disk(safe)} is safe to "
        f"delete. {size_on_disk(shutil.disk_usage(root).free)} is free."
    )
    yield from _aligned(
        [[f"{size_on_disk(size):>9}", kind.name, kind.advice] for kind, size in use.most_common()]
    )


if __name__ == "__main__":
    run_verb("status")
