"""Measure a tiny instance of every causal-LM family in transformers, and check each Z and H.

    python -m tools.census.count [FAMILY ...] [--out census.csv]

Each family runs in a process of its own, under a memory cap. Linux only.

Z is checked by zeroing one FFN's weights and running the whole model. `diagnose` and `calibrate`
are each checked on one layer.
"""

import argparse
import copy
import csv
import logging
import multiprocessing
import resource
import sys
import warnings
from collections import Counter

import numpy as np
import torch
import transformers

from geoalloc import machine, measure_profile
from geoalloc.errors import UserError
from geoalloc.probes.anatomy import built_widths
from geoalloc.probes.narrowing import Narrowing, WidthCurves
from geoalloc.probes.sensitivity import RankRemoval
from geoalloc.probes.sites import ffn_sites
from geoalloc.reference.settings import Calibrate
from tools.census import oracle
from tools.census.building import FAMILIES, VARIANTS, VOCAB, build, weightless

MEMORY = 8 * 2**30  # of address space
CPU_SECONDS, WALL_SECONDS = 120, 600
IDS = np.random.default_rng(0).permutation(VOCAB - 10)[:20] + 10
COLUMNS = ("family", "outcome", "path", "widths", "diagnose", "calibrate", "note")
LAYER = 1  # the one on which `diagnose` and `calibrate` are checked
DOCUMENTS = [*map(tuple, np.random.default_rng(0).integers(10, VOCAB, (40, 40)).tolist())]
SETTINGS = Calibrate(widths=[0.01, 0.05, 0.1], spliced=[0.1], sequences=4, length=20)


def examine(family):
    """A row of COLUMNS. The outcome is measured, refused, wrong or unbuilt."""
    row = {"family": family}
    try:
        model = build(family)
        with torch.no_grad():
            model(input_ids=torch.as_tensor(IDS)[None], use_cache=False)
    except Exception as error:
        return row | {"outcome": "unbuilt", "note": brief(error)}
    try:
        found = measured_clouds(model)
    except UserError as error:
        return row | {"outcome": "refused", "note": str(error)}
    if fault := disagreement(found, oracle.clouds(model, IDS)):
        return row | {"outcome": "wrong", "note": fault}
    sites = ffn_sites(model)
    row |= {"outcome": "measured", "path": "fast" if sites[0].layout else "definition"}
    checks = {
        "widths": lambda: check_widths(weightless(family)[1], sites),
        "diagnose": lambda: check_diagnose(model, sites[LAYER]),
        "calibrate": lambda: check_calibrate(model, sites[LAYER]),
    }
    for name, check in checks.items():
        try:
            check()
            row[name] = "agrees"
        except UserError as error:
            row |= {name: "refused", "note": str(error)}
        except AssertionError as error:
            return row | {"outcome": "wrong", name: "wrong", "note": brief(error)}
    return row


def measured_clouds(model):
    """What the public function hands to a statistic: Z and H of each token but the first."""
    seen = []
    spy = {"spy": lambda z, h: seen.append((z, h)) or 0}
    measure_profile(
        model, None, [IDS], sequences=1, length=len(IDS), statistics=spy, progress=False
    )
    return seen


def disagreement(found, expected):
    if len(found) != len(expected):
        return f"{len(found)} layers, not {len(expected)}"
    for layer, ((z, h), (true_z, true_h)) in enumerate(zip(found, expected, strict=True), 1):
        if z.shape != true_z[1:].shape:
            return f"layer {layer} has shape {z.shape}, not {true_z[1:].shape}"
        # As a share of the FFN's own update, so that H taken for Z is an error of 1.
        error = max(abs(z - true_z[1:]).max(), abs(h - true_h[1:]).max())
        if not error < 1e-3 * abs(true_h - true_z).max():
            return f"layer {layer} is off by {error:.2g}"
    return None


def check_widths(shell, sites):
    """The widths that are read without weights must be those of the projections that ran."""
    claimed, ran = built_widths(shell), [site.weight.shape[1] for site in sites]
    if len(claimed) == sites[0].blocks:  # text may pass some by
        claimed = [claimed[site.number - 1] for site in sites]
    assert claimed == ran, f"widths {claimed}, not {ran}"


@torch.no_grad()
def loss(model, ids):
    ids = torch.as_tensor(ids)
    logits = model(input_ids=ids[None, :-1], use_cache=False).logits[0]
    return float(torch.nn.functional.cross_entropy(logits.double(), ids[1:]))


def name_in(model, wanted):
    return next(name for name, module in model.named_modules() if module is wanted)


@torch.no_grad()
def check_diagnose(model, site):
    """The rises of `diagnose` must be those of a copy whose weights really lost rank."""
    sequences = np.array(DOCUMENTS)[:2, :20]
    found = RankRemoval(model, sequences).rises([LAYER], 0.5)
    changed = copy.deepcopy(model)
    weight = changed.get_submodule(name_in(model, site.projection)).weight
    u, s, vh = torch.linalg.svd(weight.double(), full_matrices=False)
    s[len(s) // 2 :] = 0
    weight.copy_(u * s @ vh)
    expected = [loss(changed, ids) - loss(model, ids) for ids in sequences]
    np.testing.assert_allclose(found, expected, rtol=1e-3, atol=1e-5)


@torch.no_grad()
def check_calibrate(model, site):
    """The error and rise of `calibrate` must be those of a copy with the narrowed FFN."""
    curves = WidthCurves(model, None, DOCUMENTS, SETTINGS)
    row = curves.measure(LAYER)
    widest = round(0.1 * max(curves.widths))
    narrowing = Narrowing(model, None, DOCUMENTS, SETTINGS, widest=widest, for_check=False)
    narrowed = narrowing.refit(LAYER, row.kept[-1]).narrowed(row.kept[-1])

    def splice(module, args, whole):
        rows = narrowed(args[0]).flatten(0, -2)
        rows[0] = whole.flatten(0, -2)[0]
        return rows.view_as(whole)

    changed, block, ids = copy.deepcopy(model), name_in(model, site.block), narrowing.scored[1]
    changed.get_submodule(name_in(model, site.projection)).register_forward_hook(splice)
    before, after = (oracle.block_output(each, block, ids[:-1]) for each in (model, changed))
    error = np.square(after - before).sum(axis=1)[1:].mean()
    np.testing.assert_allclose(row.errors[-1][1], error, rtol=1e-3)
    rise = loss(changed, ids) - loss(model, ids)
    np.testing.assert_allclose(row.rises[0][1], rise, rtol=1e-3, atol=1e-5)


def brief(error):
    return f"{type(error).__name__}: {' '.join(str(error).split())}"[:200]


def isolated(family):
    """Forked, so that torch and transformers are imported only once."""

    def work(sender):
        resource.setrlimit(resource.RLIMIT_AS, (MEMORY, MEMORY))
        resource.setrlimit(resource.RLIMIT_CPU, (CPU_SECONDS, CPU_SECONDS))
        sender.send(examine(family))

    context = multiprocessing.get_context("fork")
    receiver, sender = context.Pipe(duplex=False)
    process = context.Process(target=work, args=(sender,))
    process.start()
    process.join(WALL_SECONDS)
    process.kill()
    process.join(60)
    if process.exitcode:
        return {"family": family, "outcome": "crashed", "note": f"exit code {process.exitcode}"}
    return receiver.recv()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("families", nargs="*", default=[*FAMILIES, *VARIANTS])
    parser.add_argument("--out", type=argparse.FileType("w", bufsize=1), default=sys.stdout)
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")
    logging.disable(logging.ERROR)
    torch.set_num_threads(1)
    machine.cores = lambda: 1  # so the geometry starts no workers
    examine("granite")  # imports what all families share
    sheet, outcomes = csv.DictWriter(arguments.out, COLUMNS, lineterminator="\n"), Counter()
    sheet.writeheader()
    failed = False
    for family in arguments.families:
        row = isolated(family)
        sheet.writerow(row)
        outcomes[row["outcome"]] += family in FAMILIES
        failed |= row["outcome"] in ("wrong", "crashed")
    print(f"transformers {transformers.__version__}: {dict(outcomes)}", file=sys.stderr)
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
