"""Pin, learn or fetch a tokenizer, and encode documents with it."""

import json
import pickle
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import NoReturn

import numpy as np
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

from geoalloc import hub
from geoalloc.errors import UserError, require
from geoalloc.model.size import OWN_BPE
from geoalloc.pinned import NO_FILES, PinnedFiles, pin_matching

END_OF_TEXT = "<|endoftext|>"
FILE = "tokenizer.json"
META = "meta.pkl"

_TOKENIZER_FILES = "config.json *token* vocab* merges* *.model tekken.json"


@dataclass(frozen=True)
class TokenizerSource:
    name: str  # a hub id, a folder, or OWN_BPE
    identity: str
    files: PinnedFiles = NO_FILES
    commit: str | None = None

    def copy_to(self, folder: Path) -> int:
        """Save it in `folder` as it was when it was pinned; return its end-of-text id."""
        unchanged = self.files.watch()
        end_of_text = copy_pretrained(self.name, self.commit, folder)
        unchanged()
        return end_of_text


def pin_tokenizer(root: Path, name: str, vocab: int) -> TokenizerSource:
    """`size.tokenizer`, held to its commit, or to the content of its folder."""
    if name == OWN_BPE:
        return TokenizerSource(name, f"{OWN_BPE}-{vocab}")
    if (folder := Path(name).expanduser()).is_dir():
        pinned = pin_matching(root, folder, META if _characters_alone(folder) else _TOKENIZER_FILES)
        identity = pinned.identity([file.path.name for file in pinned.files])
        return TokenizerSource(str(folder), identity, pinned)
    require(not folder.exists(), f"size.tokenizer={name} is a file. Name its folder.")
    commit = hub.revision(root, name, "model")
    return TokenizerSource(name, f"{name}@{commit}", commit=commit)


def settled(path: Path) -> bytes:
    """A tokenizer.json without dropout, truncation and padding: each text has one encoding."""
    content = path.read_bytes()
    try:
        given = json.loads(content)
        plain = given | {"truncation": None, "padding": None}
        if given["model"].get("dropout"):
            plain["model"] = given["model"] | {"dropout": None}
    except (ValueError, KeyError, TypeError) as error:
        raise UserError(f"{path} is no tokenizer ({error}). Restore it, or remove it.") from error
    return content if plain == given else json.dumps(plain, ensure_ascii=False).encode()


def loaded(folder: Path) -> Tokenizer:
    """The tokenizer in `folder`, set as training uses it: a literal <|endoftext|> stays text."""
    tokenizer = Tokenizer.from_buffer(settled(folder / FILE))
    tokenizer.encode_special_tokens = True
    return tokenizer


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


def _save(tokenizer: Tokenizer, folder: Path, end: str = END_OF_TEXT) -> int:
    settings = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "eos_token": end,
        "split_special_tokens": True,
    }
    (folder / FILE).write_text(tokenizer.to_str(), encoding="utf-8")
    (folder / "tokenizer_config.json").write_text(json.dumps(settings, indent=1), encoding="utf-8")
    return tokenizer.get_vocab()[end]


def copy_pretrained(name: str, commit: str | None, folder: Path) -> int:
    """Save the tokenizer of a hub model or a folder; return its end-of-text id."""
    if ids := _characters_alone(Path(name)):
        return _save(_of_characters(ids), folder)
    if (Path(name) / FILE).is_file() and not any(Path(name).glob("*config.json")):
        alone = loaded(Path(name))  # as `tokenizers` saves one, with no word of its end of text
        ends = alone.get_vocab().keys() & {END_OF_TEXT, "<|end_of_text|>", "</s>", "<eos>"}
        if len(ends) == 1 and not (Path(name) / "special_tokens_map.json").exists():
            return _save(alone, folder, ends.pop())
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
    (folder / FILE).write_bytes(settled(folder / FILE))
    return int(tokenizer.eos_token_id)


def count_ids(folder: Path) -> int:
    """One more than the largest id, which exceeds the number of entries if ids have gaps."""
    return max(loaded(folder).get_vocab().values()) + 1


def specials(folder: Path) -> list[int]:
    return [at for at, each in loaded(folder).get_added_tokens_decoder().items() if each.special]


def delimiters(folder: Path, end_of_text: int) -> list[int]:
    """The ids that lie between documents. Some programs open each one, and close none."""
    start = json.loads((folder / "tokenizer_config.json").read_bytes()).get("bos_token")
    return sorted({end_of_text, loaded(folder).get_vocab().get(str(start), end_of_text)})


def decoded_documents(folder: Path, end_of_text: int, ids: np.ndarray) -> list[str]:
    """The text between each two `delimiters`, without special tokens."""
    pieces = np.split(ids, np.flatnonzero(np.isin(ids, delimiters(folder, end_of_text))))
    texts = [pieces[0].tolist(), *(piece[1:].tolist() for piece in pieces[1:])]
    return list(loaded(folder).decode_batch(texts, skip_special_tokens=True))


class Encoder:
    """Documents to ids: nothing cut, nothing padded, and one end-of-text id after each."""

    def __init__(self, folder: Path, end_of_text: int, dtype: str) -> None:
        self._tokenizer, self._end_of_text, self._dtype = loaded(folder), end_of_text, dtype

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


# nanoGPT's `meta.pkl`, which is the tokenizer of its character-level token files


class _PlainData(pickle.Unpickler):
    """Loads no classes or functions, so a pickle cannot run code."""

    def find_class(self, module: str, name: str) -> NoReturn:
        raise pickle.UnpicklingError(f"{module}.{name} is not plain data")


def character_ids(folder: Path) -> dict[str, int] | None:
    """The id of each character, or None. Other programs keep other things in a meta.pkl."""
    try:
        with (folder / META).open("rb") as file:
            ids = dict(_PlainData(file).load()["stoi"])
    except (OSError, EOFError, pickle.UnpicklingError, LookupError, TypeError, ValueError):
        return None
    single = all(isinstance(each, str) and len(each) == 1 for each in ids)
    return ids if ids and single and list(ids.values()) == list(range(len(ids))) else None


def _characters_alone(folder: Path) -> dict[str, int] | None:
    """`character_ids`, unless transformers has saved a tokenizer in `folder` too."""
    saved = ("tokenizer.json", "tokenizer_config.json", "config.json")
    return None if any((folder / name).exists() for name in saved) else character_ids(folder)
