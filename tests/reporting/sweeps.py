"""Run folders with chosen losses. Training would give no control over them."""

import csv

from geoalloc import runs
from geoalloc.system.store import fingerprint, write_json


def write_run(root, allocation, seed, loss, *, rule=None, settings=None, checks=None, **fields):
    """`loss` is a number, "diverged" or "unfinished". `checks` maps steps to their losses."""
    rule, settings = rule or {}, {"train.lr": 0.001, "train.steps": 10} | (settings or {})
    size = fields.get("size", "tiny")
    identity = {
        "allocation": allocation,
        "variant": fingerprint({"allocation": allocation, **rule}),
        "rule": rule,
        "size": size,
        "seed": seed,
        "replicate": 0,
        "widths": [16, 32],
        "parameters": 1000,
        "protocol": fingerprint({"size": size, **settings}),
        "protocol_settings": settings,
    } | fields
    parent = root / "runs" / f"{size}-{identity['protocol']}" / f"rule-{identity['variant']}"
    folder = parent / runs.seed_folder_name(seed, identity["replicate"])
    write_json(folder / runs.RUN, identity, format=runs.FORMAT)
    if checks := checks or ({5: loss + 1, 10: loss} if isinstance(loss, float) else None):
        rows = ["step,tokens,train_loss,val_loss,final_val_loss,lr"]
        for step in range(1, 11):
            rows += [
                f"{step},{10 * step},9.0,{checks.get(step, '')},{loss if step == 10 else ''},1"
            ]
        (folder / runs.METRICS).write_text("\n".join(rows) + "\n")
    if loss != "unfinished":
        result = {
            "status": "diverged" if loss == "diverged" else "finished",
            "val_loss": None if loss == "diverged" else loss,
            "steps": 10 if checks else 0,
            **{"tokens": 100, "val_tokens": 50, "microbatch": 1, "seconds": 1.0},
            **{"precision": "32-true", "hardware": "cpu", "git_commit": "abc", "versions": {}},
        }
        write_json(folder / runs.RESULT, result | identity, format=runs.FORMAT)
    return folder


def write_seeds(root, allocation, losses, **fields):
    """One run for each seed from 0. None leaves a seed out."""
    for seed, loss in enumerate(losses):
        if loss is not None:
            write_run(root, allocation, seed, loss, **fields)


def read_sheet(path):
    with path.open(newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))
