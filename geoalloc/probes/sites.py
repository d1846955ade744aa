"""Where each block of a transformers decoder keeps its FFN. A new family is a row of `LAYOUTS`."""

from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import nn
from transformers.pytorch_utils import Conv1D

from geoalloc.system.errors import UserError, require


@dataclass(frozen=True)
class Layout:
    """Names of modules: `blocks` within the base model, the others within a block."""

    family: str
    update: str  # its output is what the FFN adds to the residual stream
    projection: str  # the FFN's last linear map
    z: str | None = None  # its input is Z
    # With a parallel residual no module sees Z. It is the block's input plus this one's output.
    attention: str | None = None
    blocks: str = "layers"

    @property
    def names(self) -> list[str]:
        return [name for name in (self.z, self.attention, self.update, self.projection) if name]


# The first row whose modules all exist is used, so a relative of a family needs no row of its own.
# Gemma and OLMo 2 precede Llama: they have its module names too, in other roles.
LAYOUTS = (
    Layout(
        "Gemma 2, 3", "post_feedforward_layernorm", "mlp.down_proj", "pre_feedforward_layernorm"
    ),
    Layout("OLMo 2", "post_feedforward_layernorm", "mlp.down_proj", "mlp"),
    Layout("Llama, Mistral, Qwen, Phi-3", "mlp", "mlp.down_proj", "post_attention_layernorm"),
    Layout("GPT-2", "mlp", "mlp.c_proj", "ln_2", blocks="h"),
    Layout("GPT-NeoX", "mlp", "mlp.dense_4h_to_h", "post_attention_layernorm", "attention"),
    Layout("Phi", "mlp", "mlp.fc2", attention="self_attn"),
)


@dataclass(frozen=True)
class Site:
    """One layer's FFN. The block's output is H, and H = Z + the output of `update`."""

    layout: Layout
    block: nn.Module
    z: nn.Module | None  # exactly one of `z` and `attention` is set; see `Layout`
    attention: nn.Module | None
    update: nn.Module
    projection: nn.Module

    @property
    def transposed(self) -> bool:
        """Whether `projection.weight` is stored as (width, hidden), as in GPT-2."""
        return isinstance(self.projection, Conv1D)

    @property
    def weight(self) -> torch.Tensor:
        """A (hidden, width) view of the projection's weight. Writing to it changes the model."""
        weight = self.projection.get_parameter("weight")
        return weight.T if self.transposed else weight


def ffn_sites(model: Any) -> list[Site]:
    """The FFN of each layer, first to last."""
    require(
        isinstance(model, nn.Module) and hasattr(model, "base_model"),
        f"Expected a transformers model, not a {type(model).__name__}.",
    )
    parallel = getattr(model.config, "use_parallel_residual", False)
    for layout in LAYOUTS:
        if layout.z and layout.attention:  # the family has both forms
            layout = replace(layout, z=None) if parallel else replace(layout, attention=None)
        try:
            blocks = model.base_model.get_submodule(layout.blocks).children()
            sites = [_site(layout, block) for block in blocks]
        except AttributeError:
            continue
        if sites:
            return sites
    wanted = "; ".join(
        f"{row.blocks}.N with {', '.join(row.names)} ({row.family})" for row in LAYOUTS
    )
    raise UserError(
        f"Cannot find the FFNs of {type(model).__name__}. Looked for {wanted}. "
        "Use a decoder of one of these families, or add its row to geoalloc.probes.sites.LAYOUTS."
    )


def _site(layout: Layout, block: nn.Module) -> Site:
    return Site(
        layout,
        block,
        z=block.get_submodule(layout.z) if layout.z else None,
        attention=block.get_submodule(layout.attention) if layout.attention else None,
        update=block.get_submodule(layout.update),
        projection=block.get_submodule(layout.projection),
    )
