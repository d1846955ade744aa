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


def use_utf8() -> None:
    """Under LC_ALL=C Python can neither print nor name a file in more than ASCII.

    Its UTF-8 mode mends both, for every library and child process, but must be on from the start.
    """
    if sys.getfilesystemencoding() == "ascii" and os.environ.get("PYTHONUTF8") != "1":
        os.environ["PYTHONUTF8"] = "1"
        os.execv(sys.executable, [sys.executable, "-X", "utf8", *sys.orig_argv[1:]])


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
        errors = stream.errors if stream.encoding == "utf-8" else "backslashreplace"
        text = io.TextIOWrapper(io.BufferedWriter(outlet), stream.encoding, errors)
        text.reconfigure(line_buffering=by_line)
        setattr(sys, name, text)
