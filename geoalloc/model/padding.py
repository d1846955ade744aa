"""A stock model that computes what a variable-width one does: narrow FFNs gain dead neurons."""

import copy
from pathlib import Path
from typing import Any

import torch
from torch.nn.functional import pad
from transformers import AutoModelForCausalLM

from geoalloc.config.families import family_of
from geoalloc.model.decoder import stock_class
from geoalloc.model.saving import write_weights
from geoalloc.system.errors import require

TOLERANCE = 1e-4


def save_padded(model: Any, folder: Path) -> int:
    """Write `model` with every FFN at the widest one's width; return its parameter count."""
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


@torch.no_grad()
def check_logits(model: Any, folder: Path) -> str:
    """Load `folder` as a stranger would, and say how far its logits lie from those of `model`."""
    stock = AutoModelForCausalLM.from_pretrained(folder, trust_remote_code=False)
    shape = (1, model.config.max_position_embeddings)
    generator = torch.Generator().manual_seed(0)
    tokens = torch.randint(model.config.vocab_size, shape, generator=generator)
    # A wider product adds in another order. In a large model that alone may pass the tolerance,
    # and float64 tells it from a fault.
    gaps = {}
    for dtype in ("float32", "float64"):
        ours, theirs = (
            each.to(getattr(torch, dtype))(tokens, use_cache=False).logits
            for each in (model, stock)
        )
        gaps[dtype] = float((ours - theirs).abs().max())
        if gaps[dtype] <= TOLERANCE:
            break
    found = " and ".join(f"{gap:.1e} in {name}" for name, gap in gaps.items())
    require(
        gaps[dtype] <= TOLERANCE,
        f"The export's logits differ from the run's by {found}, so nothing was written. Install "
        "the version of transformers that the run's result.json names, and try again.",
    )
    return f"On {shape[1]:,} random tokens, its logits differ from the run's by at most {found}."
