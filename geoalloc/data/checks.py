"""That tokens mean what the user's files say. Each check stops, or says nothing."""

import os
from collections import Counter
from collections.abc import Iterable, Sequence
from itertools import chain
from pathlib import Path

import numpy as np
from tokenizers import Tokenizer

from geoalloc.data.corpus import CHUNK_TOKENS, Ids
from geoalloc.data.documents import Source, normalised
from geoalloc.data.settings import NO_SEPARATOR, Data
from geoalloc.data.sources import marker_in, own_marker
from geoalloc.data.tokenizer import FILE, count_ids, loaded, settled, specials
from geoalloc.errors import require
from geoalloc.store import read_object

MAX_LOST = 0.001
MAX_FILLER = 0.01
SAMPLE_CHARS = 1_000_000

_ENOUGH_TOKENS = 10_000  # for some id to come from the last quarter of the vocabulary
_TRUST = "data.trust_tokenizer=true"


def sample_of(texts: Iterable[str]) -> list[str]:
    """The first SAMPLE_CHARS characters of `texts`."""
    found, left = [], SAMPLE_CHARS
    for text in texts:
        found.append(text[:left].strip())  # a leading space is implied, for some tokenizers
        if (left := left - len(text) - 1) <= 0:
            break
    return found


def start_of(source: Source) -> list[str]:
    return sample_of(normalised(text) for part in source.parts for text in part.records())


def require_read_whole(folder: Path, texts: Sequence[str], data: Data, label: str) -> None:
    """Stop if the tokenizer in `folder` loses some of `texts`, or would spell out their markers."""
    marker = marker_in(iter(texts), own_marker(folder), are_rows=True)
    require(
        not marker or data.separator == NO_SEPARATOR,
        f"Many documents of {label} hold {marker}. Set data.separator='{marker}' if it ends a "
        f"document, or data.separator={NO_SEPARATOR} if it is text.",
    )
    # Text that a tokenizer drops or changes is never predicted, so the loss is too low.
    tokenizer = loaded(folder)
    decoded = tokenizer.decode_batch(_encoded(tokenizer, texts), skip_special_tokens=True)
    lost: Counter[str] = Counter()
    for text, back in zip(texts, decoded, strict=True):
        if text != back:
            lost += Counter(text) - Counter(back)
    share = len("".join(lost.elements()).encode()) / max(1, len("".join(texts).encode()))
    require(
        share <= MAX_LOST,
        f"The tokenizer loses {share:.2%} of the text's bytes, such as "
        f"{''.join(each for each, _ in lost.most_common(5))!r}, so the loss would look too good. "
        f"Choose a byte-level size.tokenizer, or set {_TRUST} to allow it.",
    )


def require_as_given(folder: Path, given: Path, texts: Sequence[str]) -> None:
    """Stop if our copy encodes otherwise than `given`: transformers may rebuild it by its class."""
    if not (given / FILE).is_file():
        return
    ours, theirs = (Counter(chain(*_encoded(loaded(each), texts))) for each in (folder, given))
    require(
        max((ours - theirs).total(), (theirs - ours).total()) <= MAX_LOST * theirs.total(),
        f"transformers encodes the text otherwise than {given / FILE} does. To use that file as it "
        'is, write "tokenizer_class": "PreTrainedTokenizerFast" in the tokenizer_config.json '
        f"beside it. To follow transformers, set {_TRUST}.",
    )


def _encoded(tokenizer: Tokenizer, texts: Sequence[str]) -> list[list[int]]:
    return [each.ids for each in tokenizer.encode_batch_fast(texts, add_special_tokens=False)]


def require_no_other_beside(folder: Path, source: Source, data: Data) -> None:
    """Stop if another tokenizer lies with the token files, since that one wrote them."""
    places = {file.path.absolute().parent for file in source.files}
    if source.validation and source.other_splits:  # train/ and val/ may lie beside it
        places.add(Path(os.path.commonpath([*places, Path(source.other_splits[0]).absolute()])))
    if data.kind == "tokens":
        places.add(Path(str(data.path)).expanduser().absolute())
    names = [inner + name for inner in ("", "tokenizer/") for name in (f"*{FILE}", "vocab.json")]
    for file in sorted(file for place in places for name in names for file in place.glob(name)):
        is_whole = file.name.endswith(FILE)
        theirs = Tokenizer.from_buffer(settled(file)).get_vocab() if is_whole else read_object(file)
        require(
            theirs.items() <= loaded(folder).get_vocab().items(),
            f"{file} lies with the token files, and gives their ids other meanings than the "
            f"model's tokenizer does. Train with size.tokenizer={file.parent}, or set {_TRUST} if "
            "that file is left from other data.",
        )


def require_fitting(folder: Path, ids: Ids, label: str) -> None:
    """Stop if another program's ids leave the top of the vocabulary unused, or are padded."""
    start, vocab = ids[:CHUNK_TOKENS], count_ids(folder)
    require(
        len(start) < _ENOUGH_TOKENS or start.max() >= 0.75 * vocab,
        f"The first {len(start):,} tokens of {label} hold no id above {start.max(initial=0):,}, "
        f"and the tokenizer has {vocab:,}. Set size.tokenizer= to the one that wrote them, or "
        f"{_TRUST} if this is it.",
    )
    is_repeat = (start[2:] == start[1:-1]) & (start[2:] == start[:-2])
    is_filler = np.isin(start[2:], [0, *specials(folder)])  # text has runs of others, as of spaces
    filler = np.count_nonzero(is_repeat & is_filler) / max(1, len(start))
    require(
        filler <= MAX_FILLER,
        f"{filler:.0%} of the first tokens of {label} are padding, which would count as text. "
        f"Write the ids without it, or set {_TRUST} if those runs of one id are meant.",
    )
