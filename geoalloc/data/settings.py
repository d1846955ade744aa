"""`data.*`: where text comes from, and how it is split."""

import re
from copy import copy
from dataclasses import dataclass

from geoalloc.errors import require
from geoalloc.settings import MAX_TOKENS, check_bounds, hashed, unhashed

# A URL, user:password@host, or a query such as ?token=...
_ADDRESS = re.compile(r"://|^[^/]*:[^/]*@|\?[\w-]+=")

_ESCAPES = {"\\r\\n": "\n", "\r\n": "\n", "\\n": "\n", "\\t": "\t", "\\f": "\f"}
_VALIDATION_SHARE = 0.05

HELD_OUT = "auto"  # as data.split, for scoring: the dataset's one held-out split
NO_SEPARATOR = "none"


@dataclass
class Data:
    kind: str = hashed(
        "sample",
        "Where the text comes from. Choosing data=NAME sets it.",
        choices=("sample", "files", "hub", "tokens"),
    )
    # Files count by content, a hub dataset by id and commit.
    path: str | None = unhashed(None, "A local file, folder or glob, or the id of a hub dataset.")
    subset: str | None = hashed(None, "For a hub dataset: its configuration.")
    split: str = hashed("train", "For a hub dataset: the split to read.")
    revision: str | None = unhashed(None, "For a hub dataset: a branch, tag or commit.")
    column: str = hashed(
        "text",
        "The column or key that holds the text. A CSV's header may differ from it in case, and may "
        "be separated by commas, semicolons or tabs.",
    )
    document_chars: int = hashed(
        4000,
        "Plain text is cut into documents at the next blank line after this many characters.",
        ge=100,
        le=2_000_000,
    )
    seed: int = hashed(0, "Chooses which documents are held out.", ge=0)
    validation_share: float = hashed(
        _VALIDATION_SHARE, "The share of the documents held out for the validation loss.", gt=0
    )
    probe_share: float = hashed(
        0.03, "The share of the documents held out for measuring geometry.", gt=0
    )
    # In the protocol, as the size of the training pool.
    max_tokens: float | None = unhashed(
        None,
        "The most training tokens to prepare. By default all, or the budget for a stream.",
        ge=1,
        le=MAX_TOKENS,
    )
    # These two enter the protocol by their content, as data.validation_source.
    validation_path: str | None = unhashed(
        None, "Your own validation set: a local file, folder or glob, of text or of tokens."
    )
    validation_split: str | None = unhashed(
        None, "For a hub dataset: the split of it that is the validation set."
    )
    separator: str | None = hashed(
        None,
        "The string that ends a document inside a file or a cell. It is dropped from the text. "
        "\\n stands for a line end, \\t for a tab and \\f for a form feed. By default a marker "
        "such as <|endoftext|>, if local files hold one. With none, markers stay text.",
        added=True,
    )
    dtype: str | None = hashed(
        None,
        "The integer type of token files without a header: uint16, uint32, int32 or int64. By "
        "default uint16, or uint32 if the tokenizer has over 65,536 ids.",
        added=True,
        choices=("uint16", "uint32", "int32", "int64"),
    )
    # These three enter the protocol only through the files and text that they select.
    split_by_name: bool | None = unhashed(
        None,
        "Whether local files named as valid.txt and test.txt are held out. By default they are "
        "where the names are plain, and a doubt is an error.",
    )
    allow_overlap: bool = unhashed(
        False, "Accept that the text which is validated on, or scored, is also trained on."
    )
    trust_tokenizer: bool = unhashed(
        False, "Use the tokenizer even if it loses text, or seems not to fit the files."
    )

    def separated_by(self, separator: str | None) -> "Data":
        """A copy with that separator. `replace` would check it as if the user had typed it."""
        other = copy(self)
        other.separator = separator
        return other

    @property
    def own_validation(self) -> bool:
        """Whether the user gives the validation set, so that none is held out."""
        return bool(self.validation_path or self.validation_split)

    def __post_init__(self) -> None:
        check_bounds(self, "data")
        require(self.kind == "sample" or self.path, f"data={self.kind} needs data.path=.")
        require(
            self.kind != "sample" or not self.path,
            "data=sample reads no data.path. Use data=files or data=hub.",
        )
        for key in ("path", "validation_path"):
            require(
                not _ADDRESS.search(getattr(self, key) or ""),
                f"data.{key} takes a local path{' or a hub id' * (key == 'path')}, never a URL or "
                "credentials. Download the files, or run `hf auth login` for a private dataset.",
            )
        require(
            self.kind == "hub" or (self.subset, self.split, self.revision) == (None, "train", None),
            "data.subset, data.split and data.revision are for data=hub.",
        )
        self._check_split()
        self._check_reading()

    def _check_split(self) -> None:
        require(
            self.validation_share + self.probe_share < 1,
            "data.validation_share and data.probe_share leave nothing to train on.",
        )
        require(
            not self.validation_split or (self.kind == "hub" and not self.validation_path),
            "data.validation_split is for data=hub, in place of data.validation_path.",
        )
        require(
            self.validation_split != self.split,
            f"data.validation_split={self.split} is the split that is trained on. Name another.",
        )
        require(
            not self.own_validation or self.validation_share == _VALIDATION_SHARE,
            "data.validation_share has no effect beside your own validation set. Remove it.",
        )

    def _check_reading(self) -> None:
        if self.separator is not None:
            require(self.separator, "data.separator is empty. Give a string, or leave it out.")
            require(self.kind != "sample", "data=sample has no separators. Remove data.separator.")
            for typed, meant in _ESCAPES.items():
                self.separator = self.separator.replace(typed, meant)
        require(
            self.dtype is None or self.kind == "tokens" or self.validation_path,
            "data.dtype is for token files. Use data=tokens, or remove it.",
        )
        if self.kind == "tokens":
            require(
                self.seed == 0,
                "data.seed has no effect with data=tokens, which holds out the end of its files.",
            )
            require(
                self.validation_path or (self.separator is None and self.column == "text"),
                "data.separator and data.column are for text, and data=tokens reads none.",
            )
