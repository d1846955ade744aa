"""`reference.purge`: take a download out of the Hugging Face cache again, and nothing else."""

import logging
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path

from huggingface_hub import constants, scan_cache_dir

log = logging.getLogger(__name__)


@contextmanager
def purged_later(repo: str, afterwards: ExitStack, *, quiet: bool = False) -> Iterator[None]:
    """What this block adds to the model's cache entry is deleted when `afterwards` closes.

    It goes by file, since the entry may already hold a tokenizer or another revision.
    """
    entry = Path(constants.HF_HUB_CACHE) / f"models--{repo.replace('/', '--')}"
    before = _contents(entry)
    try:
        yield
    finally:
        afterwards.callback(_delete, repo, entry, _contents(entry) - before, quiet)


def _contents(entry: Path) -> set[Path]:
    return {entry, *entry.rglob("*")} if entry.exists() else set()


def _delete(repo: str, entry: Path, added: set[Path], quiet: bool) -> None:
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
    if quiet:
        return
    if any(path.suffix in (".safetensors", ".bin") for path in added):
        log.info("Purged the download of %s from %s.", repo, entry.parent)
    else:
        log.info("Nothing to purge: this command did not download the weights of %s.", repo)
