"""What `reference.source` names, and fetching it: a hub model, a folder, a run or an adapter.

Nothing here imports torch, or needs a network once `root` has recorded the model's commit.
"""

import logging
import shutil
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field, replace
from pathlib import Path
from tempfile import TemporaryDirectory

from rich.filesize import decimal

from geoalloc import hub, runs
from geoalloc.errors import UserError, require
from geoalloc.pinned import NO_FILES, PinnedFile, PinnedFiles, pin_matching
from geoalloc.reference.model_files import (
    ADAPTER_CONFIG,
    ADAPTER_WEIGHTS,
    CONFIG,
    WEIGHTS,
    Downloads,
    ModelFiles,
    cache_entry,
    folder_files,
    hub_files,
    weight_choices,
)
from geoalloc.reference.settings import Reference
from geoalloc.store import Settings, fingerprint, read_json, read_object, slug, write_json

log = logging.getLogger(__name__)

# The files of a folder that decide what the model computes.
_MODEL_FILES = (
    "config.json *.safetensors *.safetensors.index.json pytorch_model*.bin* *.py tokenizer* "
    "special_tokens_map.json added_tokens.json vocab.* merges.txt *.model *.tiktoken "
    "adapter_config.json adapter_model.bin"
)


@dataclass(frozen=True)
class ReferenceModel:
    """A model, fixed by its commit or its content. `geoalloc.reference.loading` loads it."""

    label: str
    revision: str  # the hub's commit, or a digest of the content
    base: ModelFiles  # the config and the full weights
    settings: Reference
    adapter: ModelFiles | None = None  # to merge into them; it may lie in the same place
    is_run: bool = False  # whether it takes `load_run` to read the base
    files: PinnedFiles = NO_FILES  # the local ones, which must not change while it is measured
    card: int | None = None  # the GPU that `reference.device=auto` means, if there is one
    unmerged: str | None = None  # the revision under which earlier releases ignored its adapter
    downloads: Downloads = field(default_factory=Downloads, compare=False, repr=False)

    @property
    def location(self) -> str:
        """The hub id or the path that the user gave."""
        return (self.adapter or self.base).location

    def purging(self) -> AbstractContextManager[None]:
        """With `reference.purge`, what is fetched within this block is deleted at its end."""
        return self.downloads.deleted_afterwards() if self.settings.purge else nullcontext()

    def fetch(self, *, weights: bool = True) -> None:
        """Bring a hub model's files into the Hugging Face cache."""
        for source in filter(None, (self.base, self.adapter)):
            if source.unlisted and not source.first((CONFIG, ADAPTER_CONFIG)):
                raise UserError(source.unlisted)
            self.downloads.fetch(source, source.small())
        for source, names in self.weights() if weights else ():
            self.downloads.fetch(source, names)

    def weights(self) -> list[tuple[ModelFiles, list[str]]]:
        """The weight files of the base and of the adapter. Fetch the other files first."""
        wanted = [(self.base, weight_choices(self.base.folder))]
        if self.adapter:
            wanted.append((self.adapter, ADAPTER_WEIGHTS))
        for source, choices in wanted:
            first, fault = source.first(choices), f"{source.location} has no {choices[0]}."
            require(first, source.unlisted or f"{fault} Save it with save_pretrained.")
            require(
                self.settings.allow_pickle or ".safetensors" in str(first),
                f"{fault} Its weights are pickled. If you trust them, set "
                "reference.allow_pickle=true.",
            )
        return [(source, source.weights(choices)) for source, choices in wanted]


def fetch_all(models: list[ReferenceModel]) -> None:
    """Fetch the models to keep. A gated one, or too small a disk, stops it before any weights."""
    models = list({(model.revision, model.location): model for model in models}.values())
    if any(model.settings.purge for model in models):
        log.warning(
            "Warning: prepare keeps what it fetches, and reference.purge deletes only a command's "
            "own downloads. To hold one model at a time, give it to diagnose and skip prepare."
        )
    refusals, total = [], 0
    for model in models:
        try:
            model.fetch(weights=False)
            files = model.weights()
        except UserError as refusal:
            refusals.append(str(refusal))
            continue
        size = sum(source.bytes_of(names) for source, names in files)
        absent = sum(source.bytes_of(source.absent(names)) for source, names in files)
        log.info("%s: %s%s", model.label, decimal(size), "" if absent else ", already here")
        total += absent
    require(not refusals, " ".join(refusals))
    if total:
        cache = cache_entry(models[0].location).parent
        free = shutil.disk_usage(cache).free
        log.info("Fetching %s into %s, where %s are free.", decimal(total), cache, decimal(free))
        require(
            total < free,
            f"The models need {decimal(total)}, and {cache} has {decimal(free)} free. Point "
            "HF_HOME at a larger disk, or skip prepare and give diagnose reference.purge=true.",
        )
    for model in models:
        model.fetch()


def is_profile_file(settings: Reference) -> bool:
    """Whether `reference.source` names a profile's JSON file, and so no model."""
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
    """The model that `settings` name, with its adapter if it has one that is to be merged."""
    require(
        not is_profile_file(settings),
        f"This needs the model itself, and reference.source={settings.source} is only its profile. "
        "Name the model's hub id or folder, or a run folder.",
    )
    model = _pin(root, settings)
    named = model.base
    if not named.first((ADAPTER_CONFIG, *ADAPTER_WEIGHTS)):
        return model
    if settings.merge_adapter is False:
        require(
            _has_full_weights(named),
            f"{named.location} holds only an adapter. Leave reference.merge_adapter out.",
        )
        return replace(model, revision=fingerprint({"without adapter": model.revision}))
    require(
        ADAPTER_CONFIG in named.sizes,
        f"{named.location} holds an adapter's weights, but not its {ADAPTER_CONFIG}. Restore "
        "that file, or set reference.merge_adapter=false to measure the model without it.",
    )
    if not _has_full_weights(named):
        base = _pin_base(root, named)
        return replace(
            model,
            revision=fingerprint({"adapter": model.revision, "base": base.revision}),
            base=base.base,
            adapter=named,
            is_run=base.is_run,
            files=replace(model.files, files=[*model.files.files, *base.files.files]),
        )
    # Merging leaves no mark in the files, and merging twice gives a model that nobody trained.
    require(
        settings.merge_adapter,
        f"{named.location} holds both full weights and an adapter. If the weights already include "
        "it, set reference.merge_adapter=false. If they are its base, set "
        "reference.merge_adapter=true.",
    )
    if named.commit:
        revision = fingerprint({"merged": named.commit})
        return replace(model, adapter=named, revision=revision, unmerged=named.commit)
    # Earlier releases hashed an adapter's safetensors. A pickled one left the base's own revision.
    hashed = [file for file in model.files.files if file.path.name != ADAPTER_CONFIG]
    unmerged = _digest(hashed) if ADAPTER_WEIGHTS[0] in named.sizes else None
    return replace(model, adapter=named, unmerged=unmerged)


def _has_full_weights(files: ModelFiles) -> bool:
    # The config may give the weights any name, and a hub model's has not been fetched yet.
    others = files.sizes.keys() - set(ADAPTER_WEIGHTS)
    return CONFIG in others and any(
        name in WEIGHTS or name.endswith(".safetensors") for name in others
    )


def _pin(root: Path, settings: Reference) -> ReferenceModel:
    """The hub id or folder, taken as a base whatever it holds."""
    source, path = settings.source, Path(settings.source).expanduser()
    if not path.exists():
        require(
            not source.startswith(("/", ".", "~")) and not source.endswith(".json"),
            f"reference.source={source} does not exist. Check the path.",
        )
        listed = hub_files(root, source, settings.revision)
        return ReferenceModel(source, str(listed.commit), listed, settings)
    if runs.is_run(path):
        label, is_run = _finished_run_label(path), True
    else:
        label, is_run = path.resolve().name, _is_saved_run(path)
    pinned = pin_matching(root, path, _MODEL_FILES)
    revision = _digest(pinned.files)
    return ReferenceModel(label, revision, folder_files(path), settings, None, is_run, pinned)


def _digest(files: list[PinnedFile]) -> str:
    # The name of a lone file means nothing.
    return fingerprint({file.path.name if len(files) > 1 else "": file.digest for file in files})


def _finished_run_label(path: Path) -> str:
    run = runs.read_run(path)
    require(
        run.outcome == "finished",
        f"The run {path} is {run.outcome}, and only a finished run can be the reference.",
    )
    require((path / runs.WEIGHTS).exists(), f"The run {path} has lost its {runs.WEIGHTS}.")
    return f"{run.identity.size}-{run.identity.allocation}-seed{run.identity.seed}"


def _is_saved_run(path: Path) -> bool:
    """Whether a model from `load_run` saved this folder. No stock class can build its FFNs."""
    if not (path / CONFIG).exists():
        require(
            (path / ADAPTER_CONFIG).exists(),
            f"The folder {path} holds no config.json. Name a model folder, one seed's run folder, "
            "or a profile.json itself.",
        )
        return False
    saved = "geoalloc_format" in read_object(path / CONFIG)
    require(
        not saved or (path / "tokenizer.json").exists(),
        f"The folder {path} holds no tokenizer.json. Save the run's tokenizer there too, with "
        "AutoTokenizer.from_pretrained(RUN).save_pretrained(FOLDER).",
    )
    return saved


def _pin_base(root: Path, adapter: ModelFiles) -> ReferenceModel:
    """The model that an adapter's config names as its base."""
    stated = _adapter_config(root, adapter)
    name = stated.get("base_model_name_or_path")
    advice = f"Set base_model_name_or_path in its {ADAPTER_CONFIG} to a hub id or a folder."
    require(name, f"The adapter {adapter.location} names no base model. {advice}")
    places = [Path(str(name)).expanduser(), adapter.folder / str(name)]
    folder = next((place for place in places if place.is_dir()), None)
    named = Reference(str(folder)) if folder else Reference(str(name), stated.get("revision"))
    try:
        model = _pin(root, named)
    except UserError as error:
        cause = str(error).removeprefix("reference.source=")
        raise UserError(
            f"The adapter {adapter.location} needs its base. {cause} {advice}"
        ) from error
    require(
        ADAPTER_CONFIG not in model.base.sizes,
        f"The base of the adapter {adapter.location}, {name}, holds an adapter too. {advice}",
    )
    return model


def _adapter_config(root: Path, adapter: ModelFiles) -> Settings:
    """A hub adapter's is recorded under `root`, so that it can be named after it is purged."""
    file = adapter.folder / ADAPTER_CONFIG
    if adapter.commit is None:
        return read_object(file)
    from huggingface_hub import hf_hub_download

    repo, commit = adapter.location, adapter.commit
    record = root / "revisions" / f"{slug(repo)}-{fingerprint({'adapter': [repo, commit]})}.json"
    if not record.exists():
        # Outside the cache, where `reference.purge` would take it for the user's own.
        with TemporaryDirectory() as scratch, hub.explained(repo, "model"):
            if not file.exists():
                file = Path(hf_hub_download(repo, file.name, revision=commit, cache_dir=scratch))
            write_json(record, {"adapter": read_object(file)}, format=1)
    return dict(read_json(record, format=1)["adapter"])
