"""A run as a transformers folder, with its tokenizer and a model card.

Padded, it is a stock model whose narrow FFNs gain neurons of zeros. Compact, it keeps the trained
widths and carries the few lines of code that load them.
"""

import copy
import json
from collections.abc import Mapping
from pathlib import Path, PurePath
from typing import Any

import torch
import transformers
from transformers import AutoModelForCausalLM, AutoTokenizer

from geoalloc import runs
from geoalloc.data.tokenizer import settled
from geoalloc.errors import require
from geoalloc.model.decoder import padded_weights, stock_class
from geoalloc.model.saving import TOKENIZER, write_weights
from geoalloc.model.size import family_of
from geoalloc.store import read_object, write_text

_TOKENIZER_SETTINGS = "tokenizer_config.json"
_TOLERANCE = 1e-4  # between the export's logits and the run's

_MODULE = "modeling_variable_width"
_HEADS = {
    "AutoModel": transformers.MODEL_MAPPING,
    "AutoModelForCausalLM": transformers.MODEL_FOR_CAUSAL_LM_MAPPING,
    "AutoModelForSequenceClassification": transformers.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING,
    "AutoModelForTokenClassification": transformers.MODEL_FOR_TOKEN_CLASSIFICATION_MAPPING,
}

# A class is made when it is asked for, since an older transformers may lack one of the others.
_SOURCE = '''\
"""VariableWidthX is transformers' X, with an FFN of width `config.ffn_widths[l]` in layer l."""

import copy

import torch
import transformers

FFN_NORMS = {ffn_norms}


class NoFFN(torch.nn.Module):
    def forward(self, states):
        return torch.zeros_like(states)


def __getattr__(name):
    if not name.startswith("VariableWidth"):
        raise AttributeError(name)
    stock = getattr(transformers, name.removeprefix("VariableWidth"))

    def __init__(self, config):
        stock.__init__(self, config)
        for layer, width in zip(self.base_model.layers, config.ffn_widths, strict=True):
            own = copy.copy(config)
            own.intermediate_size = width
            layer.mlp = type(layer.mlp)(own) if width else NoFFN()
            for norm in () if width else FFN_NORMS:
                setattr(layer, norm, torch.nn.Identity())
        self.post_init()

    globals()[name] = type(name, (stock,), dict(__init__=__init__, __module__=__name__))
    return globals()[name]
'''


_CARD = """\
---
library_name: transformers
pipeline_tag: text-generation
tags:
- geoalloc
---

# {allocation}, size {size}, seed {seed}

A base language model of the {family} family, trained from scratch with geoalloc. Each layer has
its own FFN width. It is a research model, with no instruction tuning and no safety training.

Its validation loss is {val_loss:.4f} nats per token, on {val_tokens:,} held-out tokens, after
{tokens:,} training tokens.

## Use

It needs transformers 5, and {code}.

```python
from transformers import AutoModelForCausalLM, AutoTokenizer

folder = "."  # where this file is, or its hub id
model = AutoModelForCausalLM.from_pretrained(folder{trust})
tokenizer = AutoTokenizer.from_pretrained(folder)
prompt = tokenizer("The", return_tensors="pt")
print(tokenizer.decode(model.generate(**prompt, do_sample=True, max_new_tokens=20)[0]))
```

{notes}

## Widths

Layer l has `ffn_widths[l]` trained neurons, as config.json lists. Any padding follows them.

{widths}

## Allocation rule

{rule}

## Protocol {protocol}

{settings}

## Training run

{origin}
"""


def write_folder(run: runs.Run, model: Any, folder: Path, *, compact: bool) -> list[str]:
    """Write the export, check it against `model`, and return the notes for the user."""
    assert run.result is not None
    export_tokenizer(run.folder, folder)
    model.config.pad_token_id = _adapt_tokenizer(run, folder)
    notes = _write_compact(run, model, folder) if compact else _write_padded(run, model, folder)
    model.generation_config.save_pretrained(folder)
    notes.append(_check_logits(model, folder, own_code=compact))
    if unowned := model.generation_config.suppress_tokens:
        notes.append(
            f"{len(unowned):,} rows of the vocabulary belong to no token. generation_config.json "
            "bars them through suppress_tokens, which an engine other than transformers may ignore."
        )
    write_text(folder / "README.md", model_card(run.result, notes, own_code=compact))
    return notes


def export_tokenizer(run_folder: Path, folder: Path) -> None:
    """Write the files from which `AutoTokenizer` loads what `load_tokenizer` gives."""
    path = run_folder / _TOKENIZER_SETTINGS
    require(path.exists(), f"{path} is missing. Restore it.")
    settings = read_object(path) | {"split_special_tokens": False}
    write_text(folder / _TOKENIZER_SETTINGS, json.dumps(settings, indent=1))
    (folder / TOKENIZER).write_bytes(settled(run_folder / TOKENIZER))


def _adapt_tokenizer(run: runs.Run, folder: Path) -> int:
    """Make the exported tokenizer pad, and add no token that training lacked. Return its pad id."""

    def update(name: str, **changes: object) -> None:
        write_text(folder / name, json.dumps(read_object(folder / name) | changes, indent=1))

    tokenizer = AutoTokenizer.from_pretrained(folder)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    # `generate` continues each row from its last place, so padding must not lie there.
    update(_TOKENIZER_SETTINGS, pad_token=tokenizer.pad_token, padding_side="left")
    # The user's own token files may hold start tokens. Text that we tokenised has none.
    from_text = run.identity.protocol_settings["data.kind"] != "tokens"
    if from_text and tokenizer.num_special_tokens_to_add():
        update(TOKENIZER, post_processor=None)
        update(_TOKENIZER_SETTINGS, tokenizer_class="PreTrainedTokenizerFast")  # others restore it
    return int(tokenizer.pad_token_id)


def _write_padded(run: runs.Run, model: Any, folder: Path) -> list[str]:
    """Write the weights and config with every FFN at the widest one's width."""
    config = copy.deepcopy(model.config)
    config.architectures = [stock_class(family_of(config.model_type)).__name__]
    config.intermediate_size = widest = max(config.ffn_widths)
    del config.geoalloc_format  # `load_run` is for compact models
    weights = padded_weights(model, [widest] * len(config.ffn_widths))
    write_weights(folder, weights)
    config.save_pretrained(folder)

    trained, padded = run.identity.parameters, sum(weight.numel() for weight in weights.values())
    if padded == trained:
        return [f"No FFN needs padding: {trained:,} parameters, {_megabytes(folder)}."]
    return [
        f"Zeros pad each FFN to width {widest}, which takes {trained:,} parameters to {padded:,} "
        f"(+{padded / trained - 1:.1%}) and {_megabytes(run.folder)} to {_megabytes(folder)}. "
        "An export with format=compact keeps the trained size."
    ]


def _write_compact(run: runs.Run, model: Any, folder: Path) -> list[str]:
    """Write the weights, config and modelling file. `load_run` reads this folder too."""
    config = copy.deepcopy(model.config)
    config.architectures = [type(model).__name__]
    config.auto_map = {
        auto: f"{_MODULE}.VariableWidth{classes[type(config)].__name__}"
        for auto, classes in _HEADS.items()
        if type(config) in classes
    }
    source = _SOURCE.format(ffn_norms=family_of(config.model_type).ffn_norms)
    write_text(folder / f"{_MODULE}.py", source)
    write_weights(folder, {key: weight.detach() for key, weight in model.named_parameters()})
    config.save_pretrained(folder)
    return [
        f"{run.identity.parameters:,} trained parameters, in {_megabytes(folder)}.",
        "Load it with trust_remote_code=True.",
    ]


def _megabytes(folder: Path) -> str:
    return f"{(folder / runs.WEIGHTS).stat().st_size / 1e6:,.1f} MB"


@torch.no_grad()
def _check_logits(model: Any, folder: Path, *, own_code: bool) -> str:
    """Load `folder` as its user will, and say how far its logits lie from those of `model`."""
    exported = AutoModelForCausalLM.from_pretrained(folder, trust_remote_code=own_code)
    shape = (1, model.config.max_position_embeddings)
    generator = torch.Generator().manual_seed(0)
    tokens = torch.randint(model.config.vocab_size, shape, generator=generator)
    # A wider product adds in another order. In a large model that alone may pass the tolerance,
    # and float64 tells it from a fault.
    gaps = {}
    for dtype in ("float32", "float64"):
        ours, theirs = (
            each.to(getattr(torch, dtype))(tokens, use_cache=False).logits
            for each in (model, exported)
        )
        gaps[dtype] = float((ours - theirs).abs().max())
        if gaps[dtype] <= _TOLERANCE:
            break
    found = " and ".join(f"{gap:.1e} in {name}" for name, gap in gaps.items())
    require(
        gaps[dtype] <= _TOLERANCE,
        f"The export's logits differ from the run's by {found}, so nothing was written. Install "
        "the version of transformers that the run's result.json names, and try again.",
    )
    return f"On {shape[1]:,} random tokens, its logits differ from the run's by at most {found}."


def model_card(result: runs.Result, notes: list[str], *, own_code: bool = False) -> str:
    settings = result.protocol_settings
    known = vars(result)
    origin = {key: known[key] for key in ("replicate", "precision", "hardware", "git_commit")}
    parts = {
        "family": settings.get("size.family", "llama"),
        "code": "runs the short modelling file in this folder" if own_code else "no remote code",
        "trust": ", trust_remote_code=True" if own_code else "",
        "notes": "\n".join(f"- {note}" for note in notes),
        "widths": _table("Layer", "FFN width", dict(enumerate(result.widths))),
        "rule": _table("Setting", "Value", result.rule),
        "settings": _table("Setting", "Value", settings),
        "origin": _table("Item", "Value", {**origin, **result.versions}),
    }
    return _CARD.format_map({**known, **parts})


def _table(left: str, right: str, rows: Mapping[Any, Any]) -> str:
    lines = [f"| {key} | {_cell(value)} |" for key, value in rows.items() if value is not None]
    return "\n".join([f"| {left} | {right} |", "| --- | --- |", *lines])


def _cell(value: Any) -> str:
    text = " ".join(str(value).split())
    # A profile from elsewhere may name its model by a path, and a card gets published.
    if text.startswith(("/", "~", "./", "../")):
        text = PurePath(text).name
    return text.replace("|", r"\|")
