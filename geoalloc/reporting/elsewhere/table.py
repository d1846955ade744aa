"""The input of `report table=`: one row for each run."""

import logging
import math
import re
import statistics
from collections import Counter, defaultdict
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from geoalloc.reporting.elsewhere.cells import Line, decimal, folded, read_lines, whole_number
from geoalloc.reporting.tables.sheets import RUNS
from geoalloc.runs import WIDTH_SCALING, Identity, ListedRun, Result, Run, variant_of
from geoalloc.system.errors import require
from geoalloc.system.store import Settings, fingerprint

log = logging.getLogger(__name__)

REQUIRED = ("allocation", "seed", "val_loss", "widths")
UNNAMED = "unnamed"
SAME_BUDGET = 0.02  # other frameworks round their widths, so totals may differ by this share

_ALIASES = {
    "rule": "allocation",
    "validation_loss": "val_loss",
    **dict.fromkeys(("lr", "learning_rate"), "train.lr"),
    **dict.fromkeys(("optimizer", "recipe"), "train.optimizer"),
    **dict.fromkeys(("corpus", "dataset"), "data.source"),
    **{name: f"train.{name}" for name in ("batch_size", "weight_decay")},
    WIDTH_SCALING: "width_scaling",
}
_SETTING = re.compile(r"(size|train|data|trainer)\..+")
_COUNTS = ("train.steps", "train.tokens", "train.batch_size", "size.context")
_BUDGET = ("steps", "tokens")
_STATUSES = {
    **dict.fromkeys(("finished", "done", "complete", "completed", "ok", "success"), "finished"),
    **dict.fromkeys(
        ("unfinished", "running", "stopped", "failed", "crashed", "killed"), "unfinished"
    ),
    "diverged": "diverged",
}


@dataclass
class _Entry:
    line: Line
    allocation: str
    widths: list[int]
    status: str
    loss: float | None
    settings: Settings  # all that the row says of its protocol


def read_table(path: Path, baseline: str) -> list[Run]:
    lines = [line for line in read_lines(path, REQUIRED, _ALIASES) if _is_run(line)]
    require(lines, f"{path} has a header, and no runs below it.")
    columns = dict.fromkeys(column for line in lines for column in line.cells)
    if unread := [name for name in columns if name not in RUNS and not _SETTING.fullmatch(name)]:
        log.info("These columns of %s are not read: %s.", path, ", ".join(unread))
    _spell_alike(lines, baseline)
    entries = [_entry(line) for line in lines]
    _require_filled([entry.line for entry in entries if entry.status == "finished"])
    return [run for name, group in _protocols(entries).items() for run in _runs(name, group)]


def _is_run(line: Line) -> bool:
    if folded(line.cells.get("status", "")) == "missing":
        return False
    if "widths" in line.cells or (
        {"allocation", "seed"} <= line.cells.keys() and not _is_total(line)
    ):
        return True
    log.warning("Warning: %s", line.fault("it has no widths, so it is not read as a run."))
    return False


def _is_total(line: Line) -> bool:
    return line.cells["allocation"].casefold().rstrip(":") in ("total", "sum", "mean", "average")


def _entry(line: Line) -> _Entry:
    status, loss = _outcome(line)
    settings: Settings = {key: line.cells[key] for key in ("size", "protocol") if key in line.cells}
    for key, text in line.cells.items():
        if _SETTING.fullmatch(key):
            settings[key] = line.whole(key) if key in _COUNTS else _setting(key, text)
    if status == "finished":  # any other run stopped short of its budget
        settings |= {f"train.{key}": line.whole(key) for key in _BUDGET if key in line.cells}
    return _Entry(line, line.text("allocation"), _widths(line), status, loss, settings)


def _setting(key: str, text: str) -> float | str:
    value = decimal(text)
    is_number = value is not None and value.is_finite() and key != "data.source"
    if not is_number or not math.isfinite(number := float(value or 0)):
        return text
    return int(number) if number.is_integer() else number


def _outcome(line: Line) -> tuple[str, float | None]:
    text, stated = line.cells.get("val_loss"), folded(line.cells.get("status", ""))
    if stated and stated not in _STATUSES:
        raise line.fault(f"status must be finished, diverged or unfinished, not {stated!r}.")
    status = _STATUSES.get(stated, "finished" if text else "unfinished")
    if status != "finished":
        return status, None
    text = line.text("val_loss")
    if (value := decimal("nan" if text.casefold() == "diverged" else text)) is None:
        raise line.fault(f"val_loss must be a number, not {text!r}.")
    finite = value.is_finite() and math.isfinite(value)
    return ("finished", float(value)) if finite else ("diverged", None)


def _widths(line: Line) -> list[int]:
    text = line.text("widths")
    # Beside another separator, a comma between digits marks thousands.
    parts = re.split(r" ?[;|/] ?| ?, | ", text.strip("[](){}, "))
    widths = [whole_number(part) for part in (parts if parts[1:] else re.split("[,-]", parts[0]))]
    if not all(widths):
        raise line.fault(
            f"widths must be a whole number above 0 for each layer, as in 128 96 160, not {text!r}."
        )
    return [width for width in widths if width]


def _require_filled(lines: list[Line]) -> None:
    """A gap, as under a merged cell, would put its run in a protocol of its own."""
    for column in ("size", "protocol", "train.lr", *_BUDGET):
        empty = [line for line in lines if column not in line.cells]
        if 0 < len(empty) < len(lines):
            raise empty[0].fault(f"{column} is empty, though other finished runs give it.")


def _spell_alike(lines: list[Line], baseline: str) -> None:
    """Give each name its commonest spelling: Cosine and cosine are one rule, at the same widths."""
    for column in ("allocation", "size", "protocol", "train.optimizer", "data.source"):
        namesakes = defaultdict(list)
        for line in (line for line in lines if column in line.cells):
            widths = _widths(line) if column == "allocation" else ()
            namesakes[folded(line.cells[column]), *widths].append(line.cells)
        for (name, *_), rows in namesakes.items():
            usual = statistics.mode(cells[column] for cells in rows)
            for cells in rows:
                cells[column] = (
                    baseline if (column, name) == ("allocation", folded(baseline)) else usual
                )


def _protocols(entries: list[_Entry]) -> dict[str, list[_Entry]]:
    """Rows share a protocol if they agree in every setting that the table gives."""
    groups: dict[str, list[_Entry]] = defaultdict(list)
    for entry in entries:
        if entry.status == "finished":
            groups[fingerprint(entry.settings)].append(entry)
    known = [group[0].settings for group in groups.values()]
    for entry in entries:
        if entry.status != "finished":
            entry.settings = _completed(entry, known)
            groups[fingerprint(entry.settings)].append(entry)
    given = Counter(group[0].settings.get("protocol") for group in groups.values())
    named = {}
    for key, group in groups.items():
        name = group[0].settings.get("protocol")
        named[name if name and given[name] == 1 else key] = group
    if split := [name for name, count in given.items() if name and count > 1]:
        log.warning(
            "Warning: the runs of protocol %s differ in size or in other settings, so each kind "
            "is reported apart.",
            ", ".join(split),
        )
    return named


def _completed(entry: _Entry, known: list[Settings]) -> Settings:
    """The protocol of a run that did not finish, whose steps may be those that it reached."""
    fitting = [settings for settings in known if entry.settings.items() <= settings.items()]
    own = {f"train.{key}": entry.line.whole(key) for key in _BUDGET if key in entry.line.cells}
    if len(fitting) > 1:
        fitting = [settings for settings in fitting if own.items() <= settings.items()]
        if len(fitting) != 1:
            raise entry.line.fault(
                f"this {entry.status} run could belong to several protocols. Give it the steps or "
                "tokens that were planned for it, or add a protocol column."
            )
    return fitting[0] if fitting else entry.settings


def _runs(protocol: str, entries: list[_Entry]) -> list[Run]:
    _require_one_budget(entries)
    shapes = defaultdict(set)
    for entry in entries:
        shapes[entry.allocation].add(tuple(entry.widths))
    first: dict[Any, tuple[_Entry, Run]] = {}
    for entry in entries:
        run = _run(protocol, entry, name_widths=len(shapes[entry.allocation]) > 1)
        own = run.identity
        other, _ = first.setdefault(
            (own.allocation, own.variant, own.seed, own.replicate), (entry, run)
        )
        if other is not entry:
            _require_copy(entry.line, other.line)
    return [run for _, run in first.values()]


def _require_one_budget(entries: list[_Entry]) -> None:
    usual = Counter((len(each.widths), sum(each.widths)) for each in entries).most_common(1)
    (layers, total), _ = usual[0]
    for entry in entries:
        if len(entry.widths) != layers or abs(sum(entry.widths) / total - 1) > SAME_BUDGET:
            raise entry.line.fault(
                f"its {len(entry.widths)} widths sum to {sum(entry.widths)}, where other runs have "
                f"{layers} that sum to {total}. Correct them, or tell the models apart in a size "
                "column."
            )


def _require_copy(line: Line, other: Line) -> None:
    columns = line.cells | other.cells
    if differing := [key for key in columns if line.cells.get(key) != other.cells.get(key)]:
        raise line.fault(
            f"it has the allocation, widths and seed of line {other.number}, and another "
            f"{', '.join(differing)}. Tell them apart in a protocol or a replicate column."
        )
    log.warning("Warning: %s", line.fault(f"it repeats line {other.number}, and counts once."))


def _run(protocol: str, entry: _Entry, name_widths: bool) -> Run:
    line, cells = entry.line, entry.line.cells
    line.text("seed")
    scaling = {WIDTH_SCALING: cells["width_scaling"]} if "width_scaling" in cells else {}
    if len(set(entry.widths)) == 1:
        scaling = {}
    identity = Identity(
        allocation=entry.allocation,
        variant=variant_of(entry.widths, scaling),
        rule=({"widths": entry.widths} if name_widths else {}) | scaling,
        size=cells.get("size", UNNAMED),
        seed=line.whole("seed"),
        replicate=line.whole("replicate"),
        widths=entry.widths,
        parameters=line.whole("parameters"),
        protocol=protocol,
        protocol_settings={
            key: value for key, value in entry.settings.items() if key != "protocol"
        },
    )
    place = Path(f"{line.path}:{line.number}")
    if entry.status == "unfinished":
        return ListedRun(place, identity, None)
    result = Result(
        **vars(identity),
        status="finished" if entry.status == "finished" else "diverged",
        val_loss=entry.loss,
        steps=line.whole("steps"),
        tokens=line.whole("tokens"),
        val_tokens=line.whole("val_tokens"),
        microbatch=whole_number(cells.get("microbatch", "")) or 0,
        precision=cells.get("precision", ""),
        hardware=cells.get("hardware", ""),
        git_commit=cells.get("git_commit"),
        versions={},
        seconds=float(decimal(cells.get("seconds", "")) or 0),
    )
    return ListedRun(place, result, result)
