"""The one way in which a stored thing is found, or else locked, built and published."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Generic

from geoalloc.pinned import NO_FILES, PinnedFiles
from geoalloc.store import T, before_publishing, locked


class Artefact(ABC, Generic[T]):
    """It is made from resolved inputs, so its identity is fixed before anything is built."""

    def __init__(self, root: Path, key: str, pattern: str, sources: PinnedFiles = NO_FILES) -> None:
        self.root = root
        self.key = key  # its kind and fingerprint, which name its lock
        self.pattern = pattern  # a glob of its files, from `root`
        self.sources = sources  # the user's files that a build reads; a corpus checks its own

    @abstractmethod
    def find(self) -> T | None:
        """None unless it is whole. A file that belongs to another artefact is an error."""

    @abstractmethod
    def build(self, *args: Any, **kwargs: Any) -> None:
        """Write what is missing."""

    def ensure(self, *materials: Any, wait: bool = True) -> T:
        """Without `wait`, raise `filelock.Timeout` if another process is building it."""
        if (found := self.find()) is None:
            with self.building(wait):
                if (found := self.find()) is None:
                    self.build(*materials)
                    found = self.find()
        assert found is not None
        return found

    @contextmanager
    def building(self, wait: bool = True) -> Iterator[None]:
        """Hold its lock. No file is put in place once one of its sources has changed."""
        with locked(self.root, self.key, wait=wait):
            folder, _, name = self.pattern.rpartition("/")
            for partial in list(self.root.glob(f"{folder}/.{name}.partial")):  # of killed builds
                partial.unlink()
            token = before_publishing.set(self.sources.watch())
            try:
                yield
            finally:
                before_publishing.reset(token)
