"""What `reference.source` names: a hub model, a folder, a run, an adapter or a profile."""

from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Literal

from geoalloc import hub, runs
from geoalloc.errors import UserError, require
from geoalloc.pinned import NO_FILES, PinnedFile, pin_matching
from geoalloc.reference.model_files import (
    ADAPTER_CONFIG,
    ADAPTER_WEIGHTS,
    CONFIG,
    WEIGHTS,
    ModelFiles,
    folder_files,
    hub_files,
)
from geoalloc.reference.reference_model import ReferenceModel
from geoalloc.reference.settings import Reference
from geoalloc.store import Settings, fingerprint, read_json, read_object, slug, write_json

__all__ = ["ReferenceModel", "is_profile_file", "pin_reference"]

# The files of a folder that decide what the model computes.
_MODEL_FILES = (
    "config.json *.safetensors *.safetensors.index.json pytorch_model*.bin* *.py tokenizer* "
    "special_tokens_map.json added_tokens.json vocab.* merges.txt *.model *.tiktoken "
    "adapter_config.json adapter_model.bin"
)


def is_profile_file(settings: Reference) -> bool:
    path = Path(settings.source).expanduser()
    require(
        settings.revision is None or not path.exists(),
        f"reference.revision is for hub models, and {settings.source} is a path. Leave it out.",
    )
    require(
        path.suffix == ".json" or not path.is_file(),
        f"reference.source={settings.source} is no profile. For a model, name its folder.",
    )
    return path.is_file()


def pin_reference(root: Path, settings: Reference) -> ReferenceModel:
    """Say what the reference is, without torch, and without a network once `root` knows it."""
    require(
        not is_profile_file(settings),
        f"This needs the model itself, and reference.source={settings.source} is only its profile. "
        "Name the model's hub id or folder, or a run folder.",
    )
    model = _pin(root, settings)
    source, adapter = model.source, {ADAPTER_CONFIG, *ADAPTER_WEIGHTS}
    # The config may give the weights any name, and a hub model's has not been fetched yet.
    others = {name: size for name, size in source.sizes.items() if name not in adapter}
    has_weights = source.first(WEIGHTS) or any(name.endswith(".safetensors") for name in others)
    whole = CONFIG in others and has_weights
    if settings.merge_adapter is False and others != source.sizes:
        require(
            whole, f"{model.location} holds only an adapter. Leave reference.merge_adapter out."
        )
        revision = fingerprint({"without adapter": model.revision})
        return replace(model, source=replace(source, sizes=others), revision=revision)
    if ADAPTER_CONFIG not in source.sizes:
        require(
            not source.first(ADAPTER_WEIGHTS),
            f"{model.location} holds an adapter's weights, but not its {ADAPTER_CONFIG}. Restore "
            "that file, or set reference.merge_adapter=false to measure the model without it.",
        )
        return model
    if not whole:
        base = _pin_base(root, source)
        files = replace(model.files, files=[*model.files.files, *base.files.files])
        revision = fingerprint({"adapter": model.revision, "base": base.revision})
        return replace(model, base=base, files=files, revision=revision)
    # Merging leaves no mark in the files, and merging twice gives a model that nobody trained.
    require(
        settings.merge_adapter,
        f"{model.location} holds both full weights and an adapter. If the weights already include "
        "it, set reference.merge_adapter=false. If they are its base, set "
        "reference.merge_adapter=true.",
    )
    if source.commit:
        revision = fingerprint({"merged": source.commit})
        return replace(model, revision=revision, unmerged=source.commit)
    # Earlier releases hashed an adapter's safetensors. A pickled one left the base's own revision.
    hashed = [file for file in model.files.files if file.path.name != ADAPTER_CONFIG]
    return replace(model, unmerged=_digest(hashed) if ADAPTER_WEIGHTS[0] in source.sizes else None)


def _pin(root: Path, settings: Reference) -> ReferenceModel:
    source, path = settings.source, Path(settings.source).expanduser()
    if not path.exists():
        require(
            not source.startswith(("/", ".", "~")) and not source.endswith(".json"),
            f"reference.source={source} does not exist. Check the path.",
        )
        listed = hub_files(root, source, settings.revision)
        return ReferenceModel("hub", listed, source, str(listed.commit), NO_FILES, settings)
    kind, label = _folder_kind(path)
    pinned = pin_matching(root, path, _MODEL_FILES)
    return ReferenceModel(kind, folder_files(path), label, _digest(pinned.files), pinned, settings)


def _digest(files: list[PinnedFile]) -> str:
    # The name of a lone file means nothing.
    return fingerprint({file.path.name * (len(files) > 1): file.digest for file in files})


def _pin_base(root: Path, adapter: ModelFiles) -> ReferenceModel:
    stated = _adapter_settings(root, adapter)
    name = stated.get("base_model_name_or_path")
    advice = f"Set base_model_name_or_path in its {ADAPTER_CONFIG} to a hub id or a folder."
    require(name, f"The adapter {adapter.location} names no base model. {advice}")
    places = [Path(str(name)).expanduser(), adapter.folder / str(name)]
    folder = next((place for place in places if place.is_dir()), None)
    named = Reference(str(folder)) if folder else Reference(str(name), stated.get("revision"))
    try:
        base = _pin(root, named)
    except UserError as error:
        cause = str(error).removeprefix("reference.source=")
        raise UserError(
            f"The adapter {adapter.location} needs its base. {cause} {advice}"
        ) from error
    require(
        ADAPTER_CONFIG not in base.source.sizes,
        f"The base of the adapter {adapter.location}, {name}, holds an adapter too. {advice}",
    )
    return base


def _adapter_settings(root: Path, adapter: ModelFiles) -> Settings:
    if adapter.commit is None:
        return read_object(adapter.folder / ADAPTER_CONFIG)
    from huggingface_hub import hf_hub_download

    repo, key = adapter.location, fingerprint({"adapter": [adapter.location, adapter.commit]})
    record = root / "revisions" / f"{slug(repo)}-{key}.json"
    if not record.exists():
        # Outside the cache, where `reference.purge` would take it for the user's own.
        with TemporaryDirectory() as scratch, hub.explained(repo, "model"):
            file = adapter.folder / ADAPTER_CONFIG
            if not file.exists():
                commit = adapter.commit
                file = Path(hf_hub_download(repo, file.name, revision=commit, cache_dir=scratch))
            write_json(record, {"adapter": read_object(file)}, format=1)
    return dict(read_json(record, format=1)["adapter"])


def _folder_kind(path: Path) -> tuple[Literal["folder", "run"], str]:
    """And its label."""
    if runs.is_run(path):
        run = runs.read_run(path)
        require(
            run.status == "finished",
            f"The run {path} is {run.status}, and only a finished run can be the reference.",
        )
        require((path / runs.WEIGHTS).exists(), f"The run {path} has lost its {runs.WEIGHTS}.")
        return "run", f"{run.identity.size}-{run.identity.allocation}-seed{run.identity.seed}"
    if (path / ADAPTER_CONFIG).exists() and not (path / CONFIG).exists():
        return "folder", path.resolve().name
    require(
        (path / "config.json").exists(),
        f"The folder {path} holds no config.json. Name a model folder, one seed's run folder, "
        "or a profile.json itself.",
    )
    # Saved by a model from `load_run`. No stock class can build its FFNs.
    compact = "geoalloc_format" in read_object(path / "config.json")
    require(
        not compact or (path / "tokenizer.json").exists(),
        f"The folder {path} holds no tokenizer.json. Save the run's tokenizer there too, with "
        "AutoTokenizer.from_pretrained(RUN).save_pretrained(FOLDER).",
    )
    return "run" if compact else "folder", path.resolve().name
