"""The learning rate over a run: a linear rise to the peak, then a fall to `train.final_lr`."""

import math

from geoalloc.training.settings import Train


def learning_rate(peak: float, step: int, steps: int, train: Train) -> float:
    """The rate at step 1…`steps` of a parameter group whose own rate is `peak`."""
    warmup = round(train.warmup * steps)
    if step <= warmup:
        return peak * step / warmup
    if train.schedule == "cosine":
        left = (1 + math.cos(math.pi * (step - warmup) / (steps - warmup))) / 2
    else:  # wsd: flat, then a straight line
        falling = min(round(train.decay * steps), steps - warmup)
        left = (steps - step) / falling if steps - step < falling else 1.0
    return peak * (train.final_lr + (1 - train.final_lr) * left)
