"""The user's own optimiser: `function(model, lr, weight_decay) -> torch.optim.Optimizer`."""

import inspect
import pickle
import tempfile
from typing import Any

import numpy as np
import torch

from geoalloc.errors import UserError, require
from geoalloc.training.settings import Train
from geoalloc.user_code import UserFunction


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
    with tempfile.NamedTemporaryFile(prefix="geoalloc-") as file:
        try:
            with torch.serialization.skip_data():
                torch.save(optimiser.state_dict(), file.name)
            foreign = torch.serialization.get_unsafe_globals_in_checkpoint(file.name)
        except (pickle.PickleError, AttributeError, TypeError) as error:
            foreign = [str(error)]
    require(
        not foreign,
        f"{function.key}={function.target} could not resume ({', '.join(foreign)}). Its "
        "state_dict() may hold only tensors and Python's own numbers, strings, lists and dicts.",
    )
