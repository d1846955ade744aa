"""`size.*`: the decoder's shape at uniform width."""

from collections.abc import Sequence
from dataclasses import dataclass

from geoalloc.config.fields import at_least, hashed, positive, unhashed
from geoalloc.errors import require

OWN_BPE = "bpe"


@dataclass
class Size:
    name: str = unhashed("128m")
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
    needs_gpu: bool = unhashed(True)

    def __post_init__(self) -> None:
        for key in ("layers", "hidden", "heads", "width", "multiple"):
            at_least(f"size.{key}", getattr(self, key), 1)
        at_least("size.context", self.context, 2)
        at_least("size.vocab", self.vocab, 257)
        positive("size.rope_theta", self.rope_theta)
        positive("size.norm_eps", self.norm_eps)
        require(
            self.hidden % (2 * self.heads) == 0,
            f"size.hidden={self.hidden} must split into {self.heads} heads of even size.",
        )
        require(
            self.width % self.multiple == 0,
            f"size.width={self.width} must be a multiple of size.multiple={self.multiple}.",
        )

    def parameters(self, widths: Sequence[int]) -> int:
        """Tied embedding, final norm, and per layer: attention, two norms and a gated FFN."""
        per_layer = 4 * self.hidden + 2
        return self.hidden * (self.vocab + 1 + self.layers * per_layer + 3 * sum(widths))

    @property
    def flops_per_token(self) -> int:
        """Of a forward and backward pass: the matrix products, with attention counted as causal."""
        per_layer = 4 * self.hidden + 3 * self.width + self.context
        return 6 * self.hidden * (self.vocab + self.layers * per_layer)
