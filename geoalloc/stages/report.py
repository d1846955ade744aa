"""Everything under `root`, to tables, figures, one page and W&B."""

import logging
from collections.abc import Sequence
from pathlib import Path

from geoalloc.allocation.profile import Profile
from geoalloc.config.report import ReportConfig
from geoalloc.reporting.comparisons.comparison import Comparison, compare
from geoalloc.reporting.comparisons.curves import Curve, delta_curves
from geoalloc.reporting.comparisons.filters import select
from geoalloc.reporting.page import FIGURES, page
from geoalloc.reporting.publish import publish
from geoalloc.reporting.tables.delta_table import legend, print_comparison
from geoalloc.reporting.tables.markup import latex, markdown
from geoalloc.reporting.tables.sheets import write_deltas, write_runs
from geoalloc.reporting.tables.terminal import console, print_notes
from geoalloc.runs import find_runs
from geoalloc.stages.diagnose import report_diagnoses
from geoalloc.stages.profile import stored_profiles
from geoalloc.system.errors import require
from geoalloc.system.store import write_text

log = logging.getLogger(__name__)

_OPTIONAL = ("diagnostics.csv", *(f"{name}.{kind}" for name in FIGURES for kind in ("png", "pdf")))


def write_report(config: ReportConfig) -> None:
    root, folder = config.root_path, config.out_path
    comparisons = compare(*select(find_runs(root), config.only, config.baseline), config)
    profiles = stored_profiles(root)
    require(
        comparisons or profiles,
        f"There are no runs and no profiles under {root}. Train or measure first, or set root=.",
    )
    footer = _footer(config) if comparisons else ["There are no runs yet, only profiles."]
    _tables(config, comparisons, footer)

    curves, curve_notes = _curves(comparisons)
    drawn = [*_draw(folder, comparisons, curves, profiles), *report_diagnoses(root, folder)]
    figures = {path.stem: path for path in drawn if path.suffix == ".png"}
    for path in (folder / name for name in _OPTIONAL):
        if path.stem not in figures:  # its sources have been deleted, or filtered out
            path.unlink(missing_ok=True)
    html = page(comparisons, config.baseline, footer, figures, curve_notes)
    write_text(folder / "report.html", html)
    log.info("Wrote %s, with its tables and figures beside it.", folder / "report.html")
    publish(config, comparisons, curves, figures)


def _footer(config: ReportConfig) -> list[str]:
    notes = [legend(config.effect)]
    if config.only.chosen:
        notes.append(f"Only runs with {config.only} are reported, and corrected for.")
    return notes


def _tables(config: ReportConfig, comparisons: Sequence[Comparison], footer: list[str]) -> None:
    """Written even when empty, so that no older table outlives its runs."""
    folder, baseline = config.out_path, config.baseline
    write_deltas(folder / "deltas.csv", comparisons)
    write_runs(folder / "runs.csv", comparisons)
    write_text(folder / "deltas.md", markdown(comparisons, baseline, footer))
    write_text(folder / "deltas.tex", latex(comparisons, baseline, footer))
    out = console()
    for comparison in comparisons:
        print_comparison(out, comparison, baseline)
    print_notes(out, footer)


def _curves(comparisons: Sequence[Comparison]) -> tuple[dict[str, list[Curve]], list[str]]:
    curves, notes = {}, []
    for comparison in comparisons:
        curves[comparison.id], own = delta_curves(comparison)
        notes += [f"{comparison.title}: {note}" for note in own]
    if notes:
        more = f" report.html lists {len(notes) - 1} more." if notes[1:] else ""
        log.warning("Warning: %s%s", notes[0], more)
    return curves, notes


def _draw(
    folder: Path,
    comparisons: Sequence[Comparison],
    curves: dict[str, list[Curve]],
    profiles: Sequence[Profile],
) -> list[Path]:
    # Here, so that --help need not wait for matplotlib.
    from geoalloc.reporting.figures.drawing import save_figure
    from geoalloc.reporting.figures.forest_figure import forest
    from geoalloc.reporting.figures.profile_figure import profile_grid
    from geoalloc.reporting.figures.sweep_figures import deltas_over_training, widths_by_depth

    figures = {}
    if any(each.contenders for each in comparisons):
        figures["forest"] = forest(comparisons)
    if comparisons:
        figures["widths"] = widths_by_depth(comparisons)
    if any(curves.values()):
        figures["delta_curves"] = deltas_over_training(comparisons, curves)
    if profiles:
        figures["profiles"] = profile_grid(profiles)
    return [save_figure(figure, folder / name) for name, figure in figures.items()]
