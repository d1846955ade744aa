"""What else differs within pairs of runs, besides the rule.

No name tells a table's settings from its measurements, but a setting holds steady from seed to
seed, and a measurement scatters.
"""

import math
import re
from collections import Counter
from collections.abc import Iterator, Sequence

from geoalloc.runs import Run

SAME_BUDGET = 0.02  # other frameworks round their widths, so totals may differ by this share

Pair = tuple[Run, Run]


def second_causes(pairs: Sequence[Pair]) -> Iterator[tuple[str, Pair]]:
    """The columns that hold steady over the pairs, yet differ within them, each with an example."""
    for column, unequal in _unequal(pairs).items():
        counts = Counter((a.columns.get(column), b.columns.get(column)) for a, b in unequal)
        repeated = sum(count for count in counts.values() if count > 1)
        if 2 * repeated > len(unequal) or (unequal[1:] and _is_steady(column, pairs, runs=3)):
            yield column, unequal[0]


def differences(pairs: Sequence[Pair]) -> list[str]:
    """All that differs within some pair, but for the columns that scatter as measurements do."""
    circumstances = [(a.circumstances, b.circumstances) for a, b in pairs]
    found = [key for own, other in circumstances for key in own if own[key] != other[key]]
    for column, unequal in _unequal(pairs).items():
        if len(unequal) == 1 or 2 * len(unequal) <= len(pairs) or _is_steady(column, pairs, runs=2):
            found.append(column)
    return list(dict.fromkeys(found))


def _is_steady(column: str, pairs: Sequence[Pair], runs: int) -> bool:
    """Whether one side has the same value throughout, in that many runs at least."""
    sides = ({r.folder: r.columns.get(column) for r in side} for side in zip(*pairs, strict=True))
    return any(
        len(side) >= runs and len({*side.values()}) == 1 and None not in side.values()
        for side in sides
    )


def _unequal(pairs: Sequence[Pair]) -> dict[str, list[Pair]]:
    found: dict[str, list[Pair]] = {}
    for a, b in pairs:
        for column in a.columns | b.columns:
            own, other = a.columns.get(column), b.columns.get(column)
            if isinstance(own, str) and isinstance(other, str):
                alike = own == other or _without_rule(own, a) == _without_rule(other, b)
            elif isinstance(own, int | float) and isinstance(other, int | float):
                is_count = re.search(r"param(eter)?s", column.casefold())  # it follows the widths
                alike = math.isclose(own, other, rel_tol=SAME_BUDGET if is_count else 0)
            else:
                alike = False
            if not alike:
                found.setdefault(column, []).append((a, b))
    return found


def _without_rule(text: str, run: Run) -> str:
    """`out/cosine` and `out/uniform` only restate the rule, as does a second list of widths."""
    own = run.identity
    if re.findall(r"\d+", text) == [*map(str, own.widths)]:
        return ""
    name = re.escape(own.allocation.casefold().replace("-", "_"))
    return re.sub(rf"(?<![^\W_]){name}(?![^\W_])", "", text.replace("-", "_"))
