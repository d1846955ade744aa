"""Everything under `root`, to tables and figures."""

import logging

from geoalloc.analysis.comparison import compare
from geoalloc.analysis.delta_table import LEGEND, print_comparison
from geoalloc.analysis.sheets import write_deltas, write_runs
from geoalloc.analysis.terminal import console
from geoalloc.config.report import ReportConfig
from geoalloc.errors import require
from geoalloc.runs import find_runs
from geoalloc.stages.diagnose import report_diagnoses
from geoalloc.stages.profile import stored_profiles

log = logging.getLogger(__name__)

_OPTIONAL = (
    "profiles.png",
    "profiles.pdf",
    "diagnostics.png",
    "diagnostics.pdf",
    "diagnostics.csv",
)


def write_report(config: ReportConfig) -> None:
    root, folder = config.root_path, config.out_path
    comparisons = compare(find_runs(root), config.baseline)
    profiles = stored_profiles(root)
    require(
        comparisons or profiles,
        f"There are no runs and no profiles under {root}. Train or measure first, or set root=.",
    )

    # Written even when empty, so that no older table outlives its runs.
    written = [folder / "deltas.csv", folder / "runs.csv"]
    write_deltas(written[0], comparisons)
    write_runs(written[1], comparisons)
    out = console()
    for comparison in comparisons:
        print_comparison(out, comparison, config.baseline)
    out.print(LEGEND if comparisons else "There are no runs yet, only profiles.")

    if profiles:
        from geoalloc.analysis.profile_figure import draw_profiles

        written.append(draw_profiles(profiles, folder / "profiles"))
    written += report_diagnoses(root, folder)
    current = {path.stem for path in written}
    for path in (folder / name for name in _OPTIONAL):
        if path.stem not in current:  # its sources have been deleted
            path.unlink(missing_ok=True)
    log.info("Wrote %s to %s", ", ".join(path.name for path in written), folder)
