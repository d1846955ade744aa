"""Start and finish a W&B run, offline whenever the service cannot be had."""

import logging
import os
import re
import shlex
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from geoalloc.logs import warn_once

log = logging.getLogger(__name__)

_PATIENCE_SECONDS = 30


@contextmanager
def wandb_run(root: Path, new_id: Callable[[], str] | None = None, **options: Any) -> Iterator[Any]:
    """A W&B run that keeps its files under `root`.

    `options` are those of `wandb.init`. `new_id` replaces an `id` whose run was deleted.
    """
    for variable, folder in (("WANDB_CACHE_DIR", "cache"), ("WANDB_DATA_DIR", "staging")):
        os.environ.setdefault(variable, str(root.resolve() / "wandb" / folder))
    run, exit_code = _start(root, options, new_id), 1
    try:
        yield run
        exit_code = 0
    finally:
        with survived():
            run.finish(exit_code=exit_code)


@contextmanager
def survived() -> Iterator[None]:
    """Turn a failure of W&B into a warning. Its own process may die while training goes on."""
    try:
        yield
    except Exception as error:  # its failures share no class
        warn_once(f"Warning: W&B failed ({type(error).__name__}). Only its own log is incomplete.")


def _start(root: Path, options: dict[str, Any], new_id: Callable[[], str] | None) -> Any:
    import wandb

    settings = wandb.Settings(
        silent=True,
        console="off",
        init_timeout=_PATIENCE_SECONDS,
        finish_timeout=4 * _PATIENCE_SECONDS,
        symlink=False,  # `wandb sync` would take an online run behind latest-run for an offline one
    )
    # Offline too: `wandb sync` adds a resumed part to its run only if the part is marked so.
    given = {**options, "dir": str(root), "settings": settings, "resume": "allow"}
    mode = os.environ.get("WANDB_MODE", "online")
    reason = f"WANDB_MODE={mode}"
    if mode == "disabled":
        return wandb.init(**given, mode="disabled")
    if mode == "online":
        try:
            if wandb.login(prompt=False, verify=False):
                run = wandb.init(**given)
                _mention_unsynced(root, run.id)
                return run
            reason = "no API key"
        except Exception as error:  # none may stop training
            with survived():
                wandb.teardown()  # the failed attempt still holds the run's id
            if new_id and "previously created and deleted" in str(error):
                log.info("The W&B run %s was deleted, so a new one begins here.", options["id"])
                return _start(root, options | {"id": new_id()}, None)
            reason = _cause(error, options)
    log.info("W&B logs offline (%s). To upload later, run `%s`.", reason, _sync_command(root))
    return wandb.init(**given, mode="offline")


def _sync_command(root: Path) -> str:
    return shlex.join(["wandb", "sync", str(root.resolve() / "wandb")])


def _mention_unsynced(root: Path, run_id: str) -> None:
    parts = root.glob(f"wandb/offline-run-*-{run_id}/*.wandb")
    if any(not part.with_suffix(".wandb.synced").exists() for part in parts):
        log.info("Earlier steps were logged offline. `%s` adds them.", _sync_command(root))


def _cause(error: Exception, options: dict[str, Any]) -> str:
    """Why W&B refused, and the fix. It raises one class for nearly all, so we read its words."""
    said = str(error).partition("Consider increasing")[0]
    if quoted := re.search(r'"message":"([^"]*)', said):
        said = f"{said.partition('{')[0]}{quoted[1]}"
    said = " ".join(said.split())[:200].rstrip(".")
    if re.search(r"(?i)\b401\b|not logged in|api.?key", said) or "Auth" in type(error).__name__:
        return (
            f"it rejects the API key: {said}. Correct WANDB_API_KEY, or run wandb login --relogin"
        )
    if re.search(r"(?i)\b40[34]\b|permission|entity|not found", said):
        place = f"{options.get('entity') or 'your default entity'}/{options.get('project')}"
        return (
            f"it refuses runs in {place}: {said}. Correct logger.entity or logger.project, and "
            "give wandb sync the same with --entity or --project"
        )
    if re.search(r"(?i)timed out|timeout|connect", said) and "HTTP " not in said:
        return f"cannot connect: {said}"
    return f"it answers: {said or type(error).__name__}"
