"""Run folders with chosen losses. Training would give no control over them."""

import csv

import numpy as np

from geoalloc import runs
from geoalloc.allocation.widths import Budget, basis, coordinates
from geoalloc.evaluation import stored as evaluations
from geoalloc.runs import find_runs
from geoalloc.searching import stored as searches
from geoalloc.store import fingerprint, write_json, write_own

ACCURACY = ("acc", "acc", "", True)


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


def shaped(tilt, bow):
    """Six widths with a mean of 128."""
    return Budget(6, 128, 4).round(128 * (1 + np.array([tilt, bow]) @ basis(6))).tolist()


def write_shape(root, name, widths, seeds, slopes=(-0.04, -0.07, 0.05), shift=0, **fields):
    """Runs that lie on a known surface, but for a seed effect and noise of sd 0.002."""
    rule = {"widths": widths} | fields.pop("rule", {})
    for seed in seeds:
        noise = np.random.default_rng([seed, *widths]).normal(0, 0.002)
        loss = float(3 + shift + 0.03 * seed + np.dot(slopes, coordinates(widths)) + noise)
        folder = write_run(root, name, seed, loss, widths=widths, rule=rule, **fields)
    return folder


def write_search(root, name="tiny-0123456789", **verdict):
    """A search of radius 0.25 with its runs. Without a verdict, it has only chosen."""

    def shape(tilt, bow):
        widths = shaped(tilt, bow)
        real = coordinates(widths)
        return searches.Shape(
            widths=widths, tilt=real.tilt, bow=real.bow, asked_tilt=tilt, asked_bow=bow
        )

    rim = [
        shape(0.25 * np.cos(a).item(), 0.25 * np.sin(a).item()) for a in np.arange(6) * np.pi / 3
    ]
    for each in rim:
        write_shape(root, "shape", each.widths, range(3))
    chosen = shape(0.1, 0.2)
    write_shape(root, "shape", chosen.widths, range(3, 6))
    protocol = runs.read_run(write_shape(root, "uniform", [128] * 6, range(6))).identity.protocol
    choice = searches.Choice(
        **vars(chosen),
        **{"size": "tiny", "protocol": protocol, "settings": {}, "radius": 0.25},
        **{"exploration_seeds": [0, 1, 2], "confirmation_seeds": [3, 4, 5]},
        explored=[searches.Explored(**vars(each), delta=0.0) for each in rim],
        **{"basis": "fit", "fit_fault": None, "fit_delta": -0.02, "on_rim": False},
        predictions=[],
    )
    folder = root / "searches" / name
    write_own(folder / searches.CHOICE, vars(choice))
    if verdict:
        write_own(folder / searches.SEARCH, vars(searches.Search(**vars(choice), **verdict)))


def write_scores(root, name, value_of, measure=ACCURACY, kind="task", runs=None):
    """An evaluation of one measure, of `runs` or else of all that have finished."""
    measure, folder = evaluations.Measure(*measure), root / "evaluations" / name
    evaluation = evaluations.Evaluation(name, kind, f"the task {name}", {"task": name}, [measure])
    write_json(folder / evaluations.EVALUATION, vars(evaluation), format=1)
    for run in runs or [run for run in find_runs(root) if run.outcome == "finished"]:
        own = (evaluation.fingerprint, run.identity.place, run.result.weights_sha256)
        score = evaluations.Score(*own, {measure.key: value_of(run)}, {}, "cpu", "32", {}, None)
        write_json(evaluations.score_path(folder, run.identity), vars(score), format=1)


def read_sheet(path):
    with path.open(newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))
