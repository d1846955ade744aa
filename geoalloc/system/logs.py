"""Where messages go: to the terminal, and to the job's log file."""

import functools
import logging
import os
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from geoalloc.system.errors import UserError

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
