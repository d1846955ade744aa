"""A reference's stored profile, and the results that are kept beside it.

profiles/NAME-FP/       FP stands for the model, the text and the `measure.*` settings
    profile.json        the nine kinds of work, the dimension and the residual norm
    statistic-FP.json   each further statistic, so that editing one measures only that one again
    KIND-FP.json        each diagnosis, calibration and check of schedules
"""

import logging
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from geoalloc.allocation.measurements import Curve, Profile, read_profile
from geoalloc.data.text import Text
from geoalloc.errors import require
from geoalloc.geometry.work import ON_DEMAND
from geoalloc.probes.settings import Measure
from geoalloc.reference import audit
from geoalloc.reference.settings import DTYPES, Reference
from geoalloc.reference.source import ReferenceModel
from geoalloc.settings import hashed_settings
from geoalloc.store import (
    Settings,
    T,
    artefact_folder,
    cached,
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

Statistic = UserFunction | str  # the user's own, or a key of `ON_DEMAND`


@dataclass(frozen=True)
class StoredStatistic:
    """The keys of statistic-FP.json."""

    name: str
    entry: dict[str, str]
    settings: Settings
    clouds: list[Curve]


def statistic_file(statistic: Statistic) -> str:
    return f"statistic-{fingerprint({'recipe': STATISTIC_RECIPE, **_identity(statistic)})}.json"


def _identity(statistic: Statistic) -> Settings:
    """The user's statistic counts by its source and options, and a built-in one by its name."""
    return {"entry": {"built_in": statistic}} if isinstance(statistic, str) else statistic.identity


def load_statistic(statistic: Statistic) -> Callable[..., float]:
    """The function `f(z, h)`, with its options bound."""
    from geoalloc.probes.survey import further_inputs

    if isinstance(statistic, str):
        return ON_DEMAND[statistic]
    asked = [name for name in further_inputs(statistic.imported()) if name not in statistic.options]
    return statistic.load("z", "h", by_name=asked)


@dataclass(frozen=True)
class GivenProfile:
    """A profile's file that the user names as the reference, in place of a `MeasuredProfile`."""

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
class Progress:
    """unfinished-KIND-FP.json, which holds a result's layers so far, so that it can resume."""

    path: Path
    unchanged: Callable[[], None]  # raises if the model's files have changed

    def resume(self, empty: Any) -> Any:
        """The record that an interrupted command saved, if its settings are those of `empty`."""
        if not self.path.exists():
            return empty
        kept = read_own(self.path, type(empty))
        if kept.settings != empty.settings:  # reference.dtype=auto differs on a GPU and a CPU
            log.info("Starting again: the unfinished file had %s weights.", kept.settings.dtype)
            return empty
        log.info("Resuming after %d layers.", len(kept.layers))
        return kept

    def save(self, record: Any) -> None:
        self.unchanged()
        write_own(self.path, vars(record))


# From the model, its tokenizer and the probe documents to the content of a result's file.
Experiment = Callable[[Any, Any, list[str], Progress], Mapping[str, object]]


class MeasuredProfile:
    """The profile of `reference` on `text`, with the user's `own` statistics and `on_demand` ones.

    Making one fixes its fingerprint, and measures nothing.
    """

    def __init__(
        self,
        text: Text,
        reference: ReferenceModel,
        settings: Measure,
        own: dict[str, UserFunction],
        on_demand: Sequence[str] = (),
    ) -> None:
        self.root, self.text, self.reference, self.settings = text.root, text, reference, settings
        self.statistics: dict[str, Statistic] = {**own, **{name: name for name in on_demand}}
        self._code = [file for function in own.values() for file in function.sources.values()]
        stored = self._stored_by_dtype()
        if reference.settings.dtype == "auto" and stored and "auto" not in stored:
            # The first that was stored, so that a later one changes no widths in mid-sweep.
            first = min(stored, key=lambda dtype: _SECOND in read_object(stored[dtype]))
            self.reference = replace(reference, settings=replace(reference.settings, dtype=first))
        self.fingerprint = self._fingerprint(self.reference.settings.dtype)

    def _fingerprint(self, dtype: str) -> str:
        return fingerprint(
            {
                "recipe": RECIPE,
                "text": self.text.fingerprint,
                "model": self.reference.revision,
                "reference": hashed_settings(self.reference.settings) | {"dtype": dtype},
                "measure": hashed_settings(self.settings),
            }
        )

    def _stored_by_dtype(self) -> dict[str, Path]:
        return {
            dtype: path
            for dtype in DTYPES
            for path in self.root.glob(f"profiles/*-{self._fingerprint(dtype)}/{PROFILE}")
        }

    @property
    def about(self) -> dict[str, str]:
        """The keys by which a stored file says what was measured."""
        model = self.reference
        return {"model": model.label, "revision": model.revision, "text": self.text.source.label}

    def file(self, name: str) -> Path:
        """The path of `name` in the profile's folder."""
        parent, label = self.root / "profiles", self.reference.label
        return artefact_folder(parent, label, self.fingerprint, name, PROFILE) / name

    @property
    def files(self) -> dict[str, Path]:
        """The profile's files, by the headings under which `measure` lists them."""
        further = {f"Statistic {name}": path for name, path in self._statistic_files().items()}
        return {"Profile": self.file(PROFILE), **further}

    def _statistic_files(self) -> dict[str, Path]:
        return {name: self.file(statistic_file(each)) for name, each in self.statistics.items()}

    def find(self) -> Profile | None:
        """The profile with its further statistics, or None if any is still to be measured."""
        if not all(path.exists() for path in self.files.values()):
            return None
        # The same content may have been measured under another name.
        profile = replace(self.plain(), model=self.reference.label)
        return _with_statistics(profile, self._statistic_files())

    def plain(self) -> Profile:
        """profile.json alone. Stored results use this, since the user's statistics may change."""
        self._require_sound()
        path = self.file(PROFILE)
        ran = read_own(path, Profile, revision=self.reference.revision).settings
        require_own(path, ran.get("text_fingerprint"), self.text.fingerprint)
        return read_profile(path)

    def _require_sound(self) -> None:
        """Refuse what the folder holds, if it was measured with some of the weights left out."""
        path = self.file(PROFILE)
        if path.exists() and not read_object(path).get(CHECKED):
            audit.require_sound(self.root, self.reference, path.parent)

    def ensure(self) -> Profile:
        with self.reference.purging():
            return cached(self.root, f"profile-{self.fingerprint}", self.find, self._measure)

    def _measure(self) -> None:
        """Measure what the folder lacks, with one load of the model."""
        from geoalloc.probes.sequences import draw_samples
        from geoalloc.probes.survey import survey, survey_statistics, what_ran
        from geoalloc.reference.loading import loaded, require_loadable

        reference, text = self.reference, self.text
        unchanged = replace(reference.files, files=[*reference.files.files, *self._code]).watch()
        missing = {
            name: path for name, path in self._statistic_files().items() if not path.exists()
        }
        functions = {name: load_statistic(self.statistics[name]) for name in missing}
        require_loadable(reference)
        texts = text.ensure()
        with loaded(reference, states_only=True) as (model, tokenizer):
            samples = draw_samples(model, tokenizer, texts, self.settings)
            if not self.file(PROFILE).exists():
                log.info("Measuring %s on %s.", reference.label, text.source.label)
                profile = survey(model, samples, self.settings)
                profile.settings["text_fingerprint"] = text.fingerprint
                marks = {CHECKED: True} | ({_SECOND: True} if self._stored_by_dtype() else {})
                unchanged()
                write_own(self.file(PROFILE), vars(profile) | self.about | marks)
                audit.note_adapter(self.root, reference)
            if missing:
                log.info("Measuring %s in %s.", ", ".join(missing), reference.label)
                for name, clouds in survey_statistics(model, samples, functions).items():
                    entry, ran = _identity(self.statistics[name])["entry"], what_ran(model, samples)
                    unchanged()
                    write_own(missing[name], vars(StoredStatistic(name, entry, ran, clouds)))

    def find_result(self, name: str, kind: type[T]) -> T | None:
        """The result in the file `name` beside the profile, if it is there."""
        self._require_sound()
        path = self.file(name)
        return read_own(path, kind, revision=self.reference.revision) if path.exists() else None

    def ensure_result(self, name: str, kind: type[T], experiment: Experiment) -> T:
        """That result. If it is missing, measure the profile and store what `experiment` gives."""

        def build() -> None:
            from geoalloc.reference.loading import loaded

            unchanged = self.reference.files.watch()
            self.ensure()
            texts, progress = (
                self.text.ensure(),
                Progress(self.file(f"unfinished-{name}"), unchanged),
            )
            with loaded(self.reference) as (model, tokenizer):
                content = experiment(model, tokenizer, texts, progress)
            unchanged()
            write_own(self.file(name), content)
            progress.path.unlink(missing_ok=True)

        with self.reference.purging():
            key = f"{name}-profile-{self.fingerprint}"
            return cached(self.root, key, lambda: self.find_result(name, kind), build)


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
        named = {
            name if versions[name] == 1 else file.stem.replace("statistic", name): file
            for name, file in zip(names, files, strict=True)
        }
        profiles[path.parent] = _with_statistics(read_profile(path), named)
    return profiles


def _with_statistics(profile: Profile, files: Mapping[str, Path]) -> Profile:
    clouds = {name: read_own(path, StoredStatistic).clouds for name, path in files.items()}
    return profile.with_statistics(clouds)
