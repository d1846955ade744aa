"""From held-out texts to seeded token sequences, and to the tokens of each that make a cloud."""

from collections import deque
from collections.abc import Callable, Iterable, Mapping, Sequence
from copy import deepcopy
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch

from geoalloc.errors import UserError, require
from geoalloc.probes.running import is_transformers
from geoalloc.probes.settings import MIN_TOKENS, Measure

_CONTEXT_NAMES = ["max_position_embeddings", "max_seq_len", "max_target_positions"]
_PLAIN_CONTEXT_NAMES = ["block_size", "context_length", "n_ctx", "sequence_len"]


@dataclass(frozen=True)
class Sample:
    """One sequence, and which of its tokens are measured."""

    ids: np.ndarray  # (length,)
    positions: np.ndarray  # of the tokens that count: all of them enter the dimension
    cloud: np.ndarray  # indices into `positions`: the tokens that enter the work


def draw_samples(
    model: Any, tokenizer: Any, texts: Iterable[Any], settings: Measure
) -> list[Sample]:
    """The seeded sequences and clouds that `settings` ask for."""
    sequences = token_sequences(
        model,
        tokenizer,
        texts,
        count=settings.sequences,
        length=settings.length,
        seed=settings.seed,
    )
    tokens, samples = vocabulary(tokenizer), []
    for index, ids in enumerate(sequences):
        positions = np.flatnonzero(tokens.ordinary(ids))
        if settings.distinct_tokens:
            positions = np.sort(positions[np.unique(ids[positions], return_index=True)[1]])
        require(
            len(positions) >= MIN_TOKENS,
            f"Sequence {index + 1} has {len(positions)} tokens to measure, and a cloud needs "
            f"{MIN_TOKENS}. Raise measure.length, or use longer and more varied documents.",
        )
        order = np.random.default_rng([settings.seed, index + 1]).permutation(len(positions))
        samples.append(Sample(ids, positions, np.sort(order[: settings.points])))
    return samples


def token_sequences(
    model: Any, tokenizer: Any, texts: Iterable[Any], *, count: int, length: int, seed: int
) -> np.ndarray:
    """`count` sequences of `length` tokens, or of the model's context if that is shorter.

    Documents are read in a seeded order, and only as many as needed. Each sequence opens a new
    one, and short ones are joined by the end-of-text token. The rest of a long document waits
    until all others are used, so sequences share a document only when they must. A larger
    `count` appends sequences and changes none. `texts` may be token ids; see `documents_of`.
    """
    length = min(length, context_of(model) or length)
    tokens, documents = vocabulary(tokenizer), documents_of(texts)
    generator = np.random.default_rng(seed)
    if isinstance(documents, np.ndarray):  # a stream, which may be a file of many gigabytes
        windows = generator.permutation(len(documents) // length)[:count]
        waiting = deque(documents[window * length :][:length] for window in windows)
    else:
        waiting = deque(documents[index] for index in generator.permutation(len(documents)))
    opening: list[int] = [*tokens.opening] if waiting and isinstance(waiting[0], str) else []
    separator = opening if tokens.end is None or tokens.end in opening else [tokens.end, *opening]
    sequences = np.empty((count, length), dtype=np.int64)
    for index in range(count):
        row = list(opening)
        while len(row) < length:
            require(
                waiting,
                f"The held-out text fills only {index} of {count} sequences of {length} tokens. "
                "Give more text (data.probe_share), or ask for fewer or shorter sequences.",
            )
            document = waiting.popleft()
            ids = _encoded(tokens, document) if isinstance(document, str) else document
            if len(ids) and len(row) > len(opening):
                row += separator
            room = max(0, length - len(row))
            row += [*ids[:room]]
            if len(ids) > room:
                waiting.append(ids[room:])
        sequences[index] = row[:length]
    require(sequences.min() >= 0, f"Token ids start at 0, and one is {sequences.min()}.")
    if is_transformers(model):  # another model's embeddings are checked as it runs
        rows = model.get_input_embeddings().weight.shape[0]
        require(
            sequences.max() < rows,
            f"The tokenizer gives id {sequences.max()}, and the model embeds only {rows} tokens. "
            "Use the model's own tokenizer.",
        )
    return sequences


def context_of(model: Any) -> int | None:
    """The model's context length, if it or its config states one."""
    config = getattr(model, "config", None)
    if is_transformers(model):  # where block_size means other things
        owners, names = [model.config.get_text_config(decoder=True)], _CONTEXT_NAMES
    else:
        owners, names = [config, model], _CONTEXT_NAMES + _PLAIN_CONTEXT_NAMES
    values = (
        owner.get(name) if isinstance(owner, Mapping) else getattr(owner, name, None)
        for owner in owners
        for name in names
    )
    return next((value for value in values if isinstance(value, int) and value > 0), None)


def documents_of(texts: Any) -> list[Any] | np.ndarray:
    """`texts` as a list of strings, a list of arrays of token ids, or one stream of ids."""
    if isinstance(texts, str):
        return [texts]
    texts = texts.cpu().numpy() if torch.is_tensor(texts) else texts
    if isinstance(texts, np.ndarray) and texts.ndim == 1 and texts.dtype.kind in "iuf":
        return _as_ids(texts)
    documents = list(texts)
    if all(isinstance(document, str) for document in documents):
        return documents
    if all(isinstance(document, int | np.integer) for document in documents):
        return _as_ids(documents)
    return [_as_ids(document) for document in documents]


def _as_ids(value: Any, source: str = "texts must be a list of strings, or") -> np.ndarray:
    ids = np.asarray(value.cpu() if torch.is_tensor(value) else value)
    require(
        ids.ndim == 1 and (ids.dtype.kind in "iu" or not len(ids)),
        f"{source} token ids, a flat list of whole numbers for each text. Got {value!r:.40}.",
    )
    return ids


@dataclass(frozen=True)
class Vocabulary:
    """What sampling needs of a tokenizer, whichever library it comes from."""

    encode: Callable[[str], Sequence[int]] | None = None  # it gives no special token
    opening: Sequence[int] = ()  # what comes before a text: BOS for Llama, nothing for GPT-2
    end: int | None = None  # the end-of-text token
    special: Sequence[int] = ()

    def ordinary(self, ids: np.ndarray) -> np.ndarray:
        """A mask that leaves out special tokens and position 0, an attention sink of huge norm."""
        mask = ~np.isin(ids, self.special)
        mask[..., 0] = False
        return mask


def vocabulary(tokenizer: Any) -> Vocabulary:
    """The view of a transformers, tokenizers or tiktoken tokenizer, a function of text, or None."""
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


def _encoded(tokens: Vocabulary, text: str) -> np.ndarray:
    if tokens.encode is None:
        raise UserError("Without a tokenizer, texts must be token ids and not strings.")
    return _as_ids(tokens.encode(text), "The tokenizer must return")
