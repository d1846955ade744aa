"""Make or fetch a tokenizer, and encode documents with it."""

import json
from collections.abc import Sequence
from itertools import chain
from pathlib import Path

import numpy as np
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

from geoalloc.data.characters import stands_as_tokenizer
from geoalloc.system import hub
from geoalloc.system.errors import UserError, require

END_OF_TEXT = "<|endoftext|>"


def train_bpe(texts: Sequence[str], vocab: int, folder: Path) -> int:
    """Save a byte-level BPE of at most `vocab` entries; return its end-of-text id."""
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=vocab,
        special_tokens=[END_OF_TEXT],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    # Merging takes time quadratic in the length of a word, and a document may be one word.
    pieces = (text[at : at + 16_000] for text in texts for at in range(0, len(text), 16_000))
    tokenizer.train_from_iterator(pieces, trainer)
    return _save(tokenizer, folder)


def _of_characters(ids: dict[str, int]) -> Tokenizer:
    """An unknown character becomes the end of text, which `Encoder` refuses."""
    tokenizer = Tokenizer(models.BPE(ids | {END_OF_TEXT: len(ids)}, [], unk_token=END_OF_TEXT))
    tokenizer.decoder = decoders.Fuse()
    tokenizer.add_special_tokens([END_OF_TEXT])
    return tokenizer


def _save(tokenizer: Tokenizer, folder: Path) -> int:
    settings = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "eos_token": END_OF_TEXT,
        "split_special_tokens": True,
    }
    (folder / "tokenizer.json").write_text(tokenizer.to_str(), encoding="utf-8")
    (folder / "tokenizer_config.json").write_text(json.dumps(settings, indent=1), encoding="utf-8")
    return tokenizer.get_vocab()[END_OF_TEXT]


def copy_pretrained(name: str, commit: str | None, folder: Path) -> int:
    """Save the tokenizer of a hub model or a folder; return its end-of-text id."""
    if ids := stands_as_tokenizer(Path(name)):
        return _save(_of_characters(ids), folder)
    from transformers import AutoTokenizer

    advice = "Set size.tokenizer= to a hub id, a folder with a tokenizer.json, or bpe."
    try:
        with hub.explained(name, "model"):
            tokenizer = hub.patiently(
                lambda: AutoTokenizer.from_pretrained(
                    name, revision=commit, trust_remote_code=False
                )
            )
    except UserError:
        raise
    except Exception as error:  # tokenizers raises the base class on a file that it cannot parse
        cause = " ".join(str(error).split())[:200]
        raise UserError(f"Cannot load a tokenizer from {name} ({cause}). {advice}") from error
    # Given a model's config and no vocabulary, transformers makes up an empty tokenizer.
    usable = tokenizer.is_fast and len(tokenizer) > len(tokenizer.added_tokens_decoder)
    require(usable, f"{name} holds no vocabulary that `tokenizers` can run. {advice}")
    require(tokenizer.eos_token_id is not None, f"{name} has no end-of-text token. {advice}")
    tokenizer.save_pretrained(folder)
    return int(tokenizer.eos_token_id)


def count_ids(folder: Path) -> int:
    """One more than the largest id, which exceeds the number of entries if ids have gaps."""
    return max(Tokenizer.from_file(str(folder / "tokenizer.json")).get_vocab().values()) + 1


def delimiters(folder: Path, end_of_text: int) -> list[int]:
    """The ids that lie between documents. Some programs open each one, and close none."""
    start = json.loads((folder / "tokenizer_config.json").read_bytes()).get("bos_token")
    vocab = Tokenizer.from_file(str(folder / "tokenizer.json")).get_vocab()
    return sorted({end_of_text, vocab.get(str(start), end_of_text)})


def decoded_documents(folder: Path, end_of_text: int, ids: np.ndarray) -> list[str]:
    pieces = np.split(ids, np.flatnonzero(np.isin(ids, delimiters(folder, end_of_text))))
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    texts = [pieces[0].tolist(), *(piece[1:].tolist() for piece in pieces[1:])]
    return list(tokenizer.decode_batch(texts, skip_special_tokens=True))


class Encoder:
    """Documents to ids: nothing cut, nothing padded, and one end-of-text id after each."""

    def __init__(self, folder: Path, end_of_text: int, dtype: str) -> None:
        self._end_of_text, self._dtype = end_of_text, dtype
        self._tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
        self._tokenizer.no_truncation()
        self._tokenizer.no_padding()
        if isinstance(self._tokenizer.model, models.BPE):
            self._tokenizer.model.dropout = None
        self._tokenizer.encode_special_tokens = True  # a literal <|endoftext|> stays text

    def __call__(self, texts: Sequence[str]) -> tuple[np.ndarray, np.ndarray]:
        """The ids of all `texts` end to end, and the offset at which each text's ids stop."""
        encodings = self._tokenizer.encode_batch_fast(texts, add_special_tokens=False)
        stops = np.cumsum([len(encoding) for encoding in encodings], dtype=np.int64)
        ids = np.fromiter(chain.from_iterable(encoding.ids for encoding in encodings), self._dtype)
        require(
            not (ids == self._end_of_text).any(),
            "This tokenizer turns some of the text into its end-of-text token, which would split "
            "documents. Choose a byte-level size.tokenizer, such as bpe.",
        )
        return np.insert(ids, stops, self._end_of_text), stops + np.arange(1, len(texts) + 1)
