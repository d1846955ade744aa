"""Load a reference whole: with every weight that it was saved with, and no other."""

import json
import logging
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
import transformers
from safetensors import SafetensorError
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    AutoTokenizer,
)

from geoalloc.errors import UserError, require
from geoalloc.machine import cores
from geoalloc.model.device import choose_device, device_name, has_bfloat16
from geoalloc.model.saving import load_run
from geoalloc.probes.anatomy import text_blocks
from geoalloc.reference.model_files import (
    ADAPTER_CONFIG,
    ADAPTER_WEIGHTS,
    CONFIG,
    read_config,
    weight_choices,
    weight_files,
)
from geoalloc.reference.source import ReferenceModel
from geoalloc.reference.weights import (
    Misfit,
    is_idle,
    pruned_tensors,
    require_none_dropped,
    require_none_invented,
    resize,
    some_of,
    stored_tensors,
)
from geoalloc.store import Settings

log = logging.getLogger(__name__)


def require_loadable(reference: ReferenceModel) -> None:
    """Fail now, before any weights are fetched, if the reference is gated or cannot be read."""
    _device(reference)
    reference.fetch(weights=False)
    with _explained(reference):
        if not reference.is_run:
            text_blocks(weightless(_config_of(reference), reference.settings.trust_remote_code))
        _tokenizer(reference)
    reference.weights()


@contextmanager
def loaded(reference: ReferenceModel, *, states_only: bool = False) -> Iterator[tuple[Any, Any]]:
    """Yield the causal LM, in eval mode on its device, and its tokenizer. Then free its weights.

    With `states_only` the caller reads only hidden states, so the model may be quantised or lack
    its output layer.
    """
    device, dtype = _device(reference), reference.settings.dtype
    if dtype == "auto":
        dtype = "bfloat16" if device.type == "cuda" and has_bfloat16(device) else "float32"
    log.info("Loading %s in %s on %s (%s).", reference.label, dtype, device, device_name(device))
    with reference.purging(), ExitStack() as afterwards:
        model = load_model(reference, getattr(torch, dtype), states_only=states_only)
        with _explained(reference):
            tokenizer = _tokenizer(reference)
        if torch.get_num_threads() > cores():
            afterwards.callback(torch.set_num_threads, torch.get_num_threads())
            torch.set_num_threads(cores())
        # The caller's name for the model outlives this block, and training may need the memory.
        afterwards.callback(torch.cuda.empty_cache)
        afterwards.callback(model.to, "meta")
        yield model.to(device).eval(), tokenizer


def load_model(reference: ReferenceModel, dtype: Any, *, states_only: bool) -> Any:
    """The model on the CPU, with its adapter merged."""
    reference.fetch()
    with _explained(reference):
        with _adapter_hidden(reference.base.folder) as folder:
            if reference.is_run:
                model = load_run(folder)
                # model.to(dtype) would round the rotary frequencies too.
                for parameter in model.parameters():
                    parameter.data = parameter.data.to(dtype)
            else:
                model = _pretrained(reference, folder, dtype, needs_head=not states_only)
        if reference.adapter:
            log.info("Merging the adapter into the weights of %s.", reference.base.location)
            model = _with_adapter(model, reference.adapter.folder, reference.location)
    require(
        states_only or not getattr(model, "is_quantized", False),
        f"{reference.location} is quantised, so its weights cannot be edited. It can be measured, "
        "but not diagnosed or calibrated. Name the model that it was made from.",
    )
    return model


def _device(reference: ReferenceModel) -> torch.device:
    asked = reference.settings.device
    if asked == "auto" and reference.card is None:
        asked = "cpu"
    return choose_device(asked, "reference.device", reference.card or 0)


@contextmanager
def _explained(reference: ReferenceModel) -> Iterator[None]:
    """Turn a library's failure to load the reference into a `UserError`."""
    try:
        yield
    except UserError:
        raise
    except (OSError, ValueError, ImportError, RuntimeError, SafetensorError) as error:
        reason = " ".join(str(error).split())
        if "trust_remote_code" in reason:
            reason = "it needs its own code. To trust that, set reference.trust_remote_code=true."
        raise UserError(f"Cannot load {reference.location}: {reason}") from error


def _tokenizer(reference: ReferenceModel) -> Any:
    """The adapter's tokenizer if it has one, since it may have added tokens, or else the base's."""
    source, config = reference.base, None
    if reference.adapter and reference.adapter.first(("tokenizer.json", "tokenizer_config.json")):
        source = reference.adapter
    if not reference.is_run:
        # transformers would read config.json for itself, and reject a pruner's list of widths.
        config = _config_of(reference)
        # It corrects the tokenizers of some models, which it knows by their hub ids.
        config.name_or_path = reference.base.location
    missing = f"{source.location} has a missing or damaged tokenizer. Save the model's own there."
    try:
        tokenizer = AutoTokenizer.from_pretrained(
            source.folder, trust_remote_code=reference.settings.trust_remote_code, config=config
        )
    except (OSError, ValueError, TypeError) as error:
        if "trust_remote_code" in str(error):
            raise
        raise UserError(missing) from error
    # Given a model's config and no vocabulary, transformers may make up an empty tokenizer.
    require(len(tokenizer) > len(tokenizer.added_tokens_decoder), missing)
    return tokenizer


# The architecture


def _config_of(reference: ReferenceModel) -> Any:
    base = reference.base
    return architecture(base.folder / CONFIG, base.location, reference.settings.trust_remote_code)


def architecture(file: Path, label: str, trusted: bool) -> Any:
    """The transformers config in `file`. `trusted` lets the model's own code run."""
    settings = read_config(file)
    try:
        if "auto_map" in settings or settings.get("model_type") not in transformers.CONFIG_MAPPING:
            place = file.parent if file.name == CONFIG else file
            config = AutoConfig.from_pretrained(place, trust_remote_code=trusted)
        else:
            config = _stock_config(settings)
    except Exception as error:  # a field of the wrong type raises a class of the hub's own
        raise ValueError(str(error)) from error
    require(
        not config.is_encoder_decoder,
        f"{label} is an encoder-decoder, with two stacks of layers. Name a decoder.",
    )
    return config


def _stock_config(settings: Settings) -> Any:
    try:
        # `from_pretrained` corrects the configs of some families, and reads only UTF-8 files.
        with TemporaryDirectory(prefix="geoalloc-") as scratch:
            Path(scratch, CONFIG).write_text(json.dumps(settings))
            return AutoConfig.from_pretrained(scratch)
    except Exception:
        if not isinstance(widths := settings.get("intermediate_size"), list):
            raise
        # A pruner's list. The weights themselves give each layer its width.
        return _stock_config(settings | {"intermediate_size": max(widths)})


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


# The full weights


def _pretrained(reference: ReferenceModel, folder: Path, dtype: Any, *, needs_head: bool) -> Any:
    """The transformers model in `folder`, with each FFN at its stored width."""
    config, label = _config_of(reference), reference.base.location
    # The default attention kernel drops Gemma 2's soft cap on attention scores, without a word.
    capped = getattr(config.get_text_config(), "attn_logit_softcapping", None)
    with _no_load_report():
        model, report = _auto_class(config).from_pretrained(
            folder,
            config=config,
            dtype=dtype,
            attn_implementation="eager" if capped else None,
            trust_remote_code=reference.settings.trust_remote_code,
            ignore_mismatched_sizes=True,
            output_loading_info=True,
        )
    tensors = stored_tensors(weight_files(folder, weight_choices(folder)))
    require_none_dropped(model, report["unexpected_keys"], tensors, label)
    mismatched = {name for name, *_ in report["mismatched_keys"]}
    pruned = pruned_tensors(model, tensors, mismatched)
    resize(model, pruned)
    random = {*report["missing_keys"], *(mismatched - pruned.keys())}
    require_none_invented(model, random, label, needs_head=needs_head)
    return model


@contextmanager
def _adapter_hidden(folder: Path) -> Iterator[Path]:
    """Yield the folder without its adapter, which transformers would attach and report on alone."""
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
    """Silence transformers' table, which calls a pruned FFN random and a lost bias harmless."""
    logger = logging.getLogger("transformers.modeling_utils")

    def keep(record: logging.LogRecord) -> bool:
        return "LOAD REPORT" not in record.getMessage() or "CONVERSION" in record.getMessage()

    logger.addFilter(keep)
    try:
        yield
    finally:
        logger.removeFilter(keep)


# The adapter


def _with_adapter(model: Any, folder: Path, label: str) -> Any:
    """The model with the PEFT adapter in `folder`, such as a LoRA, merged into its weights."""
    require(
        not getattr(model, "is_quantized", False),
        f"The base of the adapter {label} is quantised, and merging would round the adapter away. "
        "Name an unquantised base in its adapter_config.json.",
    )
    try:
        return _merge(model, folder, label)
    except UserError:
        raise
    except (ValueError, RuntimeError, TypeError, KeyError, AttributeError) as error:
        cause = " ".join(str(error).split())[:300]
        raise UserError(
            f"Cannot merge the adapter {label} into its base ({type(error).__name__}: {cause}). "
            "Check that the base is the one that it was trained on."
        ) from error


def _merge(model: Any, folder: Path, label: str) -> Any:
    from peft import PeftConfig, PeftModel

    config = PeftConfig.from_pretrained(str(folder))
    require(
        not (config.is_prompt_learning or config.is_adaption_prompt),
        f"The adapter {label} is a learnt prompt, which cannot be merged into weights. "
        "Name its base model, or an adapter such as a LoRA.",
    )
    config.task_type = None  # a head for another task has no place in this model
    # peft warns of missing keys and of tied layers, and both are handled here.
    with torch.random.fork_rng(devices=[]), warnings.catch_warnings(action="ignore"):
        _grow_vocabulary(model, folder)
        head, embedding = model.get_output_embeddings(), model.get_input_embeddings()
        adapted = PeftModel.from_pretrained(model, folder, config=config, torch_device="cpu")
        # Only this call says what did not fit.
        report = adapted.load_adapter(folder, "default", torch_device="cpu")
        if unfit := [n for n in (*report.missing_keys, *report.unexpected_keys) if not is_idle(n)]:
            raise Misfit(
                f"The adapter {label} does not fit its base or its adapter_config.json: these "
                f"tensors are missing or would be left unused: {some_of(unfit)}."
            )
        untouched = (
            model.get_output_embeddings() is head and model.get_input_embeddings() is embedding
        )
        # Merging into either of two tied layers would change both.
        if head.weight is embedding.weight and not untouched:
            head.weight = torch.nn.Parameter(head.weight.detach().clone())
        return adapted.merge_and_unload(safe_merge=True).requires_grad_()


def _grow_vocabulary(model: Any, folder: Path) -> None:
    """Make room for the tokens that an adapter added. It then holds the whole embedding."""
    embedding = model.get_input_embeddings()
    path = next(path for path, module in model.named_modules() if module is embedding)
    names = (f"{path}.weight", f"{path}.base_layer.weight")
    tensors = stored_tensors(weight_files(folder, ADAPTER_WEIGHTS))
    for each in tensors:
        if each.name.endswith(names) and each.shape[0] != len(embedding.weight):
            require(
                model.get_output_embeddings().weight is embedding.weight
                or sum(other.shape == each.shape for other in tensors) > 1,
                f"The adapter in {folder} adds tokens, and holds no output layer for them.",
            )
            model.resize_token_embeddings(each.shape[0], mean_resizing=False)
            return
