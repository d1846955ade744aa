"""Someone else's model, from its folder: with every weight that it was saved with, and no other."""

import json
import logging
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
import transformers
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

from geoalloc.errors import UserError, require
from geoalloc.reference.model_files import ADAPTER_CONFIG, CONFIG, read_config, weight_files
from geoalloc.reference.pruned import pruned_tensors, resize
from geoalloc.reference.stored_tensors import (
    Misfit,
    StoredTensor,
    is_idle,
    layer_of,
    some_of,
    stored_as,
    stored_tensors,
    weight_choices,
)
from geoalloc.store import Settings

log = logging.getLogger(__name__)


def architecture(file: Path, label: str, trusted: bool) -> Any:
    """The transformers config in `file`. `trusted` lets the model's own code run."""
    settings = read_config(file)
    try:
        config = _config(file, settings, trusted)
    except Exception as error:  # a field of the wrong type raises a class of the hub's own
        raise ValueError(str(error)) from error
    require(
        not config.is_encoder_decoder,
        f"{label} is an encoder-decoder, with two stacks of layers. Name a decoder.",
    )
    return config


def _config(file: Path, settings: Settings, trusted: bool) -> Any:
    if "auto_map" in settings or settings.get("model_type") not in transformers.CONFIG_MAPPING:
        return AutoConfig.from_pretrained(
            file.parent if file.name == CONFIG else file, trust_remote_code=trusted
        )
    widths = settings.get("intermediate_size")
    with TemporaryDirectory(prefix="geoalloc-") as scratch:

        def read(content: Settings) -> Any:
            Path(scratch, CONFIG).write_text(json.dumps(content))
            return AutoConfig.from_pretrained(scratch)

        try:
            return read(settings)
        except Exception:
            if not isinstance(widths, list):
                raise
            # A pruner's list. The weights themselves give each layer its width.
            return read(settings | {"intermediate_size": max(widths)})


def has_decoder(config: Any) -> bool:
    return _is_causal(config) or type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING


def _is_causal(config: Any) -> bool:
    own = "AutoModelForCausalLM" in getattr(config, "auto_map", ())
    return own or type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING


def _auto_class(config: Any) -> Any:
    kind = config.model_type
    require(has_decoder(config), f"transformers has no causal language model of the type {kind}.")
    return AutoModelForCausalLM if _is_causal(config) else AutoModelForImageTextToText


def weightless(config: Any, trusted: bool) -> Any:
    """The model's modules and shapes, on the meta device."""
    with torch.device("meta"):
        return _auto_class(config).from_config(config, trust_remote_code=trusted)


def load_pretrained(folder: Path, label: str, dtype: Any, *, trusted: bool, head: bool) -> Any:
    """Without `head`, the output layer may be missing, and the logits then mean nothing."""
    config = architecture(folder / CONFIG, label, trusted)
    # The default attention kernel drops Gemma 2's soft cap on attention scores, without a word.
    capped = getattr(config.get_text_config(), "attn_logit_softcapping", None)
    with without_adapter(folder) as bare, _no_load_report():
        model, report = _auto_class(config).from_pretrained(
            bare,
            config=config,
            dtype=dtype,
            attn_implementation="eager" if capped else None,
            trust_remote_code=trusted,
            ignore_mismatched_sizes=True,
            output_loading_info=True,
        )
    tensors = stored_tensors(weight_files(folder, weight_choices(folder)))
    _require_used(model, report["unexpected_keys"], tensors, label)
    mismatched = {name for name, *_ in report["mismatched_keys"]}
    resize(model, pruned := pruned_tensors(model, tensors, mismatched))
    _require_given(model, {*report["missing_keys"], *(mismatched - pruned.keys())}, label, head)
    return model


@contextmanager
def without_adapter(folder: Path) -> Iterator[Path]:
    """transformers would attach an adapter itself, and then report on its weights alone."""
    if not (folder / ADAPTER_CONFIG).exists():
        yield folder
        return
    with TemporaryDirectory(prefix="geoalloc-") as scratch:
        for path in folder.iterdir():
            if path.name != ADAPTER_CONFIG:
                Path(scratch, path.name).symlink_to(path.absolute())
        yield Path(scratch)


@contextmanager
def _no_load_report() -> Iterator[None]:
    """Its table would say that a pruned FFN was filled at random, and that a lost bias is fine."""
    logger = logging.getLogger("transformers.modeling_utils")

    def keep(record: logging.LogRecord) -> bool:
        return "LOAD REPORT" not in record.getMessage() or "CONVERSION" in record.getMessage()

    logger.addFilter(keep)
    try:
        yield
    finally:
        logger.removeFilter(keep)


def _require_used(model: Any, unused: set[str], tensors: list[StoredTensor], label: str) -> None:
    text = model.config.get_text_config()
    layers = getattr(text, "num_hidden_layers", 0)
    # The blocks that predict further tokens are numbered on from the decoder's.
    further = range(layers, layers + (getattr(text, "num_nextn_predict_layers", 0) or 0))

    def harmless(name: str) -> bool:
        if is_idle(name) or layer_of(name) in further:
            return True
        bias = stored_as(name, tensors) if name.endswith(".bias") else None
        return bias is not None and not bias.read().any()

    if dropped := [name for name in unused if not harmless(name)]:
        raise Misfit(
            f"{label} holds tensors that {type(model).__name__} would leave unused, so another "
            f"model would be measured: {some_of(dropped)}. Correct its config.json (mlp_bias, for "
            "one), or save it as plain weights, merged and dequantised."
        )
    whole = [each.name for each in tensors if not each.floating and each.name.endswith(".weight")]
    if whole and getattr(model, "hf_quantizer", None) is None:
        raise Misfit(
            f"{label} holds weights as integers, and its config.json names no quantisation that "
            f"transformers knows: {some_of(whole)}. Save it dequantised."
        )
    if unused:
        log.info("Left out, since text does not pass through them: %s.", some_of(unused))


def _require_given(model: Any, invented: set[str], label: str, head: bool) -> None:
    output = model.get_output_embeddings()
    paths = tuple(f"{path}." for path, module in model.named_modules() if module is output)
    invented = {name for name in invented if not is_idle(name)}
    if absent := sorted(name for name in invented if not name.startswith(paths)):
        raise Misfit(
            f"The weights of {label} do not fit its config.json: {absent[0]} is missing "
            f"or has another shape ({len(absent)} in all). Save or download the model again."
        )
    if head and invented:
        raise UserError(
            f"{label} has no output layer ({min(invented)} is missing or has another shape), so "
            "it has no loss. It can be measured, but not diagnosed or calibrated."
        )
