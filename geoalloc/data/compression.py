"""Compressed files: read to their true end, and within a limit on how far they unpack."""

import bz2
import gzip
import io
import lzma
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import IO, Any

from backports import zstd

from geoalloc.errors import UserError

# Any file may unpack to FREE_BYTES. Past that it must pack as text does, which is 3 to 10 times.
FREE_BYTES = 750_000_000
MAX_RATIO = 100

_TRIAL_BYTES = 1 << 20
_LONGEST_WINDOW: Any = {zstd.DecompressionParameter.window_log_max: 31}  # as `zstd --long=31`


class _Streams(io.RawIOBase):
    """An xz or bz2 file. `lzma.open` and `bz2.open` take a damaged second stream for the end."""

    def __init__(self, file: IO[bytes], decompressor: Callable[[], Any]) -> None:
        self._file, self._decompressor, self._stream = file, decompressor, decompressor()

    def readinto(self, buffer: Any) -> int:
        content = b""
        while not content:
            packed = b""
            if self._stream.eof:
                if not (packed := self._stream.unused_data or self._file.read(1 << 16)):
                    return 0
                self._stream = self._decompressor()
            elif self._stream.needs_input and not (packed := self._file.read(1 << 16)):
                raise EOFError("it ends too soon")
            content = self._stream.decompress(packed, len(buffer))
        buffer[: len(content)] = content
        return len(content)


COMPRESSIONS: dict[str, Callable[[IO[bytes]], Any]] = {
    ".gz": gzip.open,
    ".bz2": lambda file: _Streams(file, bz2.BZ2Decompressor),
    ".xz": lambda file: _Streams(file, lzma.LZMADecompressor),
    ".zst": lambda file: zstd.ZstdFile(file, options=_LONGEST_WINDOW),
    ".zstd": lambda file: zstd.ZstdFile(file, options=_LONGEST_WINDOW),
}


@contextmanager
def unpacked(file: IO[bytes], name: str, suffix: str) -> Iterator[IO[bytes]]:
    """The content of `file`, which is compressed as `suffix` says. A cut file is an error."""
    try:
        if suffix != ".xz" and not file.read(1):  # as gzip's own reader, take it for no text
            yield file
            return
        file.seek(0)
        # A file that starts far beyond the ratio meets the limit now, before any tokenizing.
        with _Limited(file, name, suffix) as trial:
            while trial.read(_TRIAL_BYTES):
                if file.tell() > max(_TRIAL_BYTES, trial.size // MAX_RATIO):
                    break
        file.seek(0)
        with _Limited(file, name, suffix) as content:
            yield io.BufferedReader(content)
    except (EOFError, gzip.BadGzipFile, zlib.error, lzma.LZMAError, zstd.ZstdError) as error:
        if "alloc" in str(error).lower():
            raise UserError(f"Unpacking {name} takes up to 2 GB, which are not free.") from error
        raise damaged(name, error) from error


class _Limited(io.RawIOBase):
    """Unpacks `file`, and stops at the limit. Closing it leaves `file` open."""

    def __init__(self, file: IO[bytes], name: str, suffix: str) -> None:
        self._file, self._name, self._stream, self.size = file, name, COMPRESSIONS[suffix](file), 0

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        require_sane_size(self._name, self._file.tell(), self.size)
        self.size += (count := self._stream.readinto(buffer))
        return count

    def close(self) -> None:
        self._stream = None  # frees the window of zstd, which may take 2 GB
        super().close()


def require_sane_size(name: str, packed: int, size: int) -> None:
    if size > max(FREE_BYTES, MAX_RATIO * packed):
        raise UserError(
            f"{name} unpacks to more than {FREE_BYTES:,} bytes and to more than {MAX_RATIO} times "
            "its size, which is the limit. No ordinary text does. If it is meant, unpack it first."
        )


def damaged(name: str, cause: object) -> UserError:
    return UserError(
        f"{name} is damaged, or is not what its name says ({cause}). Fetch or save it again."
    )
