"""`root/profiles/NAME-FP/`: the reference's profile, measured once."""

import logging
from pathlib import Path
from typing import cast

from geoalloc.allocation.profile import Profile, read_profile, write_profile
from geoalloc.config.fields import hashed_settings
from geoalloc.config.root import Config
from geoalloc.stages import statistics
from geoalloc.stages.reference import Source, check_reference, identify, loaded_reference
from geoalloc.stages.text import probe_documents, text_fingerprint, text_label
from geoalloc.system.errors import require
from geoalloc.system.store import artefact_folder, fingerprint, locked, remove_partials

log = logging.getLogger(__name__)

RECIPE = 1
PROFILE = "profile.json"


def profile_folder(config: Config) -> Path:
    return _folder(config, identify(config))


def find_profile(config: Config) -> Profile | None:
    """The stored profile with the user's own statistics, or None if any part is unmeasured."""
    source = identify(config)
    if source.kind == "profile":
        profile = read_profile(Path(source.location))
        for name in config.measure.statistics:
            require(
                name in profile["work"],
                f"measure.statistics.{name} needs the model itself, and "
                f"reference.source={source.location} is only its profile.",
            )
        return profile
    folder = _folder(config, source)
    files = statistics.statistic_files(config.measure, folder)
    if not all(path.exists() for path in (folder / PROFILE, *files.values())):
        return None
    profile = read_profile(folder / PROFILE)
    profile["model"] = source.label  # the same content may have been measured under another name
    return statistics.merged(profile, files)


def ensure_profile(config: Config) -> Profile:
    if profile := find_profile(config):
        return profile
    source = identify(config)
    with locked(config.root_path, f"profile-{_fingerprint(config, source)}"):
        if not find_profile(config):
            _measure(config, source)
    profile = find_profile(config)
    require(profile, "The reference, the text or a statistic changed meanwhile. Run this again.")
    return cast(Profile, profile)


def stored_profiles(root: Path) -> list[Profile]:
    """Every profile under `root`, each with all the statistics ever measured beside it."""
    return [
        statistics.merged(read_profile(path), statistics.stored_files(path.parent))
        for path in sorted(root.glob(f"profiles/*/{PROFILE}"))
    ]


def _fingerprint(config: Config, source: Source) -> str:
    if source.kind == "profile":
        return source.revision
    return fingerprint(
        {
            "recipe": RECIPE,
            "text": text_fingerprint(config),
            "model": source.revision,
            "reference": hashed_settings(config.reference),
            "measure": hashed_settings(config.measure),
        }
    )


def _folder(config: Config, source: Source) -> Path:
    parent = config.root_path / "profiles"
    return artefact_folder(parent, source.label, _fingerprint(config, source))


def _measure(config: Config, source: Source) -> None:
    """Measure what the profile's folder lacks, with one load of the model."""
    from geoalloc.probes.sequences import draw_samples
    from geoalloc.probes.survey import survey, survey_statistics, what_ran

    settings, folder = config.measure, _folder(config, source)
    remove_partials(folder)
    files = statistics.statistic_files(settings, folder)
    missing = {name: path for name, path in files.items() if not path.exists()}
    functions = {name: statistics.load_statistic(settings, name) for name in missing}
    check_reference(config)
    texts = probe_documents(config)
    with loaded_reference(config) as (model, tokenizer):
        samples = draw_samples(model, tokenizer, texts, settings)
        if not (folder / PROFILE).exists():
            log.info("Measuring %s on %s.", source.label, text_label(config))
            profile = survey(model, samples, settings)
            profile["model"], profile["revision"] = source.label, source.revision
            profile["text"] = text_label(config)
            profile["settings"]["text_fingerprint"] = text_fingerprint(config)
            write_profile(folder / PROFILE, profile)
        if missing:
            log.info("Measuring %s in %s.", ", ".join(missing), source.label)
            for name, clouds in survey_statistics(model, samples, functions).items():
                ran = what_ran(model, samples)
                statistics.write_statistic(missing[name], settings, name, clouds, ran)
