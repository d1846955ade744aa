"""Standard output and error that outlive their reader, so that a message never costs a run."""

import errno
import io
import os
import sys
from typing import Any

_READER_GONE = (errno.EPIPE, errno.EIO, errno.ECONNRESET)  # a pipe, a terminal, a socket


class _Outlet(io.FileIO):
    def write(self, data: Any) -> int:
        try:
            return super().write(data)
        except OSError as error:
            # A result that did not fit on the disk is an error. A lost message is not.
            if error.errno not in _READER_GONE and self.name != "<stderr>":
                raise
        # Replacing the descriptor also spares C libraries and the processes started from now on.
        with open(os.devnull, "wb") as nowhere:  # noqa: PTH123
            os.dup2(nowhere.fileno(), self.fileno())
        return len(data)


def outlive_readers() -> None:
    """From now on, drop what is written to a closed pipe or to a terminal that has hung up."""
    for name in ("stdout", "stderr"):
        stream = getattr(sys, name)
        if stream is None or stream is not getattr(sys, f"__{name}__"):
            continue  # closed from the start, or redirected by the program that calls us
        stream.flush()
        outlet = _Outlet(stream.fileno(), "w", closefd=False)
        outlet.name = stream.name
        by_line = stream.line_buffering or stream.write_through
        text = io.TextIOWrapper(io.BufferedWriter(outlet), stream.encoding, stream.errors)
        text.reconfigure(line_buffering=by_line)
        setattr(sys, name, text)
