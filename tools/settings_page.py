"""Write docs/settings.md from the settings' declarations: python -m tools.settings_page"""

from collections.abc import Iterator
from dataclasses import Field, fields, is_dataclass
from pathlib import Path
from typing import Any

import hydra
import yaml
from omegaconf import OmegaConf

from geoalloc.__main__ import VERBS
from geoalloc.allocation.rules import rule_presets
from geoalloc.cli.command import parse, register, schema_of
from geoalloc.config import Config
from geoalloc.settings import CONF

PAGE = Path(__file__).parents[1] / "docs/settings.md"
_OPENING = """# Reference of settings

<!-- `python -m tools.settings_page` writes this page. Edit the declarations instead. -->

Give a setting as `KEY=VALUE`, and choose a preset as `GROUP=OPTION`. What you type wins over a
preset. Counts of tokens may be written as `20B` or `2e10`. With `-m`, `KEY=A,B` sweeps over both
values. `--config-dir FOLDER` adds presets of your own. `geoalloc VERB` is the same as
`python -m geoalloc.VERB`, and its `--help-all` prints the same settings as this page.
"""
_SIZE_KEYS = ("layers", "hidden", "heads", "width", "context", "vocab")


def page() -> str:
    shared = [verb for verb in VERBS if schema_of(verb) is Config]
    parts = [
        _OPENING,
        "## Commands\n",
        _table(["Verb", "Does"], [[f"`{verb}`", about] for verb, about in VERBS.items()]),
        "## Presets\n",
        _table(["Group", "Options"], list(_groups())),
        "### Sizes\n",
        _table(["`size=`", *_SIZE_KEYS, "parameters", "tokens", "batch", "rate"], list(_sizes())),
        "### Experiments\n",
        _table(["`experiment=`", "Sweeps over"], list(_experiments())),
        "## Shared settings\n",
        f"These are for {_listed(shared)}.\n",
        *_sections("train"),
    ]
    for verb in VERBS:
        if verb not in shared:
            parts += [f"## Settings of `{verb}`\n", *_sections(verb)]
    return "\n".join(parts)


def _options(group: str) -> list[str]:
    return sorted(path.stem for path in (CONF / group).glob("*.yaml"))


def _groups() -> Iterator[list[str]]:
    yield ["`allocation`", _listed(sorted(rule_presets()))]
    for group in sorted({path.parent.name for path in CONF.glob("*/*.yaml")}):
        yield [f"`{group}`", _listed(_options(group))]


def _sizes() -> Iterator[list[str]]:
    for name in _options("size"):
        (config,) = parse("train", [f"size={name}"]).configs()
        size, train = config.size, config.train
        counts = [getattr(size, key) for key in _SIZE_KEYS]
        counts += [size.parameters([size.width] * size.layers), train.tokens, train.batch_size]
        yield [f"`{name}`", *(f"{count:,.0f}" for count in counts), f"{train.lr:g}"]


def _experiments() -> Iterator[list[str]]:
    for name in _options("experiment"):
        preset = yaml.safe_load((CONF / "experiment" / f"{name}.yaml").read_text())
        axes = preset["hydra"]["sweeper"]["params"].items()
        swept = (f"`{key}={str(values).replace(' ', '')}`" for key, values in axes)
        yield [f"`{name}`", " ".join(swept)]


def _sections(verb: str) -> Iterator[str]:
    """A table of the verb's plain settings, and one for each section, with composed defaults."""
    register(verb)
    defaults: Any = OmegaConf.to_container(hydra.compose(verb))
    header, declared = ["Setting", "Default", "Meaning"], fields(schema_of(verb))
    sections = [each for each in declared if is_dataclass(each.type) or each.metadata.get("inner")]
    yield _table(header, [_row("", each, defaults) for each in declared if each not in sections])
    for section in sections:
        name, values = section.name, defaults[section.name]
        yield f"### `{name}`\n"
        if inner := section.metadata.get("inner"):
            yield f"{section.metadata['about']}\n"
            rows = [
                [f"`{name}.{key}`", _value(values[key]) if key in values else "", about]
                for key, about in inner.items()
            ]
        else:
            rows = [_row(f"{name}.", each, values) for each in fields(section.type)]
        yield _table(header, rows)


def _row(prefix: str, setting: Field[Any], values: dict[str, Any]) -> list[str]:
    meaning = setting.metadata["about"].replace("<|endoftext|>", "`<|endoftext|>`")
    return [f"`{prefix}{setting.name}`", _value(values[setting.name]), meaning]


def _value(value: object) -> str:
    return f"`{yaml.safe_dump([value], default_flow_style=True, width=2**31).strip()[1:-1]}`"


def _listed(names: list[str]) -> str:
    return ", ".join(f"`{name}`" for name in names)


def _table(header: list[str], rows: list[list[str]]) -> str:
    escaped = ([cell.replace("|", r"\|") for cell in row] for row in rows)
    return "".join(f"| {' | '.join(row)} |\n" for row in (header, ["---"] * len(header), *escaped))


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
