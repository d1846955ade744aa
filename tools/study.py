"""Trains the rules of docs/study.md on every rung of a ladder, whatever its verdict was.

It takes the arguments of a `geoalloc search` that has ended. launch/ladder_study.sh runs both.
"""

import subprocess
import sys

from geoalloc.cli.command import parse
from geoalloc.logs import log_to_terminal
from geoalloc.search import tuned_rungs
from geoalloc.searching.model import Model
from geoalloc.searching.stored import PLAN, Plan
from geoalloc.searching.target import completed
from geoalloc.searching.trainer import Trainer
from geoalloc.store import read_own
from tools.commands import command

# By rung. The ladder confirms on these too, so that they share its uniform runs.
SEEDS = [range(404, 416), [*range(416, 422), *range(428, 434)], range(422, 428)]
RULES = [
    "allocation=uniform,topo_hyper,function",
    "allocation.function=tools.study.no_first_ffn",
    "allocation.floor=0",
]


def no_first_ffn(layers):
    return [0, 120, 150] + [166] * (layers - 3)


def main():
    log_to_terminal()
    search = parse("search", sys.argv[1:])
    target = Model(Trainer(search), completed(search, search.jobs[0]))
    plan = read_own(target.folder / PLAN, Plan)
    for rung, seeds in zip(tuned_rungs(target, plan), SEEDS, strict=True):
        shared = [each for each in rung.job() if not each.startswith(("allocation=", "seed="))]
        sweep = [f"seed={','.join(map(str, seeds))}", *shared, *RULES]
        subprocess.run(command("train", "-m", *sweep), check=True)


if __name__ == "__main__":
    main()
