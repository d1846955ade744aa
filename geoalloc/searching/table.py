"""A search's losses from the user's own trainer, asked for and read in the CSV file `table=`.

Rows are only ever appended, so nothing that the user typed is lost. `root/tables/` remembers the
rows that were asked for and the losses that were used, which shows a later edit.
"""

import csv
import io
import math
import os
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

from geoalloc.cli.command import Command
from geoalloc.errors import UserError, require
from geoalloc.reporting.table import Row, column_name, read_cells, rows_of, status_of
from geoalloc.runs import Run
from geoalloc.searching.design import Losses
from geoalloc.searching.trainer import Overrides, Waiting
from geoalloc.store import Settings, fingerprint, locked, read_own, slug, write_own

_MODEL = ("layers", "hidden", "heads", "kv_heads", "width", "vocab", "context", "tied")
_SETTINGS = (*(f"size.{key}" for key in _MODEL), "train.tokens", "train.batch_size", "train.lr")
COLUMNS = ("allocation", "seed", "val_loss", "widths", "size", "size.family", *_SETTINGS)


@dataclass
class _Memory:
    started: float  # names the searches, so that deleting this file starts them again
    asked: dict[str, Settings] = field(default_factory=dict)  # the rows, by fingerprint
    used: dict[str, float | None] = field(default_factory=dict)  # their losses


@dataclass
class Table:
    command: Command
    root: Path
    path: Path
    exploration_seeds: list[int]

    def protocol(self, job: Overrides) -> str:
        own = self._row(job)
        return fingerprint({"started": self._memory.started, **{k: own[k] for k in COLUMNS[4:]}})

    def check(self, job: Overrides) -> None:
        """The user's machine is their own affair."""

    def seeds_taken(self, job: Overrides) -> set[str]:
        """Not those of earlier confirmations, so that a copy of a table gives the same verdict."""
        size = self._row(job)["size"]
        rows = (row.cells for row in self._read() if row.cells.get("size") == size)
        return {c.get("seed", "") for c in rows if c.get("allocation") not in ("uniform", "chosen")}

    def verify(self) -> None:
        """Require every row that was asked for, as it was, with any loss that has been used."""
        require(self.path.parent.is_dir(), f"table={self.path} lies in no folder that exists.")
        rows, asked = self._read(), self._memory.asked
        found = {key: self._find(own, rows) for key, own in asked.items()}
        again = f"To search again from the table as it is now, delete {self._file}."
        if lost := [asked[key] for key, row in found.items() if not row]:
            first = ", ".join(f"{name}={value}" for name, value in lost[0].items() if value != "")
            raise UserError(
                f"{self.path} has lost {len(lost)} of its rows, or they were edited. The first had "
                f"{first}. Restore them. {again} What it lacks is then asked for again."
            )
        for key, was in self._memory.used.items():
            # A spreadsheet may round it.
            if (row := found[key]) and (
                _is_waiting(row) or abs((was or 0) - (_loss(row) or 0)) > 6e-5
            ):
                problem = f"val_loss was {was or 'diverged'} when the search used it."
                raise row.fault(f"{problem} Restore it. {again}")

    def losses(self, jobs: Sequence[Overrides], planned: Sequence[Run] = ()) -> Losses:
        """Raises `Waiting` until the table gives them all."""
        wanted = {fingerprint(row): row for row in map(self._row, jobs)}
        with locked(self.root, self._file.stem):
            rows = self._read()
            found = {key: self._find(own, rows) for key, own in wanted.items()}
            self._append([wanted[key] for key, row in found.items() if not row])
            ended = {key: _loss(row) for key, row in found.items() if row and not _is_waiting(row)}
            self._memory.asked |= wanted
            if len(ended) == len(wanted):
                self._memory.used = ended | self._memory.used
            write_own(self._file, vars(self._memory))
        if waiting := len(wanted) - len(ended):
            raise Waiting(
                f"{waiting} run{' is' if waiting == 1 else 's are'} waiting in {self.path}. Train "
                "each row that has no val_loss or an unfinished status, fill in its final loss "
                "or the word diverged, and repeat this command."
            )
        return [self._memory.used[fingerprint(self._row(job))] for job in jobs]

    @cached_property
    def _file(self) -> Path:
        place = fingerprint({"table": os.path.relpath(self.path.resolve(), self.root.resolve())})
        return self.root / "tables" / f"{slug(self.path.stem)}-{place}.json"

    @cached_property
    def _memory(self) -> _Memory:
        return read_own(self._file, _Memory) if self._file.exists() else _Memory(time.time())

    def _row(self, job: Overrides) -> Settings:
        config, inputs = self.command.config(job), self.command.inputs
        size, widths = config.size, inputs.widths(config).ensure().values
        # Under its own name, the report judges the choice on its fresh seeds alone.
        is_explored = config.seed in self.exploration_seeds
        name = "uniform" if len(set(widths)) == 1 else "shape" if is_explored else "chosen"
        own = vars(size) | {"kv_heads": size.kv_heads or size.heads}
        model = [size.name, size.family, *(int(own[key]) for key in _MODEL)]
        training = (inputs.job(config).budget, config.train.batch_size, config.train.lr)
        cells = (name, config.seed, "", " ".join(map(str, widths)), *model, *training)
        return dict(zip(COLUMNS, cells, strict=True))

    def _read(self) -> list[Row]:
        is_empty = not (self.path.exists() and self.path.stat().st_size)
        return [] if is_empty else list(rows_of(self.path, read_cells(self.path, COLUMNS)))

    def _find(self, own: Settings, rows: list[Row]) -> Row | None:
        """The one row of this run. A spreadsheet may have rounded its numbers to three figures."""

        def agrees(row: Row, name: str) -> bool:
            if name == "size.family":
                return bool(row.cells.get(name) == own[name])
            if name not in ("train.lr", "train.tokens"):
                return bool(row.whole(name) == own[name])
            value = row.number(name) if name == "train.lr" else row.whole(name)
            return math.isclose(value or 0, own[name], rel_tol=5e-3)

        found = [
            row
            for row in rows
            if row.cells.get("size") == own["size"]
            and row.cells.get("allocation", "").casefold() == own["allocation"]
            and agrees(row, "seed")
            and agrees(row, "train.lr")
            and " ".join(map(str, row.widths)) == own["widths"]
        ]
        if len(found) > 1:
            raise found[1].fault(f"it is the run of line {found[0].line} again. Keep one of them.")
        for row in found:
            for name in (name for name in COLUMNS[5:] if not agrees(row, name)):
                raise row.fault(
                    f"{name} is {row.cells.get(name, 'empty')}, and this search needs {own[name]}. "
                    "Restore it, or give a search with other settings its own table."
                )
        return found[0] if found else None

    def _append(self, rows: list[Settings]) -> None:
        """In the file's own encoding, separator and order of columns."""
        if not rows:
            return
        text, before = io.StringIO(), self.path.read_bytes() if self.path.exists() else b""
        lines: list[Sequence[object]] = [COLUMNS]
        columns, encoding, separator = COLUMNS, "utf-8", ","
        if before:
            cells = read_cells(self.path, COLUMNS)
            columns = tuple(map(column_name, cells.columns))
            encoding, separator = cells.attrs["encoding"], cells.attrs["separator"]
            if encoding == "utf_16":  # which would write its byte-order mark again
                encoding = "utf_16_be" if before.startswith(b"\xfe\xff") else "utf_16_le"
            lines = [] if before.decode(encoding).endswith(("\n", "\r")) else [[]]
        lines += [[row.get(name, "") for name in columns] for row in rows]
        ending = "\r\n" if b"\r" in before else "\n"
        csv.writer(text, delimiter=separator, lineterminator=ending).writerows(lines)
        with self.path.open("ab") as file:
            file.write(text.getvalue().encode(encoding))


def _is_waiting(row: Row) -> bool:
    return "val_loss" not in row.cells or status_of(row) == "unfinished"


def _loss(row: Row) -> float | None:
    loss = row.number("val_loss") if status_of(row) == "finished" else None
    if loss is not None and loss <= 0:
        raise row.fault(
            f"val_loss is {loss:g}, which no run gives. Leave it empty until it is known."
        )
    return loss
