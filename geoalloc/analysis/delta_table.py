"""A comparison, as `geoalloc.report` prints it."""

from rich.console import Console

from geoalloc.analysis.caveats import caveats, marks, row_names
from geoalloc.analysis.comparison import Comparison, Row
from geoalloc.analysis.terminal import print_notes, print_table

_HEADINGS = ("rule", "n", "loss", "sd", "Δ", "95% t interval", "p Holm")

LEGEND = (
    "Loss is in nats, over n paired seeds. Δ is the rule minus the baseline, so below 0 is "
    "better. p Holm is the paired t test, corrected for the rules in its table."
)


def print_comparison(out: Console, comparison: Comparison, baseline: str) -> None:
    out.print(f"Size {comparison.size}, protocol {comparison.protocol}", style="bold")
    print_notes(out, filter(None, [comparison.label]))
    rows = [
        (f"{name} {marks(comparison, row)}".strip(), *_cells(comparison, row))
        for name, row in zip(row_names(comparison), comparison.rows, strict=True)
    ]
    print_table(out, _HEADINGS, rows, text="rule")
    if notes := caveats(comparison, baseline):
        out.print()
        print_notes(out, notes)
    out.print()


def _cells(comparison: Comparison, row: Row) -> list[str]:
    delta = interval = "-"
    if row.variant is comparison.baseline:
        delta, interval = "", "baseline"
    elif row.paired:
        delta = f"{row.paired.delta:+.4f}"
        if row.paired.t_low is not None:
            interval = f"{row.paired.t_low:+.4f} to {row.paired.t_high:+.4f}"
    if row.p_holm is None:
        p_holm = "" if row.variant is comparison.baseline else "-"
    else:
        p_holm = f"{row.p_holm:.4f}" if row.p_holm >= 1e-4 else "<1e-4"
    loss, sd = ("-" if value is None else f"{value:.4f}" for value in (row.loss, row.loss_sd))
    return [str(len(row.seeds)), loss, sd, delta, interval, p_holm]
