"""Input files, held to the bytes that they had when the command hashed them."""

import logging
import os
import stat
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from geoalloc.errors import UserError, require
from geoalloc.store import (
    Settings,
    T,
    file_digest,
    fingerprint,
    is_abandoned,
    read_json,
    write_json,
)

log = logging.getLogger(__name__)

_CHANGED = "changed while it was read, or since this command began. Run the command again."


def _stamp(path: Path | str) -> tuple[int, ...]:
    """Empty if there is no such file. ctime moves on every write, and cannot be set back."""
    try:
        now = os.stat(path)  # noqa: PTH116
    except OSError:
        return ()
    found = (now.st_ino, now.st_size, now.st_mtime_ns, now.st_ctime_ns)
    return found if stat.S_ISREG(now.st_mode) else ()


class PinnedFile(NamedTuple):
    location: Path | str  # a corpus gives strings: 100,000 paths take seconds to make and to pickle
    digest: str
    stamp: tuple[int, ...] | None = None  # spares hashing it again

    @property
    def path(self) -> Path:
        return Path(self.location)

    @property
    def size(self) -> int:
        return self.stamp[1] if self.stamp else self.path.stat().st_size

    def confirmed(self) -> "PinnedFile":
        """Require the pinned bytes. A file that was only touched, or a node's own copy, will do."""
        if (now := _stamp(self.location)) == self.stamp:
            return self
        require(now and file_digest(self.path) == self.digest, f"{self.location} {_CHANGED}")
        return self._replace(stamp=now)

    def watch(self) -> Callable[[], None]:
        """Require the pinned bytes, and return a cheap check that nothing has written since."""
        path, start = self.location, self.confirmed().stamp
        return lambda: require(_stamp(path) == start, f"{path} {_CHANGED}")


@dataclass(frozen=True)
class PinnedFiles:
    files: list[PinnedFile]
    # Given where a library finds the files for itself, and so would read a new one too.
    listing: Callable[[], list[Path]] | None = None

    def watch(self) -> Callable[[], None]:
        checks = [file.watch() for file in self.files]

        def check() -> None:
            for each in checks:
                each()
            if new := self.listing and set(self.listing()) - {file.path for file in self.files}:
                raise UserError(f"The folder of {min(new)} {_CHANGED}")

        check()
        return check

    def identity(self, roles: Sequence[str]) -> str:
        """A hash of the files' bytes, in order, and of the role that each is read in."""
        digests = (file.digest for file in self.files)
        return fingerprint({"files": list(zip(roles, digests, strict=True))})


NO_FILES = PinnedFiles([])


def pin(root: Path, paths: Sequence[Path | str]) -> PinnedFiles:
    """Hash the files. `root` remembers the digests for as long as none of the files changes."""
    stamps = [_stamp(path) for path in paths]
    if not all(stamps):
        broken = paths[stamps.index(())]
        raise UserError(f"{broken} is a broken link or not a regular file. Mend or remove it.")
    here = f"{Path.cwd()}/"
    names = (name if name[0] == "/" else here + name for name in map(str, paths))
    state = [(name, *stamp) for name, stamp in zip(names, stamps, strict=True)]
    memo = root / "cache" / "digests" / f"{fingerprint({'files': state})}.json"
    if memo.exists():
        digests = read_json(memo, format=1)["digests"]
    else:
        if (size := sum(stamp[1] for stamp in stamps)) > 2e9:
            log.info("Hashing %.0f GB in %d files, once.", size / 1e9, len(paths))
        digests = [file_digest(Path(path)) for path in paths]
        remember(memo, {"digests": digests})
    return PinnedFiles([PinnedFile(*each) for each in zip(paths, digests, stamps, strict=True)])


def remember(memo: Path, content: Mapping[str, object]) -> None:
    """Store what can be worked out again, if the disk allows. Clear what killed writers left."""
    with suppress(OSError):
        write_json(memo, content, format=1)
        for partial in filter(is_abandoned, list(memo.parent.glob(".*.partial"))):
            partial.unlink()


def remembered(root: Path, kind: str, key: Settings, work: Callable[[], T]) -> T:
    """What `work` gives, which must depend on `key` alone, and come back from JSON as it was."""
    memo = root / "cache" / kind / f"{fingerprint(key)}.json"
    if memo.exists():
        return read_json(memo, format=1)["found"]
    remember(memo, {"found": (found := work())})
    return found


def pin_matching(root: Path, folder: Path, patterns: str) -> PinnedFiles:
    """Pin the files in `folder` that match any of the space-separated `patterns`."""

    def listing() -> list[Path]:
        found = {path for pattern in patterns.split() for path in folder.glob(pattern)}
        return sorted(path for path in found if path.is_file())

    return PinnedFiles(pin(root, listing()).files, listing)
