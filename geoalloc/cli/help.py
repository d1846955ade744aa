"""`--help`. Hydra's own takes seconds, since it copies every config once for each option."""

import textwrap
from collections.abc import Iterator
from dataclasses import is_dataclass
from importlib import import_module
from pathlib import Path

import yaml

from geoalloc.allocation.rules import rule_presets
from geoalloc.cli.schema import declared_keys
from geoalloc.config import Config
from geoalloc.settings import CONF
from geoalloc.store import Settings

_WIDTH, _COLUMN = 100, 30  # of a line, and where its comment starts


# What a verb's short help shows: groups, sections and single settings. Verbs with a schema of
# their own show all of it.
_MODEL = "size.name size.layers size.hidden size.heads size.width"
_TRAINING = f"root seed dry_run size recipe data {_MODEL} data.path train.tokens train.lr"
_MEASURING = "root reference data reference.source data.path"
_SHOWN = {
    "train": f"{_TRAINING} allocation experiment logger reference train.microbatch",
    "search": f"table {_TRAINING} size.like train.runs_per_card allocation.floor search.",
    "prepare": "root size data data.path allocation reference experiment",
    "bench": f"size recipe allocation experiment {_MODEL} train.microbatch train.compile bench.",
    "allocate": "out allocation size reference size.layers size.width size.multiple size.like "
    "allocation.floor allocation.tilt allocation.bow allocation.widths allocation.function",
    "measure": f"{_MEASURING} measure.",
    "diagnose": f"{_MEASURING} diagnose.",
    "calibrate": f"{_MEASURING} calibrate.",
    "evaluate": "root name data data.path data.split tasks fewshot limit speed device",
}


def help_text(verb: str, schema: type, values: Settings, whole: bool) -> str:
    """The verb, its groups, and then YAML: each key's value, with its meaning as a comment."""
    lines = [(import_module(f"geoalloc.{verb}").__doc__ or "").strip(), ""]
    shown = None if whole or verb not in _SHOWN else _SHOWN[verb].split()
    groups = {"allocation", *(path.parent.name for path in CONF.glob("*/*.yaml"))}
    if own := sorted(
        groups & set(shown or (groups if schema is Config else declared_keys(schema)))
    ):
        lines += ["Choose with GROUP=OPTION:\n", *(_options(CONF / name) for name in own), ""]
    lines.append("Set with KEY=VALUE or SECTION.KEY=VALUE. With -m, KEY=A,B sweeps over both.")
    if shown:
        lines.append(f"`geoalloc {verb} --help-all` lists every setting.")
        values = _only([key for key in shown if key not in groups], values)
    return "\n".join([*lines, "", *_settings(schema, values)])


def _only(keys: list[str], values: Settings) -> Settings:
    """The values of `keys`. A key that ends in a dot is a whole section."""
    kept: Settings = {}
    for key in keys:
        section, _, name = key.partition(".")
        if name:
            kept.setdefault(section, {})[name] = values[section].get(name)
        else:
            kept[section] = values.get(section)
    return kept


def _options(group: Path) -> str:
    names = {path.stem for path in group.glob("*.yaml")}
    options = ", ".join(sorted({*names, *rule_presets()} if group.name == "allocation" else names))
    return textwrap.fill(f"{group.name}: {options}", _WIDTH, subsequent_indent="  ")


def _settings(schema: type, values: Settings, indent: str = "") -> Iterator[str]:
    declared = declared_keys(schema)
    for key, value in values.items():
        if not (field := declared.get(key)):
            continue  # a mistake, which the command itself will name
        if isinstance(field.type, type) and is_dataclass(field.type):
            yield f"\n{indent}{key}:"
            yield from _settings(field.type, value, indent + "  ")
        elif inner := field.metadata.get("inner"):
            yield "\n" + _explained(f"{indent}{key}:", field.metadata["about"])
            for name, about in inner.items():
                entry = _entry(name, value[name]) if name in value else f"# +{name}"
                yield _explained(f"{indent}  {entry}", about)
        else:
            yield _explained(indent + _entry(key, value), field.metadata["about"])


def _entry(key: str, value: object) -> str:
    flow = yaml.safe_dump([value], default_flow_style=True, width=2**31, allow_unicode=True)
    return f"{key}: {flow.strip()[1:-1]}"


def _explained(entry: str, about: str) -> str:
    comment = [f"# {line}" for line in textwrap.wrap(about, _WIDTH - _COLUMN - 2)]
    first = f"{entry:<{_COLUMN}}{comment.pop(0)}" if len(entry) < _COLUMN else entry
    return "\n".join([first, *(" " * _COLUMN + line for line in comment)])
