"""The reference model: what `reference.source` names, and how it is loaded."""

import logging
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from geoalloc import runs
from geoalloc.config.measure import Reference
from geoalloc.system import hub
from geoalloc.system.errors import UserError, require
from geoalloc.system.machine import cores
from geoalloc.system.pinned import NO_FILES, PinnedFiles, pin_matching
from geoalloc.system.store import Settings, fingerprint, read_object

log = logging.getLogger(__name__)

# The files of a folder that decide what the model computes.
_MODEL_FILES = (
    "config.json *.safetensors *.safetensors.index.json pytorch_model*.bin* *.py tokenizer* "
    "special_tokens_map.json added_tokens.json vocab.* merges.txt *.model *.tiktoken"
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


def pin_reference(root: Path, settings: Reference) -> "ReferenceModel":
    """Say what the reference is, without torch, and without a network once `root` knows it."""
    source, path = settings.source, Path(settings.source).expanduser()
    require(
        not is_profile_file(settings),
        f"This needs the model itself, and reference.source={source} is only its profile. "
        "Name the model's hub id or folder, or a run folder.",
    )
    if not path.exists():
        require(
            not source.startswith(("/", ".", "~")) and not source.endswith(".json"),
            f"reference.source={source} does not exist. Check the path.",
        )
        commit = hub.revision(root, source, "model", settings.revision)
        return ReferenceModel("hub", source, source, commit, NO_FILES, settings)
    kind, label = _folder_kind(path)
    pinned = pin_matching(root, path, _MODEL_FILES)
    # The name of a lone file means nothing.
    digests = {file.path.name * (len(pinned.files) > 1): file.digest for file in pinned.files}
    return ReferenceModel(kind, str(path), label, fingerprint(digests), pinned, settings)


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


@dataclass(frozen=True)
class ReferenceModel:
    kind: Literal["hub", "folder", "run"]  # a run is whatever `load_run` reads
    location: str  # the hub id, or the path
    label: str
    revision: str  # the hub's commit, or a digest of the local content
    files: PinnedFiles
    settings: Reference
    card: int | None = None  # the GPU that `reference.device=auto` means, if there is one

    def check(self) -> None:
        """Fail now, without its weights, if the reference is gated or cannot be read."""
        self._device()
        with ExitStack() as afterwards, self._fetching(afterwards, quiet=True):
            if self.kind != "run":
                self._architecture()
            if self.kind != "hub":
                self._tokenizer()

    @contextmanager
    def loaded(self) -> Iterator[tuple[Any, Any]]:
        """Yield the causal LM, in eval mode on its device, and its tokenizer.

        On exit the weights are freed, and with `reference.purge` what this downloaded is deleted.
        """
        import torch

        device, name = self._device(), self.settings.dtype
        if name == "auto":
            fast = device.type == "cuda" and torch.cuda.get_device_capability(device)[0] >= 8
            name = "bfloat16" if fast else "float32"
        log.info("Loading %s in %s on %s.", self.label, name, device)
        with ExitStack() as afterwards:
            with self._fetching(afterwards):
                tokenizer, model = self._tokenizer(), self._model(getattr(torch, name))
            if torch.get_num_threads() > cores():
                afterwards.callback(torch.set_num_threads, torch.get_num_threads())
                torch.set_num_threads(cores())
            # The caller's name for the model outlives this block, and training may need the memory.
            afterwards.callback(torch.cuda.empty_cache)
            afterwards.callback(model.to, "meta")
            yield model.to(device).eval(), tokenizer

    def _device(self) -> Any:
        import torch

        name = self.settings.device
        if name == "auto":
            usable = self.card is not None and torch.cuda.is_available()
            name = f"cuda:{self.card}" if usable else "cpu"
        device = torch.device(name)
        require(
            device.type == "cpu" or (device.index or 0) < torch.cuda.device_count(),
            f"reference.device={name}: there is no such GPU here. Use reference.device=cpu.",
        )
        return device

    @contextmanager
    def _fetching(self, afterwards: ExitStack, quiet: bool = False) -> Iterator[None]:
        """Explain what goes wrong in reading the model's files, and arrange for their purge."""
        from safetensors import SafetensorError

        from geoalloc.system.purge import purged_later

        try:
            with ExitStack() as stack:
                if self.kind == "hub":
                    stack.enter_context(hub.explained(self.location, "model"))
                    if self.settings.purge:
                        stack.enter_context(purged_later(self.location, afterwards, quiet=quiet))
                yield
        except UserError:
            raise
        except (OSError, ValueError, SafetensorError) as error:
            reason = " ".join(str(error).split())
            if "trust_remote_code" in reason:
                reason = (
                    "it needs its own code. To trust that, set reference.trust_remote_code=true."
                )
            elif "model.safetensors" in reason and not self.settings.allow_pickle:
                reason = (
                    "it has no model.safetensors. If its weights are pickled, and you trust them, "
                    "set reference.allow_pickle=true."
                )
            raise UserError(f"Cannot load {self.location}: {reason}") from error

    @property
    def _options(self) -> Settings:
        revision = {"revision": self.revision} if self.kind == "hub" else {}
        return {"trust_remote_code": self.settings.trust_remote_code, **revision}

    def _architecture(self) -> Any:
        """The model's config, once a weightless model built from it has shown its FFNs."""
        import torch
        from transformers import AutoConfig, AutoModelForCausalLM

        from geoalloc.probes.sites import ffn_sites

        architecture = AutoConfig.from_pretrained(self.location, **self._options)
        require(
            not architecture.is_encoder_decoder,
            f"{self.location} is an encoder-decoder. The reference must be a decoder.",
        )
        with torch.device("meta"):
            remote = self.settings.trust_remote_code
            ffn_sites(AutoModelForCausalLM.from_config(architecture, trust_remote_code=remote))
        return architecture

    def _tokenizer(self) -> Any:
        from transformers import AutoTokenizer

        missing = f"{self.location} has a missing or damaged tokenizer. Save the model's own there."
        try:
            tokenizer = AutoTokenizer.from_pretrained(self.location, **self._options)
        except (OSError, ValueError, TypeError) as error:
            if self.kind == "hub" or "trust_remote_code" in str(error):
                raise
            raise UserError(missing) from error
        # Given a model's config and no vocabulary, transformers may make up an empty tokenizer.
        require(len(tokenizer) > len(tokenizer.added_tokens_decoder), missing)
        return tokenizer

    def _model(self, dtype: Any) -> Any:
        from transformers import AutoModelForCausalLM

        from geoalloc.model.saving import load_run, load_whole

        # Given pickled weights, transformers would ask a bot on the hub to open a pull request.
        os.environ.setdefault("DISABLE_SAFETENSORS_CONVERSION", "1")
        if self.kind == "run":
            model = load_run(Path(self.location))
            # model.to(dtype) would round the rotary frequencies too.
            for parameter in model.parameters():
                parameter.data = parameter.data.to(dtype)
            return model
        # The default attention kernel drops Gemma 2's soft cap on attention scores, without a word.
        capped = getattr(self._architecture(), "attn_logit_softcapping", None)
        return load_whole(
            AutoModelForCausalLM,
            self.location,
            dtype=dtype,
            use_safetensors=None if self.settings.allow_pickle else True,
            attn_implementation="eager" if capped else None,
            **self._options,
        )
