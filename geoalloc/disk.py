"""What the files under a root take, and what deleting each kind would cost."""

import os
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from geoalloc import runs
from geoalloc.store import is_abandoned


@dataclass(frozen=True)
class Kind:
    name: str
    advice: str
    safe: bool = False  # to delete, with nothing lost that the same commands would not make again


_RECORDS = Kind("results and metrics in runs/", "keep")
_WEIGHTS = Kind(f"{runs.WEIGHTS} in runs/", "needed by evaluate and export, but not by report")
_RESUMING = Kind("checkpoints of unfinished runs", "keep: the runs resume from them")
_KEPT = Kind("checkpoints of ended runs", "needed only for their optimiser state")
_LEFTOVERS = Kind("hidden *.partial of killed writes", "safe to delete", safe=True)
_WRITING = Kind("hidden *.partial being written", "keep")
_REPORTS = Kind("report*/", "safe to delete: `geoalloc report` writes them again", safe=True)
_OTHER = Kind("other files", "not geoalloc's")
_IDLE = "safe to delete when nothing runs"
_FOLDERS = {
    kind.name.rstrip("/"): kind
    for kind in (
        Kind("tokens/", "needed by train and evaluate; making them again needs the corpus"),
        Kind("text/", "keep while runs are left; making it again needs the corpus"),
        Kind("profiles/", "keep: they fix the widths of the measured rules"),
        Kind("searches/", "keep"),
        Kind("tables/", "keep: what the searches asked of your own trainer"),
        Kind("evaluations/", "keep"),
        Kind("revisions/", "keep: they fix the versions of models and data"),
        Kind("wandb/", "safe to delete once W&B has every run"),
        Kind("logs/", _IDLE, safe=True),
        Kind("cache/", _IDLE, safe=True),
    )
}


def disk_use(root: Path) -> Counter[Kind]:
    """Bytes. A top-level link is followed, since large folders often live on another disk."""
    use: Counter[Kind] = Counter()
    for top in root.iterdir():
        kind = _FOLDERS.get(top.name, _REPORTS if _is_report(top) else _OTHER)
        if top.is_dir():
            _add(top, _RECORDS if top.name == "runs" else kind, use)
        elif top.is_file():
            use[_OTHER] += top.stat().st_size
    return +use


def _is_report(folder: Path) -> bool:
    return folder.name.partition("-")[0] == "report" and (folder / "report.html").exists()


def _add(folder: Path, kind: Kind, use: Counter[Kind]) -> None:
    entries = {}
    with suppress(OSError), os.scandir(folder) as listing:
        entries = {entry.name: entry for entry in listing}
    for name, entry in entries.items():
        own = kind
        with suppress(OSError):  # a job may have removed it since
            if name.startswith(".") and name.endswith(".partial"):
                own = _LEFTOVERS if is_abandoned(Path(entry)) else _WRITING
            elif kind is _RECORDS and name == runs.WEIGHTS:
                own = _WEIGHTS
            elif kind is _RECORDS and name == runs.CHECKPOINT:
                own = _KEPT if runs.RESULT in entries else _RESUMING
            if entry.is_dir(follow_symlinks=False):
                _add(Path(entry), own, use)
            else:
                use[own] += entry.stat(follow_symlinks=False).st_size
