"""Where to write the labels of a crowded scatter plot, so that each can be read."""

from collections.abc import Sequence

import numpy as np
from matplotlib.textpath import TextPath
from matplotlib.transforms import Bbox

Point = tuple[float, float]

_SIDES = ((0, 1), (0, -1), (1, 0), (-1, 0), (1, 1), (-1, 1), (1, -1), (-1, -1))
_GAPS = (4.5, 13, 22, 31)
NEAR = _GAPS[0]


def label_places(
    labels: Sequence[tuple[str, Point]], marks: Sequence[Point], size: float, reach: float
) -> list[tuple[Point, float]]:
    """Each label's offset from its point, and the gap between the two.

    Lengths are in printer's points, from the centre of the axes.
    In turn, each takes the nearest place within `reach` that covers least of what is already there.
    """
    taken = [_box(mark, 7, 7) for mark in marks]
    places = []
    for text, (x, y) in labels:
        width, height = TextPath((0, 0), text, size=size).get_extents().width + 3, size + 1
        options = [
            ((dx * (width / 2 + gap), dy * (height / 2 + gap)), gap)
            for gap in _GAPS
            for dx, dy in _SIDES
        ]
        boxes = [_box((x + dx, y + dy), width, height) for (dx, dy), _ in options]
        costs = [(np.abs(box.extents).max() > reach, box.count_overlaps(taken)) for box in boxes]
        best = costs.index(min(costs))
        taken.append(boxes[best])
        places.append(options[best])
    return places


def _box(centre: Point, width: float, height: float) -> Bbox:
    return Bbox.from_bounds(centre[0] - width / 2, centre[1] - height / 2, width, height)
