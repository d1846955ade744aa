"""A stock model that computes what a variable-width one does: narrow FFNs gain dead neurons."""

import copy
from pathlib import Path
from typing import Any

from torch.nn.functional import pad

from geoalloc.model.decoder import stock_class
from geoalloc.model.saving import write_weights
from geoalloc.model.size import family_of


def padded_weights(model: Any, widths: list[int]) -> dict[str, Any]:
    """The model's weights by name, with zeros that take layer l's FFN to `widths[l]`."""
    weights = {}
    for name, weight in model.named_parameters():
        if ".mlp." in name:
            layer = int(name.split(".")[2])
            more = widths[layer] - model.config.ffn_widths[layer]
            weight = pad(weight, (0, more) if "down_proj" in name else (0, 0, 0, more))
        weights[name] = weight.detach()
    return weights


def save_padded(model: Any, folder: Path) -> int:
    """Write `model` with every FFN at the widest one's width; return its parameter count.

    Padding adds hidden × (layers × widest - Σ widths) parameters for each matrix of the FFN.
    """
    config = copy.deepcopy(model.config)
    config.architectures = [stock_class(family_of(config.model_type)).__name__]
    config.intermediate_size = widest = max(config.ffn_widths)
    del config.geoalloc_format  # `load_run` is for compact models
    weights = padded_weights(model, [widest] * len(config.ffn_widths))
    write_weights(folder, weights)
    config.save_pretrained(folder)
    model.generation_config.save_pretrained(folder)
    return sum(weight.numel() for weight in weights.values())
