"""Language models as people write them, with nothing from transformers."""

from types import SimpleNamespace

import torch
from torch import nn
from torch.nn import functional

from tests.references import VOCAB

WIDTH = 32


class Attention(nn.Module):
    def __init__(self, dropout=0.0):
        super().__init__()
        self.qkv, self.out = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH)
        self.dropout = nn.Dropout(dropout)

    def forward(self, x):
        mixed = functional.scaled_dot_product_attention(*self.qkv(x).chunk(3, -1), is_causal=True)
        return self.dropout(self.out(mixed))


def dense(width=48, dropout=0.0):
    """An FFN whose class says nothing of what it is."""
    layers = nn.Linear(WIDTH, width), nn.GELU(), nn.Linear(width, WIDTH), nn.Dropout(dropout)
    return nn.Sequential(*layers)


class Block(nn.Module):
    """As in nanoGPT."""

    def __init__(self, dropout=0.0):
        super().__init__()
        self.ln_1, self.attn = nn.LayerNorm(WIDTH), Attention(dropout)
        self.ln_2, self.mlp = nn.LayerNorm(WIDTH), dense(dropout=dropout)

    def forward(self, x):
        x = x + self.attn(self.ln_1(x))
        return x + self.mlp(self.ln_2(x))


class GPT(nn.Module):
    """nanoGPT's interface: `forward(idx, targets=None)` gives logits and a loss."""

    def __init__(self, block=Block, layers=2, seed=0):
        super().__init__()
        self.config = SimpleNamespace(block_size=64)
        with torch.random.fork_rng():
            torch.manual_seed(seed)
            parts = {
                "wte": nn.Embedding(VOCAB, WIDTH),
                "wpe": nn.Embedding(self.config.block_size, WIDTH),
                "h": nn.ModuleList(block() for _ in range(layers)),
            }
            self.transformer, self.lm_head = nn.ModuleDict(parts), nn.Linear(WIDTH, VOCAB)

    def through_blocks(self, x):
        for block in self.transformer.h:
            x = block(x)
        return x

    def forward(self, idx, targets=None):
        positions = torch.arange(idx.shape[1], device=idx.device)
        x = self.transformer.wte(idx) + self.transformer.wpe(positions)
        logits = self.lm_head(self.through_blocks(x))
        if targets is None:
            return logits[:, [-1]], None
        return logits, functional.cross_entropy(logits.flatten(0, 1), targets.flatten())


def block_of(forward, **parts):
    """A maker of blocks that hold fresh `parts`, and run `forward(self, x)`."""

    def build(self):
        nn.Module.__init__(self)
        for name, part in parts.items():
            setattr(self, name, part())

    return type("Unit", (nn.Module,), {"__init__": build, "forward": forward})
