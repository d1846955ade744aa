"""Measure a tiny instance of every causal-LM family in transformers, and check each Z and H.

    python -m tools.census.count [FAMILY ...] [--out census.csv]

Each family runs in a process of its own, under a memory cap. Linux only.
"""

import argparse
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
from geoalloc.probes.sites import ffn_sites
from tools.census import oracle, perturbing
from tools.census.building import FAMILIES, VARIANTS, VOCAB, build, weightless

MEMORY = 8 * 2**30  # of address space
CPU_SECONDS = 120
IDS = np.random.default_rng(0).permutation(VOCAB - 10)[:20] + 10
COLUMNS = ("family", "outcome", "path", "widths", "diagnose", "calibrate", "note")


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
        "diagnose": lambda: perturbing.check_diagnose(model, sites[perturbing.LAYER]),
        "calibrate": lambda: perturbing.check_calibrate(model, sites[perturbing.LAYER]),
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
    process.join()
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
