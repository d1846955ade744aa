"""Send a report to W&B: one summary run, and the dashboard if it is asked for."""

import logging
import time
from collections.abc import Sequence
from pathlib import Path

from geoalloc import runs
from geoalloc.errors import UserError, require
from geoalloc.reporting.comparisons.comparison import Comparison
from geoalloc.reporting.findings import Findings
from geoalloc.reporting.settings import ReportConfig
from geoalloc.training.settings import Logger
from geoalloc.wandb_session import survived, wandb_run

log = logging.getLogger(__name__)


def publish(config: ReportConfig, findings: Findings) -> None:
    # Runs that were kept away from W&B stay away, unless the command says otherwise.
    tracked = _newest_tracked(findings.comparisons)
    if (config.logger.kind or ("wandb" if tracked or config.dashboard else "csv")) == "csv":
        return
    from geoalloc.reporting.wandb_summary import log_summary

    theirs = Logger(**tracked.command.get("logger", {})) if tracked else Logger()
    metric = findings.metric
    subject = f"report of {metric.name}" if metric.is_evaluation else "report"
    with wandb_run(
        config.home_path,
        project=config.logger.project or theirs.project,
        entity=config.logger.entity or theirs.entity,
        name=f"{subject} against {config.baseline}, {time.strftime('%F %T')} {config.only}".strip(),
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
        with survived():
            # Under keys of its own, since the dashboard's panels are about val_loss.
            log_summary(run, findings, prefix=f"{metric.name}/" * metric.is_evaluation)
        place = None if run.offline or run.disabled else (run.entity, run.project)
        if place:
            log.info("Logged the report to %s", run.url)
    if config.dashboard:
        _save_dashboard(config.home_path, place, findings)


def _save_dashboard(root: Path, place: tuple[str, str] | None, findings: Findings) -> None:
    failure = "The report is written, but not the dashboard"
    require(place, f"{failure}: it needs W&B online. Run `wandb login`, and check the network.")
    assert place
    from geoalloc.reporting.dashboard import save_dashboard, sections
    from geoalloc.reporting.wandb_summary import curve_keys

    layout = sections(curve_keys(findings), findings.figures)
    try:
        url = save_dashboard(*place, layout, root / "wandb" / "dashboard.json")
    except Exception as error:  # W&B's failures share no class
        raise UserError(f"{failure}: {error}") from error
    log.info("Dashboard: %s", url)


def _newest_tracked(comparisons: Sequence[Comparison]) -> runs.Run | None:
    reported = (run for each in comparisons for row in each.rows for run in row.variant.runs)
    tracked = (run for run in reported if (run.folder / runs.WANDB).exists())
    return max(tracked, key=lambda run: (run.folder / runs.WANDB).stat().st_mtime, default=None)
