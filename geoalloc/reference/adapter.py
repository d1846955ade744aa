"""Merge a PEFT adapter, such as a LoRA, into the weights of its base model."""

import warnings
from pathlib import Path
from typing import Any

import torch
from peft import PeftConfig, PeftModel

from geoalloc.errors import UserError, require
from geoalloc.reference.model_files import ADAPTER_WEIGHTS, weight_files
from geoalloc.reference.stored_tensors import Misfit, is_idle, some_of, stored_tensors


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
