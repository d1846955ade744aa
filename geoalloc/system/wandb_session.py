"""Start and finish a W&B run, offline whenever the service cannot be had."""

import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from geoalloc.system.logs import warn_once

log = logging.getLogger(__name__)

_PATIENCE_SECONDS = 30


def keep_wandb_under(root: Path) -> None:
    for variable, folder in (("WANDB_CACHE_DIR", "cache"), ("WANDB_DATA_DIR", "staging")):
        os.environ.setdefault(variable, str(root.resolve() / "wandb" / folder))


@contextmanager
def wandb_run(root: Path, **options: Any) -> Iterator[Any]:
    """`options` are those of `wandb.init`."""
    keep_wandb_under(root)
    run, exit_code = _start(root, options), 1
    try:
        yield run
        exit_code = 0
    finally:
        with survived():
            run.finish(exit_code=exit_code)


@contextmanager
def survived() -> Iterator[None]:
    """W&B works through a process of its own, whose death is no reason to lose a run."""
    try:
        yield
    except Exception as error:  # its failures share no class
        warn_once(f"Warning: W&B failed ({type(error).__name__}). Only its own log is incomplete.")


def _start(root: Path, options: dict[str, Any]) -> Any:
    import wandb

    settings = wandb.Settings(
        silent=True,
        console="off",
        init_timeout=_PATIENCE_SECONDS,
        finish_timeout=4 * _PATIENCE_SECONDS,
    )
    options = {**options, "dir": str(root), "settings": settings}
    mode = os.environ.get("WANDB_MODE", "online")
    reason = f"WANDB_MODE={mode}"
    if mode == "online":
        try:
            if wandb.login(prompt=False, verify=False):
                return wandb.init(**options, resume="allow")
            reason = "no API key"
        except Exception as error:  # none may stop training
            with survived():
                wandb.teardown()  # the failed attempt still holds the run's id
            reason = f"cannot connect: {type(error).__name__}"
    if mode == "disabled":
        return wandb.init(**options, mode="disabled")
    log.info("W&B logs offline (%s). `wandb sync` uploads %s/wandb.", reason, root)
    return wandb.init(**options, mode="offline")
