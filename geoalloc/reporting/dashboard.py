"""The report in W&B: one run that holds its answer, tables and figures, and the dashboard.

The run's keys are `answer`, `verdict` and `command`; each figure's file name; the tables `deltas`,
`surface_table`, `predictions` and `across_table`; each rule's mean Δ during training under
`delta/`; and the searches' verdicts under `search/`.
"""

import logging
import time
from collections import defaultdict
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from geoalloc import runs
from geoalloc.errors import UserError, require
from geoalloc.reporting.comparison import Comparison, Row
from geoalloc.reporting.findings import FIGURES, Findings
from geoalloc.reporting.section import markdown
from geoalloc.store import read_json, slug, write_json
from geoalloc.training.settings import Logger
from geoalloc.wandb_session import survived, wandb_run

log = logging.getLogger(__name__)

FORMAT = 1

_MOST_RUNS = 100  # W&B's default of 10 would hide most of a sweep


def publish(findings: Findings, figures: Mapping[str, Path]) -> None:
    """Runs that were kept away from W&B stay away, unless the command says otherwise."""
    config, metric = findings.config, findings.metric
    marks = {run.folder / runs.WANDB: run for each in findings.comparisons for run in each.runs.run}
    newest = max(filter(Path.exists, marks), key=lambda path: path.stat().st_mtime, default=None)
    if (config.logger.kind or ("wandb" if newest or config.dashboard else "csv")) == "csv":
        return
    theirs = Logger(**marks[newest].command.get("logger", {})) if newest else Logger()
    subject, now = (
        "report" if metric.is_val_loss else f"report of {metric.name}",
        time.strftime("%F %T"),
    )
    with wandb_run(
        config.home_path,
        project=config.logger.project or theirs.project,
        entity=config.logger.entity or theirs.entity,
        name=f"{subject} against {config.baseline}, {now} {config.only}".strip(),
        group="reports",
        job_type="report",
        tags=["report"],
        config={
            "baseline": config.baseline,
            "effect": metric.effect(config.effect),
            "only": config.only.chosen,
            "metric": metric.name,
        },
    ) as run:
        curves: dict[str, list[str]] = {}
        with survived():
            curves = _log_curves(run, findings) if "delta_curves" in figures else {}
            _log_summary(run, findings, figures)
        place = None if run.offline or run.disabled else (run.entity, run.project)
        if place:
            log.info("Logged the report to %s", run.url)
    if not config.dashboard:
        return
    failure = "The report is written, but not the dashboard"
    require(place, f"{failure}: it needs W&B online. Run `wandb login`, and check the network.")
    assert place
    answer = f"{markdown([findings.first_screen])}\nFrom the report of {now}."
    layout = sections(answer, curves, figures)
    try:
        url = save_dashboard(*place, layout, config.home_path / "wandb" / "dashboard.json")
    except Exception as error:  # W&B's failures share no class
        raise UserError(f"{failure}: {error}") from error
    log.info("Dashboard: %s", url)


def _log_curves(run: Any, findings: Findings) -> dict[str, list[str]]:
    """Log each rule's mean Δ by tokens. Return the keys, by the name of their protocol's folder."""
    keys = defaultdict(list)
    by_tokens: dict[int, dict[str, float]] = defaultdict(dict)
    for each in findings.comparisons:
        for row in (row for row in each.ranked if row.n):
            key, curve = _curve_key(each, row), each.curve(row, paired=True)
            for tokens, delta in curve.mean(axis=1).items():
                by_tokens[tokens][key] = delta
            if len(curve):
                keys[f"{row.size}-{row.protocol}"].append(key)
    run.define_metric("delta/*", step_metric="tokens")
    for tokens in sorted(by_tokens):
        run.log({"tokens": tokens, **by_tokens[tokens]})
    return keys


def _curve_key(comparison: Comparison, row: Row) -> str:
    """It names the baseline, since one panel shows the runs of all reports."""
    rule, baseline = (f"{slug(e.allocation)}-{e.variant}" for e in (row, comparison.identity))
    return f"delta/{slug(row.size)}-{row.protocol}/{rule}_minus_{baseline}"


def _log_summary(run: Any, findings: Findings, figures: Mapping[str, Path]) -> None:
    import wandb

    logged = {key: findings.record[key] for key in ("answer", "verdict", "command")}
    logged |= {name: wandb.Image(str(path)) for name, path in figures.items()}
    for name, sheet in findings.sheets.items():
        if name == "deltas" or (sheet.records and name != "runs"):
            key = f"{name}_table" if name in FIGURES else name
            logged[key] = wandb.Table(columns=[*sheet.columns], data=sheet.rows)
    for folder, section in findings.search_sections.items():
        logged[f"search/{folder.name}"] = section.sentences[0]
    # Another metric gets keys of its own, since the dashboard's panels are about val_loss.
    prefix = "" if findings.metric.is_val_loss else f"{findings.metric.name}/"
    run.log({prefix + key: value for key, value in logged.items()})


def sections(answer: str, curves: Mapping[str, list[str]], figures: Collection[str]) -> list[Any]:
    """The answer in Markdown, then panels over the training runs and over the report's run."""
    import wandb_workspaces.reports.v2 as panels
    import wandb_workspaces.workspaces as workspaces

    # W&B has no t interval, and a band of one standard error makes noise look resolved.
    grouped = {
        "groupby": panels.Config("series"),
        "groupby_aggfunc": "mean",
        "groupby_rangefunc": "minmax",
    }

    def by_rule(title: str, metric: str, x: str = "tokens") -> Any:
        return panels.LinePlot(title=title, x=x, y=[metric], **grouped)

    def images(*names: str) -> list[Any]:
        shown = (name for name in names if name in figures)
        return [panels.MediaBrowser(title=FIGURES[name][0], media_keys=[name]) for name in shown]

    contents = {
        "Answer": [panels.MarkdownPanel(markdown=answer), *images("forest", "worth")],
        "Paired deltas": [
            by_rule("Loss minus uniform's, live", "paired_delta"),
            panels.BarPlot(
                title="Final loss minus uniform's", metrics=["final_paired_delta"], **grouped
            ),
            panels.WeavePanelSummaryTable(table_name="deltas"),
            *(
                panels.LinePlot(title=f"Reported deltas, {protocol}", x="tokens", y=keys)
                for protocol, keys in curves.items()
            ),
        ],
        "Shape and settings": images("surface", "across"),
        "Loss by rule": [by_rule("Validation", "val_loss"), by_rule("Training", "train_loss")],
        "Widths": [by_rule("FFN width by layer", "ffn_width", x="layer")],
        "Work profiles": images("profiles", "diagnostics"),
        "Throughput": [
            by_rule("Tokens a second", "tokens_per_second"),
            by_rule("Share of the matrix-product peak", "share_of_peak"),
            by_rule("Peak memory, GiB", "peak_memory_gib"),
        ],
    }
    return [
        workspaces.Section(name=name, panels=members, is_open=True)
        for name, members in contents.items()
        if members
    ]


def save_dashboard(entity: str, project: str, layout: list[Any], memo: Path) -> str:
    """Create the view, or replace the sections of the one that `memo` names. Return its URL."""
    import wandb_workspaces.workspaces as workspaces

    urls = read_json(memo, format=FORMAT)["urls"] if memo.exists() else {}
    place, settings = f"{entity}/{project}", workspaces.WorkspaceSettings(max_runs=_MOST_RUNS)
    view = workspaces.Workspace(entity, project, name="geoalloc", settings=settings)
    try:
        view = workspaces.Workspace.from_url(urls[place]) if place in urls else view
    except ValueError as error:
        if "not found" not in str(error):  # a view that was deleted is made again
            raise
    view.sections = layout
    url = str(view.save().url)
    write_json(memo, {"urls": urls | {place: url}}, format=FORMAT)
    return url
