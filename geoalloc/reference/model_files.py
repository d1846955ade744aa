"""A model's files, in a folder or at a commit of the hub: listing, fetching and purging them."""

import logging
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from fnmatch import fnmatch
from pathlib import Path

from geoalloc import hub
from geoalloc.errors import UserError, require
from geoalloc.store import Settings, fingerprint, read_json, read_object, slug, write_json

log = logging.getLogger(__name__)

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
    """Read a transformers config. Refuse a depth at which building the model would never end."""
    settings = read_object(file)
    for part in (settings, settings.get("text_config")):
        for layers in map(part.get, DEPTH) if isinstance(part, dict) else ():
            if isinstance(layers, int) and layers > _MAX_LAYERS:
                raise UserError(f"{file} has {layers:,} layers. The limit is {_MAX_LAYERS:,}.")
    return settings


def weight_choices(folder: Path) -> tuple[str, ...]:
    """The files that transformers would look for, in its order. A config may name its own."""
    named = read_object(folder / CONFIG).get("transformers_weights")
    require(
        named is None or re.fullmatch(r"[^/]+\.safetensors(\.index\.json)?", str(named)),
        f"transformers_weights in {folder / CONFIG} is {named!r}. It must name a safetensors file "
        "or index that lies beside the config.",
    )
    return WEIGHTS if named is None else (named,)


def weight_files(folder: Path, choices: tuple[str, ...]) -> list[Path]:
    """The first of `choices` that the folder holds, or its shards if that is an index."""
    return [folder / name for name in folder_files(folder).weights(choices)]


@dataclass(frozen=True)
class ModelFiles:
    location: str  # the hub id, or the path
    sizes: dict[str, int]  # in bytes, by name
    commit: str | None = None  # None for a folder
    unlisted: str | None = None  # why the hub gave no list, so that `sizes` is of the cache alone

    @property
    def folder(self) -> Path:
        """Where the files lie, once fetched."""
        if self.commit is None:
            return Path(self.location)
        return cache_entry(self.location) / "snapshots" / self.commit

    def first(self, choices: tuple[str, ...]) -> str | None:
        return next((name for name in choices if name in self.sizes), None)

    def small(self) -> list[str]:
        """Every file that loading reads, except the weights."""
        wanted = (name for name in self.sizes if any(fnmatch(name, each) for each in _SMALL))
        return [name for name in wanted if not name.endswith(_LARGE)]

    def weights(self, choices: tuple[str, ...]) -> list[str]:
        """The first of `choices`, or its shards if that is an index, which must be fetched."""
        first = self.first(choices)
        if first is None or not first.endswith(".json"):
            return [first] if first else []
        shards = read_object(self.folder / first).get("weight_map")
        if not (shards and isinstance(shards, dict)):
            raise UserError(f"{self.folder / first} lists no weights. Restore it.")
        return sorted(set(shards.values()))

    def bytes_of(self, names: list[str]) -> int:
        return sum(self.sizes.get(name, 0) for name in names)

    def absent(self, names: list[str]) -> list[str]:
        return [name for name in names if not (self.folder / name).exists()]

    def fetch(self, names: list[str]) -> None:
        """Bring these files of a hub model into the Hugging Face cache.

        Left to itself, transformers takes a file that the hub fails to send for an absent one.
        """
        if self.commit is None:
            return
        from huggingface_hub import constants, hf_hub_download

        # Another program may have filled the cache, with only the files that it needed.
        if constants.HF_HUB_OFFLINE and self.folder.exists():
            names = [name for name in names if name.endswith(_LARGE)]
        with hub.explained(self.location, "model"):
            for name in self.absent(names):
                hf_hub_download(self.location, name, revision=self.commit)


def folder_files(folder: Path) -> ModelFiles:
    files = (path for path in sorted(folder.glob("*")) if path.is_file())
    return ModelFiles(str(folder), {path.name: path.stat().st_size for path in files})


def hub_files(root: Path, repo: str, wanted: str | None = None) -> ModelFiles:
    """A hub model's files, as recorded under `root`, or else as the hub or its cache lists them."""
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


def cache_entry(repo: str) -> Path:
    """The model's folder in the Hugging Face cache."""
    from huggingface_hub import constants

    return Path(constants.HF_HUB_CACHE) / f"models--{repo.replace('/', '--')}"


class Downloads:
    """What a command has added to the Hugging Face cache, for `reference.purge` to delete.

    It goes by file, since the cache may already hold the tokenizer or another revision.
    """

    def __init__(self) -> None:
        self._added: dict[str, set[Path]] | None = None  # by hub id; None outside any block

    @contextmanager
    def deleted_afterwards(self) -> Iterator[None]:
        """Of nested blocks only the outermost deletes, so a model loaded twice is fetched once."""
        if self._added is not None:
            yield
            return
        added: dict[str, set[Path]] = {}
        self._added = added
        try:
            yield
        finally:
            self._added = None
            for repo, paths in added.items():
                _delete(repo, paths)

    def fetch(self, files: ModelFiles, names: list[str]) -> None:
        """Fetch these files. Outside any block they are kept."""
        if self._added is None or files.commit is None:
            files.fetch(names)
            return
        before = _in_cache(files.location)
        try:
            files.fetch(names)
        finally:
            self._added.setdefault(files.location, set()).update(_in_cache(files.location) - before)


def _in_cache(repo: str) -> set[Path]:
    entry = cache_entry(repo)
    return {entry, *entry.rglob("*")} if entry.exists() else set()


def _delete(repo: str, added: set[Path]) -> None:
    from huggingface_hub import scan_cache_dir

    entry = cache_entry(repo)
    folders = {path for path in added if path.is_dir()}
    blobs = {path for path in added if path.parent == entry / "blobs"}
    for path in added - folders - blobs:
        path.unlink(missing_ok=True)
    # Another revision may have come to need one of these blobs since it was fetched.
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
