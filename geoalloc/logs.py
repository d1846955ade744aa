"""Where messages go: to the terminal, and to the job's log file."""

import errno
import functools
import io
import logging
import os
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.abc import MetaPathFinder
from pathlib import Path
from typing import Any

from geoalloc.errors import UserError

log = logging.getLogger("geoalloc")

_SECRET_NAME = re.compile(r"(TOKEN|KEY|SECRET|PASSWORD)$")


class _Redacting(logging.Formatter):
    """Another library's error may quote a request, credentials and all."""

    def format(self, record: logging.LogRecord) -> str:
        text = super().format(record)
        for name, value in os.environ.items():
            if len(value) >= 8 and _SECRET_NAME.search(name):
                text = text.replace(value, f"<{name}>")
        return text


def log_to_terminal() -> None:
    if not log.handlers:
        handler = logging.StreamHandler(sys.stderr)
        handler.setFormatter(_Redacting())
        handler.addFilter(lambda record: not getattr(record, "file_only", False))
        log.addHandler(handler)
        log.setLevel(logging.INFO)
        log.propagate = False


class AnnounceTorch(MetaPathFinder):
    """In `sys.meta_path`, it says why the command is about to be silent, whoever imports torch."""

    def find_spec(self, name: str, *_: object) -> None:
        if name == "torch":
            sys.meta_path = [finder for finder in sys.meta_path if finder is not self]
            log.info("Loading torch and its libraries, which takes some seconds.")


@contextmanager
def log_to_file(path: Path) -> Iterator[None]:
    handler = logging.FileHandler(path, encoding="utf-8")
    handler.setFormatter(_Redacting("%(asctime)s %(message)s"))
    log.addHandler(handler)
    try:
        yield
    finally:
        log.removeHandler(handler)
        handler.close()


def current_log_file() -> str | None:
    files = [handler for handler in log.handlers if isinstance(handler, logging.FileHandler)]
    return files[-1].baseFilename if files else None


def log_failure(error: Exception) -> str:
    """Log `error` in full and return it as one line. Only a bug shows its traceback on screen."""
    expected = isinstance(error, UserError | OSError)
    log.error("The job failed.", exc_info=error, extra={"file_only": expected})
    line = " ".join((str(error) if expected else f"{type(error).__name__}: {error}").split())
    return _Redacting().format(logging.makeLogRecord({"msg": line}))


@functools.cache
def warn_once(message: str) -> None:
    """For a cause that one job meets many times."""
    log.warning("%s", message)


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
