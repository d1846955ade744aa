"""`geoalloc report`: everything under `root`, to tables, figures, one page and W&B."""

import logging
from collections.abc import Sequence
from pathlib import Path

from geoalloc.allocation.profile import Profile
from geoalloc.artefacts.diagnosis import stored_diagnoses
from geoalloc.artefacts.profile import stored_profiles
from geoalloc.config.report import ReportConfig
from geoalloc.reporting.comparisons.comparison import Comparison, compare
from geoalloc.reporting.comparisons.curves import delta_curves
from geoalloc.reporting.comparisons.filters import select
from geoalloc.reporting.findings import Findings
from geoalloc.reporting.page import FIGURES, page
from geoalloc.reporting.publish import publish
from geoalloc.reporting.tables.delta_table import legend, print_comparison
from geoalloc.reporting.tables.markup import latex, markdown
from geoalloc.reporting.tables.sheets import write_deltas, write_runs
from geoalloc.reporting.tables.terminal import console, print_notes
from geoalloc.runs import find_runs
from geoalloc.stats.diagnostics import Diagnosis
from geoalloc.system.errors import require
from geoalloc.system.store import write_text

log = logging.getLogger(__name__)

_OPTIONAL = ("diagnostics.csv", *(f"{name}.{kind}" for name in FIGURES for kind in ("png", "pdf")))


def report(config: ReportConfig, _: object = None) -> None:
    root, folder = config.root_path, config.out_path
    comparisons = compare(*select(find_runs(root), config.only, config.baseline), config)
    profiles = stored_profiles(root)
    require(
        comparisons or profiles,
        f"There are no runs and no profiles under {root}. Train or measure first, or set root=.",
    )
    findings = Findings(comparisons, _footer(config, comparisons))
    _tables(folder, findings)
    _curves(findings)
    drawn = _draw(folder, findings, list(profiles.values()))
    drawn += report_diagnoses(stored_diagnoses(profiles), folder)
    findings.figures.update({path.stem: path for path in drawn if path.suffix == ".png"})
    for path in (folder / name for name in _OPTIONAL):
        if path.stem not in findings.figures:  # its sources have been deleted, or filtered out
            path.unlink(missing_ok=True)
    write_text(folder / "report.html", page(findings))
    log.info("Wrote %s, with its tables and figures beside it.", folder / "report.html")
    publish(config, findings)


def _footer(config: ReportConfig, comparisons: Sequence[Comparison]) -> list[str]:
    notes = [legend(config.effect)]
    if config.only.chosen:
        notes.append(f"Only runs with {config.only} are reported, and corrected for.")
    return notes if comparisons else ["There are no runs yet, only profiles."]


def _tables(folder: Path, findings: Findings) -> None:
    """Written even when empty, so that no older table outlives its runs."""
    write_deltas(folder / "deltas.csv", findings.comparisons)
    write_runs(folder / "runs.csv", findings.comparisons)
    write_text(folder / "deltas.md", markdown(findings))
    write_text(folder / "deltas.tex", latex(findings))
    out = console()
    for comparison in findings.comparisons:
        print_comparison(out, comparison)
    print_notes(out, findings.footer)


def _curves(findings: Findings) -> None:
    for comparison in findings.comparisons:
        findings.curves[comparison.id], own = delta_curves(comparison)
        findings.curve_notes.extend(f"{comparison.title}: {note}" for note in own)
    if notes := findings.curve_notes:
        more = f" report.html lists {len(notes) - 1} more." if notes[1:] else ""
        log.warning("Warning: %s%s", notes[0], more)


def _draw(folder: Path, findings: Findings, profiles: Sequence[Profile]) -> list[Path]:
    # Here, so that --help need not wait for matplotlib.
    from geoalloc.reporting.figures.drawing import save_figure
    from geoalloc.reporting.figures.forest_figure import forest
    from geoalloc.reporting.figures.profile_figure import profile_grid
    from geoalloc.reporting.figures.sweep_figures import deltas_over_training, widths_by_depth

    comparisons, figures = findings.comparisons, {}
    if any(each.contenders for each in comparisons):
        figures["forest"] = forest(comparisons)
    if comparisons:
        figures["widths"] = widths_by_depth(comparisons)
    if any(findings.curves.values()):
        figures["delta_curves"] = deltas_over_training(comparisons, findings.curves)
    if profiles:
        figures["profiles"] = profile_grid(profiles)
    return [save_figure(figure, folder / name) for name, figure in figures.items()]


def report_diagnoses(diagnoses: Sequence[Diagnosis], folder: Path) -> list[Path]:
    """Print and write the association table and Figure 1. Return the files."""
    if not diagnoses:
        return []
    from geoalloc.reporting.figures.diagnostics_figure import diagnostics_panels
    from geoalloc.reporting.figures.drawing import save_figure
    from geoalloc.reporting.tables.diagnostics_tables import print_association, write_association

    print_association(console(), diagnoses)
    write_association(table := folder / "diagnostics.csv", diagnoses)
    return [table, save_figure(diagnostics_panels(diagnoses), folder / "diagnostics")]
