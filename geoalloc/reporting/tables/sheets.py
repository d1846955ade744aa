"""The report's CSV files. An empty cell is a figure that the runs cannot give."""

import csv
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from geoalloc.reporting.comparisons.comparison import Comparison, Row
from geoalloc.reporting.comparisons.metric import Metric
from geoalloc.reporting.comparisons.pooled import Placed, PooledFit
from geoalloc.reporting.comparisons.readings import baseline_curve, best_rate, worth
from geoalloc.reporting.comparisons.series import Series, setting_of, varying_keys
from geoalloc.reporting.comparisons.verdicts import verdict
from geoalloc.reporting.findings import Findings
from geoalloc.reporting.settings import VAL_LOSS
from geoalloc.reporting.tables.fit_section import finding, fit_status
from geoalloc.store import atomic_write

FORMAT = 1

# These columns are a public format, described in docs/report.md and docs/fit.md. Add new ones last.
_KEYS = ("size", "protocol", "allocation", "variant")
DELTAS = (
    *_KEYS,
    *("baseline", "n", "loss", "loss_sd", "perplexity", "delta", "delta_sd"),
    *("normal_low", "normal_high", "t_low", "t_high", "p_value", "p_holm"),
    *("baseline_variant", "seeds", "diverged", "unfinished", "missing", "mismatched"),
    *("protocol_label", "variant_label", "format"),
    *("p_sign_flip", "effect", "seeds_needed", "seeds_needed_holm", "verdict", "filters"),
    *("tilt", "bow", "fit_delta", "fit_low", "fit_high"),
    *("fit_against", "unevenness", "share", "damaged", "unpaired"),
)
RUNS = (
    *_KEYS,
    *("seed", "replicate", "status", "val_loss", "parameters", "steps", "tokens", "widths"),
    *("precision", "microbatch", "hardware", "git_commit", "seconds", "folder", "format"),
    *("val_tokens", "width_scaling"),
)
SURFACE = (
    *("size", "protocol", "term", "estimate", "se", "t_low", "t_high", "p_value", "df", "status"),
    *("runs", "shapes", "residual_sd", "shape_f", "shape_df", "shape_p"),
    *("lack_of_fit_f", "lack_of_fit_df", "lack_of_fit_residual_df", "lack_of_fit_p"),
    *("finding", "filters", "format"),
)
PREDICTIONS = (
    *("size", "protocol", "allocation", "reference", "widths", "tilt", "bow"),
    *(
        "fit_delta",
        "fit_low",
        "fit_high",
        "fit_against",
        "unevenness",
        "share",
        "outside",
        "format",
    ),
)
ACROSS = (
    *("series", "setting", "value", *_KEYS, "n", "seeds", "loss", "loss_sd", "diverged"),
    *("delta", "t_low", "t_high", "best_rate"),
    *("compute_share", "compute_low", "compute_high", "extrapolated", "format"),
)
_UNKNOWN_AT_ZERO = ("parameters", "steps", "tokens", "microbatch", "seconds", "val_tokens")

Record = dict[str, Any]


@dataclass(frozen=True)
class Sheet:
    columns: Sequence[str]
    records: list[Record]


def result_sheets(findings: Findings) -> dict[str, Sheet]:
    """By the name of the file, and of the table in W&B."""
    fits = findings.fits.values()
    sheets = {
        "deltas": (DELTAS, [_delta(fit, row) for fit in fits for row in fit.comparison.rows]),
        "surface": (SURFACE, [term for fit in fits for term in _terms(fit)]),
        "predictions": (PREDICTIONS, [rule for fit in fits for rule in _predictions(fit)]),
        "across": (ACROSS, [level for series in findings.series for level in _levels(series)]),
    }
    return {
        name: _for_metric(findings.metric, columns, records)
        for name, (columns, records) in sheets.items()
    }


def _for_metric(metric: Metric, columns: Sequence[str], records: list[Record]) -> Sheet:
    """An evaluation's sheet says what it holds, and calls nothing a loss that is not in nats."""
    shared: Record = {"format": FORMAT}
    if metric.is_evaluation:
        own: Record = {"metric": metric.name, "unit": metric.measure.unit}
        own |= {"better": metric.better if metric.has_direction else None}
        shared |= own
        columns = (*columns, *["unscored"] * ("diverged" in columns), *own)
    names = {each: each for each in columns}
    if not metric.in_nats:
        names = {e: e.replace("loss", "score") for e in columns if e != "perplexity"}
    rows = (record | shared for record in records)
    return Sheet(
        list(names.values()), [{new: row.get(old) for old, new in names.items()} for row in rows]
    )


def runs_sheet(comparisons: Sequence[Comparison], metric: Metric) -> Sheet:
    """With the settings in which protocols differ, so that `table=` can read them back."""
    settings = [key for key in varying_keys(comparisons) if "." in key]
    records: list[Record] = []
    for each in comparisons:
        shared = {key: setting_of(each, key) for key in settings}
        shared |= {"size": each.size, "format": FORMAT}
        if each.corpus:
            shared["data.source"] = each.corpus
        records += (run | shared for row in each.rows for run in _runs(each, row))
    return Sheet((*RUNS, *settings, *["metric", "score"] * metric.is_evaluation), records)


def _keys(comparison: Comparison, row: Row) -> Record:
    values = (comparison.size, comparison.protocol, row.variant.allocation, row.variant.fingerprint)
    return dict(zip(_KEYS, values, strict=True))


def _delta(fit: PooledFit, row: Row) -> Record:
    comparison, baseline = fit.comparison, fit.comparison.baseline
    return {
        **_keys(comparison, row),
        **(asdict(row.paired) if row.paired else {}),
        "baseline": baseline and baseline.allocation,
        "baseline_variant": baseline and baseline.fingerprint,
        "n": len(row.seeds),
        "loss": row.mean,
        "loss_sd": row.sd,
        "perplexity": row.perplexity,
        "p_holm": row.p_holm,
        "seeds": row.seeds,
        "diverged": row.variant.seeds_that("diverged"),
        "unscored": row.variant.unscored,
        "unfinished": row.variant.seeds_that("unfinished"),
        "missing": comparison.missing(row),
        "mismatched": comparison.mismatches(row),
        "unpaired": sorted(row.variant.scores.keys() - row.seeds),
        "damaged": [run.identity.seed for run in row.variant.damaged],
        "protocol_label": comparison.label,
        "variant_label": row.variant.label,
        **_placed(fit, fit.trained[row.name]),
        "filters": comparison.filters,
        "effect": comparison.effect,
        "seeds_needed": row.seeds_needed,
        "seeds_needed_holm": row.seeds_needed_holm,
        "verdict": verdict(comparison, row),
    }


def _placed(fit: PooledFit, placed: Placed) -> Record:
    record = {**placed.point._asdict(), "share": placed.point.share, "outside": placed.outside}
    if delta := placed.delta:
        record |= {"fit_delta": delta.value, "fit_low": delta.t_low, "fit_high": delta.t_high}
        record["fit_against"] = fit.against
    return record


def _terms(fit: PooledFit) -> Iterator[Record]:
    """None for a protocol whose runs determine no term."""
    surface, comparison = fit.surface, fit.comparison
    if not surface or not any(surface.terms.values()):
        return
    shared: Record = {"size": comparison.size, "protocol": comparison.protocol}
    shared |= {key: getattr(surface, key) for key in ("df", "runs", "shapes", "residual_sd")}
    shared |= {
        "status": fit_status(surface),
        "finding": finding(surface, comparison.metric),
        "filters": comparison.filters,
    }
    for name, test in (("shape", surface.shape_matters), ("lack_of_fit", surface.lack_of_fit)):
        if test:
            shared |= {f"{name}_f": test.statistic, f"{name}_p": test.p_value}
            shared |= {f"{name}_df": test.df, f"{name}_residual_df": test.residual_df}
    for name, term in surface.terms.items():
        yield shared | {"term": name} | ({"estimate": term.value, **vars(term)} if term else {})


def _predictions(fit: PooledFit) -> Iterator[Record]:
    for rule, placed in fit.untrained:
        keys = {"size": fit.comparison.size, "protocol": fit.comparison.protocol}
        yield keys | vars(rule) | _placed(fit, placed)


def _levels(series: Series) -> Iterator[Record]:
    curve = baseline_curve(series)
    for name, levels in series.levels.items():
        rate = best_rate(series, name)
        for level in levels:
            point, row = level.point, level.row
            record = {
                **_keys(point.comparison, row),
                **(vars(row.paired) if row.paired else {}),
                "series": series.title,
                "setting": series.setting.name,
                "value": point.label if point.value is None else point.value,
                "n": len(level.scores),
                "seeds": list(level.scores),
                "loss": level.mean,
                "loss_sd": level.sd,
                "diverged": row.variant.seeds_that("diverged"),
                "unscored": row.variant.unscored,
                "best_rate": rate and level is rate.best,
            }
            if found := worth(curve, level):
                record |= {"compute_share": found.share, "extrapolated": found.extrapolated}
                record |= {"compute_low": found.low, "compute_high": found.high}
            yield record


def _runs(comparison: Comparison, row: Row) -> Iterator[Record]:
    for run in row.variant.runs:
        record = {**vars(run.identity), "status": run.outcome, "folder": str(run.folder)}
        record |= {
            "width_scaling": run.identity.width_scaling,
            "widths": row.variant.identity.widths,
        }
        record |= {"metric": comparison.metric.name, "score": run.value}
        yield record | {key: record.get(key) or None for key in _UNKNOWN_AT_ZERO}
    for seed in comparison.missing(row):
        yield {**_keys(comparison, row), "seed": seed, "replicate": 0, "status": "missing"}


def reported_metric(path: Path) -> str | None:
    """That of the sheet at `path`, if there is one and it has rows."""
    if not path.is_file():
        return None
    with path.open(newline="", encoding="utf-8", errors="replace") as file:
        first = next(csv.DictReader(file), None)
    return first.get("metric", VAL_LOSS) if first else None


def write_sheet(path: Path, columns: Sequence[str], records: Iterable[dict[str, Any]]) -> None:
    with atomic_write(path) as partial, partial.open("w", newline="", encoding="utf-8") as file:
        writer = csv.writer(file)
        writer.writerow(columns)
        writer.writerows([_inert(flat(record.get(key))) for key in columns] for record in records)


def flat(cell: Any) -> Any:
    return " ".join(map(str, cell)) if isinstance(cell, list) else cell


def _inert(cell: Any) -> Any:
    """A spreadsheet would run a name such as `=half` or `-early` as a formula."""
    is_formula = isinstance(cell, str) and cell.lstrip().startswith(("=", "+", "-", "@"))
    return f"'{cell}" if is_formula else cell
