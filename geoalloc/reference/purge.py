"""`reference.purge`: take a download out of the Hugging Face cache again, and nothing else."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import replace
from pathlib import Path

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
