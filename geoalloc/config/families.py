"""The transformers families that `size.family` can name. A new one is a row of `FAMILIES`."""

from dataclasses import dataclass
from typing import Literal

from geoalloc.system.errors import UserError


@dataclass(frozen=True)
class Family:
    model_type: str  # transformers' name for it
    block_norms: int = 2  # on the residual stream, in each block
    qk_norm: Literal["head", "hidden"] | None = None  # the span of the query and key norms
    norm_start: float = 1.0  # the weight at which a norm has a gain of 1
    windowed: bool = False  # some or all layers attend within `size.window`
    # If windowed and global layers alternate: the global ones' rotary base over the others'.
    global_rope_ratio: float | None = None
    can_cap_logits: bool = False
    normed_updates: bool = False  # attention's and the FFN's outputs pass through a norm
    ffn_matrices: int = 3  # 3 if the FFN is gated, else 2
    activation: str | None = None  # in place of the family's own


FAMILIES = {
    "llama": Family("llama"),
    "mistral": Family("mistral", windowed=True),
    "qwen3": Family("qwen3", qk_norm="head"),
    "gemma3": Family(
        "gemma3_text",
        block_norms=4,
        qk_norm="head",
        norm_start=0.0,  # its norms multiply by 1 + w
        windowed=True,
        global_rope_ratio=100.0,
        can_cap_logits=True,
        normed_updates=True,
    ),
    "olmo2": Family("olmo2", qk_norm="hidden", normed_updates=True),
    "gelu": Family("arcee", ffn_matrices=2, activation="gelu"),  # Llama without the gate
}


def family_of(model_type: str) -> Family:
    for family in FAMILIES.values():
        if family.model_type == model_type:
            return family
    raise UserError(f"This geoalloc has no family for {model_type!r} models. Upgrade geoalloc.")
