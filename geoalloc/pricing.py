"""How long a run takes: by the root's finished runs, or else by what we assume of a machine."""

import statistics
from contextlib import suppress
from dataclasses import dataclass
from operator import attrgetter
from pathlib import Path

from geoalloc import runs
from geoalloc.errors import UserError
from geoalloc.model.size import Size
from geoalloc.runs import Result
from geoalloc.store import Settings
from geoalloc.training.job import Job


@dataclass(frozen=True)
class Machine:
    name: str
    flops: float  # a second
    layer_seconds: float  # that each layer adds to a step, however small it is
    start_seconds: float  # of a run, before its first step and after its last

    def step_seconds(self, size: Size, batch_size: int) -> float:
        work = size.flops_per_token * size.context * batch_size
        return work / self.flops + size.layers * self.layer_seconds

    def run_seconds(self, size: Size, protocol: Settings) -> float:
        steps = protocol["train.steps"] + validation_steps(protocol)
        return steps * self.step_seconds(size, protocol["train.batch_size"]) + self.start_seconds


GPU = Machine("one GPU", 65e12, 1e-3, 30)  # 40% of an RTX A6000's peak in bfloat16; it compiles
CPU = Machine("a CPU", 30e9, 2e-3, 1.5)


def on_gpu(job: Job) -> bool:
    accelerator = job.trainer["accelerator"]
    return job.size.needs_gpu if accelerator == "auto" else bool(accelerator != "cpu")


def run_seconds(
    job: Job, protocol: str, finished: list[Result], to_train: int
) -> tuple[float, str]:
    """What one of `to_train` whole runs costs a card, and where that figure comes from."""
    machine, per_card = GPU if on_gpu(job) else CPU, job.train.runs_per_card
    settings = {f"train.{key}": value for key, value in vars(job.train).items()}
    settings |= {"train.steps": job.steps, "size.context": job.size.context}
    assumed = machine.run_seconds(job.size, settings)
    no_gain = f". This counts no gain from {per_card} runs on a card" * (per_card > 1)
    # A toy uses so little of a card that its speed says nothing of a large model's, or the reverse.
    flops = job.size.flops_per_token
    near = [run for run in finished if 0.1 <= _size_of(run).flops_per_token / flops <= 10]
    for kind, found in (alike(job, protocol, finished) | {"other sizes": near}).items():
        either = job.trainer["accelerator"] == "auto" and machine is CPU
        timed = [run for run in found if run.seconds and (either or _machine_of(run) is machine)]
        shared = [run for run in timed if _sharers(run) == per_card]
        if not (timed := shared or [run for run in timed if _sharers(run) == 1] or timed):
            continue
        # Fewer runs than places go no faster for the places that stay empty.
        busy = min(to_train, per_card) / per_card
        costs = (
            assumed
            * whole_seconds(run)
            / machine.run_seconds(_size_of(run), run.protocol_settings)
            / max(1, busy * _sharers(run))
            for run in timed
        )
        count = f"{len(timed)} finished run{'s' * (len(timed) > 1)}"
        hardware = statistics.mode(run.hardware for run in timed)
        sharing = f", for {per_card} runs at a time" * (per_card > 1) if shared else no_gain
        return statistics.median(costs), f"at the speed of {count} of {kind} ({hardware}){sharing}"
    source = f"assuming {machine.flops / 1e12:g} TFLOP/s on {machine.name}"
    advice = ". `geoalloc bench` measures yours"
    return assumed, source + advice + no_gain


def whole_seconds(run: Result) -> float:
    """With start-up and validation. An older result does not record those."""
    if run.overhead_seconds is not None:
        return run.seconds + run.overhead_seconds
    validation = validation_steps(run.protocol_settings) * run.seconds / max(run.steps, 1)
    return run.seconds + validation + _machine_of(run).start_seconds


def validation_steps(protocol: Settings) -> float:
    """A run's validation, counted in training steps. A token costs it a third of the work."""
    context = protocol.get("size.context", 1)
    windows = protocol.get("train.val_tokens", 0) / context
    checked = min(windows, max(windows / 10, 64))  # ten times, before the last reads them all
    return float(10 * checked + windows) / 3 / protocol.get("train.batch_size", 1)


def finished_runs(root: Path) -> list[Result]:
    found = []
    for path in sorted(root.glob(f"runs/*/*/seed*/{runs.RESULT}")):
        with suppress(UserError, OSError):  # another sweep's damaged run is for the report to name
            found.append(runs.read_run(path.parent).result)
    return [result for result in found if result and result.status == "finished"]


def alike(job: Job, protocol: str, finished: list[Result]) -> dict[str, list[Result]]:
    """The finished runs that can stand for a job's, the nearest kind first."""
    shape = attrgetter("layers", "hidden", "width")
    return {
        "this protocol": [run for run in finished if run.protocol == protocol],
        "this size": [run for run in finished if shape(_size_of(run)) == shape(job.size)],
    }


def _size_of(run: Result) -> Size:
    stored = run.protocol_settings
    own = {key: stored[f"size.{key}"] for key in vars(Size()) if f"size.{key}" in stored}
    return Size(**own, multiple=1)


def _sharers(run: Result) -> int:
    """Its `train.runs_per_card`. If that changed, the least, which promises the least speed."""
    return min((each.runs_per_card or 1 for each in run.stretches or ()), default=1)


def _machine_of(run: Result) -> Machine:
    return CPU if " thread" in run.hardware else GPU  # a CPU is named with its threads
