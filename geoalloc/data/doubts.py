"""Warnings that a corpus is read in a way that its user probably did not mean.

The reading itself stays, since fingerprints and stored tokens depend on it. So the warnings are
given on every command, and are kept beside each run for the report.
"""

import re
import shlex
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from pathlib import Path

from geoalloc.config.data import Data
from geoalloc.data.documents import Source
from geoalloc.data.readers import TEXT, format_read, read_records
from geoalloc.data.sources import resolve_source
from geoalloc.runs import ListedRun, Run
from geoalloc.system.errors import UserError
from geoalloc.system.pinned import PinnedFile, remember
from geoalloc.system.store import as_record, fingerprint, read_json, write_json

RUN_WARNINGS = "data_warnings.json"

# Between quotes, a marker is being talked about. The short ones are also HTML, or words.
_MARKER = re.compile(
    r"(?<![`'\"])<\|end_?of_?text\|>|<\|end_?of_?text\|>(?![`'\"])"
    r"|^(?:</s>|<eos>|<EOS>|\[EOS\]|<eod>|<EOD>)$|(?<=[.!?] )</s>$",
    re.MULTILINE,
)
_FILES, _CHARS_OF_EACH, _CHARS = 1000, 1_000_000, 16_000_000  # that a search for markers reads
_SHARE_OF_ROWS = 0.1  # fewer are web pages that mention a marker


@dataclass
class _Found:
    marker: str | None = None
    file: int = 0  # that holds the marker
    separator: bool = False


def separator_warnings(source: Source, data: Data, root: Path) -> list[str]:
    """From the start of the largest local files. `root` remembers what was found."""
    return [
        warning
        for each in (source, source.validation)
        if each and each.files and not each.tokenised
        for warning in _separator_warnings(each, data, root)
    ]


def _separator_warnings(source: Source, data: Data, root: Path) -> list[str]:
    key = fingerprint(
        {"source": source.identity, "read": [data.column, data.separator, data.split]}
    )
    memo = root / "cache" / "markers" / f"{key}.json"
    if memo.exists():
        found = as_record(read_json(memo, format=1), _Found, memo)
    else:
        found = _search(source.files, data)
        remember(memo, asdict(found))
    if found.marker:
        return [
            f"{source.files[found.file].path.name} holds the marker {found.marker}, which is "
            "tokenized as ordinary text and ends no document. If it separates documents, set "
            f"data.separator={shlex.quote(found.marker)}."
        ]
    if data.separator and not found.separator:
        return [
            f"data.separator={data.separator!r} is not in the part of {source.label} that was "
            "searched for it, so it may split nothing. Check its spelling."
        ]
    return []


def _search(files: Sequence[PinnedFile], data: Data) -> _Found:
    found, left = _Found(), _CHARS
    as_written = replace(data, separator=None, document_chars=_CHARS_OF_EACH // 2)
    for at in sorted(range(len(files)), key=lambda at: -files[at].size)[:_FILES]:
        markers, records, chars = [], 0, 0
        format = format_read(name := str(files[at].location))
        # Reading it in earnest will say what is wrong with it.
        with suppress(UserError, OSError), files[at].path.open("rb") as file:
            for text in read_records(file, name, format, as_written, glance=True):
                records, chars = records + 1, chars + len(text) + 1
                if data.separator and data.separator in (text := text.replace("\r\n", "\n")):
                    found.separator, text = True, text.replace(data.separator, "\n")
                markers += [match[0]] if (match := _MARKER.search(text)) else []
                if chars >= _CHARS_OF_EACH:
                    break
        if markers and (format == TEXT or len(markers) >= _SHARE_OF_ROWS * records):
            return replace(found, marker=markers[0], file=at)
        if (left := left - chars) <= 0:
            break
    return found


def write_warnings(path: Path, warnings: list[str]) -> None:
    write_json(path, {"warnings": warnings}, format=1)


def read_warnings(path: Path) -> list[str]:
    if not path.exists():
        return []
    return as_record(read_json(path, format=1).get("warnings"), list[str], path)


def warnings_of_runs(runs: Sequence[Run]) -> list[str]:
    """What the runs of one protocol were warned of, or would be today."""
    found: list[str] = []
    stored = [run for run in runs if not isinstance(run, ListedRun)]
    for run in stored:
        try:
            found += read_warnings(run.folder / RUN_WARNINGS)
        except (UserError, OSError) as error:
            found.append(str(error))
    # Releases that had no data.separator kept no warnings, so their corpus is looked at again.
    if stored and not found and "separator" not in (data := stored[0].command.get("data") or {}):
        with suppress(UserError, OSError, TypeError):
            found = _warnings_today(stored[0], Data(**data))
    return list(dict.fromkeys(found))


def _warnings_today(run: Run, data: Data) -> list[str]:
    """Nothing unless the files are still at their path, and the same."""
    if data.kind != "files" and not (data.path and Path(data.path).expanduser().is_dir()):
        return []
    root = run.folder.parents[3]
    source = resolve_source(data, root)
    if source.identity != run.identity.protocol_settings.get("data.source"):
        return []
    return separator_warnings(source, data, root)
