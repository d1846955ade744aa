"""Earlier releases let loading drop weights. This finds the profiles that were spoilt so.

The names of the tensors clear most models, with no torch. Any other is loaded once, and the
verdict is kept in `cache/audits/`.
"""

import logging
import re
from contextlib import suppress
from pathlib import Path

from geoalloc import hub
from geoalloc.errors import UserError, require
from geoalloc.reference.model_files import CONFIG, WEIGHTS, ModelFiles, one_download, weight_files
from geoalloc.reference.source import ReferenceModel
from geoalloc.reference.weights import Misfit, is_idle, layer_of, stored_tensors, weight_choices
from geoalloc.store import Settings, read_json, read_object, slug, write_json

log = logging.getLogger(__name__)

_LLAMA = (
    r"(embed_tokens|norm|lm_head|self_attn\.[qkvo]_proj|mlp\.(gate|up|down)_proj"
    r"|(input|post_attention)_layernorm)\.weight"
)
_GEMMA2 = _LLAMA + r"|(pre|post)_feedforward_layernorm\.weight"
_QK_NORM = r"|self_attn\.[qk]_norm\.weight"
# Tensors that a family reads under any config, named from within their block or the base model.
_ALWAYS_READ = {
    "llama": _LLAMA,
    "mistral": _LLAMA,
    "qwen2": _LLAMA + r"|self_attn\.[qkv]_proj\.bias",
    "qwen3": _LLAMA + _QK_NORM,
    "gemma2": _GEMMA2,
    "gemma3_text": _GEMMA2 + _QK_NORM,
    "gpt2": r"(wte|wpe|lm_head)\.weight|(ln_[12f]|(attn|mlp)\.c_(attn|fc|proj))\.(weight|bias)",
}
_PLACE = re.compile(r"^((model|transformer)\.)?((layers|h)\.\d+\.)?")


def require_sound(root: Path, reference: ReferenceModel, folder: Path) -> None:
    """`folder` holds a profile of `reference` that no check of its weights preceded."""
    if reference.kind == "run":
        return
    fault = known_fault(root, reference.revision)
    if not _verdict(root, reference.revision).exists():
        try:
            fault = _judge(root, reference)
        except Exception as error:
            raise UserError(
                f"{folder} was measured before geoalloc made sure that every weight is loaded, "
                f"and the model cannot be read now to check it. {error} To use a profile "
                "unchecked, give its profile.json as reference.source."
            ) from error
    require(not fault, f"{fault} What {folder} holds was measured without them, and is not used.")


def known_fault(root: Path, revision: object) -> str | None:
    path = _verdict(root, revision)
    return read_json(path, format=1)["fault"] if path.exists() else None


def note_adapter(root: Path, reference: ReferenceModel) -> None:
    """Keep a profile that an earlier release measured without the adapter out of reports."""
    if reference.unmerged:
        fault = f"The adapter of {reference.label} was not merged when that was measured."
        write_json(_verdict(root, reference.unmerged), {"fault": fault}, format=1)


def _verdict(root: Path, revision: object) -> Path:
    return root / "cache" / "audits" / f"{slug(str(revision))}.json"


@one_download()
def _judge(root: Path, reference: ReferenceModel) -> str | None:
    """The fault, if there is one."""
    source, fault = reference.source, None
    reference.fetch(weights=False)
    config = read_object(source.folder / CONFIG)
    unusual = config.keys() & {"auto_map", "transformers_weights"}
    familiar = config.get("model_type") in _ALWAYS_READ and not unusual
    require(
        familiar or not source.absent(source.weights(weight_choices(source.folder))),
        f"Its weights are not in the cache. `hf download {source.location}` fetches them.",
    )
    if not (familiar and source.first(WEIGHTS[:2]) and _plainly_whole(config, source)):
        log.info("Loading %s once, to check what an earlier release stored.", reference.label)
        try:
            reference.model("auto", states_only=True)
        except Misfit as error:
            fault = str(error)
    elif source.commit is None:
        return None  # as quick to see again as to look up
    with suppress(OSError):  # a root may be read-only
        write_json(_verdict(root, reference.revision), {"fault": fault}, format=1)
    return fault


def _plainly_whole(config: Settings, source: ModelFiles) -> bool:
    read = _ALWAYS_READ[config["model_type"]]
    layers = config.get("num_hidden_layers") or config.get("n_layer") or 0
    return all(
        floating and re.fullmatch(read, _PLACE.sub("", name)) and (layer_of(name) or 0) < layers
        for name, floating in _headers(source).items()
        if not is_idle(name)
    )


def _headers(source: ModelFiles) -> dict[str, bool]:
    """Whether each tensor is of floats. Weights that were purged are not fetched for this."""
    if not source.absent(source.weights()):
        return {each.name: each.floating for each in stored_tensors(weight_files(source.folder))}
    from huggingface_hub import HfApi

    with hub.explained(source.location, "model"):
        found = HfApi().get_safetensors_metadata(source.location, revision=source.commit)
    files = found.files_metadata.values()
    return {name: "F" in each.dtype for file in files for name, each in file.tensors.items()}
