"""`size.*`: the decoder's shape at uniform width."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from geoalloc.config.families import FAMILIES
from geoalloc.config.fields import at_least, hashed, one_of, positive, unhashed
from geoalloc.system.errors import require

OWN_BPE = "bpe"
_STOCK_WINDOW = 4096  # transformers' default for both Mistral and Gemma 3


@dataclass
class Size:
    name: str = unhashed("128m")
    family: str = hashed("llama", added=True)
    layers: int = hashed(12)
    hidden: int = hashed(768)
    heads: int = hashed(12)
    width: int = hashed(2176)  # the uniform FFN width
    multiple: int = unhashed(64)  # shapes the widths, which have their own fingerprint
    context: int = hashed(1024)
    vocab: int = hashed(50304)  # rows of the embedding, padding included
    # A hub id, a folder, or OWN_BPE to train one. It counts through the token files.
    tokenizer: str = unhashed("openai-community/gpt2")
    rope_theta: float = hashed(10000.0)
    norm_eps: float = hashed(1e-5)
    window: int = hashed(_STOCK_WINDOW, added=True)  # tokens that a sliding-window layer sees
    logit_cap: float | None = hashed(None, added=True)  # logits become cap × tanh(logits / cap)
    needs_gpu: bool = unhashed(True)
    # For allocate only: a transformers config, whose depth and FFN width replace those above.
    like: str | None = unhashed(None)

    def __post_init__(self) -> None:
        one_of("size.family", self.family, FAMILIES)
        for key in ("layers", "hidden", "heads", "width", "multiple"):
            at_least(f"size.{key}", getattr(self, key), 1)
        at_least("size.context", self.context, 2)
        at_least("size.vocab", self.vocab, 257)
        positive("size.rope_theta", self.rope_theta)
        positive("size.norm_eps", self.norm_eps)
        at_least("size.window", self.window, 2)
        positive("size.logit_cap", self.logit_cap)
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
            self.like or self.width % self.multiple == 0,
            f"size.width={self.width} must be a multiple of size.multiple={self.multiple}. "
            f"Change the width, or set size.multiple={math.gcd(self.width, self.multiple)}.",
        )

    def require_own_shape(self) -> None:
        require(
            not self.like,
            "size.like is for allocate only. To train another shape, set size.family, "
            "size.layers, size.hidden, size.heads and size.width.",
        )

    def parameters(self, widths: Sequence[int]) -> int:
        """Tied embedding, final norm, and per layer: attention, norms and a gated FFN."""
        self.require_own_shape()
        family = FAMILIES[self.family]
        qk_norm = {None: 0, "head": self.hidden // self.heads, "hidden": self.hidden}
        per_layer = self.hidden * (4 * self.hidden + family.block_norms)
        per_layer += 2 * qk_norm[family.qk_norm]
        return self.hidden * (self.vocab + 1 + 3 * sum(widths)) + self.layers * per_layer

    @property
    def flops_per_token(self) -> int:
        """Of a forward and backward pass: the matrix products, with attention counted as causal."""
        per_layer = 4 * self.hidden + 3 * self.width + self.context
        return 6 * self.hidden * (self.vocab + self.layers * per_layer)
