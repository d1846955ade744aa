"""A Llama decoder whose every block has its own FFN width."""

import copy
from collections.abc import Callable, Sequence
from typing import Any

import torch
from transformers import LlamaConfig, LlamaForCausalLM
from transformers.initialization import no_init_weights
from transformers.models.llama.modeling_llama import LlamaMLP

from geoalloc.config.size import Size


class VariableWidthLlamaForCausalLM(LlamaForCausalLM):
    """Stock Llama, with block l's MLP at `config.ffn_widths[l]`."""

    def __init__(self, config: LlamaConfig) -> None:
        super().__init__(config)
        for block, width in zip(self.model.layers, config.ffn_widths, strict=True):
            own = copy.copy(config)
            own.intermediate_size = width
            block.mlp = LlamaMLP(own)


def build_decoder(size: Size, widths: Sequence[int], end_of_text: int | None = None) -> Any:
    """A decoder with uninitialised weights."""
    config = LlamaConfig(
        architectures=[VariableWidthLlamaForCausalLM.__name__],
        vocab_size=size.vocab,
        hidden_size=size.hidden,
        intermediate_size=size.width,
        ffn_widths=list(widths),
        num_hidden_layers=size.layers,
        num_attention_heads=size.heads,
        max_position_embeddings=size.context,
        rms_norm_eps=size.norm_eps,
        rope_parameters={"rope_type": "default", "rope_theta": size.rope_theta},
        tie_word_embeddings=True,
        bos_token_id=end_of_text,
        eos_token_id=end_of_text,
        attn_implementation="sdpa",
    )
    with no_init_weights():
        model = VariableWidthLlamaForCausalLM(config)
    model.tie_weights()
    return model


def run_block(block: Any, states: torch.Tensor, rotation: Any) -> torch.Tensor:
    # Given no mask, SDPA runs with is_causal=True, which the flash kernel needs. The model's
    # own forward builds a mask whenever it is compiled.
    return block(states, attention_mask=None, position_embeddings=rotation)


def hidden_states(
    model: Any, tokens: torch.Tensor, run: Callable[..., torch.Tensor] = run_block
) -> torch.Tensor:
    """The input of the output layer, (batch, length, hidden), for unpadded `tokens`."""
    stack = model.model
    states = stack.embed_tokens(tokens)
    positions = torch.arange(tokens.shape[1], device=tokens.device)[None]
    rotation = stack.rotary_emb(states, position_ids=positions)
    for block in stack.layers:
        states = run(block, states, rotation)
    return stack.norm(states)
