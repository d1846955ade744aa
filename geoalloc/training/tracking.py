"""One W&B run for each job, offline whenever the service cannot be had."""

import logging
import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import Any

from lightning.pytorch.loggers import WandbLogger

from geoalloc.config.root import Config
from geoalloc.runs import Identity, seed_folder_name
from geoalloc.store import read_json, write_json

log = logging.getLogger(__name__)

_PATIENCE_SECONDS = 30


def keep_wandb_under(root: Path) -> None:
    for variable, folder in (("WANDB_CACHE_DIR", "cache"), ("WANDB_DATA_DIR", "staging")):
        os.environ.setdefault(variable, str(root.resolve() / "wandb" / folder))


@contextmanager
def wandb_logger(config: Config, identity: Identity, folder: Path) -> Iterator[WandbLogger]:
    keep_wandb_under(config.root_path)
    run = _start(config, identity, _run_id(folder))
    run.define_metric("*", step_metric="trainer/global_step")
    exit_code = 1
    try:
        yield WandbLogger(experiment=run)
        exit_code = 0
    finally:
        run.finish(exit_code=exit_code)


def _run_id(folder: Path) -> str:
    """Kept with the run, so that a resumed job goes on with the same W&B run."""
    path = folder / "wandb.json"
    if not path.exists():
        write_json(path, {"id": uuid.uuid4().hex[:12]}, format=1)
    return str(read_json(path, format=1)["id"])


def _start(config: Config, identity: Identity, run_id: str) -> Any:
    import wandb

    group = f"{identity['size']}-{identity['protocol']}"
    rule, seed = identity["allocation"], seed_folder_name(config.seed, config.replicate)
    options = {
        "id": run_id,
        "project": config.logger.project,
        "entity": config.logger.entity,
        "dir": str(config.root_path),
        "name": f"{identity['size']}-{rule}-{seed}",
        "group": group,
        "job_type": rule[:64],
        "tags": [tag[:64] for tag in (identity["size"], identity["protocol"], rule, seed)],
        "config": {**identity, "settings": asdict(config)},
        "settings": wandb.Settings(
            silent=True,
            console="off",
            init_timeout=_PATIENCE_SECONDS,
            finish_timeout=4 * _PATIENCE_SECONDS,
        ),
    }
    mode = os.environ.get("WANDB_MODE", "online")
    reason = f"WANDB_MODE={mode}"
    if mode == "online":
        try:
            if wandb.login(prompt=False, verify=False):
                return wandb.init(**options, resume="allow")
            reason = "no API key"
        except Exception as error:  # its failures share no class, and none may stop training
            wandb.teardown()  # the failed attempt still holds the run's id
            reason = f"cannot connect: {type(error).__name__}"
    if mode == "disabled":
        return wandb.init(**options, mode="disabled")
    log.info("W&B logs offline (%s). `wandb sync` uploads %s/wandb.", reason, config.root)
    return wandb.init(**options, mode="offline")
