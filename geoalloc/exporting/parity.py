"""The check that an exported transformers folder computes what its run does."""

from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForCausalLM

from geoalloc.errors import require

TOLERANCE = 1e-4


@torch.no_grad()
def check_logits(model: Any, folder: Path, *, own_code: bool) -> str:
    """Load `folder` as a stranger would, and say how far its logits lie from those of `model`."""
    exported = AutoModelForCausalLM.from_pretrained(folder, trust_remote_code=own_code)
    shape = (1, model.config.max_position_embeddings)
    generator = torch.Generator().manual_seed(0)
    tokens = torch.randint(model.config.vocab_size, shape, generator=generator)
    # A wider product adds in another order. In a large model that alone may pass the tolerance,
    # and float64 tells it from a fault.
    gaps = {}
    for dtype in ("float32", "float64"):
        ours, theirs = (
            each.to(getattr(torch, dtype))(tokens, use_cache=False).logits
            for each in (model, exported)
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
