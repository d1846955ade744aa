"""A run's optimiser and learning rates: AdamW, Muon, or the user's own.

The user's own is `function(model, lr, weight_decay) -> torch.optim.Optimizer`.
"""

import inspect
import math
import pickle
import tempfile
from typing import Any

import numpy as np
import torch

from geoalloc.errors import UserError, require
from geoalloc.model.muon import MuonWithAdamW, update_scale
from geoalloc.training.job import Job
from geoalloc.training.settings import Train
from geoalloc.user_code import UserFunction

Group = dict[str, Any]  # one of an optimiser's parameter groups


def learning_rate(peak: float, step: int, steps: int, train: Train) -> float:
    """The rate at step 1…`steps` of a parameter group whose own rate is `peak`.

    It rises in a line to the peak, and then falls to `train.final_lr` of it.
    """
    warmup = round(train.warmup * steps)
    if step <= warmup:
        return peak * step / warmup
    if train.schedule == "cosine":
        left = (1 + math.cos(math.pi * (step - warmup) / (steps - warmup))) / 2
    else:  # wsd: flat, then a straight line
        falling = min(round(train.decay * steps), steps - warmup)
        left = (steps - step) / falling if steps - step < falling else 1.0
    return peak * (train.final_lr + (1 - train.final_lr) * left)


def optimiser_for(job: Job, model: Any, dtype: torch.dtype) -> torch.optim.Optimizer:
    if not job.own_optimizer:
        return build_optimiser(model, job.train, dtype)
    seed_optimiser(job.seed, 0)
    return own_optimiser(job.own_optimizer, model, job.train)


def build_optimiser(model: Any, train: Train, dtype: torch.dtype) -> torch.optim.Optimizer:
    """AdamW or Muon. `dtype` is that of the run's matrix products."""
    betas = (train.beta1, train.beta2)
    if train.optimizer == "muon":
        return MuonWithAdamW(_groups(model, train), betas, dtype)
    assert train.optimizer == "adamw"
    return torch.optim.AdamW(_groups(model, train), betas=betas, fused=True)


def _groups(model: Any, train: Train) -> list[Group]:
    """The weights, grouped by their rate, decay and algorithm, in the model's own order."""
    widths = model.config.ffn_widths
    groups: dict[tuple[Any, ...], Group] = {}
    for name, weight in model.named_parameters():
        settings: Group = {"lr": train.lr, "weight_decay": train.weight_decay}
        if weight.ndim == 1:
            settings["weight_decay"] = 0
        elif train.optimizer == "muon" and name.startswith("model.layers."):
            settings |= {"muon": True, "lr": train.lr * train.muon_lr_scale}
        if train.width_scaling == "fan_in" and name.endswith("down_proj.weight"):
            factor = _fan_in_factor(weight.shape, sum(widths) // len(widths), "muon" in settings)
            settings["lr"] *= factor
            settings["weight_decay"] /= factor  # a step shrinks a weight by rate × decay
        # Norms stay apart even without decay: a checkpoint holds its state group by group.
        key = (weight.ndim, *settings.values())
        groups.setdefault(key, {"params": [], **settings})["params"].append(weight)
    return list(groups.values())


def _fan_in_factor(shape: torch.Size, uniform: int, muon: bool) -> float:
    """The factor on the rate of an FFN's output projection, of shape (hidden, width)."""
    hidden, width = shape
    if not muon:
        return uniform / width
    return math.sqrt(uniform / width) * update_scale((hidden, uniform)) / update_scale(shape)


def own_optimiser(function: UserFunction, model: Any, train: Train) -> torch.optim.Optimizer:
    """Build the user's optimiser, and check that it takes a schedule and trains every weight."""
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
    """Seed torch, so that a random optimiser draws alike in every rule, process and resume."""
    torch.manual_seed(int(np.random.SeedSequence([seed, step]).generate_state(1)[0]))


def require_resumable(function: UserFunction, optimiser: torch.optim.Optimizer) -> None:
    """Stop now, and not a day later, if the optimiser's state would not load from a checkpoint."""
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
