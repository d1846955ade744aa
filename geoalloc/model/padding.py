"""A stock model that computes what a variable-width one does: narrow FFNs gain dead neurons."""

import copy
from pathlib import Path
from typing import Any

from torch.nn.functional import pad

from geoalloc.config.families import family_of
from geoalloc.model.decoder import stock_class
from geoalloc.model.saving import write_weights


def save_padded(model: Any, folder: Path) -> int:
    """Write `model` with every FFN at the widest one's width; return its parameter count.

    Padding adds hidden × (layers × widest - Σ widths) parameters for each matrix of the FFN.
    """
    config = copy.deepcopy(model.config)
    config.architectures = [stock_class(family_of(config.model_type)).__name__]
    config.intermediate_size = widest = max(config.ffn_widths)
    del config.geoalloc_format  # `load_run` is for compact models
    weights = {}
    for name, weight in model.named_parameters():
        if name.endswith("mlp.down_proj.weight"):
            weight = pad(weight, (0, widest - weight.shape[1]))
        elif ".mlp." in name:
            weight = pad(weight, (0, 0, 0, widest - weight.shape[0]))
        weights[name] = weight.detach()
    write_weights(folder, weights)
    config.save_pretrained(folder)
    model.generation_config.save_pretrained(folder)
    return sum(weight.numel() for weight in weights.values())
