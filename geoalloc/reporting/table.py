"""The input of `report table=`: a CSV file of runs that were trained elsewhere, one to a row."""

import csv
import io
import logging
import math
import re
import statistics
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import pandas as pd
from charset_normalizer import from_bytes

from geoalloc.errors import UserError, require
from geoalloc.reporting.causes import PROGRESS, SAME_BUDGET
from geoalloc.reporting.metric import column_measure
from geoalloc.reporting.settings import VAL_LOSS
from geoalloc.runs import WIDTH_SCALING, Identity, ListedRun, Result, Run, variant_of
from geoalloc.store import Settings, fingerprint

log = logging.getLogger(__name__)

UNNAMED = "unnamed"  # the size of a table that gives none

_KEYS = ("allocation", "seed", "widths")
_BUDGET = ("steps", "tokens")
_COUNTS = ("train.steps", "train.tokens", "train.batch_size", "size.context")
_ALIASES = {
    "rule": "allocation",
    "validation_loss": "val_loss",
    **dict.fromkeys(("lr", "learning_rate"), "train.lr"),
    **dict.fromkeys(("optimizer", "recipe"), "train.optimizer"),
    **dict.fromkeys(("corpus", "dataset"), "data.source"),
    **{name: f"train.{name}" for name in ("batch_size", "weight_decay")},
    WIDTH_SCALING: "width_scaling",
}
_ABSENT = {"-", "–", "—", "na", "n/a", "#n/a", "null", "none"}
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
_SETTING = re.compile(r"size|protocol|(size|train|data|trainer)\..+")
_END = re.compile(r"seconds|duration|wall_?time|(end|finish|complet)\w*_(time|at)")
_TOTAL = re.compile(r"(grand )?(totals?|sum|mean|average|avg|median|min|max|sd|std)( .*|:)?")
_THOUSANDS = re.compile(r"[1-9]\d{0,2}(?P<mark>[,.' ’_])\d{3}((?P=mark)\d{3})*")
# Any other column may be a second cause of a difference.
_NO_CAUSE = re.compile(
    r"(config\.|settings\.)*((allocation|rule|reference)([._].*)?|(train\.)?width_scaling|widths"
    r"|variant|tilt|bow|unevenness|series|ffn_width)"  # these are the rule
    r"|seed|replicate|status|state|steps|tokens|precision|hardware|git_commit"  # these are read
    r"|(final_)?(val_loss|paired_delta)|score|microbatch|folder"  # these we record
    r"|seconds|tokens_per_second|share_of_peak|peak_memory_gib|run_hours"
    r"|name|id|notes|tags|created|_?runtime|_timestamp|unnamed.*"  # W&B's and pandas' bookkeeping
)


def read_cells(path: Path, required: Collection[str]) -> pd.DataFrame:
    """A CSV file's cells as text, with its own headings as columns and line numbers as the index.

    The header is the first row that has every `required` column, as `column_name` spells them.
    Titles above it are skipped, as are blank rows, comments and repeated headers below it.
    """
    encodings = ["utf_8", "utf_16", "utf_16_le", "cp1252"]
    decoded = from_bytes(path.read_bytes(), threshold=1, cp_isolation=encodings).best()
    nearest: list[str] = []
    for separator in ",;\t|":
        rows = _split(path, str(decoded or ""), separator)
        for _, header in rows:
            names = [*map(column_name, header)]
            if {*required} <= {*names}:
                cells = _below(header, rows, path)
                cells.attrs = {"encoding": decoded and decoded.encoding, "separator": separator}
                return cells
            nearest = max(nearest, names, key=lambda names: len({*names} & {*required}))
    missing = ", ".join(name for name in required if name not in nearest)
    found = f"Its columns are {', '.join(filter(None, nearest))}." if nearest else "Save it as CSV."
    if missing == VAL_LOSS:
        found += " To compare one of them, set metric=."
    raise UserError(f"{path} has no header row with the columns {missing}. {found}")


def column_name(heading: str) -> str:
    """Our name for a column: `Val Loss` is val_loss, and `LR` is train.lr."""
    name = re.sub(r"[\s/-]+", "_", _folded(heading).strip("#*: "))
    return _ALIASES.get(name, name)


def _split(path: Path, text: str, separator: str) -> Iterator[tuple[int, list[str]]]:
    reader = csv.reader(io.StringIO(text, newline=""), delimiter=separator, skipinitialspace=True)
    try:
        for row in reader:
            yield reader.line_num, [*map(_cleaned, row)]
    except csv.Error as error:
        raise UserError(f"{path}, line {reader.line_num}: {error}. Save it as CSV.") from error


def _below(header: list[str], rows: Iterator[tuple[int, list[str]]], path: Path) -> pd.DataFrame:
    cells, width = {}, len(header)
    for line, row in rows:
        if "".join(row).strip("-:= ") and not re.match(r"#(?!\w)", row[0]) and row != header:
            require(
                not any(row[width:]),
                f"{path}, line {line}: it has {len(row)} cells, and the header {width}. Put "
                "quotes around a cell that holds the separator.",
            )
            cells[line] = (row + [""] * width)[:width]
    return pd.DataFrame([*cells.values()], index=[*cells], columns=header, dtype=object)


def _cleaned(cell: str) -> str:
    """Without stray spaces, or the ' that keeps a spreadsheet from running a name as a formula."""
    text = " ".join(re.sub("[\ufeff\u200b\x1a\0]", "", unicodedata.normalize("NFC", cell)).split())
    return re.sub(r"^'(?=[-=+@\d][^']*$)", "", text)


def _folded(text: str) -> str:
    """What stays of a word when it is typed in another case or width, or with a full stop."""
    return unicodedata.normalize("NFKC", text).casefold().removesuffix(".")


def _decimal(text: str) -> float | None:
    """A number in which a comma is a decimal mark, or None for other text."""
    try:
        return None if "_" in text else float(_folded(text).replace(",", ".").replace("−", "-"))
    except ValueError:
        return None


def _whole(text: str) -> int | None:
    """A count, in which any mark separates thousands, or None for other text."""
    digits = text.replace(found["mark"], "") if (found := _THOUSANDS.fullmatch(text)) else text
    if digits.isdecimal():
        return int(digits)
    value = _decimal(text)
    return int(value) if value is not None and value >= 0 and value.is_integer() else None


def _setting(column: str, text: str) -> float | str:
    value = None if column in ("size", "protocol", "data.source") else _decimal(text)
    if value is None or not math.isfinite(value):
        return text
    return int(value) if value.is_integer() else value


@dataclass
class Row:
    path: Path
    line: int
    cells: dict[str, str]  # by `column_name`, without the empty ones
    status: str = ""
    protocol: str = ""

    def fault(self, problem: str) -> UserError:
        return UserError(f"{self.path}, line {self.line}: {problem}")

    def text(self, column: str) -> str:
        if column not in self.cells:
            raise self.fault(f"{column} is empty. Give it in every row: cells cannot be merged.")
        return self.cells[column]

    def whole(self, column: str) -> int:
        """0 for an empty cell."""
        if (value := _whole(text := self.cells.get(column, "0"))) is None:
            raise self.fault(f"{column} must be a whole number, not {text!r}.")
        return value

    def number(self, column: str) -> float | None:
        """None for a cell that is empty, not finite or says "diverged"."""
        text = self.cells.get(column, "nan")
        if (value := _decimal("nan" if text.casefold() == "diverged" else text)) is None:
            raise self.fault(f"{column} must be a number, not {text!r}.")
        may_be_large = column_measure(column).higher_is_better is None
        if may_be_large and re.fullmatch(r"[1-9]\d?\d?,\d{3}", text):
            raise self.fault(
                f"the comma in {column}, {text}, may mark thousands. Write it without."
            )
        return value if math.isfinite(value) else None

    @cached_property
    def widths(self) -> list[int]:
        text = self.text("widths")
        # Beside another separator, a comma between digits marks thousands.
        parts = re.split(r" ?[;|/] ?| ?, | ", text.strip("[](){}, "))
        parts = parts if parts[1:] else re.split("[,-]", parts[0])
        widths = [width for width in map(_whole, parts) if width is not None]
        # 000 is the end of a number with a thousands mark, and no layer without an FFN.
        if len(widths) < len(parts) or "000" in parts or not any(widths):
            raise self.fault(
                f"widths must be a whole number for each layer, as in 128 96 160, not {text!r}."
            )
        return widths

    @property
    def budget(self) -> Settings:
        return {f"train.{key}": self.whole(key) for key in _BUDGET if key in self.cells}

    @cached_property
    def settings(self) -> Settings:
        """What it says of its protocol. An unfinished run's steps may be those that it reached."""
        return {
            key: self.whole(key) if key in _COUNTS else _setting(key, text)
            for key, text in self.cells.items()
            if _SETTING.fullmatch(key)
        } | (self.budget if self.status == "finished" else {})

    @property
    def progress(self) -> set[tuple[str, Any]]:
        return {(k, _setting(k, text)) for k, text in self.cells.items() if PROGRESS.fullmatch(k)}


def read_table(
    path: Path, baseline: str, metric: str = VAL_LOSS, ignore: Sequence[str] = ()
) -> list[Run]:
    """The table's runs, with the column `metric` as their value."""
    metric = column_name(metric)
    cells = read_cells(path, ("allocation", "seed", metric, "widths"))
    # As near to the file's headings as a command line takes them.
    headings = {column_name(each): re.sub(r"[^\w./-]+", "_", each) for each in cells if each}
    ignored = {_ignored(name, headings) for name in ignore} - {metric, VAL_LOSS}
    first = next(iter(headings))
    rows = [row for row in rows_of(path, cells, ignored) if _is_run(row.cells, metric, first)]
    require(rows, f"{path} has a header, and no runs below it.")
    _spell_alike(rows, baseline)
    ends = {step for row in rows if metric in row.cells for step in row.progress}
    for row in rows:
        row.status = status_of(row, metric, ends)
    runs = []
    for settings, members in _protocols(rows):
        _require_one_budget(members)
        shapes = Counter(
            rule for rule, _ in {(r.text("allocation"), (*r.widths,)) for r in members}
        )
        for row in _without_repeats(members):
            identity = _identity(row, settings, name_widths=shapes[row.text("allocation")] > 1)
            runs.append(_run(row, identity, metric, headings))
    return runs


def _ignored(name: str, headings: dict[str, str]) -> str:
    known = {key: heading for key, heading in headings.items() if key not in _KEYS}
    column = next((key for key in known if known[key] == name), column_name(name))
    require(
        column in known, f"ignore= cannot take {name}. Choose from {', '.join(known.values())}."
    )
    return column


def rows_of(path: Path, cells: pd.DataFrame, ignored: Collection[str] = ()) -> Iterator[Row]:
    columns = [*map(column_name, cells.columns)]
    for line, *texts in cells.itertuples(name=None):
        row = Row(path, line, {})
        for column, text in zip(columns, texts, strict=True):
            is_given = text and (column == "allocation" or text.casefold() not in _ABSENT)
            is_read = is_given and column and column not in ignored
            if is_read and row.cells.setdefault(column, text) != text:
                raise row.fault(f"two columns give {column}, and differ. Keep one.")
        yield row


def _is_run(cells: dict[str, str], metric: str, first_column: str) -> bool:
    """Not a footnote, a row of means, or a run that runs.csv lists as missing."""
    has_value = any(_decimal(cells.get(key, "")) is not None for key in (metric, VAL_LOSS))
    if _folded(cells.get("status", "")) == "missing" and not has_value:
        return False
    labels = ("seed",) if "widths" in cells else ("seed", "allocation", first_column)
    if any(_TOTAL.fullmatch(_folded(cells.get(key, ""))) for key in labels):
        return False
    return has_value or "widths" in cells or {"allocation", "seed"} <= cells.keys()


def _spell_alike(rows: list[Row], baseline: str) -> None:
    """Give each name its commonest spelling: Cosine and cosine are one rule, at the same widths."""
    namesakes: dict[tuple[Any, ...], list[dict[str, str]]] = defaultdict(list)
    for row in rows:
        namesakes["allocation", _folded(row.text("allocation")), *row.widths].append(row.cells)
        for column in row.cells.keys() & {"size", "protocol", "train.optimizer", "data.source"}:
            namesakes[column, _folded(row.cells[column])].append(row.cells)
    for (column, name, *_), members in namesakes.items():
        is_baseline = (column, name) == ("allocation", _folded(baseline))
        usual = baseline if is_baseline else statistics.mode(cells[column] for cells in members)
        for cells in members:
            cells[column] = usual


def status_of(row: Row, metric: str = VAL_LOSS, ends: Collection[object] = ()) -> str:
    """finished, diverged or unfinished. `ends` are the steps that the runs with a value reached."""
    stated = {*_stated(row)}
    column = next((key for key in (VAL_LOSS, metric) if key in row.cells), None)
    if "diverged" in stated or (column and row.number(column) is None):
        return "diverged"
    if "unfinished" in stated:
        return "unfinished"
    if column:
        return "finished"
    has_ended = stated or row.progress.intersection(ends) or any(map(_END.fullmatch, row.cells))
    return "diverged" if has_ended else "unfinished"


def _stated(row: Row) -> Iterator[str]:
    """What its columns say of its end, as in State=crashed or diverged=True."""
    for column, text in row.cells.items():
        if re.search(r"(^|[._])(status|state)$", column):
            if (word := _folded(text)) in _STATUSES:
                yield _STATUSES[word]
            elif column in ("status", "state"):
                raise row.fault(f"{column} must be finished, diverged or unfinished, not {word!r}.")
        elif flag := _STATUSES.get(re.sub(r"^(is|has)_", "", column)):
            if _folded(text) in ("true", "yes", "1", "1.0"):
                yield flag
            elif flag == "finished" and _folded(text) in ("false", "no", "0", "0.0"):
                yield "unfinished"


def _protocols(rows: list[Row]) -> list[tuple[Settings, list[Row]]]:
    """Each protocol's settings and rows. Rows share one if they agree in every setting."""
    finished = [row for row in rows if row.status == "finished"]
    # A gap, as under a merged cell, would put its run in a protocol of its own.
    for column in ("size", "protocol", "train.lr", "precision", *_BUDGET):
        empty = [row for row in finished if column not in row.cells]
        if 0 < len(empty) < len(finished):
            raise empty[0].fault(f"{column} is empty, though other finished runs give it.")
    known = [*{fingerprint(row.settings): row.settings for row in finished}.values()]
    groups: dict[str, tuple[Settings, list[Row]]] = {}
    for row in sorted(rows, key=lambda row: row.status != "finished"):
        settings = row.settings if row.status == "finished" else _planned(row, known)
        groups.setdefault(fingerprint(settings), (settings, []))[1].append(row)
    given = Counter(settings.get("protocol") for settings, _ in groups.values())
    for key, (settings, members) in groups.items():
        name = settings.get("protocol")
        for row in members:
            row.protocol = name if name and given[name] == 1 else key
    return [*groups.values()]


def _planned(row: Row, known: list[Settings]) -> Settings:
    """The protocol of a run that did not finish, among those of the runs that did."""
    fitting = [settings for settings in known if row.settings.items() <= settings.items()]
    if len(fitting) > 1:
        fitting = [settings for settings in fitting if row.budget.items() <= settings.items()]
        if len(fitting) != 1:
            raise row.fault(
                f"this {row.status} run could belong to several protocols. Give it the steps or "
                "tokens that were planned for it, or add a protocol column."
            )
    return fitting[0] if fitting else row.settings


def _require_one_budget(rows: list[Row]) -> None:
    layers, total = statistics.mode((len(row.widths), sum(row.widths)) for row in rows)
    for row in rows:
        if len(row.widths) != layers or abs(sum(row.widths) / total - 1) > SAME_BUDGET:
            raise row.fault(
                f"its {len(row.widths)} widths sum to {sum(row.widths)}, where other runs have "
                f"{layers} that sum to {total}. Correct them, or tell the models apart in a size "
                "column."
            )


def _without_repeats(rows: list[Row]) -> list[Row]:
    """A copy of a row counts once, and a run that crashed gives way to its second attempt."""
    firsts: dict[tuple, Row] = {}
    for row in sorted(rows, key=lambda row: row.status == "unfinished"):
        row.text("seed")
        rule = (row.cells["allocation"], *row.widths, *_scaling(row).values())
        first = firsts.setdefault((rule, row.whole("seed"), row.whole("replicate")), row)
        if first is row or row.status == "unfinished":
            continue
        own, other = row.cells, first.cells
        if differing := [key for key in own | other if own.get(key) != other.get(key)]:
            raise row.fault(
                f"it has the allocation, widths and seed of line {first.line}, and another "
                f"{', '.join(differing)}. Tell them apart in a protocol or a replicate column."
            )
        log.warning("Warning: %s", row.fault(f"it repeats line {first.line}, and counts once."))
    return [*firsts.values()]


def _scaling(row: Row) -> Settings:
    """Even widths are the same run under any scaling."""
    applies = "width_scaling" in row.cells and len({*row.widths}) > 1
    return {WIDTH_SCALING: row.cells["width_scaling"]} if applies else {}


def _identity(row: Row, settings: Settings, name_widths: bool) -> Identity:
    return Identity(
        allocation=row.cells["allocation"],
        variant=variant_of(row.widths, _scaling(row)),
        rule=({"widths": row.widths} if name_widths else {}) | _scaling(row),
        size=row.cells.get("size", UNNAMED),
        seed=row.whole("seed"),
        replicate=row.whole("replicate"),
        widths=row.widths,
        parameters=row.whole("parameters"),
        protocol=row.protocol,
        protocol_settings={key: value for key, value in settings.items() if key != "protocol"},
    )


class _ListedResult(Result):
    def __post_init__(self) -> None:
        """A table that is compared by another column need have no val_loss."""


def _run(row: Row, identity: Identity, metric: str, headings: dict[str, str]) -> Run:
    place, cells, finished = Path(f"{row.path}:{row.line}"), row.cells, row.status == "finished"
    if row.status == "unfinished":
        return ListedRun(place, identity, None)
    precision = _folded(cells.get("precision", "")).removeprefix("torch.")
    result = _ListedResult(
        **vars(identity),
        status="finished" if finished else "diverged",
        val_loss=row.number(VAL_LOSS) if finished else None,
        steps=row.whole("steps"),
        tokens=row.whole("tokens"),
        val_tokens=row.whole("val_tokens"),
        microbatch=_whole(cells.get("microbatch", "")) or 0,
        precision=precision.replace("bfloat", "bf").replace("float", "fp"),
        hardware=cells.get("hardware", ""),
        git_commit=cells.get("git_commit"),
        versions={},
        seconds=_decimal(cells.get("seconds", "")) or 0.0,
    )
    columns = {
        headings[key]: _setting(key, _folded(text))
        for key, text in cells.items()
        if not (_NO_CAUSE.fullmatch(key) or _SETTING.fullmatch(key) or key == metric)
    }
    circumstances: Settings = {key: cells.get(key) for key in ("git_commit", "hardware")}
    circumstances["total_width"] = sum(row.widths)
    value = row.number(metric) if finished else None
    return ListedRun(place, result, result, value, columns, circumstances)
