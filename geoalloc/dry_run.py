"""`dry_run=true`: the hours, memory, disk and statistical power of some jobs, and their states."""

import shutil
import textwrap
from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from rich.filesize import decimal

from geoalloc import runs
from geoalloc.config import Config
from geoalloc.data.shards import read_manifest
from geoalloc.inputs import Inputs
from geoalloc.logs import log
from geoalloc.pricing import alike, finished_runs, on_gpu, run_seconds
from geoalloc.reporting.settings import PAPER_EFFECT
from geoalloc.runs import Result, Run
from geoalloc.settings import hashed_settings
from geoalloc.stats.paired import ALPHA
from geoalloc.stats.power import detectable_effect, paired_spread, power
from geoalloc.terminal import duration
from geoalloc.training.job import Job
from geoalloc.training.settings import asked_precision

PAIRED_SD = 0.015  # assumed where the root has no run to go by: that of AdamW at size=study
_FEW = 12  # jobs, which are listed without being asked for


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
    protocols: dict[str, dict[object, Listed]] = defaultdict(dict)
    for each in listed:
        own, job = each.run.identity, inputs.job(each.config)
        training = (hashed_settings(job.train), job.steps, asked_precision(job.trainer))
        protocol = repr((job.root, own.protocol or (each.config.data, job.size, training)))
        # Two jobs can be one run, as uniform's are with and without width scaling.
        protocols[protocol][own.allocation, each.variant, own.seed, own.replicate] = each
    groups = [list(group.values()) for group in protocols.values()]
    finished = {root: finished_runs(root) for root in {each.run.root for each in listed}}

    lines, total = [], 0.0
    for group in groups:
        own, job = group[0].run.identity, inputs.job(group[0].config)
        if own.protocol:
            runs.note_new_protocol(job.root, own.size, own.protocol_settings)
        left = [each.run.steps_left / job.steps for each in group if not each.run.result]
        seconds, source = run_seconds(job, own.protocol, finished[job.root], len(left))
        total += (hours := sum(left) * seconds / 3600)
        common = sorted(set.intersection(*(set(each.swept.split()) for each in group)))
        facts = {
            "Time": f"{duration(hours)}, {source}.",
            "Memory": memory(job),
            "Model": f"{job.parameters:,} parameters, on {job.budget:,} tokens.",
            "Rate": f"train.lr={job.train.lr:g}, under {job.train.optimizer}.",
            "Power": _power(group, job, finished[job.root], confirm_seeds),
        }
        name = " ".join([f"size={own.size}", *common])
        lines += ["", f"{name}, with {len(left)} of {len(group)} runs to train:"]
        lines += [labelled(label, fact) for label, fact in facts.items()]

    needed, root = _disk_needed(groups, inputs), listed[0].run.root.absolute()
    free = shutil.disk_usage(next(each for each in (root, *root.parents) if each.exists())).free
    shared = any(each.config.train.runs_per_card > 1 for each in listed)
    how = "on one card" if shared else "if the runs go one at a time"
    disk = f"about {decimal(needed)} more disk, of {decimal(free)} free"
    print(f"In all: {duration(total)} {how}, and {disk}.", *lines, "", sep="\n")
    if needed > free:
        log.warning(f"Warning: that will not fit under {root}.")

    if len(listed) > _FEW and listed[0].config.dry_run != "list":
        print("dry_run=list lists each job.")
    else:
        for each in listed:
            own = each.run.identity
            name = f"size={own.size} allocation={own.allocation} seed={own.seed} {each.swept}"
            place = each.run.folder if own.variant else "(not prepared yet)"
            print(f"{each.word:<10}{name.rstrip()}  {place}")
    counts = Counter(each.word for each in listed)
    print(", ".join(f"{count} {word}" for word, count in counts.items()))


def labelled(label: str, fact: str) -> str:
    first = f"  {label + ':':<8}"
    return textwrap.fill(fact, 100, initial_indent=first, subsequent_indent=" " * len(first))


def memory(job: Job) -> str:
    state, sequence = (
        8 * job.parameters + job.optimizer_bytes,
        job.sequence_bytes(2 if on_gpu(job) else 4),
    )
    return (
        f"{decimal(state)} for weights and optimiser, and at least {decimal(sequence)} for each "
        f"sequence of train.microbatch={job.train.microbatch}."
    )


def paired_sd(job: Job, protocol: str, finished: list[Result]) -> tuple[float, str]:
    """The standard deviation of a pair's difference, and where that figure comes from."""
    for kind, found in alike(job, protocol, finished).items():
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
        f"{found} 80% of the time{corrected}. The chance for the paper's {PAPER_EFFECT} nats is "
        f"{power(PAPER_EFFECT, sd, count, alpha):.0%}. Both take a paired sd of {sd:.2g}, {source}."
    )


def _disk_needed(groups: list[list[Listed]], inputs: Inputs) -> int:
    """Bytes of float32 weights, of checkpoints, and of the token files that have a known limit."""
    kept = passing = 0
    tokens_to_write: Counter[object] = Counter()
    for group in groups:
        if not (left := [each for each in group if not each.run.result]):
            continue
        job = inputs.job(left[0].config)
        weights = 4 * job.parameters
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
