"""Someone else's model, from its folder: with every weight that it was saved with, and no other."""

import json
import logging
import re
import warnings
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from fractions import Fraction
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
import transformers
from peft import PeftConfig, PeftModel
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText
from transformers.pytorch_utils import Conv1D

from geoalloc.errors import UserError, require
from geoalloc.reference.model_files import (
    ADAPTER_CONFIG,
    ADAPTER_WEIGHTS,
    CONFIG,
    read_config,
    weight_files,
)
from geoalloc.reference.weights import (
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


def merged(model: Any, folder: Path, label: str) -> Any:
    require(
        not getattr(model, "is_quantized", False),
        f"The base of the adapter {label} is quantised, and merging would round the adapter away. "
        "Name an unquantised base in its adapter_config.json.",
    )
    try:
        config = PeftConfig.from_pretrained(str(folder))
        with torch.random.fork_rng(devices=[]), warnings.catch_warnings():
            warnings.simplefilter("ignore")  # of missing keys and tied layers, both handled here
            return _merged(model, config, folder, label)
    except UserError:
        raise
    except (ValueError, RuntimeError, TypeError, KeyError, AttributeError) as error:
        cause = " ".join(str(error).split())[:300]
        raise UserError(
            f"Cannot merge the adapter {label} into its base ({type(error).__name__}: {cause}). "
            "Check that the base is the one that it was trained on."
        ) from error


def _merged(model: Any, config: Any, folder: Path, label: str) -> Any:
    require(
        not (config.is_prompt_learning or config.is_adaption_prompt),
        f"The adapter {label} is a learnt prompt, which cannot be merged into weights. "
        "Name its base model, or an adapter such as a LoRA.",
    )
    config.task_type = None  # a head for another task has no place in this model
    _grow_vocabulary(model, folder)
    head, embedding = model.get_output_embeddings(), model.get_input_embeddings()
    adapted = PeftModel.from_pretrained(model, folder, config=config, torch_device="cpu")
    # Only this call says what did not fit.
    report = adapted.load_adapter(folder, "default", torch_device="cpu")
    unfit = [name for name in (*report.missing_keys, *report.unexpected_keys) if not is_idle(name)]
    if unfit:
        raise Misfit(
            f"The adapter {label} does not fit its base or its adapter_config.json: these tensors "
            f"are missing or would be left unused: {some_of(unfit)}."
        )
    if head.weight is embedding.weight and (
        model.get_output_embeddings() is not head or model.get_input_embeddings() is not embedding
    ):  # merging into either of two tied layers would change both
        head.weight = torch.nn.Parameter(head.weight.detach().clone())
    return adapted.merge_and_unload(safe_merge=True).requires_grad_()


def _grow_vocabulary(model: Any, folder: Path) -> None:
    """An adapter that was trained with added tokens holds the whole embedding, enlarged."""
    embedding = model.get_input_embeddings()
    path = next(path for path, module in model.named_modules() if module is embedding)
    names = (f"{path}.weight", f"{path}.base_layer.weight")
    tensors = stored_tensors(weight_files(folder, ADAPTER_WEIGHTS))
    for each in tensors:
        if each.name.endswith(names) and each.shape[0] != len(embedding.weight):
            head = model.get_output_embeddings()
            require(
                head.weight is embedding.weight
                or sum(other.shape == each.shape for other in tensors) > 1,
                f"The adapter in {folder} adds tokens, and holds no output layer for them.",
            )
            model.resize_token_embeddings(each.shape[0], mean_resizing=False)
            return


_FFN = re.compile(r"\.\d+\.(mlp|ffn|feed_forward|fc1|fc2)\.")


def pruned_tensors(
    model: Any,
    tensors: list[StoredTensor],
    names: Iterable[str] | None = None,
    *,
    evenly: bool = False,
) -> dict[str, StoredTensor]:
    """Those of `names` (by default of all) that are stored for an FFN of another width.

    Empty unless each FFN has one width and the FFNs differ, or `evenly` lets them be alike.
    Anything else is a wrong config or a damaged file.
    """
    found, shares = {}, defaultdict(set)
    hidden = getattr(model.config.get_text_config(), "hidden_size", None)
    wanted = None if names is None else set(names)
    for name, parameter in model.named_parameters():
        if not _FFN.search(name) or is_idle(name):
            continue
        stored = stored_as(name, tensors) if wanted is None or name in wanted else None
        shape = stored.shape if stored else tuple(parameter.shape)
        if len(shape) != parameter.ndim:
            return {}
        pairs = zip(shape, parameter.shape, strict=True)
        changes = [Fraction(real, built) for real, built in pairs if real != built]
        if len(changes) > 1:
            return {}
        if stored and changes:
            found[name] = stored
        if changes or shape not in ((hidden,), (1,), ()):  # a last bias or a gain keeps its size
            shares[layer_of(name)].add(changes[0] if changes else 1)
    whole = all(len(share) == 1 for share in shares.values())
    return found if whole and (evenly or len(set().union(*shares.values())) > 1) else {}


def resize(model: Any, pruned: dict[str, StoredTensor]) -> None:
    """Put the stored tensors in the model's place. A weightless model takes only their shapes."""
    for name, stored in pruned.items():
        old = model.get_parameter(name)
        new = old.new_empty(stored.shape) if old.is_meta else stored.read().to(old.dtype)
        path, _, attribute = name.rpartition(".")
        module = model.get_submodule(path)
        setattr(module, attribute, torch.nn.Parameter(new))
        if isinstance(module, Conv1D):
            module.nx, module.nf = module.weight.shape
        elif isinstance(module, torch.nn.Linear):
            module.out_features, module.in_features = module.weight.shape
