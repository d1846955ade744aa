"""One view of the tokenizers that people hand us."""

from collections.abc import Callable, Sequence
from copy import deepcopy
from dataclasses import dataclass
from functools import partial
from typing import Any

from geoalloc.errors import require


@dataclass(frozen=True)
class Vocabulary:
    encode: Callable[[str], Sequence[int]] | None = None  # it gives no special token
    opening: Sequence[int] = ()  # what comes before a text: BOS for Llama, nothing for GPT-2
    end: int | None = None  # the end-of-text token
    special: Sequence[int] = ()


def vocabulary(tokenizer: Any) -> Vocabulary:
    """Of a transformers, tokenizers or tiktoken tokenizer, a function of text, or None."""
    if tokenizer is None:
        return Vocabulary()
    if hasattr(tokenizer, "all_special_ids"):
        return _of_transformers(tokenizer)
    if hasattr(tokenizer, "encode_ordinary"):
        return _of_tiktoken(tokenizer)
    if hasattr(tokenizer, "get_added_tokens_decoder"):
        from transformers import PreTrainedTokenizerFast

        added = tokenizer.get_added_tokens_decoder().values()
        special = [token.content for token in added if token.special]
        return _of_transformers(
            PreTrainedTokenizerFast(tokenizer_object=tokenizer, extra_special_tokens=special)
        )
    encode = getattr(tokenizer, "encode", tokenizer)
    require(
        callable(encode) and not isinstance(tokenizer, str),
        "tokenizer must be a tokenizer, a function from text to token ids, or None if the texts "
        f"are ids already, not {tokenizer!r:.40}.",
    )
    return Vocabulary(encode)


def _of_transformers(tokenizer: Any) -> Vocabulary:
    backend = getattr(tokenizer, "backend_tokenizer", None)
    if backend and getattr(backend.model, "dropout", None):
        tokenizer = deepcopy(tokenizer)  # the caller may still train with it
        tokenizer.backend_tokenizer.model.dropout = None

    def encode(text: str, *, framed: bool) -> list[int]:
        # split_special_tokens keeps a literal "<|endoftext|>" in the text as text.
        options = {"add_special_tokens": framed, "split_special_tokens": True, "verbose": False}
        return list(tokenizer(text, **options)["input_ids"])

    plain, framed = encode("a", framed=False), encode("a", framed=True)
    require(plain, "The tokenizer turns text into no tokens. Check that its files are complete.")
    opening = framed[: framed.index(plain[0])]
    end, special = tokenizer.eos_token_id, tokenizer.all_special_ids
    return Vocabulary(partial(encode, framed=False), opening, end, special)


def _of_tiktoken(encoding: Any) -> Vocabulary:
    special = [*map(encoding.encode_single_token, getattr(encoding, "special_tokens_set", ()))]
    try:
        end = encoding.eot_token
    except (KeyError, AttributeError):  # an encoding need not have one
        end = None
    return Vocabulary(
        encoding.encode_ordinary, (), end, special if end is None else [*special, end]
    )
