"""The input of `report table=`: one row for each run."""

import logging
import math
import re
import statistics
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import product
from pathlib import Path
from typing import Any

from geoalloc.errors import require
from geoalloc.reporting.comparisons.causes import PROGRESS, SAME_BUDGET
from geoalloc.reporting.comparisons.metric import column_measure
from geoalloc.reporting.elsewhere.cells import (
    Line,
    decimal,
    folded,
    plain_name,
    read_lines,
    whole_number,
)
from geoalloc.reporting.settings import VAL_LOSS
from geoalloc.runs import WIDTH_SCALING, Identity, ListedRun, Result, Run, variant_of
from geoalloc.store import Settings, fingerprint

log = logging.getLogger(__name__)

KEYS = ("allocation", "seed", "widths")
UNNAMED = "unnamed"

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
    word: status
    for status, words in {
        "finished": "finished done complete completed ended ok success succeeded",
        "unfinished": "unfinished pending queued running stopped failed crashed killed preempted "
        "cancelled aborted error timeout oom out_of_memory node_fail damaged missing",
        "diverged": "diverged",
    }.items()
    for word in words.split()
}
_END = re.compile(r"seconds|duration|wall_?time|(end|finish|complet)\w*_(time|at)")
_TOTAL = re.compile(r"(grand )?(totals?|sum|mean|average|avg|median|min|max|sd|std)( .*|:)?")
# Any other column may be a setting.
_NO_CAUSE = re.compile(
    r"(config\.|settings\.)*((allocation|rule|reference)([._].*)?|(train\.)?width_scaling|widths"
    r"|variant|tilt|bow|unevenness|series|ffn_width)"  # these are the rule
    r"|seed|replicate|status|state|steps|tokens|precision|hardware|git_commit"  # these are read
    r"|(final_)?(val_loss|paired_delta)|score|microbatch|folder"  # these we record
    r"|seconds|tokens_per_second|share_of_peak|peak_memory_gib|run_hours"
    r"|name|id|notes|tags|created|_?runtime|_timestamp|unnamed.*"  # W&B's and pandas' bookkeeping
)


@dataclass
class _Entry:
    line: Line
    allocation: str
    widths: list[int]
    status: str
    loss: float | None
    value: float | None  # of the metric
    settings: Settings  # all that the row says of its protocol
    columns: Settings  # the rest that may be settings


class _ListedResult(Result):
    def __post_init__(self) -> None:
        """A table that is compared by another column need have no val_loss."""


def read_table(
    path: Path, baseline: str, metric: str = VAL_LOSS, ignore: Sequence[str] = ()
) -> list[Run]:
    metric = column_name(metric)
    lines = read_lines(path, ("allocation", "seed", metric, "widths"), _ALIASES)
    lines = [line for line in lines if _is_run(line, metric)]
    require(lines, f"{path} has a header, and no runs below it.")
    ignored = {_ignored(name, lines[0]) for name in ignore} - {metric, VAL_LOSS}
    for line, column in product(lines, ignored):
        line.cells.pop(column, None)
    _spell_alike(lines, baseline)
    ends = {step for line in lines if metric in line.cells for step in _progress(line)}
    entries = [_entry(line, metric, ends) for line in lines]
    _require_filled([entry.line for entry in entries if entry.status == "finished"])
    return [run for name, group in _protocols(entries).items() for run in _runs(name, group)]


def column_name(heading: str) -> str:
    return _ALIASES.get(name := plain_name(heading), name)


def _ignored(name: str, line: Line) -> str:
    known = {key: heading for key, heading in line.headings.items() if key not in KEYS}
    column = next((key for key in known if known[key] == name), column_name(name))
    require(
        column in known,
        f"ignore= cannot take {name}. Choose from {', '.join(known.values())}.",
    )
    return column


def _is_run(line: Line, metric: str) -> bool:
    """Not a footnote, a row of means, or a run that runs.csv lists as missing."""
    cells = line.cells
    has_value = any(decimal(cells.get(key, "")) is not None for key in (metric, VAL_LOSS))
    if folded(cells.get("status", "")) == "missing" and not has_value:
        return False
    labels = (folded(cells.get(key, "")) for key in (next(iter(line.headings)), "allocation"))
    if "widths" not in cells and any(map(_TOTAL.fullmatch, labels)):
        return False
    if _TOTAL.fullmatch(folded(cells.get("seed", ""))):
        return False
    return has_value or "widths" in cells or {"allocation", "seed"} <= cells.keys()


def _entry(line: Line, metric: str, ends: set[tuple[str, Any]]) -> _Entry:
    allocation, stated = line.text("allocation"), set(_stated(line))
    # The first of these that the row gives is NaN if the run diverged.
    column = next((key for key in (VAL_LOSS, metric) if key in line.cells), None)
    has_ended = stated or ends & _progress(line) or any(map(_END.fullmatch, line.cells))
    loss = value = None
    if "diverged" in stated or (column and _number(line, column) is None):
        status = "diverged"
    elif "unfinished" in stated or not column:
        status = "diverged" if has_ended and "unfinished" not in stated else "unfinished"
    else:
        status, loss, value = "finished", _number(line, VAL_LOSS), _number(line, metric)
    settings: Settings = {key: line.cells[key] for key in ("size", "protocol") if key in line.cells}
    for key, text in line.cells.items():
        if _SETTING.fullmatch(key):
            settings[key] = line.whole(key) if key in _COUNTS else _setting(key, text)
    if status == "finished":  # any other run stopped short of its budget
        settings |= {f"train.{key}": line.whole(key) for key in _BUDGET if key in line.cells}
    columns = {
        line.headings[key]: _setting(key, folded(text))
        for key, text in line.cells.items()
        if not (_NO_CAUSE.fullmatch(key) or key in settings or key == metric)
    }
    return _Entry(line, allocation, _widths(line), status, loss, value, settings, columns)


def _progress(line: Line) -> set[tuple[str, Any]]:
    return {(k, _setting(k, text)) for k, text in line.cells.items() if PROGRESS.fullmatch(k)}


def _stated(line: Line) -> Iterator[str]:
    """What its columns say of its end, as in State=crashed or diverged=True."""
    for column, text in line.cells.items():
        word, flag = folded(text), _STATUSES.get(re.sub(r"^(is|has)_", "", column))
        if re.search(r"(^|[._])(status|state)$", column) and word in _STATUSES:
            yield _STATUSES[word]
        elif column in ("status", "state"):
            raise line.fault(f"{column} must be finished, diverged or unfinished, not {word!r}.")
        elif flag and word in ("true", "yes", "1", "1.0"):
            yield flag
        elif flag == "finished" and word in ("false", "no", "0", "0.0"):
            yield "unfinished"


def _number(line: Line, column: str) -> float | None:
    """None if it is empty or not finite."""
    text = line.cells.get(column, "nan")
    if (value := decimal("nan" if text.casefold() == "diverged" else text)) is None:
        raise line.fault(f"{column} must be a number, not {text!r}.")
    if column_measure(column).higher_is_better is None and re.fullmatch(r"[1-9]\d?\d?,\d{3}", text):
        raise line.fault(f"the comma in {column}, {text}, may mark thousands. Write it without.")
    return float(value) if value.is_finite() and math.isfinite(value) else None


def _setting(key: str, text: str) -> float | str:
    value = decimal(text)
    is_number = value is not None and value.is_finite() and key != "data.source"
    if not is_number or not math.isfinite(number := float(value or 0)):
        return text
    return int(number) if number.is_integer() else number


def _precision(text: str) -> str:
    return folded(text).removeprefix("torch.").replace("bfloat", "bf").replace("float", "fp")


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
    for column in ("size", "protocol", "train.lr", "precision", *_BUDGET):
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
    # A run that crashed gives way to the one that was started in its place.
    for entry in sorted(entries, key=lambda entry: entry.status == "unfinished"):
        run = _run(protocol, entry, name_widths=len(shapes[entry.allocation]) > 1)
        own = run.identity
        other, _ = first.setdefault(
            (own.allocation, own.variant, own.seed, own.replicate), (entry, run)
        )
        if other is not entry and entry.status != "unfinished":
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
    if differing := [key for key in line.headings if line.cells.get(key) != other.cells.get(key)]:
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
    result = _ListedResult(
        **vars(identity),
        status="finished" if entry.status == "finished" else "diverged",
        val_loss=entry.loss,
        steps=line.whole("steps"),
        tokens=line.whole("tokens"),
        val_tokens=line.whole("val_tokens"),
        microbatch=whole_number(cells.get("microbatch", "")) or 0,
        precision=_precision(cells.get("precision", "")),
        hardware=cells.get("hardware", ""),
        git_commit=cells.get("git_commit"),
        versions={},
        seconds=float(decimal(cells.get("seconds", "")) or 0),
    )
    circumstances: Settings = {key: cells.get(key) for key in ("git_commit", "hardware")}
    circumstances["total_width"] = sum(entry.widths)
    return ListedRun(place, result, result, entry.value, entry.columns, circumstances)
