"""`bench`: how fast some jobs train on this machine, and how long all of them would take."""

import logging
from contextlib import suppress
from dataclasses import asdict
from typing import Any

from geoalloc.allocation.rules import share_moved
from geoalloc.config.root import Config
from geoalloc.stages.isolation import run_isolated
from geoalloc.stages.run import widths_here
from geoalloc.stages.widths import find_widths
from geoalloc.system import hub
from geoalloc.system.store import fingerprint

log = logging.getLogger(__name__)


def bench(configs: list[Config]) -> None:
    alike: dict[str, list[Config]] = {}
    for config in configs:
        alike.setdefault(_speed_key(config), []).append(config)
    hours = 0.0
    for jobs in alike.values():
        rules = {fingerprint(asdict(job.allocation)): job for job in jobs}
        job, widths = max(
            ((job, _widths(job)) for job in rules.values()), key=lambda pair: share_moved(pair[1])
        )
        log.info("Warming up %s, timing it, then checking the fast path.", job.allocation.name)
        figures = run_isolated(bench_here, job, widths)
        _show(job, figures)
        hours += len(jobs) * figures["run_hours"]
    if len(configs) > 1:
        print(f"All {len(configs)} runs: {_duration(hours)}, in training steps alone.")


def _speed_key(config: Config) -> str:
    """Jobs of one key are timed once. In an experiment, the most uneven rule stands for all."""
    rule = None if config.experiment else asdict(config.allocation)
    train = asdict(config.train) | {"lr": None}
    return fingerprint(
        {"rule": rule, "size": asdict(config.size), "train": train, "trainer": config.trainer}
    )


def _widths(config: Config) -> list[int]:
    with suppress(hub.NotRecorded), hub.recorded_only():
        if widths := find_widths(config):
            return widths.values
    return list(run_isolated(widths_here, config))


def bench_here(config: Config, widths: list[int]) -> dict[str, Any]:
    from geoalloc.training.benchmark import time_training

    return time_training(config, widths)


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
    print(f"size={config.size.name} allocation={config.allocation.name} on {figures['setup']}")
    for label, value in lines.items():
        print(f"  {label:<18}{value}")
