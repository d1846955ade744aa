"""Compare each rule with a baseline, and fit all together: tables, figures, report.html and W&B.

Example: geoalloc report root=outputs baseline=cosine size=128m,256m seed=0,1,2

size=, protocol=, allocation= and seed= choose the runs. logger=csv leaves W&B out.
metric=NAME compares the scores of `geoalloc evaluate`, and writes report-NAME/.
table=FILE reports runs trained elsewhere: a CSV file with allocation, seed, val_loss and widths.
With it, metric= names a column, and ignore=[COLUMN,...] those that may differ within a pair.
"""

import logging
from collections.abc import Collection, Sequence
from pathlib import Path

from geoalloc.allocation.measurements import Profile
from geoalloc.cli.command import Command, run_verb
from geoalloc.errors import require
from geoalloc.evaluation.stored import RATE
from geoalloc.launch import launch
from geoalloc.reference.diagnosis import Diagnosis, stored_diagnoses
from geoalloc.reference.profile import stored_profiles
from geoalloc.reporting.comparisons.comparison import compare
from geoalloc.reporting.comparisons.curves import delta_curves, loss_curves
from geoalloc.reporting.comparisons.metric import Metric, column_metric, with_metric
from geoalloc.reporting.comparisons.pooled import PooledFit, pooled_fits
from geoalloc.reporting.comparisons.series import find_series
from geoalloc.reporting.findings import Findings
from geoalloc.reporting.page import FIGURES, page
from geoalloc.reporting.publish import publish
from geoalloc.reporting.settings import ReportConfig
from geoalloc.reporting.tables.delta_table import legend, print_comparison
from geoalloc.reporting.tables.fit_section import fit_legend
from geoalloc.reporting.tables.markup import latex, markdown
from geoalloc.reporting.tables.section import print_section
from geoalloc.reporting.tables.sheets import reported_metric, result_sheets, runs_sheet, write_sheet
from geoalloc.runs import Run, find_runs
from geoalloc.searching.stored import find_choices
from geoalloc.store import write_text
from geoalloc.terminal import console, print_notes

log = logging.getLogger(__name__)

MOST_PRINTED = 30  # protocols; more would only scroll past
_OPTIONAL = ("diagnostics.csv", *(f"{name}.{kind}" for name in FIGURES for kind in ("png", "pdf")))


def report(config: ReportConfig, _: object = None) -> None:
    root, folder, table = config.root_path, config.out_path, config.table_path
    searches = find_choices(root)
    if table:
        from geoalloc.reporting.table import column_name, read_table

        found = read_table(table, config.baseline, config.metric, config.ignore)
        metric = column_metric(column_name(config.metric), table, found)
        listed = {run.identity.protocol for run in found}  # the root may hold other searches
        searches = {path: each for path, each in searches.items() if each.protocol in listed}
    else:
        metric, found = with_metric(root, config.metric, find_runs(root))
    reported = config.only.select(found, lambda run: run.identity, config.baseline)
    folders = {run.folder for run in reported}
    unreported = [run for run in found if run.folder not in folders]
    reported, unscored = _scored_protocols(reported, metric)
    comparisons = compare(reported, unreported, config, searches.values(), metric)
    profiles = stored_profiles(root)
    require(
        comparisons or profiles,
        f"There are no runs and no profiles under {root}. Train or measure first, or set root=.",
    )
    left_out = {run.identity.protocol for run in unreported} - {c.protocol for c in comparisons}
    fits = pooled_fits(comparisons, list(profiles.values()))
    if metric.is_evaluation:  # these say nothing of it
        searches, profiles = {}, {}
    findings = Findings(
        comparisons,
        fits,
        find_series(comparisons),
        {path: search for path, search in searches.items() if search.protocol not in left_out},
        _footer(config, metric, fits.values(), unscored),
        metric,
    )
    if not table and not metric.is_evaluation:
        _curves(findings)
    _note_replaced(folder, metric)
    _write_tables(folder, findings, table)
    _print(findings)
    drawn = _draw(folder, findings, list(profiles.values()))
    drawn += report_diagnoses(stored_diagnoses(profiles), folder)
    findings.figures.update({path.stem: path for path in drawn if path.suffix == ".png"})
    for path in (folder / name for name in _OPTIONAL):
        if path.stem not in findings.figures:  # its sources have been deleted, or filtered out
            path.unlink(missing_ok=True)
    write_text(folder / "report.html", page(findings))
    log.info("Wrote %s, with its tables and figures beside it.", folder / "report.html")
    publish(config, findings)


def _scored_protocols(runs: list[Run], metric: Metric) -> tuple[list[Run], list[str]]:
    """The runs of the protocols that the metric's evaluation has reached, and the others' names."""
    if not metric.is_evaluation:
        return runs, []
    scored = {run.identity.protocol for run in runs if run.value is not None}
    require(
        scored,
        f"No run to report has a score for {metric.name}. Run `geoalloc evaluate` on them: a run "
        "that was trained again needs a new score.",
    )
    others = (run.identity for run in runs if run.identity.protocol not in scored)
    names = sorted({f"{each.size}-{each.protocol}" for each in others})
    return [run for run in runs if run.identity.protocol in scored], names


def _note_replaced(folder: Path, metric: Metric) -> None:
    if (old := reported_metric(folder / "deltas.csv")) not in (None, metric.name):
        log.warning(
            "Warning: this report on %s replaces one on %s in %s.", metric.name, old, folder
        )


def _footer(
    config: ReportConfig, metric: Metric, fits: Collection[PooledFit], unscored: list[str]
) -> list[str]:
    notes = [legend(metric, metric.effect(config.effect))]
    if any(fit.region for fit in fits):
        notes.append(fit_legend(metric))
    if metric.measure.unit == RATE:
        notes.append(
            "These rates were timed one after another, so Δ holds any change in the machine's "
            f"load. metric={metric.name}_ratio does not."
        )
    if metric.is_exact:
        notes.append("Memory is counted and not sampled, so its verdicts need no test and no fit.")
    if unscored:
        notes.append(f"Protocols in which no run has a score are left out: {', '.join(unscored)}.")
    if config.ignore:
        notes.append(f"As asked, paired runs may differ in {', '.join(config.ignore)}.")
    if config.only.chosen:
        notes.append(f"Only runs with {config.only} are reported, and corrected for.")
    return notes if fits else ["There are no runs yet, only profiles."]


def _write_tables(folder: Path, findings: Findings, source: Path | None) -> None:
    """Written even when empty, so that no older table outlives its runs."""
    sheets = result_sheets(findings) | {"runs": runs_sheet(findings.comparisons, findings.metric)}
    for name, sheet in sheets.items():
        path = folder / f"{name}.csv"
        if source and path.exists() and path.samefile(source):
            log.info("%s is the table that was read, so it stays as it is.", path)
        else:
            write_sheet(path, sheet.columns, sheet.records)
    write_text(folder / "deltas.md", markdown(findings))
    write_text(folder / "deltas.tex", latex(findings))


def _print(findings: Findings) -> None:
    """The overview comes last, where a terminal still shows it."""
    out = console()
    for comparison in findings.comparisons[:MOST_PRINTED]:
        print_comparison(out, comparison)
        if fit := findings.fit_sections[comparison.id]:
            print_section(out, fit)
    if more := findings.comparisons[MOST_PRINTED:]:
        out.print(f"report.html and deltas.md have {len(more)} more protocols.\n")
    for section in findings.overview:
        print_section(out, section)
    print_notes(out, findings.footer)


def _curves(findings: Findings) -> None:
    for comparison in findings.comparisons:
        findings.curves[comparison.id], own = delta_curves(comparison)
        findings.loss_curves[comparison.id] = loss_curves(comparison)
        findings.curve_notes.extend(f"{comparison.title}: {note}" for note in own)
    if notes := findings.curve_notes:
        more = f" report.html lists {len(notes) - 1} more." if notes[1:] else ""
        log.warning("Warning: %s%s", notes[0], more)


def _draw(folder: Path, findings: Findings, profiles: Sequence[Profile]) -> list[Path]:
    # Here, so that --help need not wait for matplotlib.
    from geoalloc.figures import save_figure
    from geoalloc.reference.figures import profile_grid
    from geoalloc.reporting.figures.forest_figure import forest
    from geoalloc.reporting.figures.series_figure import across_protocols
    from geoalloc.reporting.figures.surface_figure import surface_maps
    from geoalloc.reporting.figures.sweep_figures import (
        deltas_over_training,
        losses_over_training,
        widths_by_depth,
    )

    comparisons, figures = findings.comparisons, {}
    if any(each.contenders for each in comparisons):
        figures["forest"] = forest(comparisons)
    if any(fit.region for fit in findings.fits.values()):
        figures["surface"] = surface_maps(list(findings.fits.values()))
    if findings.series:
        figures["across"] = across_protocols(findings.series, findings.loss_curves)
    if comparisons:
        figures["widths"] = widths_by_depth(comparisons)
    if any(findings.curves.values()):
        figures["delta_curves"] = deltas_over_training(comparisons, findings.curves)
    if any(findings.loss_curves.values()):
        figures["loss_curves"] = losses_over_training(comparisons, findings.loss_curves)
    if profiles:
        figures["profiles"] = profile_grid(profiles)
    return [save_figure(figure, folder / name) for name, figure in figures.items()]


def report_diagnoses(diagnoses: Sequence[Diagnosis], folder: Path) -> list[Path]:
    """Print and write the association table and Figure 1. Return the files."""
    if not diagnoses:
        return []
    from geoalloc.figures import save_figure
    from geoalloc.reference.figures import diagnostics_panels
    from geoalloc.reference.tables import print_association, write_association

    print_association(console(), diagnoses)
    write_association(table := folder / "diagnostics.csv", diagnoses)
    return [table, save_figure(diagnostics_panels(diagnoses), folder / "diagnostics")]


SCHEMA = ReportConfig


def main(command: Command) -> None:
    launch(command, report)


if __name__ == "__main__":
    run_verb("report")
