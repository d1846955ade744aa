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


def help_text(verb: str, schema: type, values: Settings) -> str:
    """The verb, its groups, and then YAML: each key's value, with its meaning as a comment."""
    lines = [(import_module(f"geoalloc.{verb}").__doc__ or "").strip(), ""]
    every = {CONF / "allocation", *(path.parent for path in CONF.glob("*/*.yaml"))}
    groups = [group for group in every if schema is Config or group.name in declared_keys(schema)]
    if groups:
        lines += ["Choose with GROUP=OPTION:\n", *map(_options, sorted(groups)), ""]
    lines.append("Set with KEY=VALUE or SECTION.KEY=VALUE. With -m, KEY=A,B sweeps over both.")
    return "\n".join([*lines, "", *_settings(schema, values)])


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
