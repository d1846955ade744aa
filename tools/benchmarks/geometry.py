"""Time the work statistics on GPT-2's real clouds, beside the plain way, and check their values.

    python -m tools.benchmarks.geometry [--text FOLDER]

Ours and the plain way take turns, so both meet the same load. Imports and the workers' start are
left out of the rows for single statistics, and counted in the whole profile.
"""

import argparse
import statistics
import sys
import tempfile
import time
import warnings
from collections import defaultdict
from functools import partial
from pathlib import Path

import numpy as np
import ot
from gudhi.wasserstein import wasserstein_distance
from ripser import ripser
from scipy.special import xlogy
from threadpoolctl import threadpool_limits

from geoalloc import layer_work, machine
from geoalloc.geometry.pool import geometry_pool
from geoalloc.geometry.spaces import SPACES
from geoalloc.geometry.transport import entropic_transport
from geoalloc.geometry.work import STATISTICS, cloud_pairs
from geoalloc.probes.settings import Measure
from tests.geometry.gpt2 import capture_gpt2
from tests.geometry.oracles import distance_matrix
from tools.commands import geoalloc

POT_EPSILON, POT_POINTS, POT_STEPS, POT_TOLERANCE = 5e-3, 128, 1000, 1e-9


def timed(function, *arguments, **options):
    start = time.perf_counter()
    result = function(*arguments, **options)
    return time.perf_counter() - start, result


def our_row(pool, statistic, clouds):
    def row(pair):
        pairs = cloud_pairs(*pair, SPACES, Measure().epsilon)
        return [STATISTICS[statistic](pairs[space]) for space in SPACES]

    return np.array(list(pool.map(row, clouds)))


def plain_topo_row(matrices):
    """The plain way is handed its distance matrices, while ours has to compute them."""

    def work(pair):
        diagrams = (ripser(matrix, distance_matrix=True)["dgms"][1] for matrix in pair)
        return wasserstein_distance(*diagrams, order=2, internal_p=np.inf)

    return np.array([[work(pair) for pair in spaces] for spaces in matrices])


def compare_rows(clouds, repeats):
    matrices = [
        [[distance_matrix(cloud, space) for cloud in pair] for space in SPACES] for pair in clouds
    ]
    seconds = defaultdict(list)
    with geometry_pool() as pool:
        our_row(pool, "topo", clouds[:1] * 4 * machine.cores())
        for _ in range(repeats):
            plain_seconds, plain = timed(plain_topo_row, matrices)
            our_seconds, ours = timed(our_row, pool, "topo", clouds)
            seconds["plain"].append(plain_seconds)
            seconds["topo"].append(our_seconds)
            gromov_seconds, gromov = timed(our_row, pool, "gromov", clouds)
            seconds["gromov"].append(gromov_seconds)
        shuffle = np.random.default_rng(0).permutation
        shuffled = our_row(pool, "gromov", [(z, shuffle(h)) for z, h in clouds])
    medians = {name: statistics.median(values) for name, values in seconds.items()}
    return medians, np.abs(ours / plain - 1).max(), shuffled / gromov - 1


def equation_9(a, b, coupling):
    """The square multiplied out, at the coupling's own marginals."""
    rows, columns = coupling.sum(axis=1), coupling.sum(axis=0)
    squares = rows @ a**2 @ rows + columns @ b**2 @ columns
    entropy = xlogy(coupling, coupling.size * coupling).sum()
    return squares - 2 * np.vdot(a @ coupling @ b, coupling) + POT_EPSILON * entropy


def compare_with_pot(z, h):
    z, h = (cloud[:: len(cloud) // POT_POINTS][:POT_POINTS] for cloud in (z, h))
    a, b = (distance_matrix(cloud, "sphere") for cloud in (z, h))
    solve = partial(ot.gromov.entropic_gromov_wasserstein, max_iter=POT_STEPS, tol=POT_TOLERANCE)
    with threadpool_limits(1), warnings.catch_warnings(action="ignore"):
        pot_seconds, (coupling, log) = timed(solve, a, b, epsilon=POT_EPSILON, log=True)
        our_seconds, value = timed(layer_work, z, h, "gromov", "sphere", epsilon=POT_EPSILON)
    marginals = np.concatenate([coupling.sum(axis=0), coupling.sum(axis=1)])
    # Off the marginals a coupling can score below the minimum, so rescale its rows and columns.
    logs = np.log(np.maximum(coupling, 1e-300))
    rescaled = entropic_transport(-logs, 1.0, np.zeros(POT_POINTS), 1e-12).plan / POT_POINTS
    return {
        "pot": pot_seconds,
        "ours": our_seconds,
        "ratio": value / equation_9(a, b, rescaled),
        "ratio_as_returned": value / equation_9(a, b, coupling),
        "converged": log["err"][-1] <= POT_TOLERANCE,
        "marginal_error": np.abs(marginals * POT_POINTS - 1).max(),
    }


def whole_profile():
    with tempfile.TemporaryDirectory() as root:
        return timed(geoalloc, "measure", "data=sample", f"root={root}")[0]


def speed_row(name, plain, ours):
    return name, f"{plain:.2f} s / {ours:.2f} s = {plain / ours:.2f}"


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--text", type=Path, help="a folder of .txt files (default: Python's help)")
    parser.add_argument("--sequences", type=int, default=2, help="each gives 12 cloud pairs")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--pot-every", type=int, default=1, help="run POT on every n-th layer")
    parser.add_argument("--no-profile", action="store_true", help="skip the whole profile")
    options = parser.parse_args()
    texts = options.text and [path.read_text() for path in sorted(options.text.rglob("*.txt"))]
    if texts == []:
        parser.error(f"{options.text} holds no .txt file")

    states = capture_gpt2(texts, sequences=options.sequences)
    clouds = [(layer.z.astype(np.float64), layer.h.astype(np.float64)) for layer in states]
    seconds, difference, shuffle_change = compare_rows(clouds, options.repeats)
    layers = len(clouds) // options.sequences
    runs = [compare_with_pot(*pair) for pair in clouds[: layers : options.pot_every]]
    settled = [run for run in runs if run["converged"]]
    if not settled:
        sys.exit("POT converged on no cloud, so there is nothing to compare with.")
    pot, ours = (sum(run[key] for run in settled) for key in ("pot", "ours"))
    ratios = [run["ratio"] for run in settled]
    rows = [
        speed_row("Topological row: plain / ours", seconds["plain"], seconds["topo"]),
        ("Its largest relative difference", f"{difference:.1e}"),
        speed_row("Gromov, one core each: POT / ours", pot, ours),
        (
            "Its objective: ours / POT's, rescaled to exact marginals",
            f"{min(ratios):.6f} to {max(ratios):.6f}",
        ),
        speed_row("Topological row / Gromov row", seconds["topo"], seconds["gromov"]),
    ]
    if not options.no_profile:
        rows.append(("A whole default profile", f"{whole_profile():.1f} s"))

    print(f"{len(clouds)} cloud pairs of {clouds[0][0].shape}; cores: {machine.cores()}.")
    print(
        f"POT's outer loop converged on {len(settled)} of {len(runs)} clouds; its marginals were "
        f"off by up to {max(run['marginal_error'] for run in runs):.1e} of their value. "
        f"As returned, ours / POT's is at most {max(r['ratio_as_returned'] for r in settled):.6f}."
    )
    print(
        f"Shuffling H alone moved {np.sum(np.abs(shuffle_change) > 1e-3)} of {shuffle_change.size} "
        f"Gromov values by over 0.1%, the furthest by {max(shuffle_change.flat, key=abs):+.1%}.\n"
    )
    print("| Comparison | Measured |\n| --- | --- |")
    for name, measured in rows:
        print(f"| {name} | {measured} |")


if __name__ == "__main__":
    main()
