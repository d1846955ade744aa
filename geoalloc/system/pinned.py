"""Input files, held to the bytes that they had when the command hashed them."""

import stat
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from geoalloc.system.errors import UserError, require
from geoalloc.system.store import file_digest, fingerprint, read_json, write_json

_CHANGED = "changed while it was read, or since this command began. Run the command again."


def _stamp(path: Path) -> tuple[int, ...]:
    """Empty if there is no such file. ctime moves on every write, and cannot be set back."""
    try:
        now = path.stat()
    except OSError:
        return ()
    found = (now.st_ino, now.st_size, now.st_mtime_ns, now.st_ctime_ns)
    return found if stat.S_ISREG(now.st_mode) else ()


@dataclass(frozen=True)
class PinnedFile:
    path: Path
    digest: str
    stamp: tuple[int, ...] | None = None  # spares hashing it again

    def watch(self) -> Callable[[], None]:
        """Require the pinned bytes, and return a cheap check that nothing has written since."""
        path, start = self.path, _stamp(self.path)
        # A file that was only touched, or a compute node's own copy of it, will do.
        same = start == self.stamp or (start and file_digest(path) == self.digest)
        require(same, f"{path} {_CHANGED}")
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


def pin(root: Path, paths: Sequence[Path]) -> PinnedFiles:
    """Hash the files. `root` remembers the digests for as long as none of the files changes."""
    stamps = {path: _stamp(path) for path in paths}
    for path, stamp in stamps.items():
        require(stamp, f"{path} is a broken link or not a regular file. Mend or remove it.")
    key = fingerprint({"files": [(str(path.absolute()), *stamps[path]) for path in paths]})
    memo = root / "cache" / "digests" / f"{key}.json"
    if not memo.exists():
        write_json(memo, {"digests": [file_digest(path) for path in paths]}, format=1)
    digests = zip(paths, read_json(memo, format=1)["digests"], strict=True)
    return PinnedFiles([PinnedFile(path, digest, stamps[path]) for path, digest in digests])


def pin_matching(root: Path, folder: Path, patterns: str) -> PinnedFiles:
    """Pin the files in `folder` that match any of the space-separated `patterns`."""

    def listing() -> list[Path]:
        found = {path for pattern in patterns.split() for path in folder.glob(pattern)}
        return sorted(path for path in found if path.is_file())

    return PinnedFiles(pin(root, listing()).files, listing)
