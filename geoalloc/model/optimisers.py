"""The built-in optimisers, and each weight's rate and decay under them."""

import math
from typing import Any

import torch

from geoalloc.model.muon import MuonWithAdamW, update_scale
from geoalloc.training.settings import Train

Group = dict[str, Any]


def build_optimiser(model: Any, train: Train, dtype: torch.dtype) -> torch.optim.Optimizer:
    """`dtype` is that of the run's matrix products."""
    betas = (train.beta1, train.beta2)
    if train.optimizer == "muon":
        return MuonWithAdamW(_groups(model, train), betas, dtype)
    assert train.optimizer == "adamw"
    return torch.optim.AdamW(_groups(model, train), betas=betas, fused=True)


def _groups(model: Any, train: Train) -> list[Group]:
    """One group for each distinct treatment, in the order of the model's weights."""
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
