"""Time the training step on this machine, and check that it is right and that it fits.

geoalloc bench size=440m
geoalloc bench experiment=paper_440m
"""

from contextlib import suppress
from dataclasses import replace

from geoalloc import hub, processes
from geoalloc.allocation.widths import share_moved
from geoalloc.cli.command import Command, run_verb
from geoalloc.config import Config
from geoalloc.inputs import Inputs
from geoalloc.logs import log
from geoalloc.terminal import duration
from geoalloc.train import check_machine, measured_widths
from geoalloc.training.job import Job, Timing
from geoalloc.widths import Widths


def main(command: Command) -> None:
    bench(command.configs(), command.inputs)


def bench(configs: list[Config], inputs: Inputs) -> None:
    alike: dict[str, list[Config]] = {}
    for config in configs:
        alike.setdefault(_speed_key(config), []).append(config)
    hours = 0.0
    for group in alike.values():
        rules = {repr(config.allocation): config for config in group}.values()
        candidates = [_widths(config, inputs) for config in rules]
        widest = max(max(each.values) for each in candidates)
        job = replace(inputs.job(group[0]), widest_ffn=widest)
        widths = max(candidates, key=lambda each: share_moved(each.values))
        log.info("Warming up %s, timing it, then checking the fast path.", widths.name)
        timing = processes.in_subprocess(bench_here, job, widths.values, group[0].bench.seconds)
        _show(job, widths.name, timing)
        hours += len(group) * timing.run_hours
    if len(configs) > 1:
        print(f"All {len(configs)} runs: {duration(hours)}, in training steps alone.")


def _speed_key(config: Config) -> str:
    """Jobs of one key are timed once. In an experiment, the most uneven rule stands for all."""
    rule = None if config.experiment else config.allocation
    return repr((rule, config.size, replace(config.train, lr=1), config.trainer))


def _widths(config: Config, inputs: Inputs) -> Widths:
    with suppress(hub.NotRecorded), hub.recorded_only():
        if widths := inputs.widths(config).find():
            return widths
    processes.in_subprocess(check_machine, inputs.job(config))
    return measured_widths(inputs.widths(config))


def bench_here(job: Job, widths: list[int], seconds: float) -> Timing:
    from geoalloc.training.benchmark import time_training

    return time_training(job, widths, seconds)


def _show(job: Job, rule: str, timing: Timing) -> None:
    asked, fits = job.train.microbatch, "fits"
    if isinstance(asked, str):
        fits += ", chosen automatically"
    elif timing.microbatch < min(asked, job.train.batch_size):
        fits += f", and {min(asked, job.train.batch_size)} does not"
    lines = {
        "tokens a second": f"{timing.tokens_per_second:,.0f}",
        "share of peak": f"{timing.share_of_peak:.1%} of {timing.peak_tflops:.3g} TFLOP/s",
        "optimizer": f"{timing.optimizer_share:.1%} of a step ({job.train.optimizer})",
        "outside the step": f"{timing.outside_step:.1%}",
        "peak memory": f"{timing.peak_memory_gib:.2f} GiB; microbatch {timing.microbatch} {fits}",
        "fast path": f"agrees with the plain one (loss to {timing.loss_error:.0e}, "
        f"every gradient to {timing.gradient_error:.1e})",
        "one run": f"{duration(timing.run_hours)} for {job.budget:,} tokens",
    }
    if (runs := job.train.runs_per_card) > 1:
        lines["sharing"] = f"timed alone, in 1/{runs} of the memory; beside others a run is slower"
    print(f"size={job.size.name} allocation={rule} on {timing.setup}")
    for label, value in lines.items():
        print(f"  {label:<18}{value}")


if __name__ == "__main__":
    run_verb("bench")
