"""The record of a token folder. A file belongs to the folder once the manifest lists it."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from pathlib import Path

from geoalloc.data.documents import START, Position
from geoalloc.errors import require
from geoalloc.store import Settings, as_record, file_digest, fingerprint, read_json, write_json

FORMAT = 1
MANIFEST = "manifest.json"
TOKENIZER = "tokenizer"


@dataclass
class Shard:
    file: str
    tokens: int
    documents: int
    sha256: str


@dataclass
class Manifest:
    settings: Settings
    dtype: str
    vocab_size: int
    end_of_text: int
    tokenizer: dict[str, str]  # the SHA-256 of each file
    train: list[Shard] = field(default_factory=list)
    validation: Shard | None = None
    position: Position = START  # where the text of the next training shard starts
    exhausted: bool = False  # the shards hold the whole training side

    @property
    def train_tokens(self) -> int:
        return sum(shard.tokens for shard in self.train)

    def covers(self, limit: int | None) -> bool:
        """Whether the first `limit` training tokens, or for None all of them, are on disk."""
        return self.exhausted or (limit is not None and self.train_tokens >= limit)

    def save(self, folder: Path) -> None:
        stored = asdict(self)
        write_json(folder / MANIFEST, {"checksum": fingerprint(stored), **stored}, format=FORMAT)

    def verify_tokenizer(self, folder: Path) -> None:
        verify(folder, {f"{TOKENIZER}/{name}": digest for name, digest in self.tokenizer.items()})


def read_manifest(folder: Path) -> Manifest | None:
    path = folder / MANIFEST
    if not path.exists():
        return None
    stored = read_json(path, format=FORMAT)
    del stored["format"]
    require(stored.pop("checksum", None) == fingerprint(stored), _damaged(path, folder))
    return as_record(stored, Manifest, path)


def verify(folder: Path, digests: Mapping[str, str]) -> None:
    """Hash the files afresh: a failing disk changes bytes and leaves the timestamps alone."""
    for name, digest in digests.items():
        path = folder / name
        require(path.is_file() and file_digest(path) == digest, _damaged(path, folder))


def _damaged(path: Path, folder: Path) -> str:
    return (
        f"{path} is damaged or missing: it does not match its checksum. Restore it, or delete "
        f"{folder} and run the command again, which rebuilds the same tokens."
    )
