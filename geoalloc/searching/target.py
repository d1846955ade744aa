"""What a search's own settings imply: the model of `size.like`, and a ladder's confirming seeds."""

import math
from pathlib import Path

from geoalloc import processes
from geoalloc.allocation.borrowed_shape import borrowed_model
from geoalloc.cli.arguments import key_of, overridden
from geoalloc.cli.command import Command
from geoalloc.config import Config
from geoalloc.errors import require
from geoalloc.logs import log
from geoalloc.model.size import FAMILIES, OWN_BPE
from geoalloc.searching.ladder import CONFIRM_SEEDS
from geoalloc.searching.stored import SearchSettings
from geoalloc.store import Settings

_IN_A_ROW = {"train.tokens", "train.steps", "train.batch_size", "train.lr"}  # of a table


def completed(command: Command, typed: list[str]) -> list[str]:
    """The user's overrides with all that they imply. What was typed wins."""
    config, keys = command.config(typed), set(map(key_of, typed))
    implied: Settings = {}
    if config.search.hours and config.search.confirm_seeds == SearchSettings().confirm_seeds:
        implied["search.confirm_seeds"] = CONFIRM_SEEDS
    if config.search.hours and config.search.rules == SearchSettings().rules:
        implied["search.rules"] = []  # predictions for so small a model say little of the target
    sections = ("data", "train", "trainer")
    idle = [key for key in sorted(keys - _IN_A_ROW) if key.partition(".")[0] in sections]
    if config.table and idle:
        log.info("With table=, your own trainer decides these instead: %s.", ", ".join(idle))
    if config.size.like:
        copied = {key: value for key, value in _like(config, keys).items() if key not in keys}
        log.info("From %s: %s", config.size.like, " ".join(overridden([], copied)))
        typed = [each for each in typed if key_of(each) != "size.like"]
        implied |= copied | {"size.like": None}  # which a preset may have set
    return overridden(typed, {key: value for key, value in implied.items() if key not in keys})


def _like(config: Config, typed: set[str]) -> Settings:
    size, trusted = config.size, config.reference.trust_remote_code
    model = processes.in_subprocess(borrowed_model, size, config.root_path, trusted)
    for key in ("hidden", "heads", "vocab"):
        require(
            key in model or f"size.{key}" in typed,
            f"size.like={size.like} does not give size.{key}. Set it yourself.",
        )
    if (head := model.pop("head", None)) and head * model.get("heads", 0) != model.get("hidden"):
        log.info("Its heads are %d wide. Ours are size.hidden / size.heads wide.", head)
    ours = {family.model_type: name for name, family in FAMILIES.items()}
    nearest, family = model.pop("nearest family"), model["family"]
    # The user's own trainer builds their model, and we only count its FLOPs.
    require(
        family in ours or config.table or "size.family" in typed,
        f"geoalloc cannot train {family or 'such'} models. Set size.family={nearest} or another of "
        f"{', '.join(FAMILIES)}, or train them yourself with table=.",
    )
    path = Path(str(size.like)).expanduser().absolute()
    vocab = size.vocab if "size.vocab" in typed else model["vocab"]
    width = size.width if "size.width" in typed else model["width"]
    model |= {
        "name": path.parent.name if path.name == "config.json" else path.name.removesuffix(".json"),
        "family": ours.get(family, nearest),
        "multiple": math.gcd(size.multiple, width),
        # Without its own, one that fits the vocabulary.
        "tokenizer": model["tokenizer"]
        or (size.tokenizer if 0 <= size.vocab - vocab < 64 else OWN_BPE),
    }
    if config.table:
        del model["tokenizer"]
    return {f"size.{key}": value for key, value in model.items()}
