"""A run's final model on disk: safetensors under stock names, its config and its tokenizer."""

import os
import shutil
from pathlib import Path
from typing import Any

import safetensors.torch

from geoalloc import runs
from geoalloc.errors import require
from geoalloc.model.decoder import VariableWidthLlamaForCausalLM
from geoalloc.store import atomic_write, check_format, file_digest, write_text

FORMAT = 1


def save_model(model: Any, tokenizer_folder: Path, folder: Path) -> str:
    """Write the model into `folder`, and return the SHA-256 of its weights."""
    for source in tokenizer_folder.iterdir():
        with atomic_write(folder / source.name) as partial:
            shutil.copyfile(source, partial)
    model.config.geoalloc_format = FORMAT
    write_text(folder / "config.json", model.config.to_json_string())
    weights = {name: weight.detach().cpu() for name, weight in model.named_parameters()}
    with atomic_write(folder / runs.WEIGHTS) as partial:
        partial.write_bytes(safetensors.torch.save(weights, metadata={"format": "pt"}))
    return file_digest(folder / runs.WEIGHTS)


def load_run(folder: str | os.PathLike[str]) -> Any:
    """A finished run's model: a transformers causal LM with the run's FFN widths, in eval mode.

    `folder` is a run folder, or one that the returned model's `save_pretrained` wrote. A run's
    tokenizer loads with `AutoTokenizer.from_pretrained(folder)`.
    """
    path = Path(folder).expanduser()
    if runs.is_run(path):
        run = runs.read_run(path)
        require(run.status == "finished", f"The run in {path} is {run.status}: it has no model.")
        assert run.result is not None
        weights = path / runs.WEIGHTS
        require(
            weights.exists() and file_digest(weights) == run.result["weights_sha256"],
            f"{weights} is missing or damaged. Restore it, or delete the run and train it again.",
        )
    no_model = f"{path} holds no model of geoalloc's. Give a folder like runs/SIZE/RULE/seed0."
    require((path / "config.json").exists(), no_model)
    config = VariableWidthLlamaForCausalLM.config_class.from_pretrained(path)
    require(hasattr(config, "geoalloc_format"), no_model)
    check_format(path / "config.json", config.geoalloc_format, FORMAT)
    return VariableWidthLlamaForCausalLM.from_pretrained(path, config=config, use_safetensors=True)
