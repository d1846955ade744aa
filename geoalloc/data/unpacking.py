"""Compressed files, and the limits on how far one may unpack."""

import io
import lzma
from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO, Any

from backports import zstd

from geoalloc.data.records import damaged
from geoalloc.data.xz import XzReader
from geoalloc.errors import UserError

COMPRESSIONS = {".gz": "gzip", ".zst": "zstd", ".zstd": "zstd", ".bz2": "bz2", ".xz": "xz"}

# Any file may unpack to FREE_BYTES. Past that it must pack as text does, which is 3 to 10 times.
FREE_BYTES = 750_000_000
MAX_RATIO = 100
# A packed file whose first bytes unpack as text does is watched as it is read.
_TRIAL_BYTES = 4 << 20
_LONGEST_WINDOW = {zstd.DecompressionParameter.window_log_max: 31}  # as `zstd --long=31` writes


def require_sane_size(name: str, packed: int, unpacked: int) -> None:
    if unpacked > max(FREE_BYTES, MAX_RATIO * packed):
        raise UserError(
            f"{name} unpacks to more than {FREE_BYTES:,} bytes and to more than {MAX_RATIO} times "
            "its size, which is the limit. No ordinary text does. If it is meant, unpack it first."
        )


def try_unpacking(file: IO[bytes], name: str, compression: str, may_be_array: bool) -> None:
    """Meet a limit now, in seconds, and not after hours of tokenizing. `file` is rewound."""
    with unpacked(file, name, compression) as stream:
        block = stream.read(1 << 20)
        is_array = may_be_array and block.lstrip(b"\xef\xbb\xbf \t\r\n").startswith(b"[")
        size = len(block)
        while block and (is_array or file.tell() < _TRIAL_BYTES or size > MAX_RATIO * file.tell()):
            size += len(block := stream.read(1 << 20))
            if is_array and size > FREE_BYTES:
                raise UserError(
                    f"{name} holds one JSON array of more than {FREE_BYTES:,} bytes, which is the "
                    "limit for a compressed array. Write one object on each line, or unpack it."
                )
    file.seek(0)


@contextmanager
def unpacked(file: IO[bytes], name: str, compression: str) -> Iterator[IO[bytes]]:
    """The content of `file`, which stays open. A cut or damaged file is an error."""
    is_empty = not file.read(1)  # which ZstdFile would take for a cut file
    file.seek(0)
    packed: Any = _Counted(file)
    stream: Any
    if compression == "xz":
        stream = XzReader(packed)
    elif compression == "zstd" and not is_empty:
        stream = zstd.ZstdFile(packed, options=_LONGEST_WINDOW)  # type: ignore[arg-type]
    else:
        import pyarrow

        stream = pyarrow.CompressedInputStream(packed, compression)
    try:
        with stream:
            yield io.BufferedReader(_Limited(stream, packed, name))
    except (lzma.LZMAError, zstd.ZstdError, EOFError) as error:
        if "alloc" in str(error).lower():
            raise UserError(f"Unpacking {name} takes up to 2 GB, which are not free.") from error
        raise damaged(name, error) from error


class _Counted(io.RawIOBase):
    """Counts the bytes that are read through it. Closing it leaves `stream` open."""

    def __init__(self, stream: IO[bytes]) -> None:
        self._stream, self.count = stream, 0

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        block = self._stream.read(len(buffer))
        buffer[: len(block)] = block
        self.count += len(block)
        return len(block)


class _Limited(_Counted):
    def __init__(self, stream: IO[bytes], packed: _Counted, name: str) -> None:
        super().__init__(stream)
        self._packed, self._name = packed, name

    def readinto(self, buffer: Any) -> int:
        require_sane_size(self._name, self._packed.count, self.count)
        return super().readinto(buffer)
