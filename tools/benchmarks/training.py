"""Training speed beside peers, with one shape, batch, autocast, attention kernel and optimizer.

    python -m tools.benchmarks.training size=small data=sample

Arguments that are not options below are settings of `geoalloc train`. Each contender has its own
process, and they take turns, so that drift in the machine's speed falls on all of them alike.
A ratio is the median over rounds, with a 95% interval for that median.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import threading

import numpy as np
from scipy.stats import quantile_test

from tools.commands import config_of, geoalloc

PEERS = ("stock eager", "stock compiled", "litgpt eager", "litgpt compiled")
OURS = "geoalloc uniform"
# In place of auto: the contenders share the card, and the peers hold all their logits.
SHARED_MICROBATCH = 8
TURN_SECONDS = 3600  # the first turn compiles


def start(contender, settings, options):
    path = [options.litgpt] if contender.startswith("litgpt") and options.litgpt else []
    path += filter(None, [os.environ.get("PYTHONPATH")])
    return subprocess.Popen(
        [sys.executable, "-m", "tools.benchmarks.contenders", contender, *settings],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
        env={**os.environ, "PYTHONPATH": os.pathsep.join(path), "WANDB_MODE": "offline"},
    )


def take_turn(process, steps):
    print(steps, file=process.stdin, flush=True)
    watchdog = threading.Timer(TURN_SECONDS, process.kill)
    watchdog.start()
    try:
        for line in process.stdout:
            if line.startswith("{"):
                return json.loads(line)
    finally:
        watchdog.cancel()
    raise SystemExit(f"{process.args[3]} failed, or took over {TURN_SECONDS} s for a turn.")


def ratio(seconds, against):
    ratios = np.divide(against, seconds)
    low, high = quantile_test(ratios).confidence_interval()
    return f"{np.median(ratios):.3f} ({low:.3f} to {high:.3f})"


def on_equal_terms(peers, settings):
    """The peers that can train what `settings` ask for, and the settings of every contender."""
    config = config_of(*settings)
    if (config.size.family, config.train.optimizer) != ("llama", "adamw"):
        if any(peer.startswith("litgpt") for peer in peers):
            print("Leaving litgpt out: it stands only for a Llama under AdamW.", file=sys.stderr)
        peers = [peer for peer in peers if not peer.startswith("litgpt")]
    microbatch = SHARED_MICROBATCH if config.train.microbatch == "auto" else config.train.microbatch
    return peers, [*settings, f"train.microbatch={microbatch}"]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=21)
    parser.add_argument("--steps", type=int, default=1, help="optimizer steps in a turn")
    parser.add_argument("--rules", default="cosine,topo_hyper,gromov_raw")
    parser.add_argument("--peers", default=",".join(PEERS))
    parser.add_argument("--litgpt", help="a folder that holds litgpt, from pip install --target")
    options, settings = parser.parse_known_args()
    rules = [f"geoalloc {rule}" for rule in options.rules.split(",") if rule]
    peers, settings = on_equal_terms(list(filter(None, options.peers.split(","))), settings)
    names = [OURS, *rules, *peers]

    with tempfile.TemporaryDirectory() as scratch:
        settings = [f"root={scratch}", *settings]
        geoalloc("prepare", *settings, f"allocation=uniform,{options.rules}".rstrip(","))
        processes, warm_up = {}, {}
        try:
            for name in names:
                print(f"Warming up {name}.", file=sys.stderr)
                processes[name] = start(name, settings, options)
                warm_up[name] = take_turn(processes[name], 3)["seconds"]
            turns = {name: [] for name in names}
            for number in range(options.rounds):
                for name in np.random.default_rng(number).permutation(names):
                    turns[name].append(take_turn(processes[name], options.steps))
        finally:
            for process in processes.values():
                process.stdin.close()
                process.wait(300)

    seconds = {name: [turn["seconds"] for turn in turns[name]] for name in names}
    ours = turns[OURS][-1]
    peak = np.median([turn["peak_flops"] for turn in turns[OURS]])
    print(f"{ours['setup']}, {settings[-1]}; matrix-product peak {peak / 1e9:,.0f} GFLOP/s\n")
    print(
        "| Contender | Tokens/s | Share of peak | Speed / geoalloc uniform | Peak GiB | Warm-up |"
    )
    print("| --- | --- | --- | --- | --- | --- |")
    for name in names:
        speed = options.steps * ours["tokens_per_step"] / np.median(seconds[name])
        relative = ratio(seconds[name], seconds[OURS]) if name != OURS else "1"
        print(
            f"| {name} | {speed:,.0f} | {speed * ours['flops_per_token'] / peak:.0%} | {relative} "
            f"| {turns[name][-1]['memory']:.2f} | {warm_up[name]:.0f} s |"
        )
    inside = sum(turn["inside"] for turn in turns[OURS])
    print(f"\nOutside the step (data, logging, Lightning): {1 - inside / sum(seconds[OURS]):.1%}")


if __name__ == "__main__":
    main()
