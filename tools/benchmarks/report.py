"""Time `geoalloc report` on 10,000 made-up runs: python -m tools.benchmarks.report

The runs take 7 GB of temporary disk. Each design is timed from them, and again from its runs.csv.
"""

import shutil
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

from geoalloc import runs
from tests.allocation.profiles import noisy_profile, stored
from tests.reporting.sweeps import shaped, write_shape
from tools.commands import geoalloc

DESIGNS = ["1x100x100", "100x20x5"]  # protocols, rules, seeds
STEPS = 3815  # those of a paper size, so each metrics.csv has its real length
HEADER = "step,tokens,train_loss,val_loss,final_val_loss,lr,grad_norm,a,b,c,d\n"


def row(step, check="", final=""):
    return (
        f"{step},{step * 262144},3.1234567890123456,{check},{final}{',0.12345678901234567' * 6}\n"
    )


def write_design(root, protocols, rules, seeds):
    rng = np.random.default_rng(0)
    rows = [row(step) for step in range(1, STEPS + 1)]
    shapes = [shaped(0, 0), *(shaped(*rng.uniform(-0.3, 0.3, 2)) for _ in range(rules - 1))]
    stored(root / "profiles/model/profile.json", noisy_profile(0))
    for protocol, rule, seed in np.ndindex(protocols, rules, seeds):
        name = f"rule{rule}" if rule else "uniform"
        fields = {"settings": {"train.lr": (protocol + 1) / 1e4}, "steps": STEPS}
        folder = write_shape(root, name, shapes[rule], [seed], rule={"name": name}, **fields)
        loss = runs.read_run(folder).final_loss
        for step in range(382, STEPS, 382):
            rows[step - 1] = row(step, rng.normal(loss + 100 / step, 0.01))
        rows[-1] = row(STEPS, loss, loss)
        (folder / runs.METRICS).write_text(HEADER + "".join(rows))


def seconds(*arguments):
    started = time.perf_counter()
    geoalloc("report", *arguments)
    return f"{time.perf_counter() - started:.1f}"


def main():
    print("| Protocols × rules × seeds | From runs, s | From a table, s |\n| --- | --- | --- |")
    for design in sys.argv[1:] or DESIGNS:
        with tempfile.TemporaryDirectory() as folder:
            root = Path(folder)
            write_design(root, *map(int, design.split("x")))
            from_runs = seconds(f"root={root}")
            table = shutil.copy(root / "report/runs.csv", root)
            from_table = seconds(f"root={root}", f"table={table}")
            print(f"| {design.replace('x', ' × ')} | {from_runs} | {from_table} |", flush=True)


if __name__ == "__main__":
    main()
