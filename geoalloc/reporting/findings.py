"""All that one report finds, laid out as its sections and its CSV files."""

import math
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path

import pandas as pd

from geoalloc.allocation.measurements import Profile
from geoalloc.evaluation.stored import RATE
from geoalloc.plans import with_planned
from geoalloc.reporting.answer import (
    UNFINISHED,
    Answer,
    Waiting,
    best_shape_section,
    climbing_answer,
    ladder_answer,
    overall_answer,
    protocol_answer,
)
from geoalloc.reporting.comparison import (
    DELTA,
    NOT_RESOLVED,
    Comparison,
    Row,
    caveats,
    compare,
    settings_section,
    tests_section,
)
from geoalloc.reporting.fit import Fit, fit_section, predictions
from geoalloc.reporting.metric import Metric
from geoalloc.reporting.searches import find_ladders, in_table, search_section
from geoalloc.reporting.section import Section, counted, text_table
from geoalloc.reporting.series import (
    FLOP_KEYS,
    WORTH,
    best_rows,
    differ_as_rungs,
    find_series,
    series_section,
    setting_of,
    training_compute,
    varying_keys,
    worth_notes,
    worth_sentence,
)
from geoalloc.reporting.settings import ReportConfig
from geoalloc.reporting.sheets import COLUMNS, FORMAT, Record, Sheet, result_sheet, run_record
from geoalloc.runs import Run
from geoalloc.searching.stored import Search, find_choices

MOST_MAPS = 6
_MOST_ROWS, _MOST_CAVEATS = 16, 6  # on the first screen

# By the name of the figure's files: a heading and a caption.
FIGURES = {
    "forest": ("Paired differences", ""),
    "worth": (
        "What the gain is worth, and whether it lasts",
        "A worth of +10% means that the baseline needs 10% more compute to match the rule. The "
        "intervals take the baseline's curve as exact. The trend is a straight line in log "
        "compute, so it cannot show a gain that holds here and falls away later.",
    ),
    "surface": (
        "The best shape, by the fit of all runs",
        "Blue is better, or lower if the metric has no known direction. Each colour "
        "has its own scale. The colours are for shapes made of tilt and bow alone, and the "
        "pale ones, outside the explored region, are extrapolated.",
    ),
    "delta_curves": (
        "Δ during training",
        "Checks read a fixed part of the validation set, so a curve need not end on the table's Δ.",
    ),
    "widths": ("Widths by depth", "The rules of a protocol share one total width."),
    "across": (
        "Across protocols",
        "Each Δ is paired within its own protocol. A grey dot is one seed, and a star is the best "
        "rate.",
    ),
    "loss_curves": ("Loss during training", "Means over the seeds of each rule's row."),
    "profiles": ("Work profiles", "As the paper's Figure 2, for each model measured in this root."),
    "diagnostics": (
        "Diagnostics",
        "As the paper's Figure 1, for each model diagnosed in this root.",
    ),
}
_UNKNOWN_AT_ZERO = ("parameters", "steps", "tokens", "microbatch", "seconds", "val_tokens")


class Findings:
    def __init__(
        self, config: ReportConfig, metric: Metric, runs: Sequence[Run], profiles: Sequence[Profile]
    ) -> None:
        self.config, self.metric, self.runs = config, metric, runs
        searches = find_choices(config.root_path)
        if config.table:
            searches = {folder: in_table(each, runs) for folder, each in searches.items()}
        self.ladders = find_ladders(config.root_path)
        self.comparisons = comparisons = compare(runs, config, metric, searches.values())
        self.by_protocol = {each.identity.protocol: each for each in comparisons}
        # A search's verdict is about val_loss. It outlives its runs, but a table is not its root.
        with_runs = {run.identity.protocol for run in runs}
        self.searches = {
            folder: each
            for folder, each in searches.items()
            if metric.is_val_loss
            and (
                each.protocol in self.by_protocol
                or not (config.table or each.protocol in with_runs)
            )
        }
        self.waiting = _waiting(runs, config) if metric.is_val_loss or config.table else {}
        self.fits = {each: Fit(each) for each in comparisons}
        self.predictions = predictions([*self.fits.values()], profiles)
        self.series = find_series(comparisons)
        self.answers = {
            each: protocol_answer(self.fits[each], self.waiting.get(each.identity.protocol))
            for each in _lead_first(comparisons)
        }
        self.rungs = {e for e in comparisons if any(x.holds(e) for x in self.ladders.values())}
        # The runs that tuned a ladder's rates are shown only in their series.
        compared = [
            each for each in self.answers if len(each.variants) > 1 or each not in self.rungs
        ]
        self.lead_first = compared or [*self.answers]
        self.tested: list[tuple[Comparison, Row]] = []  # the rows behind a ladder's answer
        self.answer = self._follow_ladders() or overall_answer(self.answers, self.series)

    def _follow_ladders(self) -> Answer | None:
        """Give each rung its ladder's answer, and return the one that leads the report, if any."""
        ended: list[Answer] = []
        settled: set[Comparison] = set()
        for folder, ladder in self.ladders.items():
            choice = self.searches.get(folder)
            lowest = choice and self.by_protocol.get(choice.protocol)
            if not (isinstance(choice, Search) and lowest):
                continue
            if answer := ladder_answer(ladder, choice, lowest):
                # Another ladder may have the same rungs, with another recipe or corpus.
                kin = [each for each in self.answers if differ_as_rungs(each, lowest)]
                self.tested = self.tested if ended else ladder.tested(kin)
                ended.append(answer)
                own = set(filter(ladder.holds, kin)) - settled
                self.answers |= dict.fromkeys(own, answer)
                settled |= own
        for ladder in (each for each in self.ladders.values() if not each.forecast):
            for each in filter(ladder.holds, self.rungs - settled):
                if self.answers[each].verdict != UNFINISHED:
                    self.answers[each] = climbing_answer(ladder)
        if not ended:
            return None
        notes = [f"Another search says: {each.sentences[0]}" for each in ended[1:]]
        for each in [e for e in self.lead_first if e.has_pairs and e not in settled][:1]:
            first = self.answers[each].sentences[0]
            notes.append(f"Outside that search, at {each.named.short}: {first}")
        return replace(ended[0], notes=[*ended[0].notes, *notes])

    @cached_property
    def record(self) -> Record:
        """The content of answer.json."""

        def said(answer: Answer) -> Record:
            words = {"answer": " ".join(answer.sentences), "command": answer.command or None}
            return {"verdict": answer.verdict, "rule": answer.rule} | words

        protocols = [
            {"size": each.identity.size, "protocol": each.identity.protocol}
            | said(self.answers[each])
            | {"best_widths": fit.best and fit.best.widths}
            | {"best_tilt": fit.best and fit.best.point.tilt}
            | {"best_bow": fit.best and fit.best.point.bow}
            for each, fit in self.fits.items()
        ]
        trends = [
            {"series": each.title, "rule": name, "fades": each.fades(name)}
            | dict(zip(("slope", "slope_low", "slope_high"), line.slope, strict=True))
            for each in self.series
            for name in each.worths
            if (line := each.trend(name)) and not math.isnan(line.slope.low)
        ]
        named = {"metric": self.metric.name, "baseline": self.config.baseline}
        lists = {"target_widths": self.answer.target_widths, "protocols": protocols}
        return named | said(self.answer) | lists | {"trends": trends}

    @property
    def mapped(self) -> list[Fit]:
        """The usable fits, the answer's first."""
        return [self.fits[each] for each in self.lead_first if self.fits[each].region]

    @cached_property
    def first_screen(self) -> Section:
        """The answer, each protocol's best rules, and what qualifies them."""
        answer, several = self.answer, len(self.comparisons) > 1
        title = f"Does the allocation of FFN width help{self.metric.in_title}?"
        if not self.comparisons:
            return Section(title, answer.sentences)
        table, legend = self._short_table()
        found = [
            f"{each.named.short}: " * several + note
            for each in self.lead_first
            for note in caveats(each)
        ]
        if (more := len(found) - _MOST_CAVEATS) > 0:
            found[_MOST_CAVEATS:] = [f"The details have {counted(more, 'more such note')}."]
        notes = [*legend, *answer.notes, *self._scope(), *found]
        return Section(title, answer.sentences, answer.command, ["forest"], [table], notes)

    def _short_table(self) -> tuple[pd.DataFrame, list[str]]:
        """The best rules with their verdicts, or without pairs each rule's mean. And its legend."""
        metric, legend = self.metric, []
        # Where a protocol lies in several series, the longest gives its worth.
        worths = {
            (row.protocol, row.rule): row.compute_share
            for each in sorted(self.series, key=lambda each: len(each.points))
            for own in each.worths.values()
            for row in own.itertuples()
        }
        columns = {"rule": "{shown}"} | ({"protocol": "{short}"} if self.comparisons[1:] else {})
        if self.tested:  # a ladder's one shape, whose rates and tilt would crowd the table
            columns = {"rule": "{marked}", "protocol": "{size}"}
        if members := self.tested or best_rows(self.lead_first, _MOST_ROWS):
            total = sum(len(each.ranked) for each in self.comparisons if each.has_pairs)
            columns |= {"n": "{n}"} | DELTA | ({"worth": WORTH} if worths else {})
            columns["verdict"] = "{verdict}"
            baseline, side = self.lead_first[0].baseline, "Above" if metric.sign < 0 else "Below"
            legend.append(
                f"Δ is the {metric.with_unit(metric.subject)} minus {baseline}'s, on n seeds."
                + f" {side} 0 is better." * metric.has_direction
            )
            legend += [f"Worth is the extra compute that {baseline} needs to match."] * bool(worths)
            if any(e.finding == NOT_RESOLVED and e.t_low * e.t_high > 0 for _, e in members):
                legend.append(
                    "Verdicts allow for the number of rules, so an interval can miss 0 while its "
                    "rule is not resolved."
                )
        else:
            members = [(each, row) for each in self.lead_first for row in each.rows.values()]
            total, members = len(members), members[:_MOST_ROWS]
            columns |= {"n": "{n}", metric.noun: "{loss:{spec}}", "sd": "{loss_sd:{spec}}"}
        if more := total - len(members):
            legend.append(f"report.html and deltas.md have {counted(more, 'more row')}.")
        rows = pd.DataFrame(
            vars(row)
            | {"short": each.named.short, "compute_share": worths.get((row.protocol, row.rule))}
            for each, row in members
        )
        return text_table(rows, columns, metric.spec), legend

    def _scope(self) -> Iterator[str]:
        """What the answer leaves out, or takes on trust."""
        config, metric = self.config, self.metric
        lead = [each.identity.protocol for each in self.lead_first[:1]]
        if runs := sum(own.runs for key, own in self.waiting.items() if key not in lead):
            yield f"Other protocols have {counted(runs, 'run')} still to finish."
        if metric.measure.unit == RATE:
            yield (
                "These rates were timed one after another, so Δ holds any change in the machine's "
                f"load. metric={metric.name}_ratio does not."
            )
        chosen = config.only.select(
            (run.identity for run in self.runs), lambda run: run, config.baseline
        )
        if unscored := {
            f"{e.size}-{e.protocol}" for e in chosen if e.protocol not in self.by_protocol
        }:
            yield f"Protocols without a score are left out: {', '.join(sorted(unscored))}."
        if config.ignore:
            yield f"As asked, paired runs may differ in {', '.join(config.ignore)}."
        if config.only.chosen:
            yield f"Only runs with {config.only} are reported, and corrected for."

    def sections(self, figures: Mapping[str, Path]) -> list[Section]:
        """The answer, then what bears on it, and then the details, which are folded."""

        def figure(name: str, parts: Sequence[Section] = (), folded: bool = False) -> list[Section]:
            title, caption = FIGURES[name]
            shown = Section(title, figures=[name], notes=[caption], parts=parts, folded=folded)
            return [shown] if name in figures else []

        def led_by(name: str, parts: Sequence[Section]) -> list[Section]:
            """The first part's words stand above the figure, and the other parts below it."""
            (title, caption), first = FIGURES[name], parts[0]
            notes = [caption, *first.notes]
            title += f": {first.title}" * bool(parts[1:])
            return [Section(title, first.sentences, first.command, [name], (), notes, parts[1:])]

        worths = [
            Section(e.title, [worth_sentence(e, name) for name in e.followed], notes=worth_notes(e))
            for e in self.series
            if e.worths
        ]
        # A sweep that is under way or a ladder has its own next step.
        busy = self.rungs | {e for e, own in self.answers.items() if own.verdict == UNFINISHED}
        shapes = [best_shape_section(e, e.comparison not in busy) for e in self.mapped[:MOST_MAPS]]
        return [
            self.first_screen,
            *(led_by("worth", worths) if worths else []),
            *self.search_sections.values(),
            *(led_by("surface", shapes) if shapes else []),
            *figure("delta_curves"),
            *figure("widths"),
            *map(self._details, self.lead_first),
            *figure("across", [*map(series_section, self.series)], folded=True),
            *(
                each
                for name in ("loss_curves", "profiles", "diagnostics")
                for each in figure(name, folded=True)
            ),
            *([Section("Method", self._method(), folded=True)] if self.comparisons else []),
        ]

    @cached_property
    def search_sections(self) -> dict[Path, Section]:
        counts, sections = Counter(choice.protocol for choice in self.searches.values()), {}
        for folder, choice in self.searches.items():
            runs, ladder = self.by_protocol.get(choice.protocol), self.ladders.get(folder)
            sections[folder] = search_section(folder, choice, runs, counts[choice.protocol], ladder)
        return sections

    @cached_property
    def _tests(self) -> dict[Comparison, Section]:
        return {each: tests_section(each) for each in self.comparisons}

    def _details(self, comparison: Comparison) -> Section:
        tests, fit, answer = (
            self._tests[comparison],
            self.fits[comparison],
            self.answers[comparison],
        )
        parts = [fit_section(fit, self.predictions[fit]), settings_section(comparison)]
        several = len(self.comparisons) > 1  # or its answer is the first screen's
        return Section(
            f"Details: {tests.title}" + f" ({answer.verdict})" * several,
            [*tests.sentences, *(answer.sentences if several else ())],
            answer.command * several,
            tables=tests.tables,
            notes=tests.notes,
            parts=[*filter(None, parts)],
            folded=True,
        )

    @property
    def paper_tables(self) -> list[Section]:
        """The paper's Table 1 for each protocol, with the legend that it needs to stand alone."""
        legend = [self._table_legend(), *self._scope()] if self.comparisons else []
        return [
            Section(each.title, each.sentences, tables=each.tables, notes=[*legend, *each.notes])
            for each in self._tests.values()
        ]

    def _table_legend(self) -> str:
        metric, what = self.metric, "Loss is in nats,"
        if not metric.is_val_loss:
            what = (
                f"{metric.name} is the {metric.with_unit(metric.noun)} for {metric.about}, averaged"
            )
        effect = f"{metric.effect(self.config.effect):g} {metric.measure.unit}".strip()
        return (
            f"{what} over n paired seeds. Δ is the rule minus the baseline. The 1.96 interval is "
            "the paper's, and too narrow for few seeds. p(t) is the paired t test, p(flip) the "
            "sign-flip test, and p Holm is p(t) corrected for the tests in its table. Seeds needed "
            f"are those that find {effect} with 80% power, in one test (and after that correction)."
        )

    def _method(self) -> list[str]:
        verdicts = (
            "Each run is paired with the baseline's run of the same seed. A rule is better or "
            "worse if its paired t test gives p < 0.05, after Holm's correction for the protocol's "
            "rules. Otherwise it is not resolved, which does not mean equal. The intervals are not "
            "corrected, so one can miss 0 while its rule is not resolved."
        )
        if self.metric.is_exact:
            verdicts = "Memory is counted and not sampled, so its verdicts need no test and no fit."
        fit = (
            f"The pooled fit is {self.metric.noun} = seed effect + b1 × tilt + b2 × bow + b3 × "
            "unevenness. Tilt above 0 is wider late, bow above 0 is wider at both ends, and "
            "unevenness is any departure from equal widths. Share is the part of a rule's "
            "unevenness that tilt and bow hold: where it is low, the fit knows little of the rule."
        )
        return [verdicts, self._table_legend(), *[fit] * bool(self.mapped)]

    @cached_property
    def sheets(self) -> dict[str, Sheet]:
        """By the name of the CSV file."""
        frames = {
            "deltas": [fit.trained for fit in self.fits.values()],
            "surface": [fit.terms for fit in self.fits.values()],
            "predictions": [*self.predictions.values()],
            "across": [each.levels for each in self.series],
        }
        sheets = {name: result_sheet(name, own, self.metric) for name, own in frames.items()}
        # With the settings in which protocols differ, so that `table=` can read the runs back.
        settings = [key for key in varying_keys(self.comparisons) if "." in key]
        if any(key.startswith("size.") for key in settings):  # the rest of what gives their FLOPs
            shared = self.comparisons[0].identity.protocol_settings
            settings += [key for key in FLOP_KEYS if key in shared and key not in settings]
        columns = (
            *COLUMNS["runs"],
            *settings,
            *["metric", "score"] * (not self.metric.is_val_loss),
        )
        runs = [run for each in self.comparisons for run in _run_records(each, settings)]
        return sheets | {"runs": Sheet(columns, runs)}


def _lead_first(comparisons: Sequence[Comparison]) -> list[Comparison]:
    """Those with pairs, from the most compute down. At equal compute, the best baseline leads."""
    compute = training_compute(comparisons)[0]
    losses = pd.Series(
        [e.metric.sign * next(iter(e.rows.values())).loss for e in comparisons]
    ).fillna(math.inf)
    ranks = {e: (not e.has_pairs, -compute[at], losses[at]) for at, e in enumerate(comparisons)}
    return sorted(comparisons, key=ranks.__getitem__)


def _waiting(runs: Sequence[Run], config: ReportConfig) -> dict[str, Waiting]:
    """By protocol: the runs that have not ended, with those that a sweep has still to begin."""
    runs, plans = (runs, []) if config.table else with_planned(config.root_path, [*runs])
    chosen = config.only.select(runs, lambda run: run.identity, config.baseline)
    counts = Counter(run.identity.protocol for run in chosen if not run.result)
    resume = {run.protocol: plan.command for plan in reversed(plans) for run in plan.runs}
    return {key: Waiting(count, resume.get(key, "")) for key, count in counts.items()}


def _run_records(comparison: Comparison, settings: Sequence[str]) -> Iterator[Record]:
    shared = {key: setting_of(comparison, key) for key in settings}
    shared |= {"size": comparison.identity.size, "format": FORMAT}
    shared |= {"data.source": comparison.named.corpus} if comparison.named.corpus else {}
    for name, row in comparison.rows.items():
        for run in comparison.variants[name].runs:
            own = run_record(run) | {
                "widths": row.widths,
                "metric": comparison.metric.name,
                "score": run.value,
            }
            yield own | {key: own.get(key) or None for key in _UNKNOWN_AT_ZERO} | shared
        keys = {key: getattr(row, key) for key in ("protocol", "allocation", "variant")}
        for seed in row.missing:
            yield keys | {"seed": seed, "replicate": 0, "status": "missing"} | shared
