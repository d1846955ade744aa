"""What diagnoses, calibrations and checks share: each is one file in a profile's folder."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from geoalloc.artefact import Artefact
from geoalloc.reference.profile import MeasuredProfile
from geoalloc.store import Settings, T, fingerprint, read_own

log = logging.getLogger(__name__)


class Probing(Artefact[T]):
    """The profile's fingerprint stands for the model and the text."""

    def __init__(self, profile: MeasuredProfile, kind: str, settings: Settings) -> None:
        self.profile, self.name = profile, f"{kind}-{fingerprint(settings)}.json"
        pattern = f"profiles/*-{profile.fingerprint}/*{self.name}*"
        super().__init__(
            profile.root, f"{self.name}-{profile.key}", pattern, profile.reference.files
        )

    @property
    def path(self) -> Path:
        return self.profile.file(self.name)

    @property
    def unfinished(self) -> Path:
        return self.profile.file(f"unfinished-{self.name}")

    def stored(self, kind: type[T]) -> T | None:
        self.profile.require_sound()
        path, revision = self.path, self.profile.reference.revision
        return read_own(path, kind, revision=revision) if path.exists() else None

    @contextmanager
    def materials(self) -> Iterator[tuple[Any, Any, list[str]]]:
        """The model, its tokenizer and the probe documents."""
        self.profile.ensure()
        texts = self.profile.text.ensure()
        with self.profile.reference.loaded() as (model, tokenizer):
            yield model, tokenizer, texts

    def resumed(self, fresh: Any) -> Any:
        """What an earlier build left of the record `fresh`, if that can be continued."""
        if not self.unfinished.exists():
            return fresh
        kept = read_own(self.unfinished, type(fresh))
        if kept.settings != fresh.settings:  # reference.dtype=auto differs on a GPU and a CPU
            log.info("Starting again: the unfinished file had %s weights.", kept.settings.dtype)
            return fresh
        log.info("Resuming after %d layers.", len(kept.layers))
        return kept
