"""A run's tokenizer in GGUF's terms, if llama.cpp would give the same ids.

A GGUF file holds the tokens and the merges, but only the name of the rule that cuts text into
words. So the tokenizer must follow one of the rules that are built into llama.cpp.
"""

import json
from pathlib import Path
from typing import Any

from gguf import GGUFWriter, TokenType
from tokenizers import Tokenizer
from tokenizers.pre_tokenizers import ByteLevel

from geoalloc.errors import require

_GPT2_WORDS = {"type": "ByteLevel", "add_prefix_space": False, "use_regex": True}
_RULES = {  # by llama.cpp's name: the steps of the pre-tokenizer
    "gpt-2": [_GPT2_WORDS],
    "smollm": [{"type": "Digits", "individual_digits": True}, _GPT2_WORDS],
}
# It has every byte that a visible character, a tab or a line break can have in UTF-8.
_PRINTABLE = "\t\r\n" + "".join(filter(str.isprintable, map(chr, range(0x10100))))
_BPE_OPTIONS = ("continuing_subword_prefix", "end_of_word_suffix", "ignore_merges")
_MATCHING_OPTIONS = ("lstrip", "rstrip", "single_word")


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
