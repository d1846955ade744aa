"""The model card of an exported run."""

from collections.abc import Mapping
from pathlib import PurePath
from typing import Any

from geoalloc.runs import Result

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


def model_card(result: Result, notes: list[str], *, own_code: bool = False) -> str:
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
