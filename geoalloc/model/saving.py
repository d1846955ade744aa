"""A run's final model on disk: safetensors under stock names, its config and its tokenizer."""

import os
from pathlib import Path
from typing import Any

import safetensors.torch
from tokenizers import Tokenizer
from transformers import AutoTokenizer, GenerationConfig

from geoalloc import runs
from geoalloc.data.tokenizer import settled
from geoalloc.errors import UserError, require
from geoalloc.model.decoder import variable_width_class
from geoalloc.model.size import family_of
from geoalloc.reference.weights import some_of
from geoalloc.store import atomic_write, check_format, file_digest, read_object, write_text

FORMAT = 1
TOKENIZER = "tokenizer.json"


def save_model(model: Any, tokenizer_folder: Path, folder: Path) -> str:
    """Write the model into `folder`, and return the SHA-256 of its weights."""
    for source in tokenizer_folder.iterdir():
        with atomic_write(folder / source.name) as partial:
            partial.write_bytes(
                settled(source) if source.name == TOKENIZER else source.read_bytes()
            )
    model.config.geoalloc_format = FORMAT
    write_text(folder / "config.json", model.config.to_json_string())
    weights = {name: weight.detach().cpu() for name, weight in model.named_parameters()}
    write_weights(folder, weights)
    return file_digest(folder / runs.WEIGHTS)


def write_weights(folder: Path, weights: dict[str, Any]) -> None:
    with atomic_write(folder / runs.WEIGHTS) as partial:
        partial.write_bytes(safetensors.torch.save(weights, metadata={"format": "pt"}))


def load_run(folder: str | os.PathLike[str]) -> Any:
    """A finished run's model: a transformers causal LM with the run's FFN widths, in eval mode.

    `folder` is a run folder, a compact export, or what the returned model's `save_pretrained`
    wrote. A run's tokenizer loads with `AutoTokenizer.from_pretrained(folder)`.
    """
    path = Path(folder).expanduser()
    if runs.is_run(path):
        run = runs.read_run(path)
        require(run.outcome == "finished", f"The run in {path} is {run.outcome}: it has no model.")
        assert run.result is not None
        weights = path / runs.WEIGHTS
        require(
            weights.exists() and file_digest(weights) == run.result.weights_sha256,
            f"{weights} is missing or damaged. Restore it, or delete the run and train it again.",
        )
    no_model = f"{path} holds no model of geoalloc's. Give a folder like runs/SIZE/RULE/seed0."
    require((path / "config.json").exists(), no_model)
    settings = read_object(path / "config.json")
    require("geoalloc_format" in settings, no_model)
    check_format(path / "config.json", settings["geoalloc_format"], FORMAT)
    model_class = variable_width_class(family_of(settings["model_type"]))
    model = _load_strictly(model_class, path)
    if runs.is_run(path):  # save_pretrained keeps these settings in a file of their own
        model.generation_config = _generation_settings(model.config, path / TOKENIZER)
    return model


def load_tokenizer(folder: Path) -> Any:
    """A run's tokenizer as other tools expect it: its `eos_token` is the one end-of-text id.

    The run's own files keep that string as text, which is how training reads a document.
    """
    tokenizer = AutoTokenizer.from_pretrained(folder, split_special_tokens=False)
    if getattr(tokenizer.backend_tokenizer.model, "dropout", None):
        tokenizer.backend_tokenizer.model.dropout = None
    return tokenizer


def _load_strictly(model_class: Any, source: Path) -> Any:
    """`from_pretrained`, but a weight that it would drop or fill at random is an error."""
    model, report = model_class.from_pretrained(
        source, ignore_mismatched_sizes=True, output_loading_info=True, use_safetensors=True
    )
    if absent := sorted([*report["missing_keys"], *(key for key, *_ in report["mismatched_keys"])]):
        raise UserError(
            f"The weights of {source} do not fit its config.json: {absent[0]} is missing "
            f"or has another shape ({len(absent)} in all). Save or download the model again."
        )
    if unused := report["unexpected_keys"]:
        raise UserError(
            f"{source} holds tensors that its config.json has no place for: {some_of(unused)}."
        )
    return model


def _generation_settings(config: Any, tokenizer: Path) -> Any:
    """Bar the rows that no token owns from `generate`, and leave the logits as trained."""
    try:
        tokens = Tokenizer.from_file(str(tokenizer)).get_vocab().values()
    except Exception as error:  # tokenizers raises the base class
        raise UserError(f"{tokenizer} is missing or damaged ({error}). Restore it.") from error
    return GenerationConfig(
        bos_token_id=config.bos_token_id,
        eos_token_id=config.eos_token_id,
        pad_token_id=config.eos_token_id,
        suppress_tokens=sorted(set(range(config.vocab_size)).difference(tokens)) or None,
    )
