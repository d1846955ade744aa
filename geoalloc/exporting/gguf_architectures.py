"""Which of llama.cpp's architectures computes a model exactly, and with what weights.

Most of them take one FFN width for all layers. Uneven widths therefore borrow an architecture that
takes a list, and that is the same network or can be set to be.
"""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from gguf import GGUFWriter

from geoalloc.errors import UserError

BLOCK = 32  # llama.cpp quantises a model only if every row's length is a multiple of it
_TAPS = 4  # of Qwen3-Next's convolution


@dataclass
class Draft:
    """A model on its way into a GGUF file."""

    config: Any  # transformers'
    weights: dict[str, np.ndarray]  # by the module's name in transformers
    widths: list[int]  # one for each of the file's layers
    writer: GGUFWriter
    additions: list[str] = field(default_factory=list)  # what it stores that was not trained

    @property
    def layers(self) -> list[str]:
        return [f"model.layers.{index}" for index in range(len(self.widths))]

    def add_zeros(self, parent: str, shapes: Mapping[str, tuple[int, ...]]) -> None:
        for name, shape in shapes.items():
            self.weights[f"{parent}.{name}"] = np.zeros(shape, np.float32)


@dataclass(frozen=True)
class Architecture:
    name: str  # llama.cpp's
    # Rearranges the weights, and writes the keys that only this architecture reads.
    adapt: Callable[[Draft], None] = lambda _: None


def architecture_for(config: Any) -> Architecture:
    even = len(set(config.ffn_widths)) == 1
    match config.model_type:
        case "mistral" if config.sliding_window < config.max_position_embeddings:
            if even:
                return Architecture("mimo2", _windowed)
            why = (
                "those that take both a width for each layer and a window shorter than the "
                "context add norms that Mistral lacks"
            )
        case "llama" | "mistral":
            return Architecture("llama" if even else "deci", _interleaved)
        case "qwen3" if even:
            return Architecture("qwen3")
        case "qwen3" if config.tie_word_embeddings:
            return Architecture("openelm", _fused)
        case "qwen3":
            return Architecture("qwen3next", _hybrid)
        case "gemma3_text":
            if even:
                return Architecture("gemma3", _gemma)
            why = "gemma3 takes one FFN width, and gemma4 also normalises attention's values"
        case "olmo2":
            if even:
                return Architecture("olmo2", _own_output_layer)
            why = "all that take a width for each layer put a norm before the FFN, unlike OLMo 2"
        case "arcee":
            why = "none joins RMS norms and rotary positions with an FFN of exact GELU and no gate"
        case other:
            why = f"geoalloc knows of none for {other} models"
    raise UserError(
        f"No architecture of llama.cpp computes this run's model: {why}. Use format=compact."
    )


def _interleaved(draft: Draft) -> None:
    """transformers rotates a head's output i with i + half; these rotate 2i with 2i + 1."""
    for name, weight in draft.weights.items():
        if name.endswith(("q_proj", "k_proj")):
            halves = weight.reshape(-1, 2, draft.config.head_dim // 2, weight.shape[1])
            draft.weights[name] = halves.swapaxes(1, 2).reshape(weight.shape)


def _fused(draft: Draft) -> None:
    """OpenELM is a tied Qwen 3 with one matrix for queries, keys and values."""
    for layer in draft.layers:
        parts = [draft.weights.pop(f"{layer}.self_attn.{part}_proj") for part in "qkv"]
        draft.weights[f"{layer}.self_attn.qkv_proj"] = np.concatenate(parts)


def _hybrid(draft: Draft) -> None:
    """Qwen3-Next has Qwen 3's attention, its own output layer, and a shared expert of any width.

    It multiplies attention's result and that expert's by the sigmoid of a gate. With zero weights
    the sigmoid is exactly one half, which a doubled output matrix undoes. Its routed expert is all
    zeros, and so is the recurrent layer that must come before each attention layer.
    """
    hidden, writer = draft.config.hidden_size, draft.writer
    idle = state = BLOCK  # the sizes of the parts of zeros
    draft.widths = [width for trained in draft.widths for width in (idle, trained)]
    draft.weights = weights = {
        re.sub(r"\d+", lambda index: str(2 * int(index[0]) + 1), name): weight
        for name, weight in draft.weights.items()
    }
    ffn = {"gate_proj": (idle, hidden), "up_proj": (idle, hidden), "down_proj": (hidden, idle)}
    for recurrent, layer in zip(draft.layers[::2], draft.layers[1::2], strict=True):
        attention, mlp = f"{layer}.self_attn", f"{layer}.mlp"
        queries = weights[f"{attention}.q_proj"].reshape(-1, draft.config.head_dim, hidden)
        with_gates = np.concatenate([queries, np.zeros_like(queries)], axis=1)  # head by head
        weights[f"{attention}.q_proj"] = with_gates.reshape(-1, hidden)
        for name in (f"{attention}.o_proj", f"{mlp}.down_proj"):
            weights[name] = 2 * weights[name]
        for matrix in ffn:
            weights[f"{mlp}.shared_expert.{matrix}"] = weights.pop(f"{mlp}.{matrix}")
        for each in (mlp, f"{recurrent}.mlp"):
            draft.add_zeros(each, {"gate": (1, hidden), "shared_expert_gate": (hidden,)})
            draft.add_zeros(f"{each}.experts", {name: (1, *shape) for name, shape in ffn.items()})
        draft.add_zeros(f"{recurrent}.mlp.shared_expert", ffn)
        draft.add_zeros(recurrent, _recurrent_shapes(hidden, state))
    writer.add_full_attention_interval(2)
    writer.add_expert_count(1)
    writer.add_expert_used_count(1)
    writer.add_expert_feed_forward_length(idle)
    writer.add_ssm_conv_kernel(_TAPS)
    writer.add_ssm_state_size(state)
    writer.add_ssm_inner_size(state)
    writer.add_ssm_time_step_rank(1)  # its name for the heads of values
    writer.add_ssm_group_count(1)
    draft.additions.append("zeros for its gates, experts and recurrent layers")


def _recurrent_shapes(hidden: int, state: int) -> dict[str, tuple[int, ...]]:
    """Of a Qwen3-Next layer with one head of linear attention, but for its FFN."""
    return {
        "input_layernorm": (hidden,),
        "post_attention_layernorm": (hidden,),
        "linear_attn.in_proj_qkv": (3 * state, hidden),
        "linear_attn.in_proj_z": (state, hidden),
        "linear_attn.in_proj_ba": (2, hidden),
        "linear_attn.conv1d": (3 * state, _TAPS),
        "linear_attn.dt_proj": (1,),
        "linear_attn.A_log": (1,),
        "linear_attn.norm": (state,),
        "linear_attn.out_proj": (hidden, state),
    }


def _gemma(draft: Draft) -> None:
    config, writer = draft.config, draft.writer
    for name, weight in draft.weights.items():
        if name.endswith("norm"):
            draft.weights[name] = 1 + weight  # llama.cpp stores the whole gain
    kinds = [*config.layer_types, "full_attention"]
    period = kinds.index("full_attention") + 1
    if period == len(kinds):
        _add_idle_layer(draft)
    writer.add_sliding_window(config.sliding_window)
    writer.add_sliding_window_pattern(period)
    writer.add_rope_freq_base_swa(config.rope_parameters["sliding_attention"]["rope_theta"])
    if config.final_logit_softcapping:
        writer.add_final_logit_softcapping(config.final_logit_softcapping)


def _windowed(draft: Draft) -> None:
    """llama.cpp's Llama has no window. MiMo 2, without its experts, is a Llama that has one."""
    config, writer = draft.config, draft.writer
    _own_output_layer(draft)
    _add_idle_layer(draft)
    writer.add_sliding_window(config.sliding_window)
    writer.add_sliding_window_pattern([True] * config.num_hidden_layers + [False])
    writer.add_rope_freq_base_swa(config.rope_parameters["rope_theta"])
    writer.add_expert_feed_forward_length(0)


def _add_idle_layer(draft: Draft) -> None:
    """llama.cpp aborts on a model whose every layer has a window."""
    last = f"{draft.layers[-1]}."
    shapes = {
        name.removeprefix(last): weight.shape
        for name, weight in draft.weights.items()
        if name.startswith(last)
    }
    draft.widths.append(draft.widths[-1])
    draft.add_zeros(draft.layers[-1], shapes)
    draft.additions.append("a last layer of zeros, which has no window")


def _own_output_layer(draft: Draft) -> None:
    if "lm_head" not in draft.weights:
        draft.weights["lm_head"] = draft.weights["model.embed_tokens"]
        draft.additions.append("a copy of the embedding as its output layer")
