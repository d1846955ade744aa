"""The reference model: how it is fetched, checked and loaded."""

import logging
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, Literal

from geoalloc import hub, runs
from geoalloc.errors import UserError, require
from geoalloc.machine import cores
from geoalloc.pinned import NO_FILES, PinnedFile, PinnedFiles, pin_matching
from geoalloc.reference.model_files import (
    ADAPTER_CONFIG,
    ADAPTER_WEIGHTS,
    CONFIG,
    WEIGHTS,
    ModelFiles,
    folder_files,
    hub_files,
    one_download,
)
from geoalloc.reference.settings import Reference
from geoalloc.reference.weights import weight_choices
from geoalloc.store import Settings, fingerprint, read_json, read_object, slug, write_json

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class ReferenceModel:
    kind: Literal["hub", "folder", "run"]  # a run is whatever `load_run` reads
    source: ModelFiles
    label: str
    revision: str  # the hub's commit, or a digest of the content
    files: PinnedFiles
    settings: Reference
    card: int | None = None  # the GPU that `reference.device=auto` means, if there is one
    base: "ReferenceModel | None" = None  # the model that an adapter names, if none lies beside it
    unmerged: str | None = None  # the revision under which earlier releases ignored its adapter

    @property
    def location(self) -> str:
        return self.source.location

    @one_download()
    def check(self) -> None:
        """Fail now, without its weights, if the reference is gated or cannot be read."""
        from geoalloc.probes.anatomy import text_blocks
        from geoalloc.reference.loading import weightless

        self._device()
        self.fetch(weights=False)
        with self._explained():
            if self._parts[0].kind != "run":
                text_blocks(weightless(self._architecture(), self.settings.trust_remote_code))
            self._tokenizer()
        self.weights()

    @contextmanager
    def loaded(self, *, states_only: bool = False) -> Iterator[tuple[Any, Any]]:
        """Yield the causal LM, in eval mode on its device, and its tokenizer.

        `states_only` promises to read neither its logits nor its weights.
        On exit the weights are freed, and with `reference.purge` what this downloaded is deleted.
        """
        import torch

        from geoalloc.model.device import device_name, has_bfloat16

        device, name = self._device(), self.settings.dtype
        if name == "auto":
            name = "bfloat16" if device.type == "cuda" and has_bfloat16(device) else "float32"
        log.info("Loading %s in %s on %s (%s).", self.label, name, device, device_name(device))
        with one_download(), ExitStack() as afterwards:
            model = self.model(getattr(torch, name), states_only=states_only)
            with self._explained():
                tokenizer = self._tokenizer()
            if torch.get_num_threads() > cores():
                afterwards.callback(torch.set_num_threads, torch.get_num_threads())
                torch.set_num_threads(cores())
            # The caller's name for the model outlives this block, and training may need the memory.
            afterwards.callback(torch.cuda.empty_cache)
            afterwards.callback(model.to, "meta")
            yield model.to(device).eval(), tokenizer

    def model(self, dtype: Any, *, states_only: bool) -> Any:
        """On the CPU, with its adapter merged."""
        from geoalloc.model.saving import load_run
        from geoalloc.reference.loading import load_pretrained, without_adapter

        self.fetch()
        plain, trusted = self._parts[0], self.settings.trust_remote_code
        with self._explained():
            if plain.kind == "run":
                with without_adapter(plain.source.folder) as bare:
                    model = load_run(bare)
                # model.to(dtype) would round the rotary frequencies too.
                for parameter in model.parameters():
                    parameter.data = parameter.data.to(dtype)
            else:
                folder, label = plain.source.folder, plain.location
                model = load_pretrained(folder, label, dtype, trusted=trusted, head=not states_only)
            if ADAPTER_CONFIG in self.source.sizes:
                from geoalloc.reference.loading import merged

                log.info("Merging the adapter into the weights of %s.", plain.location)
                model = merged(model, self.source.folder, self.location)
        require(
            states_only or not getattr(model, "is_quantized", False),
            f"{self.location} is quantised, so its weights cannot be edited. It can be measured, "
            "but not diagnosed or calibrated. Name the model that it was made from.",
        )
        return model

    def fetch(self, *, weights: bool = True) -> None:
        """Bring a hub model's files into the Hugging Face cache."""
        for part in self._parts:
            source = part.source
            cached = source.first((CONFIG, ADAPTER_CONFIG))
            require(cached or not source.unlisted, str(source.unlisted))
            source.fetch(source.small(), purge=self.settings.purge)
        for source, names in self.weights() if weights else ():
            source.fetch(names, purge=self.settings.purge)

    def weights(self) -> list[tuple[ModelFiles, list[str]]]:
        """The files of the model's weights, and of its adapter's. The rest must be fetched."""
        plain = self._parts[0].source
        wanted = [(plain, weight_choices(plain.folder))]
        if ADAPTER_CONFIG in self.source.sizes:
            wanted.append((self.source, ADAPTER_WEIGHTS))
        for source, choices in wanted:
            first, fault = source.first(choices), f"{source.location} has no {choices[0]}."
            require(first, source.unlisted or f"{fault} Save it with save_pretrained.")
            require(
                self.settings.allow_pickle or ".safetensors" in str(first),
                f"{fault} Its weights are pickled. If you trust them, set "
                "reference.allow_pickle=true.",
            )
        return [(source, source.weights(choices)) for source, choices in wanted]

    @property
    def _parts(self) -> list["ReferenceModel"]:
        """The first holds the config and the full weights."""
        return [self.base, self] if self.base else [self]

    def _device(self) -> Any:
        from geoalloc.model.device import choose_device

        asked = self.settings.device
        asked = "cpu" if asked == "auto" and self.card is None else asked
        return choose_device(asked, "reference.device", self.card or 0)

    @contextmanager
    def _explained(self) -> Iterator[None]:
        from safetensors import SafetensorError

        try:
            yield
        except UserError:
            raise
        except (OSError, ValueError, ImportError, RuntimeError, SafetensorError) as error:
            reason = " ".join(str(error).split())
            if "trust_remote_code" in reason:
                reason = (
                    "it needs its own code. To trust that, set reference.trust_remote_code=true."
                )
            raise UserError(f"Cannot load {self.location}: {reason}") from error

    def _tokenizer(self) -> Any:
        """An adapter's own, if it has one, since it may have added tokens."""
        from transformers import AutoTokenizer

        own = self.source.first(("tokenizer.json", "tokenizer_config.json"))
        source = self.source if own else self._parts[0].source
        missing = (
            f"{source.location} has a missing or damaged tokenizer. Save the model's own there."
        )
        trusted = self.settings.trust_remote_code
        config = None
        if self._parts[0].kind != "run":
            # It would read config.json for itself, and reject a pruned model's list of widths.
            config = self._architecture()
            # transformers corrects the tokenizers of some models, which it knows by their hub ids.
            config.name_or_path = self._parts[0].location
        try:
            tokenizer = AutoTokenizer.from_pretrained(
                source.folder, trust_remote_code=trusted, config=config
            )
        except (OSError, ValueError, TypeError) as error:
            if "trust_remote_code" in str(error):
                raise
            raise UserError(missing) from error
        # Given a model's config and no vocabulary, transformers may make up an empty tokenizer.
        require(len(tokenizer) > len(tokenizer.added_tokens_decoder), missing)
        return tokenizer

    def _architecture(self) -> Any:
        from geoalloc.reference.loading import architecture

        plain = self._parts[0].source
        return architecture(plain.folder / CONFIG, plain.location, self.settings.trust_remote_code)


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
