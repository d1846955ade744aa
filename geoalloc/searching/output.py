"""What `geoalloc search` prints."""

from collections.abc import Iterator
from pathlib import Path

from geoalloc.searching.stored import Prediction, Search
from geoalloc.terminal import console, print_notes, print_table

_DESCRIBED = 0.8  # the least share of a rule's unevenness that tilt and bow should hold


def print_search(search: Search, command: str, others: int, path: Path) -> None:
    """`others` is the number of further searches in its protocol."""
    out = console()
    out.print(f"Search of size {search.size}, protocol {search.protocol}. Δ is the loss minus")
    out.print("uniform's, in nats, so a gain is negative.\n")
    out.print(f"Explored on seeds {_listed(search.exploration_seeds)}:")
    rows = [
        [*_signed(each.tilt, each.bow), _nats(each.delta), _listed(each.widths)]
        for each in search.explored[1:]
    ]
    print_table(out, ["tilt", "bow", "Δ", "widths"], rows, text="widths")
    if search.predictions:
        source = f", with widths from {search.reference}" if search.reference else ""
        out.print(f"\nPredicted from those runs alone{source}:")
        rows = [*map(_predicted, sorted(search.predictions, key=lambda each: each.delta))]
        print_table(out, ["rule", "tilt", "bow", "Δ", "95% interval", ""], rows, text="rule")
    out.print()
    print_notes(out, _notes(search, others))
    out.print()
    print_notes(out, [_verdict(search)])
    if search.confirmed:
        out.print(f"Widths: {_listed(search.widths)}\nTrain them with:", soft_wrap=True)
        out.print(f"  {command}", soft_wrap=True)
    out.print(f"Search: {path}", soft_wrap=True)


def _predicted(rule: Prediction) -> list[str]:
    marks = "*" * (not rule.inside) + "†" * (rule.share < _DESCRIBED)
    interval = f"{_nats(rule.t_low)} to {_nats(rule.t_high)}"
    return [rule.allocation, *_signed(rule.tilt, rule.bow), _nats(rule.delta), interval, marks]


def _notes(search: Search, others: int) -> Iterator[str]:
    if not all(rule.inside for rule in search.predictions):
        yield "* lies outside the explored circle, so its prediction is an extrapolation."
    if any(rule.share < _DESCRIBED for rule in search.predictions):
        yield f"† has under {_DESCRIBED:.0%} of its unevenness in tilt and bow, which the fit sees."
    if search.basis == "observed":
        yield (
            f"The fit is not used, since {search.fit_fault}. So no rule gets a prediction, and the "
            "choice is the best shape observed."
        )
    if not search.is_uniform:
        tilt, bow = _signed(search.tilt, search.bow)
        hoped = f" The fit said {_nats(search.fit_delta)}, which flatters its own choice."
        yield f"Chose tilt {tilt} and bow {bow}.{hoped if search.basis == 'fit' else ''}"
    if search.confirmed and search.on_rim:
        yield f"It lies on the rim, so a search.radius above {search.radius:g} may find more."
    if others:
        yield (
            f"This protocol has {others + 1} searches. Each has a 2.5% chance of confirming a gain "
            "that is not there, so report them all."
        )


def _verdict(search: Search) -> str:
    if search.is_uniform:
        return "No gain confirmed: uniform looked best, so there was nothing to confirm."
    seeds = f"on the fresh seeds {_listed(search.confirmation_seeds)}"
    if search.diverged:
        return f"No gain confirmed: {search.diverged} of the runs {seeds} diverged."
    interval = "no interval, since the differences are all equal"
    if search.t_high is not None:
        interval = f"95% interval {_nats(search.t_low)} to {_nats(search.t_high)}"
    found = f"Δ = {_nats(search.delta)} ({interval}) {seeds}."
    if search.confirmed:
        return f"Gain confirmed: {found}"
    return (
        f"No gain confirmed: widths {_listed(search.widths)} gave {found} That bounds this shape, "
        "not all shapes."
    )


def _nats(value: float | None) -> str:
    return "diverged" if value is None else f"{value:+.4f}"


def _signed(*values: float) -> list[str]:
    return [f"{value:+.2f}" for value in values]


def _listed(values: list[int]) -> str:
    return " ".join(map(str, values))
