"""A stock transformers decoder whose every block has its own FFN width, which may be 0."""

import copy
import functools
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from transformers import CONFIG_MAPPING, MODEL_FOR_CAUSAL_LM_MAPPING
from transformers.initialization import no_init_weights

from geoalloc.model.size import FAMILIES, Family, Size, family_of

_PREFIX = "VariableWidth"
_SLIDING, _GLOBAL = "sliding_attention", "full_attention"


class NoFFN(nn.Module):
    """The FFN of width 0. It has no weights, where empty ones would trouble many an optimiser."""

    def forward(self, states: Tensor) -> Tensor:
        return torch.zeros_like(states)


def stock_class(family: Family) -> Any:
    return MODEL_FOR_CAUSAL_LM_MAPPING[CONFIG_MAPPING[family.model_type]]


@functools.cache
def variable_width_class(family: Family) -> Any:
    """A subclass of the family's causal LM whose FFN l has width `config.ffn_widths[l]`."""
    stock = stock_class(family)

    def __init__(self: Any, config: Any) -> None:
        stock.__init__(self, config)
        for block, width in zip(self.model.layers, config.ffn_widths, strict=True):
            own = copy.copy(config)
            own.intermediate_size = width
            block.mlp = type(block.mlp)(own) if width else NoFFN()
            for norm in () if width else family.ffn_norms:
                setattr(block, norm, nn.Identity())

    return type(_PREFIX + stock.__name__, (stock,), {"__init__": __init__, "__module__": __name__})


def __getattr__(name: str) -> Any:
    """Let pickle find the classes that `variable_width_class` makes."""
    if name.startswith(_PREFIX):
        for family in FAMILIES.values():
            if variable_width_class(family).__name__ == name:
                return variable_width_class(family)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def build_decoder(size: Size, widths: Sequence[int], end_of_text: int | None = None) -> Any:
    """A decoder with uninitialised weights."""
    size.require_own_shape()
    family = FAMILIES[size.family]
    model_class = variable_width_class(family)
    config = CONFIG_MAPPING[family.model_type](
        architectures=[model_class.__name__],
        vocab_size=size.vocab,
        hidden_size=size.hidden,
        intermediate_size=size.width,
        ffn_widths=list(widths),
        num_hidden_layers=size.layers,
        num_attention_heads=size.heads,
        num_key_value_heads=size.kv_heads or size.heads,
        max_position_embeddings=size.context,
        rms_norm_eps=size.norm_eps,
        tie_word_embeddings=size.tied,
        bos_token_id=end_of_text,
        eos_token_id=end_of_text,
        pad_token_id=None,  # Gemma's and OLMo's defaults would cut a real token's gradient
        attn_implementation="sdpa",
        **_family_settings(size, family),
    )
    with no_init_weights():
        model = model_class(config)
    model.tie_weights()
    return model


def _family_settings(size: Size, family: Family) -> dict[str, Any]:
    head = size.hidden // size.heads
    rope = {"rope_type": "default", "rope_theta": size.rope_theta}
    settings: dict[str, Any] = {"head_dim": head, "rope_parameters": rope}
    if family.activation:
        settings["hidden_act"] = family.activation
    if family.windowed:
        settings["sliding_window"] = size.window
    if family.global_rope_ratio:
        far = {**rope, "rope_theta": size.rope_theta * family.global_rope_ratio}
        settings["rope_parameters"] = {_SLIDING: rope, _GLOBAL: far}
    if family.can_cap_logits:
        settings["final_logit_softcapping"] = size.logit_cap and float(size.logit_cap)
    if hasattr(CONFIG_MAPPING[family.model_type], "query_pre_attn_scalar"):
        settings["query_pre_attn_scalar"] = head  # its default suits heads of 256 only
    return settings


def padded_weights(model: Any, widths: Sequence[int]) -> dict[str, Tensor]:
    """The model's weights by name, with FFN l padded to `widths[l]` by neurons of zeros.

    A block without an FFN gains one, and its norms, all of zeros.
    """
    weights = {name: weight.detach() for name, weight in model.named_parameters()}
    trained = model.config.ffn_widths
    whole_block = model.model.layers[trained.index(max(trained))]
    for layer, width in enumerate(widths):
        for part, like in whole_block.named_parameters():
            name, shape = f"model.layers.{layer}.{part}", list(like.shape)
            if part.startswith("mlp."):
                shape[1 if "down_proj" in part else 0] = width
            padded = like.new_zeros(shape)
            if name in weights:
                padded[tuple(map(slice, weights[name].shape))] = weights[name]
            weights[name] = padded
    return weights


def run_block(block: Any, states: Tensor, rotation: Any, mask: Tensor | None = None) -> Tensor:
    # Given no mask, SDPA runs with is_causal=True, which the flash kernel needs. The model's
    # own forward builds a mask whenever it is compiled.
    return block(states, attention_mask=mask, position_embeddings=rotation)


@contextmanager
def _without_tf32() -> Iterator[None]:
    """Older transformers take rotary angles from a matrix product, which TF32 would blur."""
    before = torch.get_float32_matmul_precision()
    torch.set_float32_matmul_precision("highest")
    try:
        yield
    finally:
        torch.set_float32_matmul_precision(before)


def hidden_states(model: Any, tokens: Tensor, run: Callable[..., Tensor] = run_block) -> Tensor:
    """The input of the output layer, (batch, length, hidden), for unpadded `tokens`."""
    stack, config = model.model, model.config
    family = family_of(config.model_type)
    states = stack.embed_tokens(tokens)
    positions = torch.arange(tokens.shape[1], device=tokens.device)[None]
    with _without_tf32():
        if family.global_rope_ratio:
            kinds = config.layer_types
            rotations = {kind: stack.rotary_emb(states, positions, kind) for kind in set(kinds)}
        else:
            kinds = [_SLIDING if family.windowed else _GLOBAL] * len(stack.layers)
            rotations = {kinds[0]: stack.rotary_emb(states, position_ids=positions)}
    masks = {}
    if family.windowed and tokens.shape[1] > config.sliding_window:
        behind = positions.T - positions
        masks[_SLIDING] = ((behind >= 0) & (behind < config.sliding_window))[None, None]
    for block, kind in zip(stack.layers, kinds, strict=True):
        states = run(block, states, rotations[kind], masks.get(kind))
    return stack.norm(states)
