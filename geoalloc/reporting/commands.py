"""What to run next, as commands that train under a reported protocol.

Each run's config.yaml holds every setting. A command names the presets that come nearest to
them, and then whatever still differs.
"""

import json
import math
import re
import shlex
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict
from functools import cache
from typing import Any, NamedTuple

from omegaconf import OmegaConf

from geoalloc.allocation.rules import rule_presets
from geoalloc.config import Config
from geoalloc.reporting.comparison import Comparison
from geoalloc.reporting.settings import ReportConfig
from geoalloc.runs import WIDTH_SCALING
from geoalloc.settings import CONF
from geoalloc.stats.paired import ALPHA, seeds_needed
from geoalloc.store import Settings

SCALE_UP = 4  # times the tokens, to see whether a gain lasts
_FEWEST_SEEDS, _MOST_SEEDS = 6, 32
_PROTOCOL = ("size.", "data.", "train.", "trainer.", "logger.")
_MEASUREMENT = ("reference.", "measure.", "calibrate.")
_DEFAULT_OPTIONS = ("size=128m", "recipe=adamw", "data=openwebtext", "logger=wandb")


class Step(NamedTuple):
    words: str  # a clause that goes on from "To test it, ..." and leads to the command
    command: str


def on_fresh_seeds(
    comparison: Comparison, widths: list[int], gain: float, sd: float, scaling: str = "none"
) -> Step | None:
    """Train these widths against the baseline, on enough unused seeds to resolve `gain`.

    They train as a rule of their own, so that the seeds which suggested them do not test them.
    """
    if not comparison.baseline:
        return None
    used = [*comparison.runs.seed, *(run.identity.seed for run in comparison.unreported)]
    used += [seed for search in comparison.searches for seed in search.confirmation_seeds]
    alpha = ALPHA / (len(comparison.ranked) + 1)  # the next report corrects for one more rule
    needed = seeds_needed(gain, sd, alpha) if sd > 0 else 0
    seeds = range(max(used) + 1, max(used) + 1 + min(max(needed, _FEWEST_SEEDS), _MOST_SEEDS))
    doubt = ", which may still be too few" * (needed > len(seeds))
    name = " (under a new name)" * bool(comparison.config.table)
    words = (
        f"train these widths{name} and {comparison.baseline} on {len(seeds)} fresh seeds "
        f"({seeds[0]} to {seeds[-1]}{doubt})"
    )
    return _train(comparison, words, seeds, _manual(widths, scaling))


def with_more_tokens(comparison: Comparison, name: str) -> Step:
    """Train the rule against the baseline for longer, under its own name so that it has a trend."""
    stored, own = _stored(comparison, name), _rule(comparison, name)
    key = "train.steps" if stored.get("train.steps") else "train.tokens"
    longer = {key: math.ceil(SCALE_UP * stored[key])} if stored else {}
    words = f"train it and {comparison.baseline} on {SCALE_UP} times the tokens"
    return _train(comparison, words, comparison.rows[name].seeds[:_FEWEST_SEEDS], own, longer)


def other_shapes(comparison: Comparison) -> Step | None:
    if comparison.config.table:
        return _in_table(comparison.config, "train them")
    if (
        len(comparison.identity.widths) < 3
        or comparison.searches
        or not comparison.metric.is_val_loss
    ):
        return None
    command = shlex.join(["geoalloc", "search", *_protocol(comparison, {})])
    return _with_gaps(comparison, Step("run a search", command))


def for_larger_model(comparison: Comparison) -> Step:
    """A ladder with the protocol's recipe and data. Only the user knows its target."""
    target = ["size.like=my/config.json", "train.tokens=20B", "search.hours=168"]
    own = [*_root(comparison.config), "table=search.csv"]
    if not comparison.config.table:
        sized = ("size", "train.tokens=", "train.steps=")
        own = [each for each in _protocol(comparison, {}) if not each.startswith(sized)]
    command = shlex.join(["geoalloc", "search", *target, *own, "--dry-run"])
    return Step("put in your own model, tokens and hours, and price a search", command)


def finish(config: ReportConfig, resume: str) -> Step:
    """`resume` is the command of the unfinished sweep, if it left its plan."""
    if config.table:
        return Step(f"fill in or delete their rows of {config.table}, and run", _report(config))
    if resume:
        return Step("wait for the sweep, or if it has stopped, resume it with", resume)
    status = shlex.join(["geoalloc", "status", *_root(config)])
    return Step("repeat the command that started them, unless this shows them running", status)


def _train(
    comparison: Comparison,
    words: str,
    seeds: Sequence[int],
    rule: list[str],
    changed: Settings | None = None,
) -> Step:
    if comparison.config.table:
        return _in_table(comparison.config, words)
    is_range = len(seeds) > 8 and seeds[-1] - seeds[0] == len(seeds) - 1
    listed = f"range({seeds[0]},{seeds[-1] + 1})" if is_range else ",".join(map(str, seeds))
    start = ["geoalloc", "train", "-m", *_protocol(comparison, changed or {}), f"seed={listed}"]
    baseline = _rule(comparison, str(comparison.baseline))
    # In one sweep, a setting of either rule would reach both. Uniform reads none but the label.
    rules = [baseline, rule]
    if baseline == ["allocation=uniform"] and not any("allocation.label=" in e for e in rule):
        rules = [[rule[0].replace("=", "=uniform,"), *rule[1:]]]
    command = " && ".join(shlex.join([*start, *each]) for each in rules)
    again = "report" if comparison.metric.is_val_loss else "evaluate and report"
    return _with_gaps(comparison, Step(f"{words}, then {again} again", command))


def _with_gaps(comparison: Comparison, step: Step) -> Step:
    if _stored(comparison):
        return step
    return Step(
        f"{step.words}. These runs lack a config.yaml, so add their settings to", step.command
    )


def _in_table(config: ReportConfig, words: str) -> Step:
    return Step(f"{words}, add the rows to {config.table}, and run", _report(config))


def _report(config: ReportConfig) -> str:
    defaults: Settings = {"table": None, "metric": "val_loss", "baseline": "uniform", "ignore": []}
    defaults |= {"root": "outputs", "out": None}
    settings = {key: getattr(config, key) for key in defaults}
    return shlex.join(["geoalloc", "report", *_overrides(settings, defaults)])


def _root(config: ReportConfig) -> list[str]:
    return _overrides({"root": config.root}, {"root": "outputs"})


def _manual(widths: list[int], scaling: str) -> list[str]:
    scaled = [f"{WIDTH_SCALING}={scaling}"] * (scaling != "none")
    return ["allocation=manual", f"allocation.widths={_literal(widths)}", *scaled]


def _rule(comparison: Comparison, name: str) -> list[str]:
    """The overrides that give this rule, with `allocation=` first."""
    own, stored = comparison.variants[name].identity, _stored(comparison, name)
    kind, presets = own.rule.get("kind"), rule_presets()
    if own.allocation == "uniform" and len({*own.widths}) == 1:
        return ["allocation=uniform"]
    if not (stored and kind):
        return _manual(own.widths, own.width_scaling)
    is_preset = presets.get(own.allocation, {}).get("kind") == kind
    option = own.allocation if is_preset else "custom" if kind == "measured" else kind
    # A sweep's config also holds the settings that were meant for its other rules.
    read = tuple(f"allocation.{key}." for key in (*own.rule, "label"))
    read += _MEASUREMENT * ("reference" in own.rule)
    settings = {key: value for key, value in stored.items() if f"{key}.".startswith(read)}
    defaults = _preset("") | _flat({"allocation": presets[option]})
    return [
        f"allocation={option}",
        *_overrides(settings | {WIDTH_SCALING: own.width_scaling}, defaults),
    ]


def _protocol(comparison: Comparison, changed: Settings) -> list[str]:
    """The overrides that give the protocol, in the report's root."""
    stored, root = _stored(comparison), _root(comparison.config)
    if not stored:
        return [f"size={comparison.identity.size}", *root]
    settings = {key: value for key, value in stored.items() if key.startswith(_PROTOCOL)}
    settings = settings | changed | {WIDTH_SCALING: "none"}
    size, recipe = stored["size.name"], stored.get("train.optimizer", "adamw")
    size = size if (CONF / f"size/{size}.yaml").exists() else "128m"
    recipe = recipe if (CONF / f"recipe/{recipe}.yaml").exists() else "adamw"
    data = (
        "openwebtext"
        if _preset("data/openwebtext").items() <= stored.items()
        else stored["data.kind"]
    )
    options = {"size": size, "recipe": recipe, "data": data, "logger": stored["logger.kind"]}
    defaults = dict(_preset(""))
    for path in (*map("/".join, options.items()), f"recipe/rates/{recipe}_{size}"):
        defaults |= _preset(path)
    chosen = [each for each in map("=".join, options.items()) if each not in _DEFAULT_OPTIONS]
    return [*chosen, *_overrides(settings, defaults), *root]


def _stored(comparison: Comparison, name: str | None = None) -> Settings:
    """The flat config.yaml of the rule's first run, or else the baseline's. Empty if it is lost."""
    command = comparison.variants[name or next(iter(comparison.variants))].runs[0].command
    return _flat(command) if "size" in command else {}


@cache
def _preset(path: str) -> Settings:
    """The flat settings of a file under conf/, if there is one. "" gives the schema's defaults."""
    if not path:
        return _flat(asdict(Config()))
    file, group = CONF / f"{path}.yaml", path.partition("/")[0]
    settings: Any = OmegaConf.to_container(OmegaConf.load(file)) if file.exists() else {}
    return _flat(settings if group in ("size", "recipe") else {group: settings})


def _flat(settings: Mapping[str, Any]) -> Settings:
    def items(section: Mapping[str, Any], prefix: str) -> Iterator[tuple[str, Any]]:
        for key, value in section.items():
            if isinstance(value, Mapping):
                yield from items(value, f"{prefix}{key}.")
            else:
                yield prefix + key, value

    return dict(items(settings, ""))


def _overrides(settings: Settings, defaults: Settings) -> list[str]:
    return [
        f"{'+' * (key not in defaults)}{key}={_literal(value)}"
        for key, value in settings.items()
        if key not in defaults or value != defaults[key]
    ]


def _literal(value: Any) -> str:
    """As Hydra's grammar reads it."""
    if isinstance(value, list):
        return f"[{','.join(map(_literal, value))}]"
    if not isinstance(value, str):
        return json.dumps(value)
    is_plain = re.fullmatch(
        r"(?!(null|true|false|inf|nan|[\d._e+-]+)$)[\w./:@+-]+", value, re.I | re.A
    )
    return value if is_plain else '"' + value.replace('"', '\\"') + '"'
