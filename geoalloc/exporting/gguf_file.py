"""A run as one float32 GGUF file, which llama.cpp loads."""

from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import gguf
import numpy as np

from geoalloc import runs
from geoalloc.errors import require
from geoalloc.exporting.gguf_architectures import BLOCK, Draft, architecture_for
from geoalloc.exporting.gguf_vocabulary import add_vocabulary
from geoalloc.model.padding import padded_weights
from geoalloc.model.saving import TOKENIZER

_MAX_LAYERS = 512
_SUFFIXES = {"ssm_a": "", "ssm_dt": ".bias"}  # of the tensors that are not called weights


@dataclass(frozen=True)
class Written:
    architecture: str  # llama.cpp's name for it
    values: int  # in all its tensors
    additions: list[str]  # what those hold besides the trained weights


class _Tensor(np.ndarray):
    def tofile(self, file: Any, *_: Any, **__: Any) -> None:
        """NumPy's own drops the cause of a failed write, and can miss that a short one failed."""
        file.write(self.data)


def save_gguf(model: Any, run: runs.Run, path: Path) -> Written:
    config, identity = model.config, run.identity
    architecture = architecture_for(config)
    writer = gguf.GGUFWriter(path, architecture.name)
    # llama.cpp changes a tokenizer's rules if it finds certain words in the name.
    writer.add_name("geoalloc")
    writer.add_description(
        f"{identity.allocation}, size {identity.size}, seed {identity.seed}, "
        f"protocol {identity.protocol}"
    )
    add_vocabulary(writer, run.folder / TOKENIZER, config.vocab_size, config.eos_token_id)
    widths = [width + -width % BLOCK for width in config.ffn_widths]
    weights = {
        name.removesuffix(".weight"): weight.numpy()
        for name, weight in padded_weights(model, widths).items()
    }
    draft = Draft(config, weights, widths, writer)
    if widths != config.ffn_widths:
        draft.additions.append(f"zeros that pad each FFN to a multiple of {BLOCK}, for quantising")
    architecture.adapt(draft)
    _add_shape(draft)
    _add_tensors(draft)
    with closing(writer):
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
    values = sum(weight.size for weight in draft.weights.values())
    return Written(architecture.name, values, draft.additions)


def _add_tensors(draft: Draft) -> None:
    known = {name: member for member, name in gguf.MODEL_ARCH_NAMES.items()}
    names = gguf.get_tensor_name_map(known[draft.writer.arch], len(draft.widths))
    for module, weight in draft.weights.items():
        name = names[module]
        suffix = _SUFFIXES.get(name.rpartition(".")[2], ".weight")
        draft.writer.add_tensor(name + suffix, np.ascontiguousarray(weight).view(_Tensor))
    draft.writer.add_file_type(gguf.LlamaFileType.ALL_F32)


def _add_shape(draft: Draft) -> None:
    config, widths, writer = draft.config, draft.widths, draft.writer
    require(
        len(widths) <= _MAX_LAYERS,
        f"This run needs {len(widths)} layers in llama.cpp, which takes up to {_MAX_LAYERS}. "
        "Use format=compact.",
    )
    writer.add_block_count(len(widths))
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(widths if len(set(widths)) > 1 else widths[0])
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_vocab_size(config.vocab_size)
    rope = config.rope_parameters
    writer.add_rope_freq_base(rope.get("full_attention", rope)["rope_theta"])
