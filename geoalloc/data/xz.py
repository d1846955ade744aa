"""`.xz` files. `lzma.open` would take a damaged second stream for the end of the file."""

import io
import lzma
from typing import IO, Any


class XzReader(io.RawIOBase):
    def __init__(self, file: IO[bytes]) -> None:
        self._file, self._stream = file, lzma.LZMADecompressor()

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        unpacked = b""
        while not unpacked:
            packed = b""
            if self._stream.eof:
                if not (packed := self._stream.unused_data or self._file.read(1 << 16)):
                    return 0
                self._stream = lzma.LZMADecompressor()
            elif self._stream.needs_input and not (packed := self._file.read(1 << 16)):
                raise lzma.LZMAError("it ends too soon")
            unpacked = self._stream.decompress(packed, len(buffer))
        buffer[: len(unpacked)] = unpacked
        return len(unpacked)
