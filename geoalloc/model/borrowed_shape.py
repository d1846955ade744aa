"""The depth and FFN width of the transformers config that `size.like` names. No torch needed."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from geoalloc.config.size import Size
from geoalloc.system import hub
from geoalloc.system.errors import UserError, require
from geoalloc.system.store import Settings, read_object

# Families spell these in several ways.
_DEPTH = ("num_hidden_layers", "n_layer", "n_layers", "num_layers")
_WIDTH = ("intermediate_size", "n_inner", "ffn_dim", "ffn_hidden_size")
_EXPERTS = ("num_local_experts", "num_experts", "n_routed_experts", "moe_num_experts")
_FOUR_TIMES_BY_DEFAULT = ("gpt2", "gptj", "gpt_bigcode", "codegen")

_INSTEAD = "Set size.layers and size.width in its place."


def borrowed_shape(size: Size, root: Path) -> Size:
    """`size`, with the depth and width of `size.like` if that is set."""
    if not size.like:
        return size
    layers, width = _shape(size.like, _read(size.like, root))
    return replace(size, like=None, layers=layers, width=width)


def _read(name: str, root: Path) -> Settings:
    path = Path(name).expanduser()
    if path.is_dir():
        path /= "config.json"
        require(path.exists(), f"size.like={name} is a folder without a config.json.")
    elif not path.exists():
        require(
            not name.startswith(("/", ".", "~")) and not name.endswith(".json"),
            f"size.like={name} does not exist. Check the path.",
        )
        path = _download(name, root)
    settings = read_object(path)
    require(settings, f"{path} is not a transformers config. {_INSTEAD}")
    return settings


def _download(repo: str, root: Path) -> Path:
    from huggingface_hub import hf_hub_download
    from huggingface_hub.errors import RemoteEntryNotFoundError

    try:
        commit = hub.revision(root, repo, "model")
        with hub.explained(repo, "model"):
            try:
                return Path(hf_hub_download(repo, "config.json", revision=commit))
            except RemoteEntryNotFoundError as error:
                raise UserError(f"size.like={repo} has no config.json. {_INSTEAD}") from error
    except UserError as error:  # the hub's advice is worded for the reference
        raise UserError(str(error).replace("reference.source=FOLDER", "size.like=FILE")) from error


def _shape(name: str, settings: Settings) -> tuple[int, int]:
    require(
        not settings.get("is_encoder_decoder"),
        f"size.like={name} is an encoder-decoder, with two stacks of layers. {_INSTEAD}",
    )
    if isinstance(settings.get("text_config"), dict):  # a multimodal model's decoder
        settings = settings["text_config"]

    def first(keys: tuple[str, ...]) -> Any:
        return next((settings[key] for key in keys if settings.get(key) is not None), None)

    require(
        first(_EXPERTS) in (None, 0, 1),
        f"size.like={name} is a mixture of experts, with no one FFN to a layer. {_INSTEAD}",
    )
    layers, width = first(_DEPTH), first(_WIDTH)
    if width is None and settings.get("model_type") in _FOUR_TIMES_BY_DEFAULT:
        width = 4 * settings["n_embd"] if _is_count(settings.get("n_embd")) else None
    # In an export, intermediate_size counts the padding too.
    by_layer = settings.get("ffn_widths", width)
    if isinstance(by_layer, list) and by_layer and all(map(_is_count, by_layer)):
        width, spare = divmod(sum(by_layer), len(by_layer))
        require(not spare, f"The FFN widths of size.like={name} have no whole mean. {_INSTEAD}")
    for value, keys in ((layers, _DEPTH), (width, _WIDTH)):
        require(
            _is_count(value),
            f"size.like={name} gives no whole number above 0 for {' or '.join(keys)}. {_INSTEAD}",
        )
    return layers, width


def _is_count(value: Any) -> bool:
    return type(value) is int and value > 0
