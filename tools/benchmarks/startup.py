"""Wall time of the commands that must answer at once: python -m tools.benchmarks.startup"""

import statistics
import tempfile
import timeit
from functools import partial

from tools.commands import geoalloc

if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as root:
        run = ["size=tiny", "data=sample", "allocation=topo_hyper", "train.steps=2", f"root={root}"]
        run += ["measure.sequences=1", "measure.points=32"]
        geoalloc("train", *run)
        cases = {
            "`--help`": partial(geoalloc, "train", "--help"),
            "a config error": partial(geoalloc, "train", *run, "train.lr=-1", status=1),
            "skipping a finished run": partial(geoalloc, "train", *run),
        }
        print("| Command | Median of 7 |\n| --- | --- |")
        for name, case in cases.items():
            seconds = timeit.repeat(case, number=1, repeat=7)
            print(f"| {name} | {statistics.median(seconds):.2f} s |")
