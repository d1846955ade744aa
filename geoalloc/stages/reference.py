"""The reference model: what `reference.source` names, and how it is loaded."""

import json
import logging
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from geoalloc import runs
from geoalloc.allocation.profile import read_profile
from geoalloc.config.root import Config
from geoalloc.system import hub
from geoalloc.system.errors import UserError, require
from geoalloc.system.machine import cores
from geoalloc.system.store import content_digests, fingerprint

log = logging.getLogger(__name__)

# The files of a folder that decide what the model computes.
_MODEL_FILES = (
    "config.json *.safetensors *.safetensors.index.json pytorch_model*.bin* *.py tokenizer* "
    "special_tokens_map.json added_tokens.json vocab.* merges.txt *.model *.tiktoken"
)


@dataclass(frozen=True)
class Source:
    kind: Literal["hub", "folder", "run", "profile"]  # a run is whatever `load_run` reads
    location: str  # the hub id, or the path
    label: str
    revision: str  # the hub's commit, or a digest of the local content


def identify(config: Config) -> Source:
    """Say what the reference is, without torch, and without a network once `root` knows it."""
    source, root = config.reference.source, config.root_path
    path = Path(source).expanduser()
    if not path.exists():
        require(
            not source.startswith(("/", ".", "~")) and not source.endswith(".json"),
            f"reference.source={source} does not exist. Check the path.",
        )
        commit = hub.revision(root, source, "model", config.reference.revision)
        return Source("hub", source, source, commit)
    require(
        config.reference.revision is None,
        f"reference.revision is for hub models, and {source} is a path. Leave it out.",
    )
    if path.is_file():
        require(
            path.suffix == ".json",
            f"reference.source={source} is a file but no profile. For a model, name its folder.",
        )
        return Source("profile", str(path), read_profile(path)["model"], _digest(root, [path]))
    files = sorted(
        {file for name in _MODEL_FILES.split() for file in path.glob(name) if file.is_file()}
    )
    if runs.is_run(path):
        run = runs.read_run(path)
        require(
            run.status == "finished",
            f"The run {source} is {run.status}, and only a finished run can be the reference.",
        )
        require((path / runs.WEIGHTS).exists(), f"The run {source} has lost its {runs.WEIGHTS}.")
        label = "{size}-{allocation}-seed{seed}".format_map(run.identity)
        return Source("run", str(path), label, _digest(root, files))
    require(
        (path / "config.json").exists(),
        f"The folder {source} holds no config.json. Name a model folder, one seed's run folder, "
        "or a profile.json itself.",
    )
    compact = _is_compact(path / "config.json")
    require(
        not compact or (path / "tokenizer.json").exists(),
        f"The folder {source} holds no tokenizer.json. Save the run's tokenizer there too, with "
        "AutoTokenizer.from_pretrained(RUN).save_pretrained(FOLDER).",
    )
    kind: Literal["run", "folder"] = "run" if compact else "folder"
    return Source(kind, str(path), path.resolve().name, _digest(root, files))


def _is_compact(config_file: Path) -> bool:
    """Whether a model from `load_run` saved it. No stock class can build its FFNs."""
    try:
        settings = json.loads(config_file.read_bytes())
    except ValueError as error:
        raise UserError(f"{config_file} is damaged ({error}). Restore it.") from error
    return isinstance(settings, dict) and "geoalloc_format" in settings


def _digest(root: Path, files: list[Path]) -> str:
    digests = content_digests(root, files)
    if len(files) == 1:  # its name means nothing
        return fingerprint({"": digests[0]})
    return fingerprint({file.name: digest for file, digest in zip(files, digests, strict=True)})


def check_reference(config: Config) -> None:
    """Fail now, from its config.json alone, if the reference is gated or cannot be read."""
    source = model_source(config)
    _device(config)
    if source.kind != "run":
        with ExitStack() as afterwards, _fetching(config, source, afterwards, quiet=True):
            _architecture(config, source)


@contextmanager
def loaded_reference(config: Config) -> Iterator[tuple[Any, Any]]:
    """Yield the causal LM, in eval mode on its device, and its tokenizer.

    On exit the weights are freed, and with `reference.purge` what this call downloaded is deleted.
    """
    import torch

    source = model_source(config)
    device = _device(config)
    name = config.reference.dtype
    if name == "auto":
        fast = device.type == "cuda" and torch.cuda.get_device_capability(device)[0] >= 8
        name = "bfloat16" if fast else "float32"
    log.info("Loading %s in %s on %s.", source.label, name, device)
    with ExitStack() as afterwards:
        with _fetching(config, source, afterwards):
            model, tokenizer = _load(config, source, getattr(torch, name))
        if torch.get_num_threads() > cores():
            afterwards.callback(torch.set_num_threads, torch.get_num_threads())
            torch.set_num_threads(cores())
        # The caller's name for the model outlives this block, and training may need the memory.
        afterwards.callback(torch.cuda.empty_cache)
        afterwards.callback(model.to, "meta")
        yield model.to(device).eval(), tokenizer


def model_source(config: Config) -> Source:
    """As `identify`, for work that needs the weights."""
    source = identify(config)
    require(
        source.kind != "profile",
        f"This needs the model itself, and reference.source={source.location} is only its profile. "
        "Name the model's hub id or folder, or a run folder.",
    )
    return source


def _device(config: Config) -> Any:
    import torch

    name = config.reference.device
    if name == "auto":
        usable = config.trainer["accelerator"] != "cpu" and torch.cuda.is_available()
        cards = config.trainer["devices"]
        name = f"cuda:{cards[0] if isinstance(cards, list) else 0}" if usable else "cpu"
    device = torch.device(name)
    require(
        device.type == "cpu" or (device.index or 0) < torch.cuda.device_count(),
        f"reference.device={name}: there is no such GPU here. Use reference.device=cpu.",
    )
    return device


@contextmanager
def _fetching(
    config: Config, source: Source, afterwards: ExitStack, quiet: bool = False
) -> Iterator[None]:
    """Explain whatever goes wrong in reading the model's files, and arrange for their purge."""
    from safetensors import SafetensorError

    from geoalloc.system.purge import purged_later

    try:
        with ExitStack() as stack:
            if source.kind == "hub":
                stack.enter_context(hub.explained(source.location, "model"))
                if config.reference.purge:
                    stack.enter_context(purged_later(source.location, afterwards, quiet=quiet))
            yield
    except UserError:
        raise
    except (OSError, ValueError, SafetensorError) as error:
        reason = " ".join(str(error).split())
        if "trust_remote_code" in reason:
            reason = (
                "it needs its own code. If you trust that, set reference.trust_remote_code=true."
            )
        elif "model.safetensors" in reason and not config.reference.allow_pickle:
            reason = (
                "it has no model.safetensors. If its weights are pickled, and you trust them, set "
                "reference.allow_pickle=true."
            )
        raise UserError(f"Cannot load {source.location}: {reason}") from error


def _options(config: Config, source: Source) -> dict[str, Any]:
    revision = {"revision": source.revision} if source.kind == "hub" else {}
    return {"trust_remote_code": config.reference.trust_remote_code, **revision}


def _architecture(config: Config, source: Source) -> Any:
    """The model's config, once a weightless model built from it has shown its FFNs."""
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM

    from geoalloc.probes.sites import ffn_sites

    architecture = AutoConfig.from_pretrained(source.location, **_options(config, source))
    require(
        not architecture.is_encoder_decoder,
        f"{source.location} is an encoder-decoder. The reference must be a decoder.",
    )
    with torch.device("meta"):
        remote = config.reference.trust_remote_code
        ffn_sites(AutoModelForCausalLM.from_config(architecture, trust_remote_code=remote))
    return architecture


def _load(config: Config, source: Source, dtype: Any) -> tuple[Any, Any]:
    from transformers import AutoModelForCausalLM, AutoTokenizer

    from geoalloc.model.saving import load_run, load_whole

    # Given pickled weights, transformers would ask a bot on the hub to open a pull request.
    os.environ.setdefault("DISABLE_SAFETENSORS_CONVERSION", "1")
    options = _options(config, source)
    if source.kind == "run":
        model = load_run(Path(source.location))
        # model.to(dtype) would round the rotary frequencies too.
        for parameter in model.parameters():
            parameter.data = parameter.data.to(dtype)
        return model, AutoTokenizer.from_pretrained(source.location, **options)
    # The default attention kernel drops Gemma 2's soft cap on attention scores, without a word.
    capped = getattr(_architecture(config, source), "attn_logit_softcapping", None)
    tokenizer = AutoTokenizer.from_pretrained(source.location, **options)
    model = load_whole(
        AutoModelForCausalLM,
        source.location,
        dtype=dtype,
        use_safetensors=None if config.reference.allow_pickle else True,
        attn_implementation="eager" if capped else None,
        **options,
    )
    return model, tokenizer
