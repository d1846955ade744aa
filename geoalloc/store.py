"""Fingerprints, locks and atomic writes: how files are kept under `root`."""

import fcntl
import glob
import hashlib
import json
import logging
import os
import platform
import re
import shutil
import time
import uuid
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, TypeVar

import msgspec
import psutil
from filelock import FileLock, Timeout

from geoalloc.errors import UserError, require

log = logging.getLogger(__name__)

_DAY = 24 * 3600

T = TypeVar("T")
Settings = dict[str, Any]  # by key, where the keys depend on the user's choices


def fingerprint(settings: Settings) -> str:
    """Ten hex digits that depend on the keys and values, and not on their order."""
    text = json.dumps(settings, sort_keys=True, allow_nan=False)
    return hashlib.sha256(text.encode()).hexdigest()[:10]


def slug(name: str) -> str:
    """`name` as one safe component of a path."""
    return re.sub(r"[^\w.-]+", "_", name).strip("._-")[:60] or "unnamed"


def artefact_folder(parent: Path, name: str, fingerprint: str, *wanted: str) -> Path:
    """`parent/NAME-FP`. The name is only a label: a folder with this fingerprint wins.

    Merged roots may have several. Then it is the one that holds the first of `wanted` to be found.
    """
    existing = sorted(parent.glob(f"*-{fingerprint}"))
    holding = [folder for inner in wanted for folder in existing if (folder / inner).exists()]
    return [*holding, *existing, parent / f"{slug(name)}-{fingerprint}"][0]


def partial_of(path: Path) -> Path:
    """A new name beside `path`, to write it under. What killed writers left there is removed."""
    for left in path.parent.glob(f".{glob.escape(path.name)}.*.partial"):
        with suppress(OSError):  # another process may be clearing it too
            if is_abandoned(left):
                shutil.rmtree(left) if left.is_dir() else left.unlink()
    return path.with_name(f".{path.name}.{_host()}-{os.getpid()}-{uuid.uuid4().hex[:4]}.partial")


def is_abandoned(partial: Path) -> bool:
    """Whether the process that was writing it is gone."""
    writer = re.search(r"\.(\w+)-(\d+)-\w+\.partial$", partial.name)
    if writer and writer[1] != _host():  # we cannot ask another machine
        return time.time() - partial.stat().st_mtime > _DAY
    return not (writer and psutil.pid_exists(int(writer[2])))


def _host() -> str:
    return fingerprint({"host": platform.node()})[:6]


@contextmanager
def atomic_write(path: Path) -> Iterator[Path]:
    """Yield a temporary path to fill. It replaces `path` whole, or not at all."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = partial_of(path)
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


def write_text(path: Path, text: str) -> None:
    with atomic_write(path) as partial:
        partial.write_text(text, encoding="utf-8")


def write_json(path: Path, payload: Mapping[str, object], *, format: int) -> None:
    content = msgspec.to_builtins({"format": format, **payload})
    write_text(path, json.dumps(content, indent=1, allow_nan=False) + "\n")


def read_object(path: Path) -> Settings:
    """Empty if the file is JSON but no object."""
    try:
        payload = json.loads(path.read_bytes())
    except ValueError as error:
        raise UserError(f"{path} is damaged ({error}). Restore it, or delete it.") from error
    return payload if isinstance(payload, dict) else {}


def read_json(path: Path, *, format: int) -> Settings:
    """Read a file of ours whose format version is at most `format`."""
    payload = read_object(path)
    if not isinstance(payload.get("format"), int):
        raise UserError(f"{path} has no format version, so it is not a file of geoalloc's.")
    check_format(path, payload["format"], format)
    return payload


def as_record(payload: object, kind: type[T], path: Path, *, strict: bool = True) -> T:
    """What was read from `path`, with every field of the dataclass `kind` and of its type.

    Stored files are read into dataclasses. Plain mappings are only for `Settings`.
    """
    try:
        return msgspec.convert(payload, kind, strict=strict)
    except msgspec.ValidationError as error:
        raise UserError(f"{path} is damaged ({error}). Restore it, or delete it.") from error


def owner(path: Path) -> str | None:
    """What a file should say that it is: its own name, after its folder's fingerprint if any."""
    found = re.findall(r"-([0-9a-f]{10})\b", path.parent.name)
    return f"{found[-1]}/{path.name.removeprefix('unfinished-')}" if found else None


def require_own(path: Path, claimed: object, expected: object) -> None:
    """Refuse a file that was moved here from another result's folder.

    A checkpoint names its `run`, a result and a token manifest hold their own settings, and
    held-out text and the files under profiles/ have an `owner`. A file that claims nothing is
    taken on trust: the first release stored no `run` or `owner`.
    """
    require(
        None in (claimed, expected) or claimed == expected,
        f"{path} belongs to {claimed}, not to {expected}. Move it back, or delete it.",
    )


def write_own(path: Path, content: Mapping[str, object]) -> None:
    write_json(path, {"owner": owner(path), **content}, format=1)


def read_own(path: Path, kind: type[T], **expected: object) -> T:
    """Files of the first release name no owner, but may hold the `expected` keys."""
    payload = read_json(path, format=1)
    for key, value in {"owner": owner(path), **expected}.items():
        require_own(path, payload.get(key), value)
    return as_record(payload, kind, path)


def check_format(path: Path, found: int, supported: int) -> None:
    if found > supported:
        raise UserError(
            f"{path} has format {found}, and this geoalloc reads up to {supported}. "
            "Upgrade geoalloc."
        )


def lock_file(root: Path, key: str) -> FileLock:
    """The lock named `key`. The kernel drops it when its holder dies."""
    return FileLock(root / "cache" / "locks" / f"{key}.lock")


def is_locked(root: Path, key: str) -> bool:
    """Whether a process holds that lock. Asking writes nothing, and turns nobody away."""
    try:
        with Path(lock_file(root, key).lock_file).open("rb") as file:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except BlockingIOError:
        return True
    except FileNotFoundError:
        pass
    return False


@contextmanager
def locked(root: Path, key: str, *, wait: bool = True) -> Iterator[None]:
    """Hold the lock named `key`, such as `tokens-FP`. If it is taken, wait or raise `Timeout`."""
    lock = lock_file(root, key)
    try:
        lock.acquire(timeout=1)  # `is_locked` may hold it for an instant
    except Timeout:
        if not wait:
            raise
        log.info("Waiting for another process that is working on %s.", key)
        lock.acquire()
    try:
        yield
    finally:
        lock.release()


def cached(
    root: Path,
    key: str,
    find: Callable[[], T | None],
    build: Callable[[], object],
    *,
    wait: bool = True,
) -> T:
    """What `find` reads. If that is None, `build` first writes it, under the lock named `key`.

    `find` gives None unless the thing is whole, so a killed build is simply done again. A build
    that reads the user's files takes `unchanged = files.watch()`, and calls it before each write.
    """
    if (found := find()) is None:
        with locked(root, key, wait=wait):
            if (found := find()) is None:
                build()
                found = find()
    assert found is not None
    return found


def clear_partials(folder: Path) -> None:
    """Remove what killed writers left under `folder`. The caller holds its lock."""
    for partial in list(folder.rglob(".*.partial")):
        partial.unlink()


def file_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
