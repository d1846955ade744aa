"""From held-out texts to seeded token sequences, and to the tokens of each that make a cloud."""

from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np

from geoalloc.config.measure import MIN_TOKENS, Measure
from geoalloc.system.errors import require


@dataclass(frozen=True)
class Sample:
    ids: np.ndarray  # (length,)
    positions: np.ndarray  # of the tokens that count: all of them enter the dimension
    cloud: np.ndarray  # indices into `positions`: the tokens that enter the work


def draw_samples(
    model: Any, tokenizer: Any, texts: Iterable[str], settings: Measure
) -> list[Sample]:
    sequences = token_sequences(
        model,
        tokenizer,
        texts,
        count=settings.sequences,
        length=settings.length,
        seed=settings.seed,
    )
    samples = []
    for index, ids in enumerate(sequences):
        positions = np.flatnonzero(ordinary_tokens(tokenizer, ids))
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


def ordinary_tokens(tokenizer: Any, ids: np.ndarray) -> np.ndarray:
    """A mask without special tokens and position 0, an attention sink of huge norm."""
    mask = ~np.isin(ids, tokenizer.all_special_ids)
    mask[..., 0] = False
    return mask


def token_sequences(
    model: Any, tokenizer: Any, texts: Iterable[str], *, count: int, length: int, seed: int
) -> np.ndarray:
    """`count` sequences of `length` tokens, or of the model's context if that is shorter.

    Documents are read in a seeded order, and only as many as needed. Each sequence opens a new
    one, and short ones are joined by the end-of-text token. The rest of a long document waits
    until all others are used, so sequences share a document only when they must. A larger
    `count` appends sequences and changes none.
    """
    documents = [texts] if isinstance(texts, str) else list(texts)
    require(all(isinstance(text, str) for text in documents), "texts must be a list of strings.")
    length = min(length, getattr(model.config, "max_position_embeddings", None) or length)
    opening = _opening(tokenizer)
    end = tokenizer.eos_token_id
    separator = opening if end is None or end in opening else [end, *opening]
    waiting: deque[str | list[int]] = deque(
        documents[index] for index in np.random.default_rng(seed).permutation(len(documents))
    )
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
            ids = _encode(tokenizer, document) if isinstance(document, str) else document
            if ids and len(row) > len(opening):
                row += separator
            room = max(0, length - len(row))
            row += ids[:room]
            if len(ids) > room:
                waiting.append(ids[room:])
        sequences[index] = row[:length]
    rows = model.get_input_embeddings().weight.shape[0]
    require(
        sequences.max() < rows,
        f"The tokenizer gives id {sequences.max()}, and the model embeds only {rows} tokens. "
        "Use the model's own tokenizer.",
    )
    return sequences


def _encode(tokenizer: Any, text: str, *, add_special_tokens: bool = False) -> list[int]:
    # split_special_tokens keeps a literal "<|endoftext|>" in the text as text.
    encoded = tokenizer(
        text, add_special_tokens=add_special_tokens, split_special_tokens=True, verbose=False
    )
    return list(encoded["input_ids"])


def _opening(tokenizer: Any) -> list[int]:
    """What the tokenizer puts before a text: BOS for Llama and Gemma, nothing for GPT-2."""
    plain = _encode(tokenizer, "a")
    require(plain, "The tokenizer turns text into no tokens. Check that its files are complete.")
    framed = _encode(tokenizer, "a", add_special_tokens=True)
    return framed[: framed.index(plain[0])]
