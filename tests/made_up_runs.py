"""Finish a named run with a chosen loss, without training it."""

import dataclasses

from geoalloc import runs
from geoalloc.store import write_json


def write_result(run, loss, **fields):
    steps, settings = run.identity.steps_asked, run.identity.protocol_settings
    tokens = steps * settings["train.batch_size"] * settings["size.context"]
    result = runs.Result(
        **{key.name: getattr(run.identity, key.name) for key in dataclasses.fields(runs.Identity)},
        **{"status": "finished", "steps": steps, "tokens": tokens, "val_loss": float(loss)},
        **{"val_tokens": 1, "precision": "32-true", "microbatch": 1, "git_commit": None},
        **{"versions": {}, "seconds": 1.0, "hardware": "Some CPU, 2 threads"} | fields,
    )
    write_json(run.folder / runs.RESULT, vars(result), format=runs.FORMAT)
