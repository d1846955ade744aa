"""Fingerprints, locks and atomic writes: how stages keep files under `root`."""

import hashlib
import json
import logging
import os
import re
import uuid
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from geoalloc.system.errors import UserError

log = logging.getLogger(__name__)


def fingerprint(settings: Mapping[str, Any]) -> str:
    """Ten hex digits that depend on the keys and values, and not on their order."""
    text = json.dumps(settings, sort_keys=True, allow_nan=False)
    return hashlib.sha256(text.encode()).hexdigest()[:10]


def slug(name: str) -> str:
    """`name` as one safe component of a path."""
    return re.sub(r"[^\w.-]+", "_", name).strip("._-")[:60] or "unnamed"


def artefact_folder(parent: Path, name: str, fingerprint: str) -> Path:
    """`parent/NAME-FP`. The name is only a label: a folder with this fingerprint wins."""
    existing = sorted(parent.glob(f"*-{fingerprint}"))
    return existing[0] if existing else parent / f"{slug(name)}-{fingerprint}"


@contextmanager
def atomic_write(path: Path) -> Iterator[Path]:
    """Yield a temporary path to fill. It replaces `path` whole, or not at all."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}.partial")
    try:
        yield partial
        with partial.open("rb") as written:
            os.fsync(written.fileno())
        partial.replace(path)
    except OSError as error:
        # A failed write() names no file, and the temporary name would mean nothing to a user.
        if error.errno is not None and error.filename in (None, str(partial)):
            raise OSError(error.errno, error.strerror, str(path)) from error
        raise
    finally:
        partial.unlink(missing_ok=True)


def remove_partials(folder: Path) -> None:
    """Delete what killed writers left in `folder`. Call it only while holding its lock."""
    for partial in folder.glob(".*.partial"):
        partial.unlink()


def write_text(path: Path, text: str) -> None:
    with atomic_write(path) as partial:
        partial.write_text(text, encoding="utf-8")


def write_json(path: Path, payload: Mapping[str, Any], *, format: int) -> None:
    write_text(path, json.dumps({"format": format, **payload}, indent=1, allow_nan=False) + "\n")


def read_json(path: Path, *, format: int) -> dict[str, Any]:
    """Read a file of ours whose format version is at most `format`."""
    try:
        payload = json.loads(path.read_bytes())
    except ValueError as error:
        raise UserError(f"{path} is damaged ({error}). Restore it, or delete it.") from error
    if not isinstance(payload, dict) or not isinstance(payload.get("format"), int):
        raise UserError(f"{path} has no format version, so it is not a file of geoalloc's.")
    check_format(path, payload["format"], format)
    return payload


def check_format(path: Path, found: int, supported: int) -> None:
    if found > supported:
        raise UserError(
            f"{path} has format {found}, and this geoalloc reads up to {supported}. "
            "Upgrade geoalloc."
        )


def lock_file(root: Path, key: str) -> FileLock:
    """The lock named `key`. The kernel drops it when its holder dies."""
    return FileLock(root / "cache" / "locks" / f"{key}.lock")


@contextmanager
def locked(root: Path, key: str, *, wait: bool = True) -> Iterator[None]:
    """Hold the lock named `key`, such as `tokens-FP`. If it is taken, wait or raise `Timeout`."""
    lock = lock_file(root, key)
    try:
        lock.acquire(timeout=0 if wait else 1)  # a dry run holds it for an instant
    except Timeout:
        if not wait:
            raise
        log.info("Waiting for another process that is working on %s.", key)
        lock.acquire()
    try:
        yield
    finally:
        lock.release()


def file_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def content_digests(root: Path, paths: Sequence[Path]) -> list[str]:
    """SHA-256 of each file, remembered under `root` for as long as none of them changes."""
    stats = [path.stat() for path in paths]
    # ctime moves on every write and cannot be set back, unlike mtime.
    stamps = [
        (str(path.absolute()), stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns)
        for path, stat in zip(paths, stats, strict=True)
    ]
    memo = root / "cache" / "digests" / f"{fingerprint({'files': stamps})}.json"
    if memo.exists():
        return list(read_json(memo, format=1)["digests"])
    digests = [file_digest(path) for path in paths]
    write_json(memo, {"digests": digests}, format=1)
    return digests
