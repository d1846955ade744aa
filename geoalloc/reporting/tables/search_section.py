"""A search's verdict, which rests on its confirmation seeds alone."""

from collections.abc import Iterator
from pathlib import Path

from geoalloc.reporting.tables.section import Section, interval
from geoalloc.searches import Choice, Search


def search_section(folder: Path, choice: Choice, searches: int) -> Section:
    """`searches` is the number of them in its protocol."""
    title = f"Search {folder.name}, in protocol {choice.protocol}"
    return Section(title, [search_verdict(choice)], notes=list(_notes(choice, searches)))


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
