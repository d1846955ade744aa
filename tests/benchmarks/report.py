"""Time `geoalloc report` on 1,000 made-up runs: python -m tests.benchmarks.report"""

import tempfile
import time
from pathlib import Path

import numpy as np

from geoalloc import runs
from tests.reporting.sweeps import write_run
from tests.running import geoalloc

SHAPES = [(1, 10, 100), (10, 10, 10), (40, 5, 5)]  # protocols, rules, seeds
STEPS = 3815  # those of a paper size, so each metrics.csv has its real length
HEADER = "step,tokens,train_loss,val_loss,final_val_loss,lr,grad_norm,a,b,c,d\n"


def metrics(rng, loss):
    checks = {step: repr(rng.normal(4, 0.01)) for step in (*range(382, STEPS, 382), STEPS)}
    rest = ",0.12345678901234567" * 6
    rows = (
        f"{step},{step * 262144},3.1234567890123456,{checks.get(step, '')},"
        f"{loss if step == STEPS else ''}{rest}\n"
        for step in range(1, STEPS + 1)
    )
    return HEADER + "".join(rows)


def main():
    rng = np.random.default_rng(0)
    print("| Protocols × rules × seeds | Seconds |\n| --- | --- |")
    for protocols, rules, seeds in SHAPES:
        with tempfile.TemporaryDirectory() as root:
            for protocol, rule, seed in np.ndindex(protocols, rules, seeds):
                name, loss = f"rule{rule}" if rule else "uniform", rng.normal(3.4, 0.02)
                folder = write_run(
                    Path(root), name, seed, loss, settings={"train.lr": protocol}, steps=STEPS
                )
                (folder / runs.METRICS).write_text(metrics(rng, loss))
            started = time.perf_counter()
            geoalloc("report", f"root={root}")
            print(f"| {protocols} × {rules} × {seeds} | {time.perf_counter() - started:.1f} |")


if __name__ == "__main__":
    main()
