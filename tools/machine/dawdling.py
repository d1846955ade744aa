"""An optimiser that makes a tiny run outlast a Slurm job's time limit, without using the CPU."""

import os
import sys
import time

import torch


class Dawdling(torch.optim.AdamW):
    def step(self, closure=None):
        if "SLURM_JOB_ID" in os.environ and "SLURM_RESTART_COUNT" not in os.environ:
            time.sleep(3)
        return super().step(closure)


def build(model, lr, weight_decay):
    print(f"This task has {len(os.sched_getaffinity(0))} CPUs.", file=sys.stderr)
    return Dawdling(model.parameters(), lr, weight_decay=weight_decay)
