"""One job of a sweep. Its failure is recorded and does not end the others."""

from collections.abc import Callable
from fractions import Fraction
from functools import partial
from pathlib import Path
from typing import Any

from hydra.core.hydra_config import HydraConfig
from omegaconf import DictConfig

from geoalloc.cli import sweep
from geoalloc.cli.lanes import LANES
from geoalloc.cli.settings import checked, describe, typed_overrides
from geoalloc.cli.verb import Verb
from geoalloc.logs import log, log_to_file, log_to_terminal
from geoalloc.plans import record_outcome

Outcome = Callable[..., None]  # records the job's status, and the cause of a failure


def log_file(verb: Verb) -> Path:
    return Path(HydraConfig.get().runtime.output_dir, f"{verb.name}.log")


def run_in_sweep(verb: Verb, composed: DictConfig) -> None:
    log_to_terminal()  # on a cluster's node, this is the first code of ours to run
    settings, file = HydraConfig.get(), log_file(verb)
    outcome = partial(record_outcome, file.parent, settings.job.num)
    title = f"\nJob {settings.job.num + 1}: {' '.join(typed_overrides(settings))}"
    with log_to_file(file):
        try:
            config = checked(composed, verb.schema)
        except Exception as error:
            log.info("%s", title)
            return _fail(verb, outcome, error)
        job = partial(_run, verb, config, title, outcome)
        if (side_by_side := verb.runs_per_card(config)) == 1:
            LANES.finish()
            return job()
        verb.inputs.pin(config)
        config.trainer.setdefault("enable_progress_bar", False)  # they would share one line
        return LANES.start(job, Fraction(1, side_by_side), partial(_fail, verb, outcome))


def _run(verb: Verb, config: Any, title: str, outcome: Outcome) -> None:
    job = verb.sweep_job or verb.job
    assert job
    log.info("%s", title)
    try:
        outcome(job(config, verb.inputs) or "done")
    except Exception as error:
        _fail(verb, outcome, error)
    except BaseException:
        outcome(sweep.STOPPED)
        raise


def _fail(verb: Verb, outcome: Outcome, error: Exception) -> None:
    detail = describe(error, verb.schema)
    log.error("Error: %s", detail)
    outcome(sweep.FAILED, detail)
