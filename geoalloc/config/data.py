"""`data.*`: where text comes from, and how it is split."""

import re
from dataclasses import dataclass

from geoalloc.config.fields import (
    MAX_TOKENS,
    at_least,
    at_most,
    between,
    hashed,
    one_of,
    positive,
    unhashed,
)
from geoalloc.system.errors import require

# A URL, user:password@host, or a query such as ?token=...
_ADDRESS = re.compile(r"://|^[^/]*:[^/]*@|\?[\w-]+=")


@dataclass
class Data:
    kind: str = hashed("sample", "Where the text comes from. Choosing data=NAME sets it.")
    # Files count by content, a hub dataset by id and commit.
    path: str | None = unhashed(None, "A local file or folder, or the id of a hub dataset.")
    subset: str | None = hashed(None, "For a hub dataset: its configuration.")
    split: str = hashed("train", "For a hub dataset: the split to read.")
    revision: str | None = unhashed(None, "For a hub dataset: a branch, tag or commit.")
    column: str = hashed("text", "The column or key that holds the text.")
    document_chars: int = hashed(
        4000, "Plain text is cut into documents at the next blank line after this many characters."
    )
    seed: int = hashed(0, "Chooses which documents are held out.")
    validation_share: float = hashed(
        0.05, "The share of the documents held out for the validation loss."
    )
    probe_share: float = hashed(0.03, "The share of the documents held out for measuring geometry.")
    # In the protocol, as the size of the training pool.
    max_tokens: float | None = unhashed(
        None, "The most training tokens to prepare. By default all, or the budget for a stream."
    )

    def __post_init__(self) -> None:
        one_of("data.kind", self.kind, ("sample", "files", "hub"))
        require(self.kind == "sample" or self.path, f"data={self.kind} needs data.path=.")
        require(
            self.kind != "sample" or not self.path,
            "data=sample reads no data.path. Use data=files or data=hub.",
        )
        require(
            not _ADDRESS.search(self.path or ""),
            "data.path takes a local path or a hub id, never a URL or credentials. Download the "
            "files, or run `hf auth login` for a private dataset.",
        )
        require(
            self.kind == "hub" or (self.subset, self.split, self.revision) == (None, "train", None),
            "data.subset, data.split and data.revision are for data=hub.",
        )
        between("data.document_chars", self.document_chars, 100, 2_000_000)
        at_least("data.seed", self.seed, 0)
        positive("data.validation_share", self.validation_share)
        positive("data.probe_share", self.probe_share)
        require(
            self.validation_share + self.probe_share < 1,
            "data.validation_share and data.probe_share leave nothing to train on.",
        )
        at_least("data.max_tokens", self.max_tokens, 1)
        at_most("data.max_tokens", self.max_tokens, MAX_TOKENS)
