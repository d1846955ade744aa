"""The user's own optimiser: `function(model, lr, weight_decay) -> torch.optim.Optimizer`."""

import inspect
import io
import pickle
from typing import Any

import numpy as np
import torch
from torch.utils._pytree import tree_map_only

from geoalloc.config.train import Train
from geoalloc.system.errors import UserError, require
from geoalloc.system.user_code import UserFunction


def own_optimiser(function: UserFunction, model: Any, train: Train) -> torch.optim.Optimizer:
    name = f"{function.key}={function.target}"
    build = function.load("model", "lr", "weight_decay")
    try:
        optimiser = build(model, train.lr, train.weight_decay)
    except Exception as error:
        cause = " ".join(str(error).split())
        raise UserError(f"{name} failed ({type(error).__name__}: {cause}).") from error
    require(
        isinstance(optimiser, torch.optim.Optimizer),
        f"{name} must return one torch.optim.Optimizer, not a {type(optimiser).__name__}.",
    )
    require(
        inspect.signature(optimiser.step).parameters,
        f"{name} returns an optimiser whose step takes no closure. Write step(self, closure=None).",
    )
    groups = optimiser.param_groups
    require(
        all(group.get("lr") is not None for group in groups),
        f"{name} has a parameter group with no lr, so train.schedule could not act on it.",
    )
    held = {id(weight) for group in groups for weight in group["params"]}
    for key, weight in model.named_parameters():
        require(
            id(weight) in held and weight.requires_grad,
            f"{name} would never train {key}. To freeze it, put it in a group whose lr is 0.",
        )
    return optimiser


def seed_optimiser(seed: int, step: int) -> None:
    """An optimiser that draws from torch then draws alike in every rule, process and resume."""
    torch.manual_seed(int(np.random.SeedSequence([seed, step]).generate_state(1)[0]))


def require_resumable(function: UserFunction, optimiser: torch.optim.Optimizer) -> None:
    """Learn after one step, and not after a day's, that a checkpoint would not load."""
    outline, file = tree_map_only(torch.Tensor, lambda _: 0, optimiser.state_dict()), io.BytesIO()
    try:
        torch.save(outline, file)
        file.seek(0)
        torch.load(file, weights_only=True)
    except (pickle.PickleError, AttributeError, TypeError) as error:
        raise UserError(
            f"{function.key}={function.target} could not resume: its state_dict() may hold only "
            "tensors and Python's own numbers, strings, lists and dicts."
        ) from error
