"""Find a run finished, or build what it needs and train it."""

import logging
import math
from collections import Counter
from contextlib import ExitStack
from dataclasses import asdict
from typing import TYPE_CHECKING, Any

from filelock import Timeout
from omegaconf import OmegaConf

from geoalloc import runs
from geoalloc.config.fields import hashed_settings
from geoalloc.config.root import Config
from geoalloc.stages.isolation import run_isolated
from geoalloc.stages.plan import Plan, find_plan, note_new_protocol, plan_run, protocol_settings
from geoalloc.stages.text import probe_documents
from geoalloc.stages.tokens import ensure_tokens
from geoalloc.stages.widths import describe, ensure_widths
from geoalloc.system import hub
from geoalloc.system.machine import is_leader
from geoalloc.system.store import fingerprint, locked, remove_partials, write_json, write_text

if TYPE_CHECKING:
    from geoalloc.data.corpus import Corpus
    from geoalloc.training.hardware import Hardware

log = logging.getLogger(__name__)


def train(config: Config, *, wait: bool = True) -> str:
    """Return the run's status. Without `wait`, leave a run that another process has to it."""
    plan = find_plan(config)
    if plan and plan.result:
        log.info("Skipping a run that has ended.")
        return _conclude(plan)
    if plan and not wait and plan.status() == "running":
        return _leave(plan)
    if not plan and config.allocation.needs_profile:
        run_isolated(widths_here, config)  # apart, so that the reference's memory is all released
    return str(run_isolated(train_here, config, wait))


def train_in_sweep(config: Config) -> str:
    """Sweeps on several cards may share a `root`; each takes the next run that is free."""
    return train(config, wait=False)


def widths_here(config: Config) -> list[int]:
    from geoalloc.training.hardware import choose_hardware

    choose_hardware(config)  # a machine that cannot train must fail before any download
    return ensure_widths(config).values


def train_here(config: Config, wait: bool = True) -> str:
    from geoalloc.training.hardware import choose_hardware

    hardware = choose_hardware(config)  # before any download
    widths = ensure_widths(config)
    log.info("%s", describe(config, widths))
    corpus = ensure_tokens(config)
    plan = plan_run(config, widths)
    if not is_leader():
        _fit(config, plan, corpus, hardware)
        return "helped"
    with ExitStack() as stack:
        try:
            stack.enter_context(locked(plan.root, plan.lock_key, wait=wait))
        except Timeout:
            return _leave(plan)
        if not plan.result:
            _open(config, plan, hardware)
            _fit(config, plan, corpus, hardware)
    return _conclude(plan)


def _leave(plan: Plan) -> str:
    log.info("Another process is training %s.", plan.folder)
    return "running"


def _open(config: Config, plan: Plan, hardware: "Hardware") -> None:
    note_new_protocol(plan.root, config.size.name, plan.identity["protocol_settings"])
    write_json(plan.folder / runs.RUN, plan.identity, format=runs.FORMAT)
    remove_partials(plan.folder)
    settings = {"format": runs.FORMAT, **asdict(config)}
    write_text(plan.folder / runs.SETTINGS, OmegaConf.to_yaml(settings))
    log.info(
        "%s %s: %s steps of %s tokens on %s, %s%s.",
        "Resuming" if (plan.folder / runs.CHECKPOINT).exists() else "Training",
        plan.folder,
        f"{config.steps:,}",
        f"{config.tokens_per_step:,}",
        hardware.name,
        hardware.precision,
        ", compiled (the first step is slow)" if hardware.compile else "",
    )


def _fit(config: Config, plan: Plan, corpus: "Corpus", hardware: "Hardware") -> None:
    from geoalloc.training.fit import fit

    callbacks = [_geometry_callback(config, plan, corpus)] if config.train.geometry else []
    fit(config, plan.identity, plan.folder, corpus, hardware, callbacks)


def _geometry_callback(config: Config, plan: Plan, corpus: "Corpus") -> Any:
    from transformers import AutoTokenizer

    from geoalloc.training.geometry import GeometryCallback

    return GeometryCallback(
        AutoTokenizer.from_pretrained(corpus.tokenizer_folder),
        probe_documents(config),
        every_n_steps=config.train.geometry_every or math.ceil(config.steps / 4),
        folder=plan.folder,
        **hashed_settings(config.measure),
    )


def _conclude(plan: Plan) -> str:
    result = plan.result
    assert result is not None
    path = plan.folder / runs.RESULT
    if result["status"] == "diverged":
        log.warning("Diverged at step %d: the loss is not finite. See %s", result["steps"], path)
    else:
        log.info("Validation loss %.4f. See %s", result["val_loss"], path)
    return result["status"]


def preview(configs: list[Config]) -> None:
    """List each job as finished, diverged, running, resumable or new, and build nothing."""
    statuses, protocols = [], set()
    for config in configs:
        plan = find_plan(config)
        statuses.append(plan.status() if plan else "new")
        name = f"size={config.size.name} allocation={config.allocation.name} seed={config.seed}"
        print(f"{statuses[-1]:<10}{name}  {plan.folder if plan else '(not prepared yet)'}")
        try:
            with hub.recorded_only():
                settings = protocol_settings(config)
        except hub.NotRecorded:
            continue
        if fingerprint(settings) not in protocols:
            protocols.add(fingerprint(settings))
            note_new_protocol(config.root_path, config.size.name, settings)
    print(", ".join(f"{count} {status}" for status, count in Counter(statuses).items()))
