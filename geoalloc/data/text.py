"""`text/NAME-FP/`: the probe and validation documents, the same for every size and budget."""

from collections.abc import Iterator
from pathlib import Path

from geoalloc.artefact import Artefact
from geoalloc.data.documents import PROBE, VALIDATION, Source
from geoalloc.data.readers import TEXT, format_read
from geoalloc.data.repeats import Repeats
from geoalloc.data.selection import Selection, feeding, fill
from geoalloc.data.settings import Data
from geoalloc.errors import require
from geoalloc.pinned import remembered
from geoalloc.settings import hashed_settings
from geoalloc.store import Settings, artefact_folder, fingerprint

RECIPE = 1

# 32M characters of web text are about 7M GPT-2 tokens.
HELD_OUT_CHARS = {PROBE: 3_000_000, VALIDATION: 32_000_000}


class Text(Artefact[list[str]]):
    """Its value is the probe documents. The validation side is gathered with the tokens."""

    def __init__(
        self, root: Path, data: Data, source: Source, more: Settings | None = None
    ) -> None:
        self.asked, data = data, data.separated_by(source.separator)
        settings = hashed_settings(data) | {"source": source.identity, "text_recipe": RECIPE}
        settings |= more or {}
        self.settings = {f"data.{key}": value for key, value in settings.items()}
        self.data, self.source, self.fingerprint = data, source, fingerprint(self.settings)
        super().__init__(root, f"text-{self.fingerprint}", f"text/*-{self.fingerprint}/*")

    def find(self) -> list[str] | None:
        probes = self.held_out(PROBE)
        return list(self.texts_of(probes)) if probes.complete else None

    def build(self) -> None:
        selections = [self.held_out(PROBE)]
        fill(selections, feeding(self.source, self.data, selections))

    def repeats(self) -> Repeats:
        return Repeats(self.source, self.data, HELD_OUT_CHARS[VALIDATION])

    def leaks(self) -> bool:
        """Whether validation would hold passages of local plain text that training holds too."""
        source = self.source
        if source.tokenised or source.validation or self.data.allow_overlap:
            return False
        is_plain = any(format_read(str(file.location)) == TEXT for file in source.files)
        key = self.settings
        return is_plain and remembered(self.root, "repeats", key, lambda: self.repeats().matter())

    def held_out(self, side: str) -> Selection:
        file = f"{side}.jsonl"
        folder = artefact_folder(self.root / "text", self.source.label, self.fingerprint, file)
        return Selection(self.source, self.data, side, HELD_OUT_CHARS[side], folder / file)

    def texts_of(self, selection: Selection) -> Iterator[str]:
        label, side = self.source.label, selection.side
        require(
            len(selection),
            f"{label} is too small: no document falls on the {side} side. Add text, raise "
            f"data.{side}_share, or cut plain text finer with data.document_chars.",
        )
        return selection.texts()
