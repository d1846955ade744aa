"""Sort runs by protocol, pair each rule with the baseline seed by seed, and give its verdict."""

import math
import shlex
import statistics
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from types import SimpleNamespace
from typing import Any

import numpy as np
import pandas as pd

from geoalloc.data.scoring import warnings_of_runs
from geoalloc.errors import require
from geoalloc.reporting.causes import Pair, differences, second_causes
from geoalloc.reporting.labels import (
    ProtocolName,
    Variant,
    protocol_names,
    settings_text,
    variants_by_protocol,
    with_label,
)
from geoalloc.reporting.metric import Metric
from geoalloc.reporting.section import Section, counted, spaced, text_table
from geoalloc.reporting.settings import ReportConfig, matches
from geoalloc.runs import Identity, Run
from geoalloc.searching.stored import Choice
from geoalloc.settings import CONF
from geoalloc.stats.paired import ALPHA, Paired, holm, paired, seeds_needed

BETTER, WORSE, EQUAL, NOT_RESOLVED = "better", "worse", "equal", "not resolved"
DELTA = {"Δ": "{delta:+{spec}}", "95% interval": "{t_low:+{spec}} to {t_high:+{spec}}"}

Row = Any  # one rule's row, with its columns as attributes

MARKS = {"ever_diverged": "†", "mismatched": "*", "unscored": "?"}  # by the column that earns it


@dataclass(frozen=True, eq=False)
class Comparison:
    """Everything that ran under one protocol."""

    named: ProtocolName
    variants: dict[str, Variant]  # by name, the baseline first
    baseline: str | None  # None if no variant answers to baseline=, or several do
    unreported: list[Run]  # its runs that a filter leaves out
    searches: list[Choice]
    metric: Metric
    config: ReportConfig

    @property
    def identity(self) -> Identity:
        return next(iter(self.variants.values())).identity

    @property
    def title(self) -> str:
        corpus, own = f"corpus {self.named.corpus}, " * bool(self.named.corpus), self.identity
        return f"Size {own.size}, {corpus}protocol {own.protocol}{self.metric.in_title}"

    @property
    def effect(self) -> float:
        """The true difference that the seeds needed would find, in the metric's unit."""
        return self.metric.effect(self.config.effect)

    @cached_property
    def runs(self) -> pd.DataFrame:
        """A row for each run. Its `score` is NaN unless it counts."""
        rows = [
            (
                name,
                run,
                run.identity.seed,
                run.identity.replicate,
                run.outcome,
                run.block,
                run.value,
            )
            for name, variant in self.variants.items()
            for run in variant.runs
        ]
        columns = ["rule", "run", "seed", "replicate", "outcome", "block", "score"]
        return pd.DataFrame(rows, columns=columns).astype({"score": float})

    @cached_property
    def rows(self) -> dict[str, Row]:
        """Each variant's columns of deltas.csv, and more. A figure that it lacks is NaN."""
        rows = [SimpleNamespace(**columns) for columns in _paired_rules(self)]
        _add_verdicts(self, rows)
        return {row.rule: row for row in rows}

    @cached_property
    def rules(self) -> pd.DataFrame:
        """The same, as a frame by the rules' names."""
        return pd.DataFrame(map(vars, self.rows.values()), index=[*self.rows], dtype=object)

    @cached_property
    def ranked(self) -> list[Row]:
        """The rules that are set against the baseline, best first. Unpaired ones are last."""
        rows = [*self.rows.values()][1:] if self.baseline else []
        return sorted(rows, key=lambda row: self.metric.sign * row.delta if row.n else math.inf)

    @property
    def has_pairs(self) -> bool:
        return any(row.n for row in self.ranked)

    @cached_property
    def blocks(self) -> list[list[Pair]]:
        """For each two rules, the pairs that the fit rests on: each run, and its block's first."""
        firsts: dict[str, tuple[str, Run]] = {}
        pairs = defaultdict(list)
        scored = self.runs.dropna(subset="score").drop_duplicates(["block", "rule"])
        for name, block, run in zip(scored.rule, scored.block, scored.run, strict=True):
            lead, first = firsts.setdefault(block, (name, run))
            if first is not run:
                pairs[name, lead].append((run, first))
        return [*pairs.values()]

    def curve(self, row: Row, paired: bool) -> pd.DataFrame:
        """The row's loss or Δ in training, tokens by seeds, at the checks that all runs made."""
        own = self._checks[row.rule][row.seeds]
        return (own - self._checks[self.baseline][row.seeds] if paired else own).dropna()

    @cached_property
    def _checks(self) -> pd.DataFrame:
        runs = self.runs[self.runs.score.notna() & (self.runs.replicate == 0)]
        checks = {(each.rule, each.seed): each.run.metrics.checks for each in runs.itertuples()}
        return pd.DataFrame(checks, dtype=float).sort_index()


def compare(
    runs: Sequence[Run], config: ReportConfig, metric: Metric, searches: Collection[Choice] = ()
) -> list[Comparison]:
    """One comparison for each protocol that the filters choose, smallest model first."""
    reported = config.only.select(runs, lambda run: run.identity, config.baseline)
    folders = {run.folder for run in reported}
    unreported = [run for run in runs if run.folder not in folders]
    if not metric.is_val_loss:
        scored = {run.identity.protocol for run in reported if run.value is not None}
        require(
            scored,
            f"No run to report has a score for {metric.name}. Run `geoalloc evaluate` on them: a "
            "run that was trained again needs a new score.",
        )
        reported = [run for run in reported if run.identity.protocol in scored]
    groups = sorted(
        variants_by_protocol(reported).values(),
        key=lambda group: ((own := group[0].identity).parameters, own.size, own.protocol),
    )
    names = protocol_names([[run for each in group for run in each.runs] for group in groups])
    comparisons = []
    for group, named in zip(groups, names, strict=True):
        protocol, candidates = group[0].identity.protocol, _baselines(group, config)
        baseline = candidates[0].name if len(candidates) == 1 else None
        variants = {each.name: each for each in sorted(group, key=lambda e: e.name != baseline)}
        others = [run for run in unreported if run.identity.protocol == protocol]
        own = [search for search in searches if search.protocol == protocol]
        comparisons.append(Comparison(named, variants, baseline, others, own, metric, config))
    if config.table:
        _require_one_cause([pairs for each in comparisons for pairs in each.blocks], config)
    return comparisons


def _baselines(variants: Collection[Variant], config: ReportConfig) -> list[Variant]:
    return [each for each in variants if matches(each.identity, "allocation", config.baseline)]


def _require_one_cause(groups: list[list[Pair]], config: ReportConfig) -> None:
    """Rules with one pair each can tell together what none can alone."""
    singles = [pairs[0] for pairs in groups if len(pairs) == 1]
    causes = dict(cause for pairs in (singles, *groups) for cause in second_causes(pairs))
    examples = (
        f"{column} ({a.columns.get(column, 'empty')} for {a.identity.allocation}, "
        f"{b.columns.get(column, 'empty')} for {b.identity.allocation})"
        for column, (a, b) in causes.items()
    )
    setting = shlex.quote(f"ignore=[{','.join([*config.ignore, *causes])}]")
    require(
        not causes,
        f"Paired runs of {config.table} differ in more than the rule: "
        f"{', '.join(examples)}. Compare runs that agree in these columns. If they are "
        f"part of the rule, or cannot change the result, add {setting}",
    )


def _paired_rules(comparison: Comparison) -> Iterator[dict[str, Any]]:
    """Each variant's seeds, sorted by what became of them, and the statistics of its pairs."""
    variants, baseline, runs = comparison.variants, comparison.baseline, comparison.runs
    names, seeds = [*variants], np.array(sorted({*runs.seed}), dtype=object)
    # Seeds by rules. A replicate repeats a seed, so it is never paired.
    places = pd.MultiIndex.from_product([seeds, names])
    grid = runs[runs.replicate == 0].set_index(["seed", "rule"]).reindex(places)
    score, outcome, block, run = (
        grid[key].to_numpy().reshape(len(seeds), -1) for key in ("score", "outcome", "block", "run")
    )
    partner = [0 if baseline else at for at in range(len(names))]  # the baseline, or else itself
    scored = ~np.isnan(score)
    both, alike = scored & scored[:, partner], block == block[:, partner]
    chosen = np.transpose([np.isin(seeds, _chosen_on(comparison, name)) for name in names])
    counts = both & alike & ~chosen
    masks = {
        "seeds": counts,
        "unpaired": scored & ~counts,
        "no_partner": scored & ~both,
        "unlike": both & ~alike,
        "chosen_on": scored & chosen,
        "scored": scored,
        "begun": pd.notna(outcome),
        "unscored": (outcome == "finished") & ~scored,
        **{state: outcome == state for state in ("diverged", "unfinished")},
    }
    expected = _expected_seeds(comparison)
    for at, (name, variant) in enumerate(variants.items()):
        own = {key: seeds[mask[:, at]].tolist() for key, mask in masks.items()}
        pairs = np.ix_(counts[:, at], [at, partner[at]])
        values, others = score[pairs].T.tolist()
        test = paired(values, others) if values and at != partner[at] else Paired(math.nan)
        unreported = (
            e for e in comparison.unreported if matches(e.identity, "allocation", variant.id)
        )
        yield {
            "rule": name,
            **{key: getattr(variant.identity, key) for key in ("size", "protocol", "allocation")},
            **{"variant": variant.identity.variant, "variant_label": variant.label},
            **{"widths": variant.identity.widths, "scaling": variant.identity.width_scaling},
            **own,
            "missing": sorted(expected[name] - {*own["begun"]}),
            "damaged": [each.identity.seed for each in variant.runs if each.disagreement],
            # A replicate or an unreported seed shows just as well that the rule can diverge.
            "ever_diverged": sorted(
                {e.identity.seed for e in (*variant.runs, *unreported) if e.outcome == "diverged"}
            ),
            "mismatched": differences([*map(tuple, run[pairs])]),
            "scores": dict(zip(own["scored"], score[scored[:, at], at].tolist(), strict=True)),
            "deltas": np.subtract(values, others).tolist(),
            **summary(values),
            **{key: math.nan if value is None else value for key, value in vars(test).items()},
        }


def summary(scores: Collection[float]) -> dict[str, float]:
    return {
        "n": len(scores),
        "loss": statistics.fmean(scores) if scores else math.nan,
        "loss_sd": statistics.stdev(scores) if len(scores) > 1 else math.nan,
    }


def _chosen_on(comparison: Comparison, name: str) -> list[int]:
    """The seeds on which a search chose this variant's widths, and which so flatter it."""
    own = comparison.variants[name].identity
    is_paired = comparison.baseline not in (None, name)
    if not is_paired or own.width_scaling != "none" or comparison.metric.kind == "speed":
        return []
    choices = (e for e in comparison.searches if e.widths == own.widths and not e.is_uniform)
    return [seed for choice in choices for seed in choice.exploration_seeds]


def _expected_seeds(comparison: Comparison) -> dict[str, set[int]]:
    """Each variant should have every other's seeds, but a search gives each shape its own."""
    planned = defaultdict(set)
    for search in comparison.searches:
        even = [sum(search.widths) // len(search.widths)] * len(search.widths)
        for widths in (even, *(shape.widths for shape in search.explored)):
            planned["none", *widths].update(search.exploration_seeds)
        for widths in (even, search.widths):
            planned["none", *widths].update(search.confirmation_seeds)
    own, unplanned = {}, set()
    for name, variant in comparison.variants.items():
        own[name] = planned[variant.identity.width_scaling, *variant.identity.widths]
        unplanned |= {run.identity.seed for run in variant.runs} - own[name]
    return {
        name: seeds if seeds and name != comparison.baseline else seeds | unplanned
        for name, seeds in own.items()
    }


def _add_verdicts(comparison: Comparison, rows: list[Row]) -> None:
    """Add Holm's correction over the protocol's rules, the verdicts, and the names to show."""
    base, effect = rows[0] if comparison.baseline else None, comparison.effect
    tested = {row.rule: row.p_value for row in rows if row.delta_sd > 0}
    corrected = dict(zip(tested, holm([*tested.values()]), strict=True))
    for row in rows:
        row.p_holm = corrected.get(row.rule, math.nan)
        row.seeds_needed, row.seeds_needed_holm = (
            seeds_needed(effect, row.delta_sd, ALPHA / tests) if row.rule in tested else None
            for tests in (1, len(tested))
        )
        is_judged = base and row is not base
        row.finding, row.condition = (
            _verdict(row, base, comparison.metric) if is_judged else ("", "")
        )
        row.verdict = row.finding + row.condition
        marks = "".join(mark for key, mark in MARKS.items() if getattr(row, key))
        row.marked = f"{row.rule} {marks}".strip()
        row.shown = with_label(row.marked, row.variant_label)
        with np.errstate(over="ignore"):  # a run can blow up and still end on a finite loss
            row.perplexity = float(np.exp(row.loss))
        row.baseline, row.baseline_variant = base and base.allocation, base and base.variant
        row.protocol_label, row.effect = comparison.named.label, effect
        row.filters = str(comparison.config.only)


def _verdict(row: Row, baseline: Row, metric: Metric) -> tuple[str, str]:
    """The finding, and the condition under which it holds."""
    if row.n and metric.is_exact:
        return EQUAL if not row.delta else BETTER if row.delta < 0 else WORSE, ""
    if not row.p_holm < ALPHA:
        return NOT_RESOLVED, ""
    condition = " where neither diverged" if row.ever_diverged or baseline.ever_diverged else ""
    if (lacking := {*row.begun} - {*row.seeds}) - {*row.diverged, *baseline.diverged}:
        condition += f", leaving out {len(lacking)} of its {len(row.begun)} runs"
    words = (BETTER, WORSE) if metric.has_direction else ("lower", "higher")
    return words[bool(metric.sign * row.delta > 0)], condition


def caveats(comparison: Comparison) -> list[str]:
    """What a reader must know before trusting the protocol's verdicts."""
    found = warnings_of_runs([*comparison.runs.run])
    for row in comparison.rows.values():
        name = row.rule
        for words, seeds in {
            f"† {name} diverged in": row.ever_diverged,
            f"? {name} has no score for": row.unscored,
            f"{name} is unfinished in": row.unfinished,
            f"{name} and the baseline differ in precision, so they are not paired in": row.unlike,
        }.items():
            found += [f"{words} {_seeds(seeds)}."] if seeds else []
        if row.mismatched:
            found.append(f"* {name} and the baseline also differ in {', '.join(row.mismatched)}.")
    return found + [
        f"The files of {run.folder} disagree, so it is left out: {run.disagreement}."
        for run in comparison.runs.run
        if run.disagreement
    ]


def no_baseline(comparison: Comparison) -> str:
    """Why the protocol has no baseline."""
    name, variants = comparison.config.baseline, comparison.variants.values()
    if candidates := _baselines(variants, comparison.config):
        choices = ", ".join(each.id for each in candidates)
        return f"{name} has several variants. Set baseline= to one of {choices}."
    choices = ", ".join(comparison.rules.allocation.unique())
    return (
        f"the baseline, {name}, has no run under this protocol. Train it, or set baseline= to "
        f"one of {choices}."
    )


def tests_section(comparison: Comparison) -> Section:
    """The paper's Table 1, the tests that we add, and the runs that they leave out."""
    metric, rules = comparison.metric, comparison.rules
    paper = {
        "rule": "{marked}",
        "n": "{n}",
        f"{metric.noun} ± sd": "{loss:{spec}} ± {loss_sd:{spec}}|{loss:{spec}}",
        **({"perplexity": "{perplexity:#.4g}"} if metric.in_nats else {}),
        "Δ": DELTA["Δ"],
        "1.96 interval": "{normal_low:+{spec}} to {normal_high:+{spec}}",
    }
    tests = {
        "rule": "{marked}",
        "paired sd": "{delta_sd:{spec}}",
        "95% t interval": DELTA["95% interval"],
        **{"p(t)": "{p_value:.2g}", "p(flip)": "{p_sign_flip:.2g}", "p Holm": "{p_holm:.2g}"},
        "seeds needed": "{seeds_needed:,} ({seeds_needed_holm:,})",
        "verdict": "{verdict}",
    }
    tables = [text_table(rules, paper, metric.spec)]
    tables += [text_table(rules[1:], tests, metric.spec)] if comparison.ranked else []
    notes = [*caveats(comparison), *_what_rules_are(comparison), *_left_out(comparison)]
    label = comparison.named.label
    return Section(comparison.title, [label] if label else [], tables=tables, notes=notes)


def _what_rules_are(comparison: Comparison) -> Iterator[str]:
    by_reference, by_widths = defaultdict(list), defaultdict(list)
    for name, variant in comparison.variants.items():
        own = variant.identity
        if variant.legend:
            yield variant.legend
        if own.width_scaling != "none" and own.width_scaling not in variant.label:
            yield f"{name} was trained with train.width_scaling={own.width_scaling}."
        by_widths[own.variant].append(name)
        if reference := own.rule.get("reference"):
            by_reference[str(reference)].append(name)
    for reference, names in by_reference.items():
        rules = f" for {', '.join(names)}" if len(by_reference) > 1 else ""
        yield f"The reference{rules} is {reference}."
    for names in by_widths.values():
        if len(names) > 1:
            yield f"{' and '.join(names)} have the same widths."


def _left_out(comparison: Comparison) -> Iterator[str]:
    metric, tested = comparison.metric, comparison.rules.p_holm.count()
    if not comparison.baseline:
        yield f"No deltas: {no_baseline(comparison)}"
    if 0 < tested < len(comparison.ranked):
        yield (
            f"The correction covers only {tested} of {len(comparison.ranked)} rules, since the "
            "others have no test yet."
        )
    for name, row in comparison.rows.items():
        for words, seeds in {
            f"{name} is missing": row.missing,
            f"{name} has no baseline to pair with for": row.no_partner,
            f"{name} is not paired where a search chose its widths, on": row.chosen_on,
        }.items():
            if seeds:
                yield f"{words} {_seeds(seeds)}."
        yield from _replicates(comparison.variants[name])
    for row in comparison.ranked:
        scores = comparison.rows[str(comparison.baseline)].scores
        if 0 < row.n < len(scores):
            mean = statistics.fmean(scores[seed] for seed in row.seeds)
            yield (
                f"{row.rule} is paired in {_seeds(row.seeds)}, where the baseline's {metric.noun} "
                f"is {mean:{metric.spec}}."
            )
        if row.delta_sd == 0 and not metric.is_exact:
            yield f"{row.rule} has the same Δ in every seed, which gives no interval."


def _replicates(variant: Variant) -> Iterator[str]:
    name, by_seed = variant.name, defaultdict(list)
    for run in variant.runs:
        if run.value is not None:
            by_seed[run.identity.seed].append(run)
        elif run.identity.replicate:
            status = "no score" if run.outcome == "finished" else run.outcome
            yield f"{name}, seed {run.identity.seed}, replicate {run.identity.replicate}: {status}."
    for seed, (first, *others) in by_seed.items():
        if others:
            values = [run.value for run in (first, *others) if run.value is not None]
            precision = ["precision"] * any(run.block != first.block for run in others)
            differing = ", ".join(precision + differences([(run, first) for run in others]))
            cause = f"Spread across {differing}" if differing else "Hardware noise"
            yield (
                f"{cause}: {counted(len(values), 'replicate')} of {name}, seed {seed}, have sd "
                f"{statistics.stdev(values):.2g} and range {max(values) - min(values):.2g}."
            )
        elif first.identity.replicate:
            yield f"{name}, seed {seed}, finished only as a replicate, which is never paired."


def _seeds(seeds: Sequence[int]) -> str:
    return f"seed{'s' * (len(seeds) > 1)} {', '.join(map(str, seeds))}"


def settings_section(comparison: Comparison) -> Section:
    """Each rule's widths with the settings behind them, and the protocol's settings."""
    rows = [
        {
            "rule": name,
            "widths": spaced(variant.identity.widths),
            # Several settings may have led to the same widths.
            "settings": "; or ".join({settings_text(e.identity.rule): 0 for e in variant.runs}),
        }
        for name, variant in comparison.variants.items()
    ]
    # The stored keys that end in "recipe" number our own formats, and are not the user's recipe.
    shown = {k: v for k, v in comparison.named.settings.items() if not k.endswith("recipe")}
    optimizer = shown.get("train.optimizer", "adamw")
    if "recipe" in comparison.named.settings and (CONF / f"recipe/{optimizer}.yaml").exists():
        shown = {"recipe": optimizer} | shown
    parameters = comparison.identity.parameters
    notes = [f"The model has {parameters:,} parameters."] * bool(parameters)
    notes += [f"Protocol: {settings_text(shown)}"] * bool(shown)
    return Section("Widths and settings", tables=[pd.DataFrame(rows)], notes=notes)
