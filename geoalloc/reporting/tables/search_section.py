"""A search's verdict, which rests on its confirmation seeds alone."""

from collections.abc import Iterator
from pathlib import Path

from geoalloc.reporting.comparisons.follow_up import FollowUp
from geoalloc.reporting.tables.section import Section, interval
from geoalloc.searching.stored import Choice, Search
from geoalloc.stats.paired import Paired


def search_section(
    folder: Path, choice: Choice, verdict: str, searches: int, others: list[FollowUp]
) -> Section:
    """`searches` is the number of them in its protocol. `others` share its fresh seeds."""
    title = f"Search {folder.name}, in protocol {choice.protocol}"
    notes = list(_notes(choice, searches))
    if others:
        notes.append(
            "The other rules are compared on the fresh seeds alone, by 95% t intervals that are "
            "not corrected for their number."
        )
    sentences = [verdict, *map(_follow_up, others)]
    return Section(title, sentences, notes=notes)


def _follow_up(rule: FollowUp) -> str:
    sides = {"uniform": rule.against_uniform, "the search's choice": rule.against_choice}
    against = ", and ".join(_against(*side) for side in sides.items())
    said = [f"On {rule.seeds} of those seeds, {rule.name} is {against}."]
    if rule.diverged:
        said.append(f"That leaves out {rule.diverged} of its runs, which diverged.")
    if miss := rule.miss:
        said.append(
            f"The exploration had predicted {miss.predicted:+.4f} against uniform, and the result "
            f"differs from that by {miss.value:+.4f} ({interval(miss.low, miss.high)})."
        )
    return " ".join(said)


def _against(other: str, test: Paired) -> str:
    if test.t_low is None or test.t_high is None:
        return f"at {test.delta:+.4f} nats against {other}, with no interval"
    finding = "not resolved against"
    if test.t_high < 0 or test.t_low > 0:
        finding = "better than" if test.delta < 0 else "worse than"
    return f"{finding} {other} ({test.delta:+.4f} nats, {interval(test.t_low, test.t_high)})"


def search_verdict(choice: Choice) -> str:
    widths = " ".join(map(str, choice.widths))
    shape = f"widths {widths} (tilt {choice.tilt:+z.3f}, bow {choice.bow:+z.3f})"
    if choice.is_uniform:
        return "No gain confirmed: the search chose uniform widths."
    if not isinstance(choice, Search):
        return f"No verdict yet: the search chose {shape}, and has not finished confirming them."
    if choice.diverged or choice.delta is None:
        return f"No gain confirmed: {choice.diverged} of the runs that tested {shape} diverged."
    limits = "no interval"
    if choice.t_low is not None:
        limits = f"95% t interval {interval(choice.t_low, choice.t_high)}"
    outcome = "Gain confirmed" if choice.confirmed else "No gain confirmed"
    return (
        f"{outcome}: against uniform, {shape} "
        f"give {choice.delta:+.4f} nats ({limits}, {len(choice.confirmation_seeds)} fresh seeds)."
    )


def _notes(choice: Choice, searches: int) -> Iterator[str]:
    how = "by the fit" if choice.basis == "fit" else "as the best that was observed"
    yield (
        f"The shape was chosen {how}, within a radius of {choice.radius:g}, on seeds "
        f"{', '.join(map(str, choice.exploration_seeds))}."
    )
    if isinstance(choice, Search) and choice.t_low is not None:
        correction = "It is one test, chosen beforehand, so it needs no correction."
        if searches > 1:
            correction = (
                f"It is not corrected for this protocol's {searches} searches, each of which has "
                "a 2.5% chance of confirming a gain that is not there."
            )
        yield f"{correction} Its interval bounds that one shape, not all shapes."
