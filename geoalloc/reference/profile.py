"""`profiles/NAME-FP/`: the reference's profile, and beside it each further statistic."""

import logging
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from geoalloc.allocation.measurements import Curve, Profile, read_profile
from geoalloc.artefact import Artefact
from geoalloc.data.text import Text
from geoalloc.errors import require
from geoalloc.probes.settings import Measure
from geoalloc.reference import audit
from geoalloc.reference.model_files import one_download
from geoalloc.reference.settings import DTYPES, Reference
from geoalloc.reference.source import ReferenceModel
from geoalloc.settings import hashed_settings
from geoalloc.store import (
    Settings,
    T,
    artefact_folder,
    fingerprint,
    owner,
    read_object,
    read_own,
    require_own,
    write_own,
)
from geoalloc.user_code import UserFunction

log = logging.getLogger(__name__)

RECIPE = 1
STATISTIC_RECIPE = 1
PROFILE = "profile.json"
CHECKED = "weights_checked"  # a key that the profiles of earlier releases lack
_SECOND = "second_dtype"  # true if the same profile was already stored in another precision


@dataclass(frozen=True)
class GivenProfile:
    """A file that the user names as the reference. It answers as a `MeasuredProfile` does."""

    folder: Path  # for its figure
    files: dict[str, Path]
    profile: Profile

    def file(self, name: str) -> Path:
        return self.folder / name

    def find(self) -> Profile:
        return self.profile

    ensure = find

    def require_as_asked(self, reference: Reference, measure: Measure | None) -> None:
        """A file cannot be measured again, so no setting may contradict what it records."""
        ran = self.profile.settings
        for section, asked in (("reference", reference), ("measure", measure or Measure())):
            for key, value in hashed_settings(asked).items():
                require(
                    value in (ran.get(key, value), getattr(type(asked)(), key)),
                    f"{reference.source} was measured with {section}.{key}={ran.get(key)}, not "
                    f"{value}. Leave that setting out, or name the model in reference.source.",
                )


@dataclass(frozen=True)
class StoredStatistic:
    name: str
    entry: dict[str, str]
    settings: Settings
    clouds: list[Curve]


@dataclass(frozen=True)
class BuiltInStatistic:
    """It answers as a `UserFunction` does, but counts by its name and not by our source."""

    name: str

    @property
    def identity(self) -> dict[str, dict[str, str]]:
        return {"entry": {"built_in": self.name}}

    def imported(self) -> Callable[..., float]:
        from geoalloc.geometry.work import ON_DEMAND

        return ON_DEMAND[self.name]


class MeasuredProfile(Artefact[Profile]):
    def __init__(
        self,
        text: Text,
        model: ReferenceModel,
        settings: Measure,
        own: dict[str, UserFunction],
        on_demand: Sequence[str] = (),
    ) -> None:
        inputs = {"recipe": RECIPE, "text": text.fingerprint, "model": model.revision}

        def named(dtype: str) -> str:
            reference = hashed_settings(model.settings) | {"dtype": dtype}
            how = {"reference": reference, "measure": hashed_settings(settings)}
            return fingerprint(inputs | how)

        self._stored = stored = {
            dtype: path
            for dtype in DTYPES
            for path in text.root.glob(f"profiles/*-{named(dtype)}/{PROFILE}")
        }
        if model.settings.dtype == "auto" and stored and "auto" not in stored:
            # The first that was stored, so that a later one changes no widths in mid-sweep.
            first = min(stored, key=lambda dtype: _SECOND in read_object(stored[dtype]))
            model = replace(model, settings=replace(model.settings, dtype=first))
        self.text, self.reference, self.settings = text, model, settings
        self.statistics = own | {name: BuiltInStatistic(name) for name in on_demand}
        self.about = {"model": model.label, "revision": model.revision, "text": text.source.label}
        self.fingerprint = key = named(model.settings.dtype)
        code = [file for function in own.values() for file in function.sources.values()]
        sources = replace(model.files, files=[*model.files.files, *code])
        # Its files start with p or s. Other artefacts may be writing theirs in the same folder.
        super().__init__(text.root, f"profile-{key}", f"profiles/*-{key}/[ps]*", sources)

    @property
    def files(self) -> dict[str, Path]:
        own = {f"Statistic {name}": path for name, path in self._statistic_files().items()}
        return {"Profile": self.file(PROFILE), **own}

    def file(self, name: str) -> Path:
        parent, label = self.root / "profiles", self.reference.label
        return artefact_folder(parent, label, self.fingerprint, name, PROFILE) / name

    def find(self) -> Profile | None:
        if not all(path.exists() for path in self.files.values()):
            return None
        # The same content may have been measured under another name.
        return _joined(replace(self.plain(), model=self.reference.label), self._statistic_files())

    def plain(self) -> Profile:
        """Without the statistics that lie beside it."""
        self.require_sound()
        path = self.file(PROFILE)
        text = read_own(path, Profile, revision=self.reference.revision).settings
        require_own(path, text.get("text_fingerprint"), self.text.fingerprint)
        return read_profile(path)

    def require_sound(self) -> None:
        """Refuse what the folder holds, if it was measured with some of the weights left out."""
        path = self.file(PROFILE)
        if path.exists() and not read_object(path).get(CHECKED):
            audit.require_sound(self.root, self.reference, path.parent)

    @one_download()
    def build(self) -> None:
        """Measure what the folder lacks, with one load of the model."""
        from geoalloc.probes.sequences import draw_samples
        from geoalloc.probes.survey import survey, survey_statistics, what_ran

        reference, text = self.reference, self.text
        missing = {
            name: path for name, path in self._statistic_files().items() if not path.exists()
        }
        functions = {name: load_statistic(self.statistics[name]) for name in missing}
        reference.check()
        texts = text.ensure()
        with reference.loaded(states_only=True) as (model, tokenizer):
            samples = draw_samples(model, tokenizer, texts, self.settings)
            if not self.file(PROFILE).exists():
                log.info("Measuring %s on %s.", reference.label, text.source.label)
                profile = survey(model, samples, self.settings)
                profile.settings["text_fingerprint"] = text.fingerprint
                marks = {CHECKED: True} | ({_SECOND: True} if self._stored else {})
                write_own(self.file(PROFILE), vars(profile) | self.about | marks)
                audit.note_adapter(self.root, reference)
            if missing:
                log.info("Measuring %s in %s.", ", ".join(missing), reference.label)
                for name, clouds in survey_statistics(model, samples, functions).items():
                    entry, ran = self.statistics[name].identity["entry"], what_ran(model, samples)
                    write_own(missing[name], vars(StoredStatistic(name, entry, ran, clouds)))

    def _statistic_files(self) -> dict[str, Path]:
        return {name: self.file(statistic_file(each)) for name, each in self.statistics.items()}


def load_statistic(statistic: UserFunction | BuiltInStatistic) -> Callable[..., float]:
    from geoalloc.probes.survey import further_inputs

    if isinstance(statistic, BuiltInStatistic):
        return statistic.imported()
    asked = [name for name in further_inputs(statistic.imported()) if name not in statistic.options]
    return statistic.load("z", "h", by_name=asked)


def statistic_file(function: UserFunction | BuiltInStatistic) -> str:
    return f"statistic-{fingerprint({'recipe': STATISTIC_RECIPE, **function.identity})}.json"


def stored_profiles(root: Path) -> dict[Path, Profile]:
    """Every profile by its folder, each with all the statistics ever measured beside it."""
    profiles = {}
    for path in sorted(root.glob(f"profiles/*/{PROFILE}")):
        stored = read_object(path)
        require_own(path, stored.get("owner"), owner(path))
        if not stored.get(CHECKED) and (fault := audit.known_fault(root, stored.get("revision"))):
            log.warning("Warning: %s is left out. %s", path.parent, fault)
            continue
        files = sorted(path.parent.glob("statistic-*.json"))
        names = [read_own(file, StoredStatistic).name for file in files]
        versions = Counter(names)  # those of one name get their fingerprints added
        own = {
            name if versions[name] == 1 else file.stem.replace("statistic", name): file
            for name, file in zip(names, files, strict=True)
        }
        profiles[path.parent] = _joined(read_profile(path), own)
    return profiles


def _joined(profile: Profile, files: Mapping[str, Path]) -> Profile:
    own = {name: read_own(path, StoredStatistic).clouds for name, path in files.items()}
    return profile.with_statistics(own)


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
