"""A comparison's table as text cells, which every format shares, and its printed form."""

from dataclasses import asdict
from typing import Any

from rich.console import Console

from geoalloc.reporting.comparisons.comparison import Comparison, Row
from geoalloc.reporting.comparisons.metric import Metric
from geoalloc.reporting.comparisons.notes import marked, table_notes
from geoalloc.reporting.comparisons.verdicts import sentence
from geoalloc.reporting.tables.section import Table, interval, number, p_cell
from geoalloc.terminal import print_notes, print_table

# The paper's Table 1, and then what it leaves out.
PAPER = ("rule", "n", "loss ± sd", "perplexity", "Δ", "1.96 interval")
TESTS = ("paired sd", "95% t interval", "p(t)", "p(flip)", "p Holm", "seeds needed")
# In one table, the interval that the verdict uses stands beside Δ, and the paper's comes last.
VERDICTS = ("95% t interval", "p Holm")
HEADINGS = (*PAPER[:-1], *VERDICTS, *(each for each in TESTS if each not in VERDICTS), PAPER[-1])

# In parts, to fit 80 columns.
_PRINTED = (
    ("rule", "n", "loss", "sd", "Δ", "95% t interval", "p Holm"),
    ("rule", "perplexity", "paired sd", "1.96 interval"),
    ("rule", "p(t)", "p(flip)", "seeds needed"),
)


def legend(metric: Metric, effect: float) -> str:
    what = "Loss is in nats,"
    if metric.is_evaluation:
        what = f"{metric.name} is the {metric.axis(metric.noun)} for {metric.about}, averaged"
    side = "above" if metric.measure.higher_is_better else "below"
    better = f", so {side} 0 is better" * metric.has_direction
    return (
        f"{what} over n paired seeds. Δ is the rule minus the baseline{better}. "
        "The 1.96 interval is the paper's, and too narrow for few seeds. p(t) is the "
        "paired t test, p(flip) the sign-flip test, and p Holm is p(t) corrected for the tests in "
        f"its table. Seeds needed are those that find {metric.amount(effect, 'g')} with 80% power, "
        "in one test (and after that correction)."
    )


def delta_table(comparison: Comparison, columns: tuple[str, ...]) -> Table:
    """Those of `columns` that the metric has, with its own name for "loss"."""
    metric = comparison.metric
    kept = [each for each in columns if each != "perplexity" or metric.in_nats]
    rows = (_cells(comparison, row) for row in comparison.rows)
    headings = [each.replace("loss", metric.heading) for each in kept]
    return Table(headings, [[cells[each] for each in kept] for cells in rows])


def print_comparison(out: Console, comparison: Comparison) -> None:
    out.print(comparison.title, style="bold")
    print_notes(out, filter(None, [comparison.label]))
    for columns in _PRINTED if len(comparison.rows) > 1 else _PRINTED[:1]:
        table = delta_table(comparison, columns)
        print_table(out, table.headings, table.cells, text="rule")
        out.print()
    sentences = [sentence(comparison, row) for row in comparison.contenders]
    for notes in filter(None, (sentences, table_notes(comparison))):
        print_notes(out, notes)
        out.print()


def _cells(comparison: Comparison, row: Row) -> dict[str, str]:
    """A dash is a figure that the runs cannot give."""
    paired: dict[str, Any] = asdict(row.paired) if row.paired else {}
    needed = f"{row.seeds_needed:,} ({row.seeds_needed_holm:,})" if row.seeds_needed else "-"
    spec, signed = comparison.metric.spec, comparison.metric.signed
    against = {
        "Δ": number(paired.get("delta"), signed),
        "paired sd": number(paired.get("delta_sd"), spec),
        "1.96 interval": interval(paired.get("normal_low"), paired.get("normal_high"), signed),
        "95% t interval": interval(paired.get("t_low"), paired.get("t_high"), signed),
        "p(t)": p_cell(paired.get("p_value")),
        "p(flip)": p_cell(paired.get("p_sign_flip")),
        "p Holm": p_cell(row.p_holm),
        "seeds needed": needed,
    }
    if row.variant is comparison.baseline:
        against = dict.fromkeys(against, "") | {"95% t interval": "baseline"}
    loss, sd = number(row.mean, spec), number(row.sd, spec)
    return against | {
        "rule": marked(comparison, row),
        "n": str(len(row.seeds)),
        "loss": loss,
        "sd": sd,
        "loss ± sd": loss if row.sd is None else f"{loss} ± {sd}",
        "perplexity": _perplexity(row.perplexity),
    }


def _perplexity(value: float | None) -> str:
    return number(value, ".2f" if (value or 0) < 1e5 else ".1e")
