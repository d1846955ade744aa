"""Other programs' token files, read where they lie.

nanoGPT writes bare little-endian ids. llm.c puts 256 int32 before them: a magic number, a
version and the number of ids. A `.npy` file says its own type and length. A file without
a header that was cut between two ids cannot be told from a whole one.
"""

import re
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import IO, NamedTuple

import numpy as np
from numpy.lib import format as npy

from geoalloc.data.corpus import TokenStream, chunks
from geoalloc.data.settings import Data
from geoalloc.errors import UserError, require
from geoalloc.pinned import PinnedFile, remember
from geoalloc.store import as_record, read_json

MAX_VALIDATION_TOKENS = 1 << 24  # of those that are held out, or that are encoded from text
PROBE_TOKENS = 750_000  # about the 3M characters that are kept of text

_PLACE = "validation_place.json"
_HEADER_BYTES = 1024
_LLM_C = {(20240520, 1): "<u2", (20240801, 7): "<u4"}  # by magic number and version
_UNFILLED = 1024  # as many equal ids end a file that is padded, or was never filled
_CONTAINERS = {  # by how they start
    rb"LITPKDS": "a packed dataset of lit-gpt, with a header and padding",
    rb"MMIDIDX|TNTIDX": "an index of Megatron's",
    rb"PK\x03\x04": "a zip archive, as torch.save and numpy.savez write",
    rb"\x80\x02\x8a\x0a|\x80[\x04\x05]\x95.{4}\0{4}|\x80[\x02\x03]c\w{4}": "a pickle",
    rb'..\0{6}\{"': "a safetensors file",
    rb"\x89HDF|PAR1\x15|ARROW1": "an HDF5, Parquet or Arrow file",
}


class TokenFile:
    """The ids of one file. Each slice is read anew, so memory and open files do not grow."""

    def __init__(self, file: PinnedFile, vocab: int, dtype: str | None) -> None:
        """A file without a header holds `dtype`, or else the narrowest type for `vocab` ids."""
        self._file, self._vocab, self.name = file.confirmed(), vocab, str(file.location)
        self.dtype = np.dtype(dtype or ("uint16" if vocab <= 2**16 else "uint32")).newbyteorder("<")
        with file.path.open("rb") as stream:
            declared = self._read_header(stream)
            self._offset, self._has_header = stream.tell(), declared is not None
        size, width = self._file.size - self._offset, self.dtype.itemsize
        self._length = size // width
        require(
            declared is None or size == declared * width,
            f"{self.name} is cut short, or has been added to: its header promises "
            f"{declared or 0:,} ids of {width} bytes, and {size:,} bytes follow. Copy it again.",
        )
        require(
            size % width == 0,
            f"{self.name} is cut short, or its ids have another width: its {size:,} bytes are no "
            f"whole number of {self.dtype.name} ids. Copy it again, or set data.dtype=.",
        )
        require(size, f"{self.name} holds no tokens. Write it again, or remove it.")
        self._check_ends()

    def __len__(self) -> int:
        return self._length

    def __getitem__(self, span: slice) -> np.ndarray:
        wanted, width = range(self._length)[span], self.dtype.itemsize
        self._file = self._file.confirmed()
        with self._file.path.open("rb") as file:
            file.seek(self._offset + wanted.start * width)
            return np.frombuffer(file.read(len(wanted) * width), self.dtype, len(wanted))

    def check_ids(self, limit: int | None = None) -> None:
        """Require that all its ids, or the first `limit`, are in the vocabulary."""
        for at, ids in chunks(TokenStream([self]).part(0, limit)):
            self._require_known(ids, at)

    def _read_header(self, stream: IO[bytes]) -> int | None:
        """Leave `stream` at the first id. Give the number of ids, if the file says it."""
        start = stream.read(_HEADER_BYTES)
        stream.seek(0)
        if start.startswith(npy.MAGIC_PREFIX):
            return self._read_npy_header(stream)
        magic, version, count = np.frombuffer(start[:12].ljust(12, b"\0"), "<i4").tolist()
        # llm.c's magic numbers are dates. Its weights, tokenizers and tasks have them too.
        is_llm_c = (magic, version) in _LLM_C or (
            20240000 < magic < 20300000 and not any(start[_HEADER_BYTES // 2 :] or b"?")
        )
        if not is_llm_c:
            require(
                len(start) < 64 or not _is_text(start),
                f"{self.name} holds text, and not token ids. Use data=files, or if it is a Git LFS "
                "pointer, fetch the file that it stands for.",
            )
            kind = _container(start, self.dtype.itemsize)
            require(
                not kind,
                f"{self.name} is {kind}, and no plain array of ids. Write the ids alone, with "
                "numpy's tofile or save.",
            )
            return None
        require(
            (magic, version) in _LLM_C,
            f"{self.name} has a header as llm.c's files do, but not that of a token shard: its "
            f"magic number is {magic} and its version {version}. Name the shards with a glob.",
        )
        self.dtype = np.dtype(_LLM_C[magic, version])
        stream.seek(len(start))
        return int(count)

    def _read_npy_header(self, stream: IO[bytes]) -> int:
        try:
            is_first = npy.read_magic(stream) == (1, 0)
            read = npy.read_array_header_1_0 if is_first else npy.read_array_header_2_0
            shape, by_column, self.dtype = read(stream)
        except ValueError as error:
            raise UserError(f"{self.name} is damaged ({error}). Write it again.") from error
        require(
            self.dtype.kind in "iu" and not (by_column and len(shape) > 1),
            f"{self.name} holds {self.dtype.name} of shape {shape}, and not a row of token ids.",
        )
        return int(np.prod(shape))

    def _check_ends(self) -> None:
        """Stop at padding, a wrong integer width or unknown ids, where its two ends show them."""
        start, end = self[: 1 << 16], self[-_UNFILLED:]
        filler = f"of the id {end[-1]}" if end[-1] else "zeros"
        require(
            len(end) < _UNFILLED or end.min() < end.max(),
            f"{self.name} ends in at least {_UNFILLED:,} {filler}, so it is padded, or its writing "
            "was cut short. Write it again, without padding.",
        )
        # Read too narrowly, every second number is the high half of an id: zero, or nearly so.
        low, high = start[0::2], start[1::2]
        halved = len(start) >= 16 and high.max() < (8 if low.max() >= 256 else 1)
        require(
            self._has_header or not halved,
            f"{self.name} has the wrong integer width: read as {self.dtype.name}, every second id "
            f"is 0 or nearly. Set data.dtype={'uint32' if self.dtype.itemsize == 2 else 'int64'}, "
            "or set size.tokenizer= to the tokenizer that wrote it.",
        )
        self._require_known(start, 0)

    def _require_known(self, ids: np.ndarray, offset: int) -> None:
        if ids.min() >= 0 and ids.max() < self._vocab:
            return
        at = int(np.argmax((ids < 0) | (ids >= self._vocab)))
        width = f", or data.dtype= if its integer width is not that of {self.dtype.name}"
        raise UserError(
            f"{self.name} holds the id {ids[at]} at token {offset + at:,}, past the tokenizer's "
            f"vocabulary of {self._vocab:,} ids. Set size.tokenizer= to the tokenizer that wrote "
            f"it{'' if self._has_header else width}."
        )


def _container(start: bytes, width: int) -> str | None:
    """What the file is, if its start shows that it holds more than ids."""
    known = (kind for magic, kind in _CONTAINERS.items() if re.match(magic, start, re.DOTALL))
    count, *offsets = np.frombuffer(start.ljust(_HEADER_BYTES, b"\0"), "<u4").tolist()
    offsets = offsets[: count + 1]
    if offsets[0] == 4 * (count + 2) and offsets == sorted(offsets) and offsets[0] < offsets[-1]:
        return "a chunk of litdata or a shard of MDS, with a table of offsets"
    return next(known, "led by a header or by padding" if bytes(32 * width) in start else None)


def _is_text(start: bytes) -> bool:
    """Whether it is printable UTF-8, which the ids of a real text never are."""
    text = start.decode(errors="replace")[:-3]  # the last character may be cut
    return "\ufffd" not in text and "".join(text.split()).isprintable() and "\0" not in text


def open_token_files(files: Sequence[PinnedFile], vocab: int, dtype: str | None) -> list[TokenFile]:
    opened = [TokenFile(file, vocab, dtype) for file in files]
    for file in opened:
        require(
            file.dtype.itemsize == opened[0].dtype.itemsize,
            f"{opened[0].name} holds {opened[0].dtype.name} and {file.name} holds "
            f"{file.dtype.name}, so they are not of one corpus. Name one set with a glob.",
        )
    return opened


class Sides(NamedTuple):
    train: TokenStream
    probe: TokenStream
    validation: TokenStream  # empty if the user has a validation set


def sides_of(files: Sequence[TokenFile], data: Data, has_validation: bool) -> Sides:
    """Split token files. They hold no list of documents to draw from, so their end is held out."""
    stream = TokenStream(files)
    held = 0 if has_validation else int(len(stream) * data.validation_share)
    end = len(stream) - min(held, MAX_VALIDATION_TOKENS)
    start = end - min(int(len(stream) * data.probe_share), PROBE_TOKENS)
    return Sides(stream.part(0, start), stream.part(start, end), stream.part(end, None))


@dataclass
class _Place:
    """Where the validation ids of a token folder were last seen: the end of some files."""

    files: list[tuple[str, str, tuple[int, ...] | None]]  # as a PinnedFile holds them
    dtype: str | None
    tokens: int


def note_validation(
    folder: Path, files: Sequence[PinnedFile], dtype: str | None, tokens: int
) -> None:
    """Record that the last `tokens` ids of `files` are the validation set of a token folder."""
    listed = [(str(file.path.absolute()), file.digest, file.stamp) for file in files]
    remember(folder / _PLACE, asdict(_Place(listed, dtype, tokens)))


def noted_validation(folder: Path, vocab: int) -> TokenStream | None:
    """The ids that `note_validation` recorded, if any, so a run is scored without its settings."""
    if not (path := folder / _PLACE).exists():
        return None
    place = as_record(read_json(path, format=1), _Place, path)
    try:
        files = open_token_files([PinnedFile(*each) for each in place.files], vocab, place.dtype)
    except UserError as error:
        raise UserError(
            f"The validation tokens are no longer as they were, starting from {place.files[0][0]}. "
            "If they have moved, run `geoalloc prepare` with the run's settings and the new path."
        ) from error
    return TokenStream(files).part(-place.tokens, None)
