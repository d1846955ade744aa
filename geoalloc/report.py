"""Say which widths to use, how sure that is, and what to run next. Write report.html and tables.

Example: geoalloc report root=outputs baseline=cosine size=128m,256m seed=0,1,2

size=, protocol=, allocation= and seed= choose the runs. logger=csv leaves W&B out.
metric=NAME compares the scores of `geoalloc evaluate`, and writes report-NAME/.
table=FILE reports runs trained elsewhere: a CSV file with allocation, seed, val_loss and widths.
With it, metric= names a column, and ignore=[COLUMN,...] those that may differ within a pair.
"""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from geoalloc.allocation.measurements import Profile
from geoalloc.cli.command import Command, run_verb
from geoalloc.errors import require
from geoalloc.launch import launch
from geoalloc.logs import log
from geoalloc.reference.diagnosis import Diagnosis, stored_diagnoses
from geoalloc.reference.profile import stored_profiles
from geoalloc.reporting.metric import Metric, column_metric, with_metric
from geoalloc.reporting.section import html, latex, markdown, print_section
from geoalloc.reporting.settings import ReportConfig
from geoalloc.reporting.sheets import reported_metric, write_sheet
from geoalloc.runs import Run, find_runs
from geoalloc.store import write_json, write_text
from geoalloc.terminal import console

if TYPE_CHECKING:
    from geoalloc.reporting.findings import Findings


FORMAT = 1  # of answer.json


def report(config: ReportConfig, _: object = None) -> None:
    # Imported here, so that --help need not wait for pandas and matplotlib.
    from geoalloc.reporting.dashboard import publish
    from geoalloc.reporting.findings import Findings

    root, folder = config.root_path, config.out_path
    metric, runs = _read_runs(config)
    profiles = stored_profiles(root)
    require(
        runs or profiles,
        f"There are no runs and no profiles under {root}. Train or measure first, or set root=.",
    )
    findings = Findings(config, metric, runs, [*profiles.values()])
    print_section(findings.first_screen)

    _write_tables(findings, folder)
    if not metric.is_val_loss:  # they say nothing of another metric
        profiles = {}
    figures = _write_figures(findings, [*profiles.values()], stored_diagnoses(profiles), folder)
    sections = findings.sections(figures)
    write_text(folder / "deltas.md", markdown(sections))
    write_text(folder / "report.html", html(sections, figures))
    log.info("Figures and details: %s", folder / "report.html")
    publish(findings, figures)


def _read_runs(config: ReportConfig) -> tuple[Metric, list[Run]]:
    """The metric, and the runs of the table or the root with that metric as their value."""
    from geoalloc.reporting.table import column_name, read_table

    if table := config.table_path:
        runs = read_table(table, config.baseline, config.metric, config.ignore)
        return column_metric(column_name(config.metric), table, runs), runs
    return with_metric(config.root_path, config.metric, find_runs(config.root_path))


def _write_tables(findings: "Findings", folder: Path) -> None:
    """Empty ones are written too, so that no older table outlives its runs."""
    name, source = findings.metric.name, findings.config.table_path
    if (old := reported_metric(folder / "deltas.csv")) not in (None, name):
        log.warning("Warning: this report on %s replaces one on %s in %s.", name, old, folder)
    for stem, sheet in findings.sheets.items():
        path = folder / f"{stem}.csv"
        if source and path.exists() and path.samefile(source):
            log.info("%s is the table that was read, so it stays as it is.", path)
        else:
            write_sheet(path, *sheet)
    write_json(folder / "answer.json", findings.record, format=FORMAT)
    write_text(folder / "deltas.tex", latex(findings.paper_tables))


def _write_figures(
    findings: "Findings", profiles: Sequence[Profile], diagnoses: Sequence[Diagnosis], folder: Path
) -> dict[str, Path]:
    """Return each figure's PNG file by name. Older figures that no run supports are deleted."""
    from geoalloc.figures import save_figure
    from geoalloc.reference.figures import diagnostics_panels, profile_grid
    from geoalloc.reference.tables import print_association, write_association
    from geoalloc.reporting.figures import draw
    from geoalloc.reporting.findings import FIGURES

    drawn = dict(draw(findings))
    if profiles:
        drawn["profiles"] = profile_grid(profiles)
    if diagnoses:
        print_association(console(), diagnoses)
        write_association(folder / "diagnostics.csv", diagnoses)
        drawn["diagnostics"] = diagnostics_panels(diagnoses)
    else:
        (folder / "diagnostics.csv").unlink(missing_ok=True)
    for name in FIGURES.keys() - drawn.keys():
        for kind in ("png", "pdf"):
            (folder / f"{name}.{kind}").unlink(missing_ok=True)
    return {name: save_figure(figure, folder / name) for name, figure in drawn.items()}


SCHEMA = ReportConfig


def main(command: Command) -> None:
    launch(command, report)


if __name__ == "__main__":
    run_verb("report")
