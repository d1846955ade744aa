"""`bench`: how fast some jobs train on this machine, and how long all of them would take."""

import logging
from dataclasses import asdict, replace
from typing import Any

from geoalloc.allocation.rules import share_moved
from geoalloc.config.root import Config
from geoalloc.stages.isolation import run_isolated
from geoalloc.stages.widths import describe, ensure_widths
from geoalloc.store import fingerprint

log = logging.getLogger(__name__)


def bench(configs: list[Config]) -> None:
    alike: dict[str, list[Config]] = {}
    for config in configs:
        alike.setdefault(_speed_key(config), []).append(config)
    hours = 0.0
    for jobs in alike.values():
        rules = {fingerprint(asdict(job.allocation)): asdict(job.allocation) for job in jobs}
        figures = run_isolated(bench_here, jobs[0], list(rules.values()))
        _show(jobs[0], figures)
        hours += len(jobs) * figures["run_hours"]
    if len(configs) > 1:
        print(f"All {len(configs)} runs: {_duration(hours)}, before validation and start-up.")


def _speed_key(config: Config) -> str:
    """Jobs with one key are timed once. In an experiment, one rule stands for all of a size."""
    rule = None if config.experiment else asdict(config.allocation)
    train = asdict(config.train) | {"lr": None}
    return fingerprint(
        {"rule": rule, "size": asdict(config.size), "train": train, "trainer": config.trainer}
    )


def bench_here(config: Config, rules: list[dict[str, Any]]) -> dict[str, Any]:
    """Time the most uneven of `rules`."""
    from geoalloc.training.hardware import choose_hardware

    choose_hardware(config)  # before any download
    jobs = [replace(config, allocation=replace(config.allocation, **rule)) for rule in rules]
    job, widths = max(
        ((job, ensure_widths(job)) for job in jobs), key=lambda pair: share_moved(pair[1].values)
    )
    log.info("%s\nWarming up, timing, then checking the fast path.", describe(job, widths))

    from geoalloc.training.benchmark import time_training

    return {"allocation": job.allocation.name, **time_training(job, widths.values)}


def _duration(hours: float) -> str:
    days = f", or {hours / 24:.1f} days" if hours > 48 else ""
    return f"{hours:,.3g} hours{days}" if hours < 1000 else f"{hours:,.0f} hours{days}"


def _show(config: Config, figures: dict[str, Any]) -> None:
    asked = min(config.train.microbatch, config.train.batch_size)
    fits = "fits" if figures["microbatch"] == asked else f"fits, and {asked} does not"
    lines = {
        "tokens a second": f"{figures['tokens_per_second']:,.0f}",
        "share of peak": f"{figures['share_of_peak']:.1%} of {figures['peak_tflops']:.3g} TFLOP/s",
        "outside the step": f"{figures['outside_step']:.1%}",
        "peak memory": f"{figures['peak_memory_gib']:.2f} GiB; "
        f"microbatch {figures['microbatch']} {fits}",
        "fast path": f"agrees with the plain one (loss to {figures['loss_error']:.0e}, "
        f"gradient to {figures['gradient_error']:.0e})",
        "one run": f"{_duration(figures['run_hours'])} for {config.budget:,} tokens",
    }
    print(f"size={config.size.name} allocation={figures['allocation']} on {figures['setup']}")
    for label, value in lines.items():
        print(f"  {label:<18}{value}")
