"""`dry_run=true`: each job's state, and the hours, disk and statistical power of them all."""

import logging
import shutil
import statistics
import sys
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from operator import attrgetter
from pathlib import Path

from rich.filesize import decimal as size_on_disk

from geoalloc import runs
from geoalloc.allocation.settings import Allocation
from geoalloc.config import Config
from geoalloc.data.shards import read_manifest
from geoalloc.errors import UserError
from geoalloc.inputs import Inputs
from geoalloc.model.size import Size
from geoalloc.reporting.settings import PAPER_EFFECT
from geoalloc.settings import hashed_settings
from geoalloc.stats.paired import ALPHA
from geoalloc.stats.power import detectable_effect, paired_spread, power
from geoalloc.terminal import duration
from geoalloc.trained_run import TrainedRun, note_new_protocol
from geoalloc.training.job import Job
from geoalloc.training.settings import asked_precision

log = logging.getLogger(__name__)

# What is assumed where the root has no run to go by.
GPU_FLOPS = 65e12  # about 40% of an RTX A6000's peak in bfloat16
CPU_FLOPS = 30e9
PAIRED_SD = 0.015  # that of the AdamW runs in docs/study.md
# A toy model uses so little of a card that its FLOP/s say nothing of a large one's, or the reverse.
_MOST_SCALED = 10


@dataclass(frozen=True)
class Planned:
    job: Job
    rule: str
    variant: str  # with `rule`, equal in the jobs that the report puts in one row
    swept: str  # the further settings that tell it from other jobs
    status: str
    place: str
    run: TrainedRun | None  # None while it cannot be named
    baseline: TrainedRun | None  # its uniform partner, which is named without any measurement
    group: str  # equal in the jobs of one protocol, even before that has a fingerprint

    @property
    def has_ended(self) -> bool:
        return self.status in ("finished", "diverged")

    @property
    def steps_left(self) -> int:
        if self.has_ended:
            return 0
        if self.run and self.status != "new":
            with suppress(UserError):
                return max(0, self.job.steps - runs.read_metrics(self.run.path).steps)
        return self.job.steps


def plan(config: Config, inputs: Inputs, swept: str = "") -> Planned:
    run, job, rule = inputs.known_run(config), inputs.job(config), inputs.rule(config)
    baseline = inputs.known_run(replace(config, allocation=Allocation()))
    training = (hashed_settings(job.train), job.steps, asked_precision(job.trainer))
    unnamed = (job.root, config.data, job.size, training)
    uneven = rule.options.kind != "uniform" and (job.size.multiple, job.train.width_scaling)
    measured = rule.needs and (config.reference, job.measure, config.calibrate)
    return Planned(
        job,
        rule.name,
        run.identity.variant if run else repr((rule, uneven, measured)),
        swept,
        run.status() if run else "new",
        str(run.path) if run else "(not prepared yet)",
        run,
        baseline,
        repr((job.root, baseline.identity.protocol) if baseline else unnamed),
    )


def list_and_price(jobs: Sequence[Planned], confirm_seeds: int | None = None) -> None:
    """Scripts read the list and its total on stdout, so the price goes to stderr, between them."""
    groups: dict[str, list[Planned]] = defaultdict(list)
    for each in jobs:
        name = f"size={each.job.size.name} allocation={each.rule} seed={each.job.seed} {each.swept}"
        print(f"{each.status:<10}{name.rstrip()}  {each.place}")
        groups[each.group].append(each)
    sys.stdout.flush()
    stored = {root: _finished_runs(root) for root in {each.job.root for each in jobs}}
    prices = [_Price(_distinct(group), stored[group[0].job.root]) for group in groups.values()]
    for price in prices:
        if named := price.jobs[0].baseline:
            note_new_protocol(named.root, named.identity.size, named.identity.protocol_settings)
    for line in _sentences(prices, confirm_seeds):
        log.info("%s", line)
    counts = Counter(each.status for each in jobs)
    print(", ".join(f"{count} {status}" for status, count in counts.items()))


def _distinct(jobs: list[Planned]) -> list[Planned]:
    """Two jobs can be one run, as uniform's are with and without width scaling."""
    by_run = {(each.rule, each.variant, each.job.seed, each.job.replicate): each for each in jobs}
    return list(by_run.values())


def _sentences(prices: list["_Price"], confirm_seeds: int | None) -> Iterator[str]:
    for price in prices:
        yield f"\nThe price of {price.title}:"
        yield f"  Time:  {_time(price.hours)} of training steps, {price.speed[1]}."
        if price.runs_per_card > 1:
            yield f"         {price.sharing}"
        yield f"  Power: {price.power(confirm_seeds)}"
    needed, root = _disk_needed(prices), prices[0].job.root.absolute()
    free = shutil.disk_usage(next(each for each in (root, *root.parents) if each.exists())).free
    hours = sum(price.hours for price in prices)
    shared = any(price.runs_per_card > 1 for price in prices)
    how = "on one card" if shared else "if the runs go one at a time"
    yield (
        f"\nIn all: {_time(hours)} {how}, and about "
        f"{size_on_disk(needed)} more disk, of {size_on_disk(free)} free."
    )
    if needed > free:
        yield f"Warning: that will not fit under {root}."
    yield ""


@dataclass
class _Price:
    """Of the jobs of one protocol."""

    jobs: list[Planned]
    stored: list[runs.Result]  # the root's finished runs

    @property
    def job(self) -> Job:
        return self.jobs[0].job

    @cached_property
    def left(self) -> list[Planned]:
        return [each for each in self.jobs if not each.has_ended]

    @property
    def title(self) -> str:
        common = set.intersection(*(set(each.swept.split()) for each in self.jobs))
        name = " ".join([f"size={self.job.size.name}", *sorted(common)])
        return f"{name}, with {len(self.left)} of {len(self.jobs)} runs to train"

    @property
    def parameters(self) -> int:
        size = self.job.size
        return size.parameters([size.width] * size.layers)

    @property
    def hours(self) -> float:
        steps = sum(each.steps_left for each in self.jobs)
        return steps * self.job.tokens_per_step / self.speed[0] / 3600

    @cached_property
    def alike(self) -> list[tuple[str, list[runs.Result]]]:
        """The stored runs that can stand for these, the nearest kind first."""
        named = self.jobs[0].baseline
        protocol = named.identity.protocol if named else None
        shape = attrgetter("layers", "hidden", "width")
        return [
            ("this protocol", [run for run in self.stored if run.protocol == protocol]),
            (
                "this size",
                [run for run in self.stored if shape(_size_of(run)) == shape(self.job.size)],
            ),
        ]

    @property
    def runs_per_card(self) -> int:
        return self.job.train.runs_per_card

    @property
    def on_gpu(self) -> bool:
        accelerator = self.job.trainer["accelerator"]
        return self.job.size.needs_gpu if accelerator == "auto" else bool(accelerator != "cpu")

    @cached_property
    def timed(self) -> tuple[str, list[runs.Result]]:
        """The stored runs that give the speed: if possible, ones that shared a card alike."""
        either = self.job.trainer["accelerator"] == "auto" and not self.on_gpu
        own = self.job.size.flops_per_token
        least, most = own / _MOST_SCALED, own * _MOST_SCALED
        near = [run for run in self.stored if least <= _size_of(run).flops_per_token <= most]
        for kind, found in [*self.alike, ("other sizes, scaled by FLOPs", near)]:
            timed = [r for r in found if r.seconds and (either or _on_gpu(r) == self.on_gpu)]
            for sharers in (self.runs_per_card, 1):
                if same := [run for run in timed if _sharers(run) == sharers]:
                    return kind, same
            if timed:
                return kind, timed
        return "", []

    @property
    def sharing(self) -> str:
        count = self.runs_per_card
        if {_sharers(run) for run in self.timed[1]} == {count}:
            return f"That is for {count} runs at a time, if those runs had company throughout."
        return f"No such run has been timed with {count} on a card, so this counts no gain from it."

    @cached_property
    def speed(self) -> tuple[float, str]:
        """Tokens a second over all the runs on a card, and where that figure comes from."""
        kind, timed = self.timed
        if timed:
            # Fewer runs than places go no faster for the places that stay empty.
            busy = min(1, max(len(self.left), 1) / self.runs_per_card)
            rates = (_flops(run) * max(1, busy * _sharers(run)) for run in timed)
            machine = statistics.mode(run.hardware for run in timed)
            source = f"at the speed of {len(timed)} finished run{'s' * (len(timed) > 1)}"
            speed = statistics.median(rates) / self.job.size.flops_per_token
            return speed, f"{source} of {kind} ({machine})"
        flops, machine = (GPU_FLOPS, "one GPU") if self.on_gpu else (CPU_FLOPS, "a CPU")
        source = f"assuming {flops / 1e12:g} TFLOP/s on {machine}. `geoalloc bench` measures yours"
        return flops / self.job.size.flops_per_token, source

    @cached_property
    def spread(self) -> tuple[float, str]:
        """The paired standard deviation, and where that figure comes from."""
        for kind, found in self.alike:
            losses: dict[str, dict[str, dict[int, float]]] = defaultdict(lambda: defaultdict(dict))
            for run in found:
                assert run.val_loss is not None
                losses[run.protocol][run.variant].setdefault(run.seed, run.val_loss)
            if own := paired_spread([list(rules.values()) for rules in losses.values()]):
                how = "paired runs" if own.paired else "√2 × the spread over seeds in runs"
                rough = ", so only rough" if own.df < 10 else ""
                return own.sd, f"from {how} of {kind} (degrees of freedom: {own.df}{rough})"
        return PAIRED_SD, "assumed from our study of a far smaller model"

    @property
    def tests(self) -> int:
        """The rows that the report will correct for: those of these jobs, and earlier ones."""
        _, earlier = self.alike[0]
        seeds = Counter((run.allocation, run.variant) for run in earlier if not run.replicate)
        rows = {row for row, count in seeds.items() if count > 1}
        rows |= {(each.rule, each.variant) for each in self.jobs}
        # Uniform is the baseline, whether it is in this sweep or not.
        return sum(rule != "uniform" for rule, _ in rows)

    def power(self, confirm_seeds: int | None) -> str:
        seeds: dict[str, set[int]] = defaultdict(set)
        for each in self.jobs:
            seeds[each.variant].add(each.job.seed)
        _, earlier = self.alike[0]
        for run in earlier:  # the report pairs these too
            if run.variant in seeds:
                seeds[run.variant].add(run.seed)
        count = confirm_seeds or min(map(len, seeds.values()))
        if count < 2:
            return "one seed gives no interval, so it resolves no difference."
        tests = self.tests
        alpha = ALPHA if confirm_seeds else ALPHA / max(tests, 1)
        sd, source = self.spread
        effect = f"{detectable_effect(sd, count, alpha):.2g} nats"
        if confirm_seeds:
            found = f"{count} fresh seeds confirm a chosen shape that truly gains {effect}"
        else:
            found = f"{count} seeds resolve a true difference from uniform of {effect}"
        corrected = f", after Holm's correction for {tests} rules" if alpha < ALPHA else ""
        return (
            f"{found} 80% of the time{corrected}.\n"
            f"         The chance for the paper's {PAPER_EFFECT} nats is "
            f"{power(PAPER_EFFECT, sd, count, alpha):.0%}.\n"
            f"         Both take a paired sd of {sd:.2g}, {source}."
        )


def _size_of(run: runs.Result) -> Size:
    stored = run.protocol_settings
    own = {key: stored[f"size.{key}"] for key in vars(Size()) if f"size.{key}" in stored}
    return Size(**own, multiple=1)


def _disk_needed(prices: list[_Price]) -> int:
    """Bytes of float32 weights, of checkpoints, and of the token files that have a known limit."""
    kept = passing = 0
    tokens: dict[str, int] = {}
    for price in (price for price in prices if price.left):
        weights = 4 * price.parameters
        checkpoint = 3 * weights  # with the optimiser's two moments
        kept += sum(weights + checkpoint * each.job.train.keep_optimizer for each in price.left)
        at_once = min(price.runs_per_card, len(price.left))
        passing = max(passing, 2 * checkpoint * at_once)  # one stays until the next is whole
        key, more = _token_bytes(price.jobs[0])
        tokens[key] = max(tokens.get(key, 0), more)
    return kept + passing + sum(tokens.values())


def _token_bytes(first: Planned) -> tuple[str, int]:
    """A corpus, and the bytes of its tokens that are still to be written."""
    each = 2 if first.job.size.vocab <= 2**16 else 4
    if not first.baseline:  # only what comes from the hub can be unnamed
        return "", each * first.job.budget
    tokens = first.baseline.tokens
    if tokens.text.source.tokenised:  # read in place
        return tokens.key, 0
    manifest = read_manifest(tokens.path)
    written = manifest.train_tokens if manifest else 0
    return tokens.key, each * max(0, (tokens.limit or 0) - written)


def _time(hours: float) -> str:
    return duration(hours) if hours >= 1 else f"{60 * hours:.2g} minutes"


def _on_gpu(run: runs.Result) -> bool:
    return " thread" not in run.hardware  # a CPU is named with its threads


def _flops(run: runs.Result) -> float:
    return run.tokens / run.seconds * _size_of(run).flops_per_token


def _sharers(run: runs.Result) -> int:
    """Its `train.runs_per_card`. If that changed, the least, which promises the least speed."""
    return min((each.runs_per_card or 1 for each in run.stretches or ()), default=1)


def _finished_runs(root: Path) -> list[runs.Result]:
    found = []
    for path in sorted(root.glob(f"runs/*/*/seed*/{runs.RESULT}")):
        with suppress(UserError, OSError):  # another sweep's damaged run is for the report to name
            found.append(runs.read_run(path.parent).result)
    return [result for result in found if result and result.status == "finished"]
