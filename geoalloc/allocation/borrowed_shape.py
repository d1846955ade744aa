"""The shape of the model that `size.like` names."""

from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from geoalloc.errors import UserError, require
from geoalloc.model.size import Size
from geoalloc.reference.model_files import CONFIG, DEPTH, hub_files, read_config, weight_files
from geoalloc.store import Settings

# For a config that no model can be built from. Families spell these in several ways.
_WIDTH = ("intermediate_size", "n_inner", "ffn_dim", "ffn_hidden_size")
_MODEL = {
    "hidden": ("hidden_size", "n_embd", "d_model", "dim"),
    "heads": ("num_attention_heads", "n_head", "n_heads"),
    "kv_heads": ("num_key_value_heads", "n_kv_head", "n_kv_heads", "n_query_groups"),
    "head": ("head_dim",),
    "vocab": ("vocab_size",),
    "tied": ("tie_word_embeddings",),
}
_EXPERTS = ("num_local_experts", "num_experts", "n_routed_experts", "moe_num_experts")

_INSTEAD = "Set size.layers and size.width in its place, and for a search the other size.* too."


def borrowed_shape(size: Size, root: Path, trusted: bool = False) -> Size:
    """`size`, with the depth and mean width of `size.like` if that is set."""
    if not (name := size.like):
        return size
    file = _config_file(name, root, trusted)
    settings = read_config(file)
    require(settings, f"{file} is not a transformers config. {_INSTEAD}")
    widths = _built(name, file, settings, trusted) or _stated(name, settings)
    width, spare = divmod(sum(widths), len(widths))
    require(not spare, f"The FFN widths of size.like={name} have no whole mean. {_INSTEAD}")
    return replace(size, like=None, layers=len(widths), width=width)


def borrowed_model(size: Size, root: Path, trusted: bool = False) -> Settings:
    """Each `size.*` setting that `size.like` gives. `family` is transformers' name for it."""
    name = str(size.like)
    shape = borrowed_shape(Size(like=name, multiple=1), root, trusted)
    file = _config_file(name, root, trusted)
    stated = read_config(file)
    with suppress(ValueError, OSError):  # transformers knows the values that a config leaves out
        from geoalloc.reference.loading import architecture

        config = architecture(file, name, trusted).get_text_config(decoder=True)
        keys = (*(keys[0] for keys in _MODEL.values()), "model_type", "hidden_act")
        stated |= {key: getattr(config, key) for key in keys if hasattr(config, key)}
    model: Settings = {"layers": shape.layers, "width": shape.width}
    for setting, keys in _MODEL.items():
        model[setting] = next((stated[key] for key in keys if stated.get(key) is not None), None)
    model["kv_heads"] = model["kv_heads"] or model["heads"]
    activation = str(stated.get("hidden_act", stated.get("model_type")))
    is_gated = any(word in activation for word in ("silu", "swi", "gemma"))
    has_tokenizer = (file.parent / "tokenizer.json").exists()
    own_tokenizer = str(file.parent) if has_tokenizer else None
    return {
        **{key: value for key, value in model.items() if value is not None},
        "family": stated.get("model_type"),
        "nearest family": "llama" if is_gated else "gelu",
        "tokenizer": own_tokenizer if Path(name).expanduser().exists() else name,
    }


def _config_file(name: str, root: Path, trusted: bool) -> Path:
    """The config.json that `name` is or holds. A hub id's is downloaded, without the weights."""
    path = Path(name).expanduser()
    if path.is_dir():
        require((path / CONFIG).exists(), f"size.like={name} is a folder without a config.json.")
        return path / CONFIG
    if path.exists():
        return path
    require(
        not name.startswith(("/", ".", "~")) and not name.endswith(".json"),
        f"size.like={name} does not exist. Check the path.",
    )
    files = hub_files(root, name)
    require(
        CONFIG in files.sizes, files.unlisted or f"size.like={name} has no {CONFIG}. {_INSTEAD}"
    )
    files.fetch([CONFIG, *(each for each in files.sizes if trusted and each.endswith(".py"))])
    return files.folder / CONFIG


def _built(name: str, file: Path, settings: Settings, trusted: bool) -> list[int] | None:
    """Each FFN's width in the model built without weights. None if it cannot be built.

    Some families adjust the width that their config states.
    """
    # A run's or an export's own list is exact, where the built widths would count padding.
    if "model_type" not in settings or "ffn_widths" in settings:
        return None
    import transformers

    from geoalloc.probes.anatomy import built_widths
    from geoalloc.reference.loading import architecture, has_decoder, weightless
    from geoalloc.reference.model_files import weight_choices
    from geoalloc.reference.weights import pruned_tensors, resize, stored_tensors

    if settings["model_type"] not in transformers.CONFIG_MAPPING:
        if "auto_map" not in settings:
            return None
        require(
            trusted,
            f"size.like={name} is built by its own code, which may not give it the widths that its "
            "config states. To run that code, set reference.trust_remote_code=true. "
            "Or give size.layers and size.width in its place.",
        )
    try:
        config = architecture(file, "It", trusted)
        if not has_decoder(config):
            return None
        try:
            model = weightless(config, trusted)
        except ImportError:  # Gemma 3n's vision tower needs timm, and has no bearing here
            model = weightless(config.get_text_config(decoder=True), trusted)
        listed = settings.get("intermediate_size")
        if isinstance(listed, list) and listed != getattr(config, "intermediate_size", None):
            return None  # a pruner's list, which the family cannot build
        # A pruned model's config may have kept the old width.
        folder = file.parent
        beside = weight_files(folder, weight_choices(folder)) if file.name == CONFIG else []
        if all(path.exists() and path.suffix == ".safetensors" for path in beside):
            resize(model, pruned_tensors(model, stored_tensors(beside), evenly=True))
        return built_widths(model)
    except Exception as error:  # a family's code may raise anything at a config that is wrong
        cause = " ".join(str(error).split())[:300]
        raise UserError(f"size.like={name} gives no budget. {cause} {_INSTEAD}") from error


def _stated(name: str, settings: Settings) -> list[int]:
    """Each FFN's width as the config states it."""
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
    layers, width = first(DEPTH), first(_WIDTH)
    if width is None and _is_count(settings.get("n_embd")):
        width = 4 * settings["n_embd"]  # as in GPT-2 and nanoGPT
    # In an export, intermediate_size counts the padding too.
    by_layer = settings.get("ffn_widths", width)
    with_ffn = [each for each in by_layer if each != 0] if isinstance(by_layer, list) else []
    listed = with_ffn and all(map(_is_count, with_ffn))
    for value, keys in ((layers, DEPTH), (1 if listed else width, _WIDTH)):
        require(
            _is_count(value),
            f"size.like={name} gives no whole number above 0 for {' or '.join(keys)}. {_INSTEAD}",
        )
    return list(by_layer) if listed else [width] * layers


def _is_count(value: Any) -> bool:
    return type(value) is int and value > 0
