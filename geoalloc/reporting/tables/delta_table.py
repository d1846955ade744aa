"""A comparison's table as text cells, which every format shares, and its printed form."""

from dataclasses import asdict
from typing import Any

from rich.console import Console

from geoalloc.reporting.comparisons.caveats import caveats, marked
from geoalloc.reporting.comparisons.comparison import Comparison, Row
from geoalloc.reporting.comparisons.verdicts import sentence
from geoalloc.reporting.tables.section import interval, number, p_cell
from geoalloc.reporting.tables.terminal import print_notes, print_table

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


def legend(effect: float) -> str:
    return (
        "Loss is in nats, over n paired seeds. Δ is the rule minus the baseline, so below 0 is "
        "better. The 1.96 interval is the paper's, and too narrow for few seeds. p(t) is the "
        "paired t test, p(flip) the sign-flip test, and p Holm is p(t) corrected for the tests in "
        f"its table. Seeds needed are those that find {effect:g} nats with 80% power, in one test "
        "(and after that correction)."
    )


def table_cells(comparison: Comparison, headings: tuple[str, ...]) -> list[list[str]]:
    rows = (_cells(comparison, row) for row in comparison.rows)
    return [[cells[heading] for heading in headings] for cells in rows]


def print_comparison(out: Console, comparison: Comparison) -> None:
    out.print(comparison.title, style="bold")
    print_notes(out, filter(None, [comparison.label]))
    for headings in _PRINTED if len(comparison.rows) > 1 else _PRINTED[:1]:
        print_table(out, headings, table_cells(comparison, headings), text="rule")
        out.print()
    sentences = [sentence(comparison, row) for row in comparison.contenders]
    for notes in filter(None, (sentences, caveats(comparison))):
        print_notes(out, notes)
        out.print()


def _cells(comparison: Comparison, row: Row) -> dict[str, str]:
    """A dash is a figure that the runs cannot give."""
    paired: dict[str, Any] = asdict(row.paired) if row.paired else {}
    needed = f"{row.seeds_needed:,} ({row.seeds_needed_holm:,})" if row.seeds_needed else "-"
    against = {
        "Δ": number(paired.get("delta"), "+.4f"),
        "paired sd": number(paired.get("delta_sd")),
        "1.96 interval": interval(paired.get("normal_low"), paired.get("normal_high")),
        "95% t interval": interval(paired.get("t_low"), paired.get("t_high")),
        "p(t)": p_cell(paired.get("p_value")),
        "p(flip)": p_cell(paired.get("p_sign_flip")),
        "p Holm": p_cell(row.p_holm),
        "seeds needed": needed,
    }
    if row.variant is comparison.baseline:
        against = dict.fromkeys(against, "") | {"95% t interval": "baseline"}
    loss, sd = number(row.loss), number(row.loss_sd)
    return against | {
        "rule": marked(comparison, row),
        "n": str(len(row.seeds)),
        "loss": loss,
        "sd": sd,
        "loss ± sd": loss if row.loss_sd is None else f"{loss} ± {sd}",
        "perplexity": _perplexity(row.perplexity),
    }


def _perplexity(value: float | None) -> str:
    return number(value, ".2f" if (value or 0) < 1e5 else ".1e")
