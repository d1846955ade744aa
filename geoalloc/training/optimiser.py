"""A job's optimiser, whether built in or the user's own."""

from typing import Any

import torch

from geoalloc.model.optimisers import build_optimiser
from geoalloc.model.own_optimiser import own_optimiser, seed_optimiser
from geoalloc.training.job import Job


def optimiser_for(job: Job, model: Any, dtype: torch.dtype) -> torch.optim.Optimizer:
    if not job.own_optimizer:
        return build_optimiser(model, job.train, dtype)
    seed_optimiser(job.seed, 0)
    return own_optimiser(job.own_optimizer, model, job.train)
