"""Find the stored profiles that are wrong because an earlier release dropped some weights.

Only a profile without the key `weights_checked` is in doubt. For the common families, the names of
the model's tensors clear it, with no torch. Any other model is loaded once. The verdict is kept in
`cache/audits/`.
"""

import logging
import re
from contextlib import suppress
from pathlib import Path

from geoalloc import hub
from geoalloc.errors import UserError, require
from geoalloc.reference.model_files import CONFIG, WEIGHTS, ModelFiles, weight_choices, weight_files
from geoalloc.reference.source import ReferenceModel
from geoalloc.reference.weights import Misfit, is_idle, layer_of, stored_tensors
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
_PREFIX = re.compile(r"^((model|transformer)\.)?((layers|h)\.\d+\.)?")


def require_sound(root: Path, reference: ReferenceModel, folder: Path) -> None:
    """Refuse the unchecked profile in `folder`, unless `reference` proves to load whole."""
    if reference.is_run:
        return
    fault = known_fault(root, reference.revision)
    if not _verdict_file(root, reference.revision).exists():
        try:
            with reference.purging():
                fault = _find_fault(root, reference)
        except Exception as error:
            raise UserError(
                f"{folder} was measured before geoalloc made sure that every weight is loaded, "
                f"and the model cannot be read now to check it. {error} To use a profile "
                "unchecked, give its profile.json as reference.source."
            ) from error
    require(not fault, f"{fault} What {folder} holds was measured without them, and is not used.")


def known_fault(root: Path, revision: object) -> str | None:
    """What is wrong with the unchecked profiles of this revision, if a check has found anything."""
    path = _verdict_file(root, revision)
    return read_json(path, format=1)["fault"] if path.exists() else None


def note_adapter(root: Path, reference: ReferenceModel) -> None:
    """Keep a profile that an earlier release measured without the adapter out of reports."""
    if reference.unmerged:
        fault = f"The adapter of {reference.label} was not merged when that was measured."
        write_json(_verdict_file(root, reference.unmerged), {"fault": fault}, format=1)


def _verdict_file(root: Path, revision: object) -> Path:
    return root / "cache" / "audits" / f"{slug(str(revision))}.json"


def _find_fault(root: Path, reference: ReferenceModel) -> str | None:
    """Say which tensors an earlier release dropped, if any, and record the verdict."""
    files, fault = reference.base, None
    reference.fetch(weights=False)
    config = read_object(files.folder / CONFIG)
    unusual = config.keys() & {"auto_map", "transformers_weights"}
    familiar = config.get("model_type") in _ALWAYS_READ and not unusual
    require(
        familiar or not files.absent(files.weights(weight_choices(files.folder))),
        f"Its weights are not in the cache. `hf download {files.location}` fetches them.",
    )
    if not (familiar and files.first(WEIGHTS[:2]) and _all_tensors_are_read(config, files)):
        from geoalloc.reference.loading import load_model

        log.info("Loading %s once, to check what an earlier release stored.", reference.label)
        try:
            load_model(reference, "auto", states_only=True)
        except Misfit as error:
            fault = str(error)
    elif files.commit is None:
        return None  # a folder's headers are as quick to read as a verdict
    with suppress(OSError):  # a root may be read-only
        write_json(_verdict_file(root, reference.revision), {"fault": fault}, format=1)
    return fault


def _all_tensors_are_read(config: Settings, files: ModelFiles) -> bool:
    read = _ALWAYS_READ[config["model_type"]]
    layers = config.get("num_hidden_layers") or config.get("n_layer") or 0
    return all(
        floating and re.fullmatch(read, _PREFIX.sub("", name)) and (layer_of(name) or 0) < layers
        for name, floating in _headers(files).items()
        if not is_idle(name)
    )


def _headers(files: ModelFiles) -> dict[str, bool]:
    """Whether each tensor is of floats. Weights that were purged are not fetched for this."""
    if not files.absent(files.weights(WEIGHTS)):
        tensors = stored_tensors(weight_files(files.folder, WEIGHTS))
        return {each.name: each.floating for each in tensors}
    from huggingface_hub import HfApi

    with hub.explained(files.location, "model"):
        found = HfApi().get_safetensors_metadata(files.location, revision=files.commit)
    shards = found.files_metadata.values()
    return {name: "F" in each.dtype for shard in shards for name, each in shard.tensors.items()}
