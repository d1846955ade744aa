"""What else differs within pairs of runs, besides the rule.

No name tells a table's settings from its measurements, but a setting holds steady from seed to
seed, and a measurement scatters. A rounded measurement may repeat, but then lies near its partner.
"""

import math
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

from geoalloc.runs import Run

SAME_BUDGET = 0.02  # other frameworks round their widths, so totals may differ by this share
_NEAR = 0.1
# How far a run came. `steps` and `tokens` may be the plan, so they do not show it.
PROGRESS = re.compile(
    r"(?i)(_|(trainer[_/])?global_|last_|final_)?(step|iter(_num|ation)?|tokens_seen)"
)

Pair = tuple[Run, Run]


def second_causes(pairs: Sequence[Pair]) -> Iterator[tuple[str, Pair]]:
    """The columns that hold steady over the pairs, yet differ within them, each with an example."""
    for column, unequal in _unequal(pairs).items():
        far = [pair for pair in unequal if _is_far(column, pair)]
        repeats = Counter(_values(column, pair) for pair in far).values()
        steady = [_is_steady(column, side) for side in zip(*pairs, strict=True)]
        if (
            (all(steady) and unequal[1:])
            or (any(steady) and far[1:])
            or 2 * sum(count for count in repeats if count > 1) > len(unequal)
            or (far and PROGRESS.fullmatch(column))  # one loss is from mid-run
        ):
            yield column, (far or unequal)[0]


def differences(pairs: Sequence[Pair]) -> list[str]:
    """All that differs within some pair, but for the columns that scatter as measurements do."""
    circumstances = [(a.circumstances, b.circumstances) for a, b in pairs]
    found = [key for own, other in circumstances for key in own if own[key] != other[key]]
    for column, unequal in _unequal(pairs).items():
        is_rare = len(unequal) == 1 or 2 * len(unequal) <= len(pairs)
        if is_rare or _sides_lie_apart(column, pairs):
            found.append(column)
    return list(dict.fromkeys(found))


def _values(column: str, runs: Sequence[Run]) -> tuple[Any, ...]:
    return tuple(run.columns.get(column) for run in runs)


def _is_steady(column: str, side: Sequence[Run]) -> bool:
    return len({run.folder for run in side}) > 1 and len({*_values(column, side)}) == 1


def _is_far(column: str, pair: Pair) -> bool:
    own, other = _values(column, pair)
    return not (_are_numbers(own, other) and math.isclose(own, other, rel_tol=_NEAR))


def _sides_lie_apart(column: str, pairs: Sequence[Pair]) -> bool:
    """As do rates that were tuned for each seed, or commands that hold the seed."""
    sides = [
        {_without(run.identity.seed, run.columns.get(column)) for run in side}
        for side in zip(*pairs, strict=True)
    ]
    if not _are_numbers(*sides[0], *sides[1]):
        return min(map(len, sides)) == 1
    lower, upper = sorted(sides, key=min)
    return max(lower) < min(upper) and not math.isclose(max(lower), min(upper), rel_tol=_NEAR)


def _are_numbers(*values: object) -> bool:
    return all(isinstance(value, int | float) for value in values)


def _unequal(pairs: Sequence[Pair]) -> dict[str, list[Pair]]:
    found: dict[str, list[Pair]] = {}
    for a, b in pairs:
        for column in a.columns | b.columns:
            own, other = _values(column, (a, b))
            if _are_numbers(own, other):
                is_budget = PROGRESS.fullmatch(column) or re.search(r"(?i)param(eter)?s", column)
                alike = math.isclose(own, other, rel_tol=SAME_BUDGET if is_budget else 0)
            else:
                alike = own == other or _without_rule(own, a) == _without_rule(other, b)
            if not alike:
                found.setdefault(column, []).append((a, b))
    return found


def _without_rule(value: Any, run: Run) -> Any:
    """`out/cosine` and `out/uniform` only restate the rule, as does a second list of widths."""
    if re.findall(r"\d+", str(value)) == [*map(str, run.identity.widths)]:
        return ""
    return _without(run.identity.allocation.casefold(), value)


def _without(word: object, value: Any) -> Any:
    if not isinstance(value, str):
        return value
    name = re.escape(str(word).replace("-", "_"))
    return re.sub(rf"(?<![^\W_]){name}(?![^\W_])", "", value.replace("-", "_"))
