"""The files of one model, in a folder or at a commit of the hub. Loading reads only folders."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from contextvars import ContextVar
from dataclasses import dataclass, replace
from fnmatch import fnmatch
from pathlib import Path

from geoalloc import hub
from geoalloc.errors import UserError, require
from geoalloc.store import Settings, fingerprint, read_json, read_object, slug, write_json

CONFIG, ADAPTER_CONFIG = "config.json", "adapter_config.json"
# Each in the order in which the libraries look for them.
WEIGHTS = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)
ADAPTER_WEIGHTS = ("adapter_model.safetensors", "adapter_model.bin")

# What a config, a tokenizer or the model's own code may read.
_SMALL = (
    *("*config*.json", "*.index.json", "*.py", "*.txt"),
    *("*token*", "*vocab*", "merges*", "*.model", "*.codes", "tekken.json", "emoji.json"),
)
_LARGE = (".safetensors", ".bin", ".pt", ".pth", ".gguf", ".onnx")

DEPTH = ("num_hidden_layers", "n_layer", "n_layers", "num_layers")  # as families spell it
_MAX_LAYERS = 10_000


def read_config(file: Path) -> Settings:
    """A transformers config, unless building even a weightless model of it would never end."""
    settings = read_object(file)
    for part in (settings, settings.get("text_config")):
        for layers in map(part.get, DEPTH) if isinstance(part, dict) else ():
            if isinstance(layers, int) and layers > _MAX_LAYERS:
                raise UserError(f"{file} has {layers:,} layers. The limit is {_MAX_LAYERS:,}.")
    return settings


def weight_files(folder: Path, choices: tuple[str, ...] = WEIGHTS) -> list[Path]:
    """The first of `choices` that is there, or the shards that it lists."""
    first = next((name for name in choices if (folder / name).exists()), None)
    return [folder / name for name in _shards(folder, first)] if first else []


def _shards(folder: Path, first: str) -> list[str]:
    if not first.endswith(".json"):
        return [first]
    shards = read_object(folder / first).get("weight_map")
    require(shards and isinstance(shards, dict), f"{folder / first} lists no weights. Restore it.")
    assert shards
    return sorted(set(shards.values()))


@dataclass(frozen=True)
class ModelFiles:
    location: str  # the hub id, or the path
    sizes: dict[str, int]  # in bytes, by name
    commit: str | None = None
    unlisted: str | None = None  # why the hub gave no list, so that `sizes` is of the cache alone

    def first(self, choices: tuple[str, ...]) -> str | None:
        return next((name for name in choices if name in self.sizes), None)

    @property
    def folder(self) -> Path:
        """Where the files lie, once fetched."""
        if self.commit is None:
            return Path(self.location)
        return cache_entry(self.location) / "snapshots" / self.commit

    def small(self) -> list[str]:
        """All that loading reads but the weights."""
        wanted = (name for name in self.sizes if any(fnmatch(name, each) for each in _SMALL))
        return [name for name in wanted if not name.endswith(_LARGE)]

    def weights(self, choices: tuple[str, ...] = WEIGHTS) -> list[str]:
        """It reads an index, so the small files must have been fetched."""
        first = self.first(choices)
        return _shards(self.folder, first) if first else []

    def bytes_of(self, names: list[str]) -> int:
        return sum(self.sizes.get(name, 0) for name in names)

    def absent(self, names: list[str]) -> list[str]:
        return [name for name in names if not (self.folder / name).exists()]

    def fetch(self, names: list[str], *, purge: bool = False) -> None:
        """transformers would take a file that the hub fails to send for one that does not exist."""
        if self.commit is None:
            return
        from huggingface_hub import constants, hf_hub_download

        # Another program may have filled the cache, with only the files that it needed.
        if constants.HF_HUB_OFFLINE and self.folder.exists():
            names = [name for name in names if name.endswith(_LARGE)]
        purging = purged_later(self.location) if purge else nullcontext()
        with purging, hub.explained(self.location, "model"):
            for name in self.absent(names):
                hf_hub_download(self.location, name, revision=self.commit)


def folder_files(folder: Path) -> ModelFiles:
    files = (path for path in sorted(folder.glob("*")) if path.is_file())
    return ModelFiles(str(folder), {path.name: path.stat().st_size for path in files})


def hub_files(root: Path, repo: str, wanted: str | None = None) -> ModelFiles:
    """The list is recorded beside the revision. Without it, what is cached must do."""
    commit = hub.revision(root, repo, "model", wanted)
    record = root / "revisions" / f"{slug(repo)}-{fingerprint({'files': [repo, commit]})}.json"
    if record.exists():
        return ModelFiles(repo, read_json(record, format=1)["files"], commit)
    try:
        sizes = _listing(repo, commit)
    except UserError as error:
        cached = folder_files(ModelFiles(repo, {}, commit).folder)
        return ModelFiles(repo, cached.sizes, commit, str(error))
    with suppress(OSError):  # a root may be read-only
        write_json(record, {"repo": repo, "commit": commit, "files": sizes}, format=1)
    return ModelFiles(repo, sizes, commit)


def _listing(repo: str, commit: str) -> dict[str, int]:
    from huggingface_hub import HfApi
    from huggingface_hub.hf_api import RepoFile

    with hub.explained(repo, "model"):
        # On a machine with no network this fails at once, where the listing would keep trying.
        hub.patiently(lambda: HfApi().repo_info(repo, revision=commit, timeout=10))
        entries = hub.patiently(lambda: list(HfApi().list_repo_tree(repo, revision=commit)))
    return {entry.path: entry.size for entry in entries if isinstance(entry, RepoFile)}


log = logging.getLogger(__name__)

_downloads: ContextVar[dict[str, set[Path]] | None] = ContextVar("downloads", default=None)


@contextmanager
def one_download() -> Iterator[None]:
    """Purge when the outermost such block ends, so that a model loaded twice is fetched once."""
    if _downloads.get() is not None:
        yield
        return
    downloads: dict[str, set[Path]] = {}
    token = _downloads.set(downloads)
    try:
        yield
    finally:
        _downloads.reset(token)
        for repo, added in downloads.items():
            _delete(repo, cache_entry(repo), added)


@contextmanager
def purged_later(repo: str) -> Iterator[None]:
    """What this block adds to the model's cache entry is deleted at the end of `one_download`.

    It goes by file, since the entry may already hold a tokenizer or another revision.
    """
    downloads, entry = _downloads.get(), cache_entry(repo)
    assert downloads is not None
    before = _contents(entry)
    try:
        yield
    finally:
        downloads.setdefault(repo, set()).update(_contents(entry) - before)


def cache_entry(repo: str) -> Path:
    from huggingface_hub import constants

    return Path(constants.HF_HUB_CACHE) / f"models--{repo.replace('/', '--')}"


def _contents(entry: Path) -> set[Path]:
    return {entry, *entry.rglob("*")} if entry.exists() else set()


def _delete(repo: str, entry: Path, added: set[Path]) -> None:
    from huggingface_hub import scan_cache_dir

    folders = {path for path in added if path.is_dir()}
    blobs = {path for path in added if path.parent == entry / "blobs"}
    for path in added - folders - blobs:
        path.unlink(missing_ok=True)
    # Whatever has come to need one of these blobs since then keeps it.
    needed = {link.readlink().name for link in entry.glob("snapshots/**/*") if link.is_symlink()}
    if blobs := {blob for blob in blobs if blob.name not in needed}:
        # The hub's own deletion, since a blob may be a link into a store that models share.
        nothing = scan_cache_dir(entry.parent).delete_revisions()
        replace(nothing, blobs=frozenset(blobs)).execute()
    for folder in sorted(folders, reverse=True):
        if not any(folder.iterdir()):
            folder.rmdir()
    if any(path.suffix in (".safetensors", ".bin") for path in added):
        log.info("Purged the download of %s from %s.", repo, entry.parent)
    else:
        log.info("Nothing to purge: this command did not download the weights of %s.", repo)
