"""`dry_run=true`: each job's state, and the hours, disk and statistical power of them all."""

import shutil
import statistics
import sys
from collections import Counter, defaultdict
from collections.abc import Sequence
from contextlib import suppress
from operator import attrgetter
from pathlib import Path
from typing import NamedTuple

from rich.filesize import decimal

from geoalloc import runs
from geoalloc.config import Config
from geoalloc.data.shards import read_manifest
from geoalloc.errors import UserError
from geoalloc.inputs import Inputs
from geoalloc.logs import log
from geoalloc.model.size import Size
from geoalloc.reporting.settings import PAPER_EFFECT
from geoalloc.runs import Result, Run
from geoalloc.settings import hashed_settings
from geoalloc.stats.paired import ALPHA
from geoalloc.stats.power import detectable_effect, paired_spread, power
from geoalloc.terminal import duration
from geoalloc.training.job import Job
from geoalloc.training.settings import asked_precision

# What is assumed where the root has no run to go by.
GPU_FLOPS = 65e12  # about 40% of an RTX A6000's peak in bfloat16
CPU_FLOPS = 30e9
PAIRED_SD = 0.015  # that of our AdamW runs at size=study


class Listed(NamedTuple):
    config: Config
    run: Run
    swept: str = ""  # the further settings that tell it from other jobs

    @property
    def variant(self) -> str:
        """Equal in the jobs that will have the same widths, even before a measurement."""
        c = self.config
        asked = (c.allocation, c.size.multiple, c.train.width_scaling)
        asked_of = (c.reference, c.measure, c.calibrate)
        is_uniform = c.allocation.kind == "uniform" == self.run.identity.allocation
        return self.run.identity.variant or ("uniform" if is_uniform else repr((asked, asked_of)))

    @property
    def word(self) -> str:
        """Its state, in the words that scripts read."""
        if self.run.state not in ("stopped", "failed"):
            return self.run.state
        return "resumable" if (self.run.folder / runs.CHECKPOINT).exists() else "new"


def dry_run(listed: Sequence[Listed], inputs: Inputs, confirm_seeds: int | None = None) -> None:
    """Scripts read the list and its total on stdout, so the price goes to stderr, between them."""
    protocols: dict[str, dict[object, Listed]] = defaultdict(dict)
    for each in listed:
        own, job = each.run.identity, inputs.job(each.config)
        name = f"size={own.size} allocation={own.allocation} seed={own.seed} {each.swept}"
        place = each.run.folder if own.variant else "(widths not known yet)"
        print(f"{each.word:<10}{name.rstrip()}  {place}")
        training = (hashed_settings(job.train), job.steps, asked_precision(job.trainer))
        protocol = repr((job.root, own.protocol or (each.config.data, job.size, training)))
        # Two jobs can be one run, as uniform's are with and without width scaling.
        protocols[protocol][own.allocation, each.variant, own.seed, own.replicate] = each
    sys.stdout.flush()
    groups = [list(group.values()) for group in protocols.values()]
    finished = {root: finished_runs(root) for root in {each.run.root for each in listed}}

    total = 0.0
    for group in groups:
        own, job = group[0].run.identity, inputs.job(group[0].config)
        if own.protocol:
            runs.note_new_protocol(job.root, own.size, own.protocol_settings)
        left = [each.run.steps_left for each in group if not each.run.result]
        speed, source = tokens_per_second(job, own.protocol, finished[job.root], len(left))
        total += (hours := sum(left) * job.tokens_per_step / speed / 3600)
        common = sorted(set.intersection(*(set(each.swept.split()) for each in group)))
        name = " ".join([f"size={own.size}", *common])
        log.info(f"\nThe price of {name}, with {len(left)} of {len(group)} runs to train:")
        log.info(f"  Time:  {duration(hours)} of training steps, {source}.")
        log.info(f"  Power: {_power(group, job, finished[job.root], confirm_seeds)}")

    needed, root = _disk_needed(groups, inputs), listed[0].run.root.absolute()
    free = shutil.disk_usage(next(each for each in (root, *root.parents) if each.exists())).free
    shared = any(each.config.train.runs_per_card > 1 for each in listed)
    how = "on one card" if shared else "if the runs go one at a time"
    disk = f"about {decimal(needed)} more disk, of {decimal(free)} free"
    log.info(f"\nIn all: {duration(total)} {how}, and {disk}.\n")
    if needed > free:
        log.warning(f"Warning: that will not fit under {root}.")
    counts = Counter(each.word for each in listed)
    print(", ".join(f"{count} {word}" for word, count in counts.items()))


def finished_runs(root: Path) -> list[Result]:
    found = []
    for path in sorted(root.glob(f"runs/*/*/seed*/{runs.RESULT}")):
        with suppress(UserError, OSError):  # another sweep's damaged run is for the report to name
            found.append(runs.read_run(path.parent).result)
    return [result for result in found if result and result.status == "finished"]


def _alike(job: Job, protocol: str, finished: list[Result]) -> dict[str, list[Result]]:
    """The finished runs that can stand for a job's, the nearest kind first."""
    shape = attrgetter("layers", "hidden", "width")
    return {
        "this protocol": [run for run in finished if run.protocol == protocol],
        "this size": [run for run in finished if shape(_size_of(run)) == shape(job.size)],
    }


def tokens_per_second(
    job: Job, protocol: str, finished: list[Result], to_train: int
) -> tuple[float, str]:
    """The speed of all the runs on a card together, and where that figure comes from."""
    accelerator, per_card = job.trainer["accelerator"], job.train.runs_per_card
    on_gpu = job.size.needs_gpu if accelerator == "auto" else accelerator != "cpu"
    flops = job.size.flops_per_token
    # A toy uses so little of a card that its FLOP/s say nothing of a large model's, or the reverse.
    near = [r for r in finished if 0.1 <= _size_of(r).flops_per_token / flops <= 10]
    kinds = _alike(job, protocol, finished) | {"other sizes, scaled by FLOPs": near}
    no_gain = f". This counts no gain from {per_card} runs on a card" * (per_card > 1)
    for kind, found in kinds.items():
        either = accelerator == "auto" and not on_gpu
        # A CPU is named with its threads.
        timed = [r for r in found if r.seconds and (either or (" thread" in r.hardware) != on_gpu)]
        shared = [run for run in timed if _sharers(run) == per_card]
        if timed := shared or [run for run in timed if _sharers(run) == 1] or timed:
            # Fewer runs than places go no faster for the places that stay empty.
            busy = min(1, max(to_train, 1) / per_card)
            rate = statistics.median(
                r.tokens / r.seconds * _size_of(r).flops_per_token * max(1, busy * _sharers(r))
                for r in timed
            )
            machine = statistics.mode(run.hardware for run in timed)
            count = f"{len(timed)} finished run{'s' * (len(timed) > 1)}"
            sharing = f", for {per_card} runs at a time" * (per_card > 1) if shared else no_gain
            return rate / flops, f"at the speed of {count} of {kind} ({machine}){sharing}"
    rate, machine = (GPU_FLOPS, "one GPU") if on_gpu else (CPU_FLOPS, "a CPU")
    source = f"assuming {rate / 1e12:g} TFLOP/s on {machine}. `geoalloc bench` measures yours"
    return rate / flops, source + no_gain


def paired_sd(job: Job, protocol: str, finished: list[Result]) -> tuple[float, str]:
    """The standard deviation of a pair's difference, and where that figure comes from."""
    for kind, found in _alike(job, protocol, finished).items():
        losses: dict[str, dict[str, dict[int, float]]] = defaultdict(lambda: defaultdict(dict))
        for run in found:
            assert run.val_loss is not None
            losses[run.protocol][run.variant].setdefault(run.seed, run.val_loss)
        if own := paired_spread([list(rules.values()) for rules in losses.values()]):
            how = "paired runs" if own.paired else "√2 × the spread over seeds in runs"
            rough = ", so only rough" if own.df < 10 else ""
            return own.sd, f"from {how} of {kind} (degrees of freedom: {own.df}{rough})"
    return PAIRED_SD, "assumed from our study of a far smaller model"


def _power(group: list[Listed], job: Job, finished: list[Result], confirm_seeds: int | None) -> str:
    protocol = group[0].run.identity.protocol
    # The report will pair the protocol's earlier runs too, and correct for their rules.
    seeds = defaultdict(set)
    asked = [(each.run.identity, each.variant) for each in group]
    earlier = [(run, run.variant) for run in finished if run.protocol == protocol]
    for own, variant in (*asked, *earlier):
        seeds[own.allocation, variant].add(own.seed)
    rows = {(own.allocation, variant) for own, variant in asked}
    count = confirm_seeds or min(len(seeds[row]) for row in rows)
    if count < 2:
        return "one seed gives no interval, so it resolves no difference."
    tests = sum(row[0] != "uniform" and (row in rows or len(seeds[row]) > 1) for row in seeds)
    alpha = ALPHA if confirm_seeds else ALPHA / max(tests, 1)
    sd, source = paired_sd(job, protocol, finished)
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


def _disk_needed(groups: list[list[Listed]], inputs: Inputs) -> int:
    """Bytes of float32 weights, of checkpoints, and of the token files that have a known limit."""
    kept = passing = 0
    tokens_to_write: Counter[object] = Counter()
    for group in groups:
        if not (left := [each for each in group if not each.run.result]):
            continue
        job = inputs.job(left[0].config)
        weights = 4 * job.size.parameters([job.size.width] * job.size.layers)
        checkpoint = 3 * weights  # with the optimiser's two moments
        kept += sum(weights + checkpoint * each.config.train.keep_optimizer for each in left)
        at_once = min(job.train.runs_per_card, len(left))
        passing = max(passing, 2 * checkpoint * at_once)  # one stays until the next is whole
        folder, count = None, job.budget  # what comes from the hub may have no name yet
        if left[0].run.identity.protocol:
            tokens = inputs.tokens(left[0].config)
            manifest = read_manifest(folder := tokens.path)
            count = (tokens.limit or 0) - (manifest.train_tokens if manifest else 0)
            count *= not tokens.text.source.tokenised  # those are read in place
        tokens_to_write |= {folder: count * (2 if job.size.vocab <= 2**16 else 4)}
    return kept + passing + tokens_to_write.total()


def _size_of(run: Result) -> Size:
    stored = run.protocol_settings
    own = {key: stored[f"size.{key}"] for key in vars(Size()) if f"size.{key}" in stored}
    return Size(**own, multiple=1)


def _sharers(run: Result) -> int:
    """Its `train.runs_per_card`. If that changed, the least, which promises the least speed."""
    return min((each.runs_per_card or 1 for each in run.stretches or ()), default=1)
