"""What a user of the release does. Its code did this once, and the tests have today's do it again.

Everything here goes through the commands or `geoalloc.__all__`, with paths relative to `folder`.
"""

import csv
import inspect
import json
import os
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
from omegaconf import OmegaConf

STORED = Path(__file__).parent / "stored"
EXPECTED = Path(__file__).parent / "expected.json"
SECOND_STORED = Path(__file__).parent / "stored_70fd7f4"
SECOND_EXPECTED = Path(__file__).parent / "expected_70fd7f4.json"

MEASURE = {"sequences": 2, "length": 48, "points": 24}
INPUTS = (
    *("data=files", "data.path=corpus.jsonl", "data.probe_share=0.15", "logger=csv"),
    "reference.source=reference",
    *(f"measure.{key}={value}" for key, value in MEASURE.items()),
    "+measure.statistics.stretch._target_=own_statistic.stretch",
    "+measure.statistics.stretch.power=2",
    *("diagnose.sequences=4", "diagnose.length=32", "diagnose.sets=4"),
    *("calibrate.sequences=4", "calibrate.length=32", "calibrate.check_sequences=4"),
)
TOY = (
    *INPUTS,
    *("size=tiny", "size.hidden=16", "size.width=32", "size.multiple=2"),
    *("size.context=32", "size.vocab=320"),
    *("train.batch_size=8", "train.microbatch=4", "train.val_tokens=1024"),
)
RUN = (*TOY, "train.steps=60")
FINISHED = ("-m", *RUN, "allocation=uniform,topo_hyper", "seed=0,1")
STOPPED = (*RUN, "allocation=topo_hyper", "seed=2", "train.geometry=true")
SECOND_DIAGNOSIS = (*TOY, "diagnose.seed=1")
ALLOCATE = (*INPUTS, "allocation=topo_hyper", "size=440m", "out=widths.json")

# The second release's commands, on the first one's corpus.
SMALL = (
    *("data=files", "data.path=corpus.jsonl", "logger=csv"),
    *("size=tiny", "size.layers=3", "size.hidden=8", "size.width=16", "size.multiple=1"),
    *("size.context=32", "size.vocab=280"),
    *("train.batch_size=8", "train.microbatch=4", "train.val_tokens=1024"),
)
MUON = (*SMALL, "size.name=muon", "recipe=muon", "train.steps=60")
MUON_SWEEP = ("-m", *MUON, "seed=0,1", "allocation=cosine,uniform")
SEARCH = (
    *(*SMALL, "size.name=search", "train.steps=10", "train.lr=3e-2", "search.rules=[cosine]"),
    *("search.shapes=4", "search.explore_seeds=2", "search.confirm_seeds=2"),
)
EVALUATE = ("name=other", "size=muon", "data=files", "data.path=other.jsonl")

# What the options that cannot stand alone need besides.
_COMPLETIONS = {
    "custom": ("size=tiny,440m", "allocation.statistic=stretch"),
    "manual": ("size=tiny", "allocation.widths=[256,192,176,144]"),
}
_CURVE = ("step", "tokens", "train_loss", "val_loss", "final_val_loss", "lr", "grad_norm")


def start(folder, verb, *arguments, env=None, **options):
    """Start a verb in `folder`, on one CPU thread and offline, wherever the tests run."""
    fixed = {"CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1", "HF_HUB_OFFLINE": "1"}
    command = [sys.executable, "-m", f"geoalloc.{verb}", *arguments]
    return subprocess.Popen(command, cwd=folder, env=os.environ | fixed | (env or {}), **options)


def run(folder, verb, *arguments, without_torch=False):
    """Run a verb to its end, and return its standard output."""
    env = {"PYTHONPROFILEIMPORTTIME": "1"} if without_torch else {}
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with start(folder, verb, *arguments, env=env, **pipes) as job:
        out, errors = job.communicate()
    assert job.returncode == 0, out + re.sub(r"import time:.*\n", "", errors)
    assert not re.search(r"import time:.*\| +torch$", errors, re.MULTILINE), "torch was imported"
    return out


def only(folder, pattern):
    (path,) = folder.glob(pattern)
    return path


def read_json(path):
    return json.loads(path.read_bytes())


def read_table(path):
    """The rows of a CSV file, with numbers as numbers."""

    def value(cell):
        is_number = re.fullmatch(r"-?\d+(\.\d+(e[+-]\d+)?|e[+-]\d+)?", cell)
        return json.loads(cell) if is_number and not re.fullmatch(r"\w{10}", cell) else cell

    with path.open(newline="", encoding="utf-8") as file:
        return [{key: value(cell) for key, cell in row.items()} for row in csv.DictReader(file)]


def outcome(run_folder):
    """A finished run's identity, final loss and curve: all that the clock has no part in."""
    result, rows = read_json(run_folder / "result.json"), read_table(run_folder / "metrics.csv")
    keys = (*read_json(run_folder / "run.json"), "status", "steps", "tokens", "val_tokens")
    return {
        "result": {key: result[key] for key in (*keys, "val_loss")},
        "curve": {column: [row[column] for row in rows] for column in _CURVE},
    }


def verbs(folder):
    return re.findall(r"^  (\w+)  ", run(folder, "__main__", "--help"), re.MULTILINE)


def defaults(folder, verb):
    return OmegaConf.to_container(OmegaConf.create(run(folder, verb, "--cfg", "job")))


def group_options(folder):
    listing = run(folder, "train", "--help").partition("GROUP=OPTION:")[2].strip()
    groups = re.findall(r"^(\w+): (.*(?:\n  .*)*)", listing.partition("\n\n")[0], re.MULTILINE)
    return {group: options.replace(",", " ").split() for group, options in groups}


def widths(folder, options):
    """The widths of each `allocation=` option, by `OPTION-SIZE`."""
    plain = ",".join(option for option in options if option not in _COMPLETIONS)
    sweeps = {plain: ("size=tiny,440m",), **_COMPLETIONS}
    out = "out='widths/${hydra:runtime.choices.allocation}-${size.name}.json'"
    for chosen, rest in sweeps.items():
        run(folder, "allocate", "-m", *INPUTS, f"allocation={chosen}", *rest, out)
    return {path.stem: read_json(path)["widths"] for path in sorted(folder.glob("widths/*"))}


def planned(folder, *arguments):
    """The status of each run folder that `dry_run=true` lists."""
    listing = run(folder, "train", *arguments, "dry_run=true")
    found = re.findall(r"^(\w+) .*outputs/runs/(\S+)", listing, re.MULTILINE)
    return {path: status for status, path in found}


def folder_names(folder, sizes):
    """Each size's run folder, on the corpus and on the default data, whose commit is recorded."""
    sweep = ("-m", f"size={','.join(sizes)}")
    return {
        "files": list(planned(folder, *sweep, *INPUTS, "allocation=topo_hyper")),
        "openwebtext": list(planned(folder, *sweep, "allocation=cosine", "seed=3")),
    }


def first_steps(folder, family):
    """Two steps' losses and gradient norms, which follow from the initial weights and batches."""
    # Wide initial weights, so that the loss lies far from that of a uniform guess.
    short = ("train.steps=2", "train.init_std=0.3", f"size.name={family}")
    run(folder, "train", *TOY, *short, f"size.family={family}", "allocation=cosine")
    return outcome(only(folder, f"outputs/runs/{family}-*/*/seed0"))


def deltas(folder, metric=None):
    run(folder, "report", *([f"metric={metric}"] if metric else []), without_torch=True)
    return read_table(folder / f"outputs/report{f'-{metric}' if metric else ''}/deltas.csv")


def outcomes(folder, size):
    """The outcome of each finished run of a size, by its folder."""
    runs = folder / "outputs/runs"
    finished = sorted(path.parent for path in runs.glob(f"{size}-*/*/*/result.json"))
    return {path.relative_to(runs).as_posix(): outcome(path) for path in finished}


def status(folder, size):
    """Each rule's states by seed, and the commands that `status` offers for resuming."""
    said = run(folder, "status", f"size={size}", without_torch=True)
    rows = re.findall(r"^  (uniform|cosine)  (.*)", said, re.MULTILINE)
    return {
        "states": {rule: re.findall("[a-z]+", cells) for rule, cells in rows},
        "commands": sorted(re.findall(r"To resume: (.*)", said)),
    }


def scores(folder):
    """The scores of `EVALUATE`, by rule and seed."""
    from geoalloc import load_results

    scored = load_results(folder / "outputs").dropna(subset="other.bits_per_byte")
    return {
        f"{row['allocation']} {row['seed']}": [row["other"], row["other.bits_per_byte"]]
        for row in scored.to_dict("records")
    }


def signatures():
    """For each public name, `[name, kind, default]` of each parameter."""
    import geoalloc

    def described(each):
        default = "required" if each.default is each.empty else repr(each.default)
        return [each.name, each.kind.name, default]

    return {
        name: list(map(described, inspect.signature(getattr(geoalloc, name)).parameters.values()))
        for name in geoalloc.__all__
    }


def function_values():
    from geoalloc import layer_work, optimal_widths, schedule, twonn

    z = np.sin(np.arange(1, 161).reshape(40, 4) ** 2)
    h = z + 0.3 * np.cos(3 * z[:, ::-1])
    return {
        "twonn": twonn(z),
        "layer_work": {
            f"{statistic}_{space}": layer_work(z, h, statistic, space)
            for statistic in ("topo", "gromov", "shift")
            for space in ("raw", "sphere", "hyper")
        },
        "optimal_widths": optimal_widths([4, 2, 1, 0], [0.5, 0.4, 0.3, 0.2], 100, 5).tolist(),
        "schedule": schedule([5, 3, 2, 2, 1, 4], [8, 9, 12, 14, 11, 7], 12, 2176, 64),
    }


def measured_profile(folder):
    from transformers import AutoModelForCausalLM, AutoTokenizer

    from geoalloc import measure_profile

    model = AutoModelForCausalLM.from_pretrained(folder / "reference")
    model.config.name_or_path = "reference"
    tokenizer = AutoTokenizer.from_pretrained(folder / "reference")
    texts = [
        json.loads(line)["text"] for line in (folder / "corpus.jsonl").read_text().splitlines()
    ]
    own = {"spread": lambda z, h: float(np.std(h - z))}
    return measure_profile(model, tokenizer, texts[:20], **MEASURE, statistics=own, progress=False)


def logits(model):
    """A few logits at the end of a fixed sequence."""
    import torch

    with torch.no_grad():
        return model(torch.arange(5, 320, 15)[None]).logits[0, -1, ::10].tolist()
