"""Initial weights that all rules share within a seed."""

import hashlib
import math
from typing import Any

import numpy as np
import torch

from geoalloc.model.size import family_of

_INTO_RESIDUAL = ("o_proj.weight", "down_proj.weight")


@torch.no_grad()
def initialise(
    model: Any, seed: int, std: float, *, zero: bool = False, fan_in: bool = False
) -> None:
    """Fill each tensor from its own stream, keyed by `seed` and the tensor's name.

    FFN tensors are drawn neuron by neuron, so neuron j gets the same weights at any width.
    The two projections into the residual stream start smaller, or with `zero` at zero. With
    `fan_in`, that of an FFN of width w is multiplied by √(uniform width / w).
    """
    layers = model.config.num_hidden_layers
    norm_start = family_of(model.config.model_type).norm_start
    for name, weight in model.named_parameters():
        if weight.ndim == 1:
            weight.fill_(norm_start)
            continue
        if zero and name.endswith(_INTO_RESIDUAL):
            weight.zero_()
            continue
        by_neuron = weight.T if name.endswith("down_proj.weight") else weight
        key = hashlib.sha256(f"{seed}/{name}".encode()).digest()
        # NumPy draws one value after another. torch's bits vary with the length and the CPU.
        stream = np.random.Generator(np.random.PCG64(int.from_bytes(key, "big")))
        values = stream.standard_normal(tuple(by_neuron.shape), dtype=np.float32)
        scale = std / math.sqrt(2 * layers) if name.endswith(_INTO_RESIDUAL) else std
        if fan_in and name.endswith("down_proj.weight"):
            scale *= math.sqrt(sum(model.config.ffn_widths) / layers / weight.shape[1])
        by_neuron.copy_(torch.from_numpy(values).mul_(scale))
