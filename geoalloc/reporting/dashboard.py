"""The project's W&B dashboard, as code."""

from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

import wandb_workspaces.reports.v2 as panels
import wandb_workspaces.workspaces as workspaces

from geoalloc.reporting.page import FIGURES
from geoalloc.reporting.wandb_summary import TABLE
from geoalloc.store import read_json, write_json

FORMAT = 1

_MOST_RUNS = 100  # W&B's default of 10 would hide most of a sweep
# W&B has no t interval, and a band of one standard error makes noise look resolved.
_RANGE = "minmax"
_BY_SERIES = {"groupby": panels.Config("series"), "groupby_aggfunc": "mean"}


def sections(curve_keys: Mapping[str, list[str]], figures: Collection[str]) -> list[Any]:
    """Panels over the training runs, and over what the report's run logged."""

    def images(*names: str) -> list[Any]:
        shown = (name for name in names if name in figures)
        return [panels.MediaBrowser(title=FIGURES[name][0], media_keys=[name]) for name in shown]

    contents = {
        "Paired deltas": [
            _by_rule("Loss minus uniform's, live", "paired_delta"),
            panels.BarPlot(
                title="Final loss minus uniform's",
                metrics=["final_paired_delta"],
                groupby_rangefunc=_RANGE,
                **_BY_SERIES,
            ),
            panels.WeavePanelSummaryTable(table_name=TABLE),
            *images("forest"),
            *(
                panels.LinePlot(title=f"Reported deltas, {group}", x="tokens", y=keys)
                for group, keys in curve_keys.items()
            ),
        ],
        "Shape and settings": images("surface", "across"),
        "Loss by rule": [_by_rule("Validation", "val_loss"), _by_rule("Training", "train_loss")],
        "Widths": [_by_rule("FFN width by layer", "ffn_width", x="layer")],
        "Work profiles": images("profiles", "diagnostics"),
        "Throughput": [
            _by_rule("Tokens a second", "tokens_per_second"),
            _by_rule("Share of the matrix-product peak", "share_of_peak"),
            _by_rule("Peak memory, GiB", "peak_memory_gib"),
        ],
    }
    return [
        workspaces.Section(name=name, panels=members, is_open=True)
        for name, members in contents.items()
        if members
    ]


def save_dashboard(entity: str, project: str, layout: list[Any], memo: Path) -> str:
    """Create the view, or replace the sections of the one that `memo` names. Return its URL."""
    urls = read_json(memo, format=FORMAT)["urls"] if memo.exists() else {}
    place = f"{entity}/{project}"
    view = _existing(urls[place]) if place in urls else None
    if view is None:
        settings = workspaces.WorkspaceSettings(max_runs=_MOST_RUNS)
        view = workspaces.Workspace(entity, project, name="geoalloc", settings=settings)
    view.sections = layout
    url = str(view.save().url)
    write_json(memo, {"urls": urls | {place: url}}, format=FORMAT)
    return url


def _existing(url: str) -> Any:
    try:
        return workspaces.Workspace.from_url(url)
    except ValueError as error:
        if "not found" not in str(error):
            raise
        return None  # it was deleted


def _by_rule(title: str, metric: str, x: str = "tokens") -> Any:
    return panels.LinePlot(title=title, x=x, y=[metric], groupby_rangefunc=_RANGE, **_BY_SERIES)
