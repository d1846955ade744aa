"""The fast path: families whose Z can be read in one pass, with no block run twice.

A family needs a row in `LAYOUTS` only to be measured faster, or when it is quantised. A wrong row
does no harm: Z + the FFN's update = H is checked before a row is used, and on every sequence.
"""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import nn

from geoalloc.errors import require
from geoalloc.probes.anatomy import unwrapped
from geoalloc.probes.running import run
from geoalloc.probes.trials import floats, require_finite


@dataclass(frozen=True)
class Layout:
    """The names, within one of a family's blocks, of the modules that see Z and the update."""

    family: str
    update: str  # its output is what the FFN adds to the residual stream
    projection: str  # the FFN's last linear map
    z: str | None = None  # its input is Z
    # With a parallel residual no module sees Z. It is the block's input plus this one's output.
    attention: str | None = None

    @property
    def names(self) -> list[str]:
        return [name for name in (self.z, self.attention, self.update, self.projection) if name]


# The first row whose modules all exist is tried, so a relative of a family needs no row of its own.
# Gemma and OLMo 2 precede Llama: they have its module names too, in other roles.
LAYOUTS = (
    Layout(
        "Gemma 2, 3", "post_feedforward_layernorm", "mlp.down_proj", "pre_feedforward_layernorm"
    ),
    Layout("OLMo 2", "post_feedforward_layernorm", "mlp.down_proj", "mlp"),
    Layout("Llama, Mistral, Qwen, Phi-3", "mlp", "mlp.down_proj", "post_attention_layernorm"),
    Layout("GPT-2", "mlp", "mlp.c_proj", "ln_2"),
    Layout("GPT-NeoX", "mlp", "mlp.dense_4h_to_h", "post_attention_layernorm", "attention"),
    Layout("Phi", "mlp", "mlp.fc2", attention="self_attn"),
)


def known_layout(model: Any, ids: np.ndarray) -> tuple[Layout, list[nn.Module]] | None:
    """A transformers model's layout and blocks, if each block has its names and adds up."""
    blocks = _blocks_by_name(model)
    layout = _layout_by_names(model, blocks) if blocks else None
    if layout is None:
        return None
    agreed: list[bool] = []
    with ExitStack() as hooks:
        for block in blocks:
            hooks.enter_context(_summands(layout, block, lambda *sum: agreed.append(_add_up(*sum))))
        run(model, ids)
    return (layout, blocks) if agreed == [True] * len(blocks) else None


def reading_by_layout(
    layout: Layout, block: nn.Module, where: str, keep: Callable[[torch.Tensor, torch.Tensor], None]
) -> AbstractContextManager[None]:
    """Hooks that pass Z and H to `keep` as the block returns. `where` names it in errors."""

    def check(terms: list[torch.Tensor], h: torch.Tensor) -> None:
        require_finite(where, [*terms, h])
        z = f"the input of {layout.z}" if layout.z else f"the block's input plus {layout.attention}"
        require(
            _add_up(terms, h),
            f"{where} cannot be read: Z ({z}) plus the update (the output of "
            f"{layout.update}) is not the block's output, as it is in {layout.family}.",
        )
        keep(torch.stack([term.float() for term in terms[:-1]]).sum(dim=0), h)

    return _summands(layout, block, check)


def _blocks_by_name(model: Any) -> list[nn.Module]:
    """The blocks, found without looking at a weight, so that quantised models pass too."""
    for path in ("layers", "h", "language_model.layers", "model.layers"):
        with suppress(AttributeError):
            return [*map(unwrapped, model.base_model.get_submodule(path).children())]
    return []


def _layout_by_names(model: Any, blocks: list[nn.Module]) -> Layout | None:
    parallel = getattr(model.config, "use_parallel_residual", False)
    shared = set.intersection(*({name for name, _ in block.named_modules()} for block in blocks))
    for layout in LAYOUTS:
        if layout.z and layout.attention:  # the family has both forms
            layout = replace(layout, z=None) if parallel else replace(layout, attention=None)
        if shared.issuperset(layout.names):
            return layout
    return None


@contextmanager
def _summands(
    layout: Layout, block: nn.Module, keep: Callable[[list[torch.Tensor], torch.Tensor], None]
) -> Iterator[None]:
    """As the block returns, `keep` gets the terms of Z with the update last, and then H."""
    terms: list[torch.Tensor] = []
    updates: list[torch.Tensor] = []

    def states(value: Any) -> torch.Tensor:
        return floats(value)[0].to("cpu", copy=True)

    def read_input(module: Any, args: tuple, kwargs: dict[str, Any]) -> None:
        terms.append(states((args, kwargs)))

    def finish(module: Any, args: tuple, output: Any) -> None:
        keep([*terms, *updates], states(output))
        terms.clear()
        updates.clear()

    with ExitStack() as hooks:
        first = block.get_submodule(layout.z or "")
        hooks.enter_context(first.register_forward_pre_hook(read_input, with_kwargs=True))
        for name, kept in ((layout.attention, terms), (layout.update, updates)):
            if name:
                hook = lambda module, args, output, kept=kept: kept.append(states(output))  # noqa: E731
                hooks.enter_context(block.get_submodule(name).register_forward_hook(hook))
        hooks.enter_context(block.register_forward_hook(finish))
        yield


def _add_up(terms: list[torch.Tensor], h: torch.Tensor) -> bool:
    """Whether `terms` add up to `h`, in every coordinate, to the rounding of their dtype.

    A bound on norms would be too loose: a few huge coordinates of Z can hide a whole update.
    """
    if len(terms) < 2 or any(term.shape != h.shape for term in terms):
        return False
    precision = max((torch.finfo(states.dtype) for states in (*terms, h)), key=lambda f: f.eps)
    stacked = torch.stack([term.double() for term in terms])
    bound = 2 * precision.eps * stacked.abs().sum(dim=0) + precision.tiny
    return bool(((stacked.sum(dim=0) - h).abs() <= bound).all())
