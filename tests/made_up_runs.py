"""Finish a named run with a chosen loss, without training it."""

from geoalloc import runs
from geoalloc.store import write_json


def write_result(run, loss, **fields):
    job = run.job
    result = runs.Result(
        **vars(run.identity),
        **{"status": "finished", "steps": job.steps, "tokens": job.budget, "val_loss": float(loss)},
        **{"val_tokens": 1, "precision": "32-true", "microbatch": 1, "git_commit": None},
        **{"versions": {}, "seconds": 1.0, "hardware": "Some CPU, 2 threads"} | fields,
    )
    write_json(run.path / runs.RESULT, vars(result), format=runs.FORMAT)
