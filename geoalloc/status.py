"""Show which runs are done, running, stopped, failed or waiting, the time left and the disk used.

Example: geoalloc status root=outputs size=440m

size=, protocol=, allocation= and seed= choose the runs. It writes nothing, and disturbs no job.
"""

import shutil
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field, fields
from pathlib import Path

from rich.filesize import decimal as size_on_disk

from geoalloc.cli.app import run_verb
from geoalloc.cli.verb import Verb
from geoalloc.disk import disk_use
from geoalloc.errors import require
from geoalloc.plans import PlannedRun
from geoalloc.reporting.labels import differences
from geoalloc.reporting.settings import Filters
from geoalloc.settings import unhashed
from geoalloc.standing import Standing, Survey, seconds_left, survey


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


def status(configs: list[StatusConfig], _: object = None) -> None:
    for config in configs:
        root, found = config.root_path, survey(config.root_path)
        left = zip(found.standings, seconds_left(found.standings), strict=True)
        timed = _chosen(list(left), config)
        shown = [standing for standing, _ in timed]
        parts = (
            _tables(shown, found),
            _troubles(shown, found),
            _time_left(timed) if shown else [f"There are no runs under {root}."],
            _commands(root, found),
            _disk(root),
        )
        print(*filter(None, ("\n".join(part).strip("\n") for part in parts)), sep="\n\n")


Timed = tuple[Standing, float | None]  # with its seconds left


def _chosen(timed: list[Timed], config: StatusConfig) -> list[Timed]:
    for key, values in config.only.chosen.items():
        known = {name for each, _ in timed for name in _names(each.run, key)[:1]}
        for value in values:
            require(
                any(value in _names(each.run, key) for each, _ in timed),
                f"No run has {key}={value}. Choose from: {', '.join(sorted(known)) or 'none'}.",
            )
        timed = [pair for pair in timed if set(values) & set(_names(pair[0].run, key))]
    return timed


def _names(run: PlannedRun, key: str) -> list[str]:
    """What the filter `key` may call this run, the plainest first."""
    full = {"protocol": f"{run.size}-{run.protocol}", "allocation": _full_rule(run)}
    return [str(getattr(run, key)), *([full[key]] if key in full else [])]


def _full_rule(run: PlannedRun) -> str:
    return f"{run.allocation}-{run.variant}" if run.variant else run.allocation


def _tables(standings: list[Standing], found: Survey) -> Iterator[str]:
    groups: dict[tuple[str, str], list[Standing]] = defaultdict(list)
    for each in standings:
        groups[each.run.size, each.run.protocol or ""].append(each)
    keys = sorted(groups)
    labels = differences([size for size, _ in keys], [found.protocols.get(p, {}) for _, p in keys])
    for (size, protocol), label in zip(keys, labels, strict=True):
        name = f"protocol {protocol}" if protocol else "data not resolved"
        yield f"\nsize={size}, {name}{f' ({label})' * bool(label)}"
        yield from _table(groups[size, protocol])


def _table(standings: list[Standing]) -> Iterator[str]:
    cells: dict[tuple[str, tuple[int, int]], str] = {}
    for each, rule in zip(standings, _row_names([each.run for each in standings]), strict=True):
        place = rule, (each.run.seed, each.run.replicate)  # runs without widths may share one
        cells[place] = f"{cells[place]}, {_cell(each)}" if place in cells else _cell(each)
    rules = sorted({rule for rule, _ in cells}, key=lambda rule: (rule != "uniform", rule))
    seeds = sorted({seed for _, seed in cells})
    for start in range(0, len(seeds), _SEEDS_ACROSS):
        block = seeds[start : start + _SEEDS_ACROSS]
        rows = [[rule, *(cells.get((rule, seed), "") for seed in block)] for rule in rules]
        headings = ["", *(_seed_name(*seed) for seed in block)]
        yield from _aligned([headings, *(row for row in rows if any(row[1:]))])


def _row_names(runs: list[PlannedRun]) -> list[str]:
    """A rule's name, and if it has several rows, what tells them apart."""
    known = {_full_rule(run): run for run in runs if run.variant}
    rules = [run.allocation for run in known.values()]
    labels = dict(zip(known, differences(rules, [run.rule for run in known.values()]), strict=True))

    def row(run: PlannedRun) -> str | None:
        """A run that was planned before its measurement joins the one variant that came of it."""
        if run.variant:
            return _full_rule(run)
        namesakes = (each for each in known.values() if each.allocation == run.allocation)
        new = [_full_rule(each) for each in namesakes if each.variant not in run.earlier]
        return new[0] if len(new) == 1 else None

    rows = [(run.allocation, row(run)) for run in runs]
    counts = Counter(rule for rule, _ in set(rows))

    def name(rule: str, own: str | None) -> str:
        if counts[rule] == 1:
            return rule
        if own is None:
            return f"{rule} (widths to come)"
        return f"{own} ({labels[own]})" if 0 < len(labels[own]) <= _LONGEST_LABEL else own

    return [name(*each) for each in rows]


def _seed_name(seed: int, replicate: int) -> str:
    return f"seed {seed}, replicate {replicate}" if replicate else f"seed {seed}"


def _cell(each: Standing) -> str:
    if each.state == "done":
        return f"done {each.loss:.4f}"
    begun = each.state == "running" or (each.step and each.steps_left)
    return f"{each.state} {100 * each.step // each.run.steps}%" if begun else each.state


def _aligned(rows: list[list[str]]) -> Iterator[str]:
    # rich would take a second to lay out a thousand cells.
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        yield "  ".join(["", *map(str.ljust, row, widths)]).rstrip()


def _troubles(standings: list[Standing], found: Survey) -> Iterator[str]:
    for each in (each for each in standings if each.why):
        run = each.run
        name = f"size={run.size} {run.allocation} {_seed_name(run.seed, run.replicate)}"
        yield f"{each.state.capitalize()}: {name}. {each.why}"
        if each.folder:
            yield f"  {each.folder}"
    for fault in found.unreadable:
        yield f"Unreadable: {fault}"


def _time_left(timed: list[Timed]) -> Iterator[str]:
    counts = Counter(each.state for each, _ in timed)
    yield f"Runs: {', '.join(f'{count} {state}' for state, count in counts.most_common())}."
    known = [seconds for each, seconds in timed if each.steps_left and seconds is not None]
    if known:
        at_once = max(1, counts["running"])
        seconds = max(sum(known) / at_once, max(known))
        how = f"{at_once} at a time" if counts["running"] else "one at a time; none is training now"
        yield f"Time left: about {_duration(seconds)} of training steps, {how}."
    if unknown := sum(seconds is None for _, seconds in timed):
        yield (
            f"The time of {unknown} {'more ' * bool(known)}is not known before a run of their "
            "protocol has begun. dry_run=true estimates it."
        )


def _duration(seconds: float) -> str:
    for unit, length in (("days", 86400), ("hours", 3600), ("minutes", 60)):
        if seconds >= 2 * length:
            return f"{seconds / length:,.1f} {unit}"
    return f"{seconds:.0f} seconds"


def _commands(root: Path, found: Survey) -> Iterator[str]:
    for plan in found.unfinished:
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


_filters = [key.name for key in fields(Filters)]
VERB = Verb("status", __doc__, all_jobs=status, schema=StatusConfig, filters=_filters)

if __name__ == "__main__":
    run_verb("status")
