"""report.html: the verdicts, tables, settings and figures, in one file that needs no other."""

import base64
from typing import Any

import jinja2

from geoalloc.reporting.comparisons.comparison import Comparison, Row
from geoalloc.reporting.comparisons.notes import table_notes
from geoalloc.reporting.comparisons.verdicts import BETTER, WORSE, sentence, verdict
from geoalloc.reporting.findings import Findings
from geoalloc.reporting.labels import setting_text
from geoalloc.reporting.tables.delta_table import HEADINGS, VERDICTS, delta_table
from geoalloc.store import Settings

# By the name of the figure's files, in the page's order: a heading and a caption.
FIGURES = {
    "forest": (
        "Paired differences",
        "The thick bar is the t interval, on which the verdicts rest. The intervals are not "
        "corrected for the number of rules, so one can miss 0 while its rule is not resolved.",
    ),
    "surface": (
        "The fit over tilt and bow",
        "Blue is better, or lower if the metric has no known direction. "
        "The colours are for shapes made of tilt and bow alone, so a rule with a "
        "low share can differ from the colour under it. Outside the dashed line they are "
        "extrapolated.",
    ),
    "across": (
        "Across protocols",
        "Each Δ is paired within its own protocol. A grey dot is one seed, and a star is the best "
        "rate.",
    ),
    "widths": ("Widths by depth", "The rules of a protocol share one total width."),
    "delta_curves": (
        "Paired difference over training",
        "Checks read a fixed part of the validation set, so a curve need not end on the table's Δ.",
    ),
    "loss_curves": ("Loss over training", "At the same checks, and over the seeds of the table."),
    "profiles": ("Work profiles", "As the paper's Figure 2, for each model measured in this root."),
    "diagnostics": (
        "Diagnostics",
        "As the paper's Figure 1, for each model diagnosed in this root.",
    ),
}
_HOW_TO_GET = {"profiles": "geoalloc measure", "diagnostics": "geoalloc diagnose"}


def page(findings: Findings) -> str:
    figures, metric = findings.figures, findings.metric
    templates = jinja2.Environment(
        loader=jinja2.PackageLoader("geoalloc.reporting", "."),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    return templates.get_template("page.html.jinja").render(
        sections=[
            _section(each) | {"fit": findings.fit_sections[each.id]}
            for each in findings.comparisons
        ],
        overview=findings.overview,
        stressed=VERDICTS,
        by_metric=metric.in_title,
        footer=findings.footer,
        figures=[
            (*FIGURES[name], base64.b64encode(figures[name].read_bytes()).decode())
            for name in FIGURES
            if name in figures
        ],
        absent=[
            (FIGURES[name][0], how)
            for name, how in _HOW_TO_GET.items()
            if name not in figures and not metric.is_evaluation
        ],
        curve_notes=findings.curve_notes,
    )


def _section(comparison: Comparison) -> dict[str, Any]:
    settings = {row.name: _rule_settings(row) for row in comparison.rows}
    measured = [each for lists in settings.values() for each in lists if "reference" in each]
    shared = {
        key: value
        for key, value in (measured[0] if measured else {}).items()
        if all(each.get(key) == value for each in measured)
    }
    first = comparison.rows[0].variant.identity
    return {
        "title": comparison.title,
        "label": comparison.label,
        "parameters": f"{first.parameters:,} parameters" if first.parameters else "",
        "verdicts": [
            (_tone(comparison, row), sentence(comparison, row)) for row in comparison.contenders
        ],
        "table": delta_table(comparison, HEADINGS),
        "notes": table_notes(comparison),
        "shared": _pairs(shared),
        "rules": [
            (
                row.name,
                " ".join(map(str, row.variant.identity.widths)),
                [
                    _pairs(each, shared if "reference" in each else {})
                    for each in settings[row.name]
                ],
            )
            for row in comparison.rows
        ],
        "protocol": _pairs(comparison.settings),
    }


def _rule_settings(row: Row) -> list[Settings]:
    """Usually one, but other settings may have led to the same widths."""
    rules = (run.identity.rule for run in row.variant.runs)
    return list({setting_text(rule): rule for rule in rules}.values())


def _pairs(settings: Settings, without: Settings | None = None) -> list[str]:
    kept = (key for key in settings if key not in (without or {}))
    return [f"{key}={setting_text(settings[key])}" for key in kept]


def _tone(comparison: Comparison, row: Row) -> str:
    return {BETTER: "better", WORSE: "worse"}.get(verdict(comparison, row) or "", "open")
