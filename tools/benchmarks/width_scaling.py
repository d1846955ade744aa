"""How the change in an FFN's output over one step grows with the FFN's width.

    python -m tools.benchmarks.width_scaling size=study data=files data.path=outputs/study-text

Six widths take turns in the six layers. Each model trains through its warm-up and a little more.
In each of the next steps every FFN is run on the same held-out input before and after the update.
The exponent is the slope of log(root mean square change) on log(width), with one level a layer.
"""

import copy
import itertools
import sys

import numpy as np
import torch

from geoalloc.inputs import Inputs, job_of
from geoalloc.machine import keep_freed_memory
from geoalloc.model.loss import SummedLoss
from geoalloc.training.fit import initial_model
from geoalloc.training.optimisers import build_optimiser, learning_rate
from tools.commands import config_of

SHARES = np.array([2, 3, 5, 8, 12, 18]) / 8  # of the uniform width
UNMEASURED, MEASURED = 80, 10  # steps


@torch.no_grad()
def moved(before, model, rows):
    """By layer: how far the FFN's output moved, and how far its output projection alone took it."""
    inputs, blocks = [], before.model.layers
    for block in blocks:
        block.mlp.register_forward_pre_hook(lambda _, given: inputs.append(given[0]))
    before.model(rows, use_cache=False)
    changes = []
    for old, new, states in zip(blocks, model.model.layers, inputs[:], strict=True):
        output = old.mlp(states)
        old.mlp.down_proj = new.mlp.down_proj
        changes.append([(each.mlp(states) - output).square().mean().sqrt() for each in (new, old)])
    return np.array(changes)


def log_changes(config, widths):
    job = job_of(config)
    corpus = Inputs().tokens(config).corpus(job)
    assert job.train.warmup * job.steps < UNMEASURED
    model, held_out = initial_model(job, widths), torch.from_numpy(corpus.validation_rows()[:16])
    optimiser, loss = build_optimiser(model, job.train, torch.float32), SummedLoss()
    peaks, changes = [group["lr"] for group in optimiser.param_groups], []
    for step in range(UNMEASURED + MEASURED):
        before = copy.deepcopy(model) if step >= UNMEASURED else None
        rows = torch.from_numpy(corpus.training_rows(job.seed, step, job.train.batch_size))
        (loss(model, rows) / job.tokens_per_step).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), job.train.clip)
        for group, peak in zip(optimiser.param_groups, peaks, strict=True):
            group["lr"] = learning_rate(peak, step + 1, job.steps, job.train)
        optimiser.step()
        model.zero_grad()
        if before:
            changes.append(moved(before, model, held_out[:, :-1]))
    return np.log(changes).mean(axis=0)


def slope(x, y):
    """With its standard error, for arrays (model, layer) and an intercept for each layer."""
    x, y = x - x.mean(axis=0), y - y.mean(axis=0)
    estimate = (x * y).sum() / (x * x).sum()
    variance = np.square(y - estimate * x).sum() / (x.size - x.shape[1] - 1)
    return f"{estimate:+.2f} ± {np.sqrt(variance / (x * x).sum()):.2f}"


if __name__ == "__main__":
    keep_freed_memory()
    for recipe, scaling in itertools.product(("adamw", "muon"), ("none", "fan_in")):
        chosen = (f"recipe={recipe}", f"train.width_scaling={scaling}")
        config = config_of("seed=100", *sys.argv[1:], *chosen)
        widths = (SHARES * config.size.width).astype(int)
        layouts = np.array([np.roll(widths, turn) for turn in range(len(widths))])
        found = np.array([log_changes(config, layout.tolist()) for layout in layouts])
        whole, projection = (slope(np.log(layouts), found[..., part]) for part in (0, 1))
        print(*chosen, f"whole FFN {whole}, output projection alone {projection}", flush=True)
