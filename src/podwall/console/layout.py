"""Where a drawing's boxes and arrows go: in rows from top to bottom, with few crossings.

An arrow that skips rows runs down a lane that no box may take. All such arrows from one box share
a lane, so that an input which every stage reads is one line with branches.

No library does this for us, because igraph and grandalf are copyleft, networkx draws arrows through
boxes, and fast-sugiyama takes no width for each box and draws the examples over half as wide again.
"""

from collections import defaultdict
from dataclasses import dataclass, field
from itertools import pairwise, product
from statistics import fmean, median

from podwall.investigate.drawing import Arrow, Drawing

HEIGHT = 44
_ROW, _GAP, _LANE, _MARGIN = 76, 16, 4, 12
_SWEEPS = 6


@dataclass(eq=False)
class _Cell:
    """A box, or one row of a lane."""

    row: int
    width: float
    x: float = 0.0
    above: list["_Cell"] = field(default_factory=list)
    below: list["_Cell"] = field(default_factory=list)


@dataclass(frozen=True)
class Layout:
    corners: dict[str, tuple[float, float]]  # each box's top left
    lines: list[tuple[Arrow, str]]  # as SVG paths
    width: float
    height: float


def lay_out(drawing: Drawing, widths: dict[str, float]) -> Layout:
    depths = _depths(drawing)
    boxes = {name: _Cell(depth, widths[name]) for name, depth in depths.items()}
    lanes: dict[tuple[str, int], _Cell] = {}
    routes = []
    for arrow in drawing.arrows:
        skipped = range(depths[arrow.source] + 1, depths[arrow.target])
        between = [lanes.setdefault((arrow.source, row), _Cell(row, _LANE)) for row in skipped]
        routes.append([boxes[arrow.source], *between, boxes[arrow.target]])
    for upper, lower in dict.fromkeys(pair for route in routes for pair in pairwise(route)):
        upper.below.append(lower)
        lower.above.append(upper)
    cells = [*boxes.values(), *lanes.values()]
    rows: list[list[_Cell]] = [[] for _ in range(max(depths.values()) + 1)]
    for cell in cells:
        rows[cell.row].append(cell)
    _arrange(rows)
    left = min(cell.x - cell.width / 2 for cell in cells) - _MARGIN
    for cell in cells:
        cell.x = round(cell.x - left)
    return Layout(
        {name: (cell.x - cell.width / 2, _top(cell)) for name, cell in boxes.items()},
        list(zip(drawing.arrows, map(_path, routes), strict=True)),
        max(cell.x + cell.width / 2 for cell in cells) + _MARGIN,
        _top(rows[-1][0]) + HEIGHT + _MARGIN,
    )


def _depths(drawing: Drawing) -> dict[str, int]:
    sources = defaultdict(list)
    for arrow in drawing.arrows:
        sources[arrow.target].append(arrow.source)
    first, *others = drawing.boxes
    depths = {first.id: 0}
    for box in others:
        depths[box.id] = 1 + max((depths[source] for source in sources[box.id]), default=0)
    return depths


def _arrange(rows: list[list[_Cell]]) -> None:
    """Sweep down and up, each cell moving towards its neighbours: first in order, then in place."""
    for sweep in range(2 * _SWEEPS + 1):
        downwards = sweep % 2 == 0
        for row in rows if downwards else reversed(rows):
            near = {c: [n.x for n in (c.above if downwards else c.below)] or [c.x] for c in row}
            if sweep <= _SWEEPS:
                row.sort(key=lambda cell: fmean(near[cell]))
                _reduce_crossings(row)
            _place(row, [_middle(near[cell], cell) for cell in row])


def _middle(neighbours: list[float], cell: _Cell) -> float:
    """A lane takes the median, so that it runs straight. A box is centred on its neighbours."""
    return median(neighbours) if cell.width == _LANE else (min(neighbours) + max(neighbours)) / 2


def _reduce_crossings(row: list[_Cell]) -> None:
    """Swap adjacent cells wherever fewer of their arrows would then cross."""
    for index in [*range(len(row) - 1), *reversed(range(len(row) - 1))]:
        left, right = row[index : index + 2]
        pairs = [*product(left.above, right.above), *product(left.below, right.below)]
        if sum((one.x > other.x) - (one.x < other.x) for one, other in pairs) > 0:
            row[index : index + 2] = right, left


def _place(row: list[_Cell], targets: list[float]) -> None:
    """Put each cell as near its target as order and gaps allow. Colliding cells move as one."""
    offsets = [0.0]
    for left, right in pairwise(row):
        offsets.append(offsets[-1] + (left.width + right.width) / 2 + _GAP)
    groups: list[list[float]] = []
    for target, offset in zip(targets, offsets, strict=True):
        groups.append([target - offset])
        while len(groups) > 1 and fmean(groups[-2]) > fmean(groups[-1]):
            groups[-2:] = [groups[-2] + groups[-1]]
    starts = [start for group in groups for start in [fmean(group)] * len(group)]
    for cell, start, offset in zip(row, starts, offsets, strict=True):
        cell.x = start + offset


def _top(cell: _Cell) -> int:
    return _MARGIN + cell.row * _ROW


def _path(route: list[_Cell]) -> str:
    points = [[cell.x, _top(cell)] for cell in route]
    # Arrows reach a box side by side, in the order of where they come from.
    last, sources = route[-1], sorted(route[-1].above, key=lambda cell: cell.x)
    spread = min(14, last.width / (len(sources) + 1))
    points[-1][0] += round(spread * (sources.index(route[-2]) - (len(sources) - 1) / 2))
    words = [f"M{points[0][0]:g} {points[0][1] + HEIGHT:g}"]
    for (x, y), (to_x, to_y) in pairwise(points):
        middle = (y + HEIGHT + to_y - 5) / 2
        words.append(f"V{y + HEIGHT:g}C{x:g} {middle:g} {to_x:g} {middle:g} {to_x:g} {to_y - 5:g}")
    return "".join(words)
