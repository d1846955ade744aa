"""A run as one float32 GGUF file, which llama.cpp loads.

The file holds the tokens and the merges, but only the name of the rule that cuts text into words.
So the tokenizer must follow one of the rules that are built into llama.cpp.
"""

import json
from contextlib import closing
from pathlib import Path
from typing import Any

import gguf
import numpy as np
from gguf import GGUFWriter, TokenType
from tokenizers import Tokenizer
from tokenizers.pre_tokenizers import ByteLevel

from geoalloc import runs
from geoalloc.errors import require
from geoalloc.exporting.gguf_architectures import BLOCK, Draft, architecture_for
from geoalloc.model.decoder import padded_weights
from geoalloc.model.saving import TOKENIZER

_MAX_LAYERS = 512
_SUFFIXES = {"ssm_a": "", "ssm_dt": ".bias"}  # of the tensors that are not called weights

_GPT2_WORDS = {"type": "ByteLevel", "add_prefix_space": False, "use_regex": True}
_RULES = {  # by llama.cpp's name: the steps of the pre-tokenizer
    "gpt-2": [_GPT2_WORDS],
    "smollm": [{"type": "Digits", "individual_digits": True}, _GPT2_WORDS],
}
# It has every byte that a visible character, a tab or a line break can have in UTF-8.
_PRINTABLE = "\t\r\n" + "".join(filter(str.isprintable, map(chr, range(0x10100))))
_BPE_OPTIONS = ("continuing_subword_prefix", "end_of_word_suffix", "ignore_merges")
_MATCHING_OPTIONS = ("lstrip", "rstrip", "single_word")


class _Tensor(np.ndarray):
    def tofile(self, file: Any, *_: Any, **__: Any) -> None:
        """NumPy's own drops the cause of a failed write, and can miss that a short one failed."""
        file.write(self.data)


def write_gguf(run: runs.Run, model: Any, path: Path) -> list[str]:
    """Write the file, and return the notes for the user."""
    config, identity = model.config, run.identity
    architecture = architecture_for(config)
    writer = GGUFWriter(path, architecture.name)
    # llama.cpp changes a tokenizer's rules if it finds certain words in the name.
    writer.add_name("geoalloc")
    writer.add_description(
        f"{identity.allocation}, size {identity.size}, seed {identity.seed}, "
        f"protocol {identity.protocol}"
    )
    add_vocabulary(writer, run.folder / TOKENIZER, config.vocab_size, config.eos_token_id)
    # Few of llama.cpp's architectures take a width of 0, so a layer with no FFN gets one of zeros.
    widths = [width + -width % BLOCK or BLOCK for width in config.ffn_widths]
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
    return _notes(draft, model, identity.parameters, path)


def _notes(draft: Draft, model: Any, trained: int, path: Path) -> list[str]:
    notes = [
        f"{trained:,} trained parameters, in {path.stat().st_size / 1e6:,.1f} MB.",
        f"llama.cpp runs it as {draft.writer.arch}.",
    ]
    if extra := sum(weight.size for weight in draft.weights.values()) - trained:
        notes.append(
            f"The file adds {extra:,} values (+{extra / trained:.1%}), which change no result: "
            f"{', and '.join(draft.additions)}."
        )
    if unowned := model.generation_config.suppress_tokens:
        notes.append(
            f"{len(unowned):,} rows of the vocabulary belong to no token. llama.cpp does not bar "
            "them, and prints nothing if it samples one."
        )
    return notes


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


def add_vocabulary(writer: GGUFWriter, path: Path, rows: int, end_of_text: int) -> None:
    """Rows that no token owns stay, so that every probability is the one that was trained."""
    tokenizer = Tokenizer.from_file(str(path))
    described = json.loads(tokenizer.to_str())  # in today's layout, whatever wrote the file
    rule = _rule(described)
    texts = {index: text for text, index in tokenizer.get_vocab().items()}
    kinds = dict.fromkeys(texts, TokenType.NORMAL)
    kinds |= dict.fromkeys([end_of_text, *tokenizer.get_added_tokens_decoder()], TokenType.CONTROL)
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre(rule)
    writer.add_token_list([texts.get(row, f"[PAD{row}]") for row in range(rows)])
    writer.add_token_types([kinds.get(row, TokenType.UNUSED) for row in range(rows)])
    writer.add_token_merges([" ".join(pair) for pair in described["model"]["merges"]])
    writer.add_bos_token_id(end_of_text)
    writer.add_eos_token_id(end_of_text)
    writer.add_add_bos_token(False)  # training puts nothing before a document


def _rule(described: dict[str, Any]) -> str:
    """llama.cpp's name for the pre-tokenizer. It refuses a tokenizer whose ids would differ."""

    def need(condition: object, otherwise: str) -> None:
        require(
            condition,
            f"llama.cpp would not give the ids of this run's tokenizer, which {otherwise}. "
            "Use format=compact.",
        )

    model, cutter = described["model"], described["pre_tokenizer"] or {}
    need(model["type"] == "BPE", f"is a {model['type']} model and not a byte-level BPE")
    normaliser = described["normalizer"]
    need(not normaliser, f"first normalises the text ({normaliser and normaliser['type']})")
    steps = [
        {key: value for key, value in step.items() if key != "trim_offsets"}  # it moves no id
        for step in cutter.get("pretokenizers", [cutter])
    ]
    names = [name for name, known in _RULES.items() if known == steps]
    need(names, "cuts text into words by another rule than GPT-2's or SmolLM's")
    need(model["merges"], "has no merges")
    # Both drop a byte that has no token, but only `tokenizers` then merges across the gap.
    spelt = ByteLevel(add_prefix_space=False, use_regex=False).pre_tokenize_str(_PRINTABLE)[0][0]
    need(set(spelt) <= model["vocab"].keys(), "lacks a token for some bytes of printable text")
    for option in _BPE_OPTIONS:
        need(not model[option], f"sets {option}")
    for token in described["added_tokens"]:
        # The two settle differently which of two overlapping tokens wins.
        need(token["special"], f"finds {token['content']!r} in the text before it merges")
        for option in _MATCHING_OPTIONS:
            need(not token[option], f"sets {option} on the token {token['content']!r}")
    return names[0]
