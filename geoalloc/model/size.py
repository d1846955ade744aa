"""The families of decoder that can be trained, and `size.*`: a decoder's shape at uniform width.

To add a family, add its entry to `FAMILIES`. Any transformers model will do that has Llama's
module names and no biases. Nothing here imports torch, so a dry run can count parameters.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from geoalloc.errors import UserError, require
from geoalloc.settings import MAX_SEQUENCE, check_bounds, hashed, unhashed

OWN_BPE = "bpe"
_STOCK_WINDOW = 4096  # transformers' default for both Mistral and Gemma 3


@dataclass(frozen=True)
class Family:
    """How one of transformers' architectures differs from Llama."""

    model_type: str  # transformers' name for it
    # The norms that serve a block's FFN, by name. Its attention has as many.
    ffn_norms: tuple[str, ...] = ("post_attention_layernorm",)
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
        ffn_norms=("pre_feedforward_layernorm", "post_feedforward_layernorm"),
        qk_norm="head",
        norm_start=0.0,  # its norms multiply by 1 + w
        windowed=True,
        global_rope_ratio=100.0,
        can_cap_logits=True,
        normed_updates=True,
    ),
    "olmo2": Family(
        "olmo2", ffn_norms=("post_feedforward_layernorm",), qk_norm="hidden", normed_updates=True
    ),
    "gelu": Family("arcee", ffn_matrices=2, activation="gelu"),  # Llama without the gate
}


def family_of(model_type: str) -> Family:
    for family in FAMILIES.values():
        if family.model_type == model_type:
            return family
    raise UserError(f"This geoalloc has no family for {model_type!r} models. Upgrade geoalloc.")


@dataclass
class Size:
    name: str = unhashed("128m", "A label for folders and reports.")
    family: str = hashed(
        "llama",
        "The transformers architecture to train, such as llama or qwen3.",
        added=True,
        choices=FAMILIES,
    )
    layers: int = hashed(12, "Transformer blocks.", ge=1, le=2**10)
    hidden: int = hashed(768, "The width of the residual stream, in features.", ge=1, le=2**16)
    heads: int = hashed(12, "Attention heads in each block.", ge=1, le=2**12)
    kv_heads: int | None = hashed(
        None, "Heads of keys and values. By default as many as heads.", added=True, ge=1
    )
    width: int = hashed(
        2176, "The uniform FFN width, in neurons. Every rule spends layers × width.", ge=1, le=2**20
    )
    # Unhashed, since the widths that it rounds have their own fingerprint.
    multiple: int = unhashed(
        64, "Each FFN width is rounded to a multiple of this many neurons.", ge=1
    )
    context: int = hashed(1024, "Tokens in a training sequence.", ge=2, le=MAX_SEQUENCE)
    vocab: int = hashed(50304, "Rows of the embedding, padding included.", ge=257, le=2**22)
    tied: bool = hashed(
        True, "Whether the output layer shares the embedding's weights.", added=True
    )
    # Unhashed, since the token files' fingerprint holds the tokenizer itself.
    tokenizer: str = unhashed(
        "openai-community/gpt2", "A hub id, a folder, or bpe to train one on the corpus."
    )
    rope_theta: float = hashed(10000.0, "The base of the rotary position embedding.", gt=0)
    norm_eps: float = hashed(1e-5, "The ε inside each norm.", gt=0)
    window: int = hashed(
        _STOCK_WINDOW,
        "Tokens that a sliding-window layer sees, in families that have one.",
        added=True,
        ge=2,
    )
    logit_cap: float | None = hashed(
        None, "If set, logits become cap × tanh(logits / cap).", added=True, gt=0
    )
    needs_gpu: bool = unhashed(
        True, "Refuse to train on a CPU, unless trainer.accelerator=cpu asks for it."
    )
    like: str | None = unhashed(
        None,
        "For allocate and search: take the shape of this config.json, folder or hub id.",
    )

    def __post_init__(self) -> None:
        check_bounds(self, "size")
        if self.like:
            return  # the rest is checked once its shape has been copied
        family = FAMILIES[self.family]
        require(
            family.windowed or self.window == _STOCK_WINDOW,
            f"size.family={self.family} has no sliding window. Leave size.window out.",
        )
        require(
            family.can_cap_logits or self.logit_cap is None,
            f"size.family={self.family} cannot cap its logits. Leave size.logit_cap out.",
        )
        require(
            self.hidden % (2 * self.heads) == 0,
            f"size.hidden={self.hidden} must split into {self.heads} heads of even size.",
        )
        require(
            self.heads % (self.kv_heads or self.heads) == 0,
            f"size.kv_heads={self.kv_heads} must divide size.heads={self.heads}.",
        )
        if self.kv_heads == self.heads:
            self.kv_heads = None  # one model, so one fingerprint
        require(
            self.width % self.multiple == 0,
            f"size.width={self.width} must be a multiple of size.multiple={self.multiple}. "
            f"Change the width, or set size.multiple={math.gcd(self.width, self.multiple)}.",
        )

    def require_own_shape(self) -> None:
        require(
            not self.like,
            "size.like is for allocate and search. To train another shape, set size.family, "
            "size.layers, size.hidden, size.heads and size.width.",
        )

    @property
    def kv_width(self) -> int:
        """The outputs of the key projection, and of the value projection."""
        return self.hidden // self.heads * (self.kv_heads or self.heads)

    def parameters(self, widths: Sequence[int]) -> int:
        """The parameter count of the decoder with these FFN widths."""
        self.require_own_shape()
        family = FAMILIES[self.family]
        both = self.hidden + self.kv_width
        qk_norms = {None: 0, "head": 2 * self.hidden // self.heads, "hidden": both}
        norms = len(family.ffn_norms)
        attention = self.hidden * (2 * both + norms) + qk_norms[family.qk_norm]
        ffns = sum(family.ffn_matrices * width + norms for width in widths if width)
        return self.embeddings + self.hidden * (1 + ffns) + self.layers * attention

    @property
    def embeddings(self) -> int:
        return self.vocab * self.hidden * (1 if self.tied else 2)

    @property
    def flops_per_token(self) -> int:
        """Of a forward and backward pass: the matrix products, with attention counted as causal."""
        ffn = FAMILIES[self.family].ffn_matrices * self.width
        per_layer = 2 * (self.hidden + self.kv_width) + ffn + self.context
        return 6 * self.hidden * (self.vocab + self.layers * per_layer)
