"""Arguments as people type them, rewritten so that Hydra's grammar reads what they mean."""

import json
import re
from collections.abc import Mapping
from decimal import Decimal
from pathlib import Path
from types import NoneType
from typing import Any, get_args, get_origin

import msgspec
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Quote, QuotedString
from hydra.errors import HydraException

from geoalloc.cli.schema import declared_keys
from geoalloc.errors import UserError

_FLOAT = re.compile(r"(?<![\w.])\d+(\.\d*(e\+?\d{1,2})?|e\+?\d{1,2})(?![\w.])", re.I)
_SUFFIXED = re.compile(r"(?<![\w.])(\d+\.?\d*)([KMBT])(?![\w.])", re.I)  # 20B, 1.5m
_POWERS = {"K": 3, "M": 6, "B": 9, "T": 12}


def key_of(override: str) -> str:
    return override.lstrip("+~").partition("=")[0]


def overridden(job: list[str], settings: Mapping[str, object]) -> list[str]:
    """The job's overrides, with these settings in place of its own."""

    def written(value: object) -> str:
        return _quoted(value) if isinstance(value, str) else json.dumps(value)

    kept = [each for each in job if key_of(each) not in settings]
    return [*kept, *(f"{key}={written(value)}" for key, value in settings.items())]


def for_hydra(argument: str, schema: type) -> str:
    name, equals, value = argument.partition("=")
    if not equals:
        return argument
    if (key := f"only.{name.removeprefix('only.')}") in declared_keys(schema):
        # Hydra would take `size=` for a config group, `a,b` for a sweep and `12e34` for a number.
        return f"{key}={_quoted(value)}"
    key = key_of(name)
    if key == "allocation.function" and not re.match(r"\{|\$\{|null$", value):
        key += "._target_"
    if key == "allocation.widths" and (file := value.strip("'\"")).lower().endswith(".json"):
        # The numbers take the file's place, so that an edit to it reaches no job of this command.
        value = ",".join(map(_widths_in, re.split(r"(?i)(?<=\.json) *, *", file)))
    if key.startswith("allocation.function.") and not name.startswith("~"):
        name = f"++{key}"  # the user's own options, so Hydra must not ask whether they exist
    declared = declared_keys(schema).get(key)
    annotation = declared.type if declared else None
    types = _plain_types(annotation)
    is_list = any(get_origin(each) is list for each in (annotation, *get_args(annotation)))
    if is_list and not re.match(r"\[|\$\{|null\b|$|\w+\(", value.strip(), re.I):
        value = f"[{value}]"
    if key.endswith(("tokens", "steps")):
        value = _SUFFIXED.sub(lambda found: f"{found[1]}e{_POWERS[found[2].upper()]}", value)
    if int in types:
        value = _FLOAT.sub(_as_integer, value)
    elif types == {str} or not (value.isascii() or _parsed(value) is not None):
        value = _as_text(value, is_list=annotation not in (str, str | None))
    return f"{name}={value}"


def with_implied_rule(overrides: list[str]) -> list[str]:
    """Widths or a function of the user's own choose their rule, unless something else does."""
    keys = {".".join(key_of(each).split(".")[:2]) for each in overrides}
    if keys & {"allocation", "allocation.kind", "experiment"}:
        return overrides
    rules = {"allocation.widths": "manual", "allocation.function": "function"}
    return [*[f"allocation={rules[key]}" for key in rules if key in keys][:1], *overrides]


def _widths_in(file: str) -> str:
    """The list in a JSON file, alone or under "widths", as Hydra writes a list."""
    try:
        content = json.loads(Path(file).expanduser().read_bytes())
        listed = content.get("widths") if isinstance(content, dict) else content
        return str(msgspec.convert(listed, list[int], strict=False)).replace(" ", "")
    except (OSError, ValueError, msgspec.ValidationError) as error:
        raise UserError(
            f"Cannot read allocation.widths={file} ({error}). It must hold a whole number for each "
            'layer, as [256, 192] or {"widths": [256, 192]}.'
        ) from error


def _plain_types(annotation: Any) -> set[Any]:
    """{int} for `int`, `int | None` and `list[int]` alike."""
    inner = get_args(annotation)
    return set().union(*map(_plain_types, inner)) - {NoneType} if inner else {annotation}


def _as_integer(match: re.Match[str]) -> str:
    number = Decimal(match[0])
    return str(int(number)) if number == int(number) else match[0]


def _as_text(value: str, is_list: bool) -> str:
    """Quote what Hydra cannot parse, such as `données/`, or would retype, such as `007`."""
    if "${" in value or (re.search(r"""(^|,) *['"]""", value) and _parsed(value) is not None):
        return value
    if is_list and (inner := re.fullmatch(r" *\[(.*)\] *", value, re.S)):
        swept = re.split(r"\] *, *\[", inner[1])
        return ",".join(f"[{_as_text(each, is_list=False)}]" for each in swept)
    if re.match(r"\w+\(", value) and _parsed(value) is not None:
        return value  # a sweep, such as glob(*)
    parts = re.split(r" *(?<!\\), *", value)
    return ",".join(part if _is_kept(part) else _quoted(part) for part in parts)


def _is_kept(part: str) -> bool:
    return part.lower() in ("", "null") or isinstance(_parsed(part), str)


def _parsed(value: str) -> object:
    try:
        return OverridesParser.create().parse_override(f"key={value}").value()
    except HydraException:
        return None


def _quoted(value: str) -> str:
    return QuotedString(value, Quote.single).with_quotes()
