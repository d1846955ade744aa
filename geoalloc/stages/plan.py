"""Which run a config names, and where that run stands. Nothing here needs torch."""

import logging
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from filelock import Timeout

from geoalloc import runs
from geoalloc.config.fields import hashed_settings
from geoalloc.config.root import Config
from geoalloc.config.trainer import asked_precision
from geoalloc.stages.tokens import token_settings
from geoalloc.stages.widths import Widths, find_widths
from geoalloc.system import hub
from geoalloc.system.store import artefact_folder, fingerprint, lock_file, slug

log = logging.getLogger(__name__)

RECIPE = 1  # raise it when a correction changes what a run computes


@dataclass(frozen=True)
class Plan:
    root: Path
    folder: Path
    identity: runs.Identity

    @property
    def lock_key(self) -> str:
        return f"run-{self.identity['protocol']}-{self.folder.parent.name}-{self.folder.name}"

    @property
    def result(self) -> runs.Result | None:
        return runs.read_run(self.folder).result if runs.is_run(self.folder) else None

    def status(self) -> str:
        """finished, diverged, running, resumable or new."""
        if result := self.result:
            return result["status"]
        if not self.folder.exists():
            return "new"
        try:
            with lock_file(self.root, self.lock_key).acquire(timeout=0):
                return "resumable" if (self.folder / runs.CHECKPOINT).exists() else "new"
        except Timeout:
            return "running"


def protocol_settings(config: Config) -> dict[str, Any]:
    """All that a fair comparison holds fixed."""
    return {
        "recipe": RECIPE,
        **token_settings(config),
        **{f"size.{key}": value for key, value in hashed_settings(config.size).items()},
        **{f"train.{key}": value for key, value in hashed_settings(config.train).items()},
        "train.steps": config.steps,
        "trainer.precision": asked_precision(config.trainer),
    }


def plan_run(config: Config, widths: Widths) -> Plan:
    settings = protocol_settings(config)
    identity = runs.Identity(
        allocation=config.allocation.name,
        variant=runs.variant_of(widths.values),
        rule=widths.rule,
        size=config.size.name,
        seed=config.seed,
        replicate=config.replicate,
        widths=widths.values,
        parameters=config.size.parameters(widths.values),
        protocol=fingerprint(settings),
        protocol_settings=settings,
    )
    folder = (
        artefact_folder(config.root_path / "runs", config.size.name, identity["protocol"])
        / f"{slug(identity['allocation'])}-{identity['variant']}"
        / runs.seed_folder_name(config.seed, config.replicate)
    )
    return Plan(config.root_path, folder, identity)


def find_plan(config: Config) -> Plan | None:
    """None if naming the run takes a measurement or the network: then it has not begun."""
    try:
        with hub.recorded_only():
            widths = find_widths(config)
            return plan_run(config, widths) if widths else None
    except hub.NotRecorded:
        return None


def note_new_protocol(root: Path, size: str, settings: dict[str, Any]) -> None:
    """If these settings open a protocol beside others of their size, say how they differ."""
    protocol = fingerprint(settings)
    if any(root.glob(f"runs/*-{protocol}")):
        return
    for folder in sorted(root.glob(f"runs/{slug(size)}-{'?' * len(protocol)}")):
        example = next(filter(runs.is_run, sorted(folder.glob("*/seed*"))), None)
        if example:
            old = runs.read_run(example).identity["protocol_settings"]
            changes = ", ".join(
                f"{key}={settings.get(key, 'default')} (there {old.get(key, 'default')})"
                for key in sorted(old.keys() | settings.keys())
                if old.get(key) != settings.get(key)
            )
            log.info("New protocol %s, not paired with %s: %s.", protocol, folder.name, changes)
