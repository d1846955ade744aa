"""Wall time of the commands that must answer at once: python -m tools.benchmarks.startup"""

import statistics
import subprocess
import tempfile
import time

from tests.running import command, geoalloc

if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as root:
        run = ["size=tiny", "data=sample", "allocation=topo_hyper", "train.steps=2", f"root={root}"]
        run += ["measure.sequences=1", "measure.points=32"]
        geoalloc("train", *run)
        cases = {
            "`--help`": (["--help"], 0),
            "a config error": ([*run, "train.lr=-1"], 1),
            "skipping a finished run": (run, 0),
        }
        print("| Command | Median of 7 |\n| --- | --- |")
        for name, (arguments, status) in cases.items():
            seconds = []
            for _ in range(7):
                started = time.perf_counter()
                process = subprocess.run(command("train", *arguments), capture_output=True)
                seconds.append(time.perf_counter() - started)
                assert process.returncode == status
            print(f"| {name} | {statistics.median(seconds):.2f} s |")
