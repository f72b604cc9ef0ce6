"""Where the agents and the edges go in the picture of the flow, which runs from top to bottom."""

import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

from podwall.base.text import safe
from podwall.paths.log import Edge
from podwall.paths.regions import Region
from podwall.paths.report import LogReport
from podwall.paths.wording import short

MOST_AGENTS = 40
MOST_EDGES = 150
NODE_HEIGHT = 30
RARE = 0.02
"""An edge with fewer messages than this per run is drawn only on request."""

_LABEL = 28
_ROW = 74
_GAP = 24
_ACROSS = 5
_CURVE_POINTS = 64

Point = tuple[float, float]


@dataclass(frozen=True)
class AgentNode:
    name: str
    x: float
    y: float
    in_region: bool = False
    aim: float = 0
    """How far from its middle the edges point, so that a hub's spokes miss their neighbours."""

    @property
    def label(self) -> str:
        return _label(self.name)

    @property
    def width(self) -> float:
        return _width(self.name)

    def covers(self, point: Point, margin: float) -> bool:
        across, down = abs(point[0] - self.x), abs(point[1] - self.y)
        return across < self.width / 2 + margin and down < NODE_HEIGHT / 2 + margin


@dataclass(frozen=True)
class EdgeArrow:
    edge: Edge
    messages: int
    width: float
    line: list[Point]
    head: list[Point]
    in_region: bool
    is_rare: bool


@dataclass(frozen=True)
class Bounds:
    x: float
    y: float
    width: float
    height: float


@dataclass(frozen=True)
class FlowPicture:
    nodes: list[AgentNode]
    arrows: list[EdgeArrow]
    regions: dict[int, Bounds]
    """By the region's number."""
    frame: Bounds
    rare_agents: set[str]
    """Those with no edge but rare ones."""


def draw(report: LogReport) -> FlowPicture:
    nodes: dict[str, AgentNode] = {}
    boxes: dict[int, Bounds] = {}
    top = 0.0
    for number, agents in _bands(report):
        if number is None:
            placed = _row(agents, top)
        else:
            placed = _ring(agents, report.structure.regions[number - 1].hub, top + _GAP)
            boxes[number] = _around([corner for node in placed for corner in _corners(node)], 30)
        nodes |= {node.name: node for node in placed}
        top = max(node.y for node in placed) + _ROW + (_GAP if number else 0)

    varied = {report.log.edges[c] for region in report.structure.regions for c in region.codes}
    shown = [(e, n) for e, n in report.traffic.most_common() if all(a in nodes for a in e)]
    shown = shown[:MOST_EDGES]
    # Where nearly every edge is rare, they are the picture.
    usual = {edge for edge, messages in shown if messages >= RARE * report.runs}
    if 2 * sum(report.traffic[edge] for edge in usual) < report.messages:
        usual = {edge for edge, _ in shown}
    arrows = []
    for edge, messages in reversed(shown):
        width = 1 + 6 * messages / shown[0][1]
        line = _line(edge, nodes, is_two_way=edge[::-1] in usual)
        in_region = edge in varied and any(nodes[agent].in_region for agent in edge)
        shaft, head = _with_head(line, width)
        arrows.append(EdgeArrow(edge, messages, width, shaft, head, in_region, edge not in usual))
    points = [corner for node in nodes.values() for corner in _corners(node)]
    points += [point for arrow in arrows for point in arrow.line]
    points += [(box.x, box.y) for box in boxes.values()]  # A box's title stands above it.
    rare_agents = nodes.keys() - {agent for edge in usual for agent in edge}
    return FlowPicture(list(nodes.values()), arrows, boxes, _around(points, 36), rare_agents)


def _bands(report: LogReport) -> Iterator[tuple[int | None, list[str]]]:
    """The agents of each row, or of each region with its number. An agent is drawn once."""
    left = dict.fromkeys(report.agents[:MOST_AGENTS])
    members = [_take(left, region.agents) for region in report.structure.regions]
    regions = enumerate(members, 1)
    edges: list[Edge] = []
    for stretch in report.structure.flow:
        if isinstance(stretch, Region):
            yield from _rows(left, edges, stretch.after)
            number, agents = next(regions)
            if agents:
                yield number, agents
            edges = [Edge(stretch.before, stretch.before)] if stretch.before else []
        else:
            loops = "".join(loop.route for loop in report.loops(stretch))
            edges += report.edges(stretch.route + loops)
    yield from _rows(left, edges, None)
    yield from _wrapped(list(left))


def _take(left: dict[str, None], agents: list[str]) -> list[str]:
    taken = [agent for agent in agents if agent in left]
    for agent in taken:
        del left[agent]
    return taken


def _rows(
    left: dict[str, None], edges: list[Edge], last: str | None
) -> Iterator[tuple[None, list[str]]]:
    """An agent goes below those that send to it before it first sends."""
    depths: dict[str, int] = {}
    senders = set()
    for sender, recipient in edges:
        senders.add(sender)
        below = depths.setdefault(sender, 0) + 1
        if recipient not in senders:
            depths[recipient] = max(depths.get(recipient, 0), below)
    if last:
        depths.setdefault(last, len(depths))
    rows = defaultdict(list)
    for agent in _take(left, list(depths)):
        rows[depths[agent]].append(agent)
    for depth in sorted(rows):
        yield from _wrapped(rows[depth])


def _wrapped(agents: list[str]) -> Iterator[tuple[None, list[str]]]:
    return ((None, agents[at : at + _ACROSS]) for at in range(0, len(agents), _ACROSS))


def _row(agents: list[str], y: float) -> list[AgentNode]:
    step = max(map(_width, agents)) + _GAP
    return [
        AgentNode(agent, (i - (len(agents) - 1) / 2) * step, y) for i, agent in enumerate(agents)
    ]


def _ring(agents: list[str], hub: str | None, top: float) -> list[AgentNode]:
    """Two arcs that face each other, with a lane between them for the way in and out."""
    rim = [agent for agent in agents if agent != hub]
    if len(rim) < 2:
        return [AgentNode(agent, 0, top + i * _ROW, True) for i, agent in enumerate(agents)]
    near = max(map(_width, rim)) / 2 + 3 * _GAP
    per_side = math.ceil(len(rim) / 2)
    step = 110 if per_side < 3 else 52
    height = (per_side - 1) * step
    nodes = [AgentNode(hub, 0, top + height / 2, True)] if hub in agents and hub else []
    for side, own in ((-1, rim[::2]), (1, rim[1::2])):
        for index, agent in enumerate(own):
            bulge = 12 * len(own) * math.sin(math.pi * (index + 0.5) / len(own))
            y = top + height / 2 + (index - (len(own) - 1) / 2) * step
            if hub:
                half = _width(agent) / 2
                x = side * (_width(hub) / 2 + 3 * _GAP + bulge + half)
                nodes.append(AgentNode(agent, x, y, True, side * (10 - half)))
            else:
                nodes.append(AgentNode(agent, side * (near + bulge), y, True))
    return nodes


def _line(edge: Edge, nodes: dict[str, AgentNode], *, is_two_way: bool) -> list[Point]:
    """The least bent curve that misses the other agents. The two directions bend apart."""
    start, end = nodes[edge.sender], nodes[edge.recipient]
    if start is end:
        turns = (2 * math.pi * i / _CURVE_POINTS for i in range(_CURVE_POINTS))
        x = start.x + start.width / 2 + 8
        circle = [(x - 20 * math.cos(turn), start.y - 13 * math.sin(turn)) for turn in turns]
        return [point for point in circle if not start.covers(point, 1)]
    others = [node for node in nodes.values() if node is not start and node is not end]
    bends = [24, 70, 130, 200, 280, 380] if is_two_way else [0, 70, -70, 130, -130, 200, -200, 320]
    curves = [_curve(start, end, bend) for bend in bends]
    return min(curves, key=lambda line: sum(any(n.covers(p, 6) for p in line) for n in others))


def _curve(start: AgentNode, end: AgentNode, bend: float) -> list[Point]:
    x = start.x + start.aim
    across, down = end.x + end.aim - x, end.y - start.y
    length = math.hypot(across, down)
    points = []
    for step in range(_CURVE_POINTS + 1):
        t = step / _CURVE_POINTS
        aside = 2 * t * (1 - t) * bend / length
        if abs(bend) > _ROW:  # A wide curve leaves and arrives sideways, past the next agent.
            t = t * t * (3 - 2 * t)
        points.append((x + t * across - aside * down, start.y + t * down + aside * across))
    return [point for point in points if not (start.covers(point, 0) or end.covers(point, 1))]


def _with_head(line: list[Point], width: float) -> tuple[list[Point], list[Point]]:
    """The line, cut where its head begins, and the head's three corners."""
    size, tip = 6 + 1.3 * width, line[-1]
    shaft = [point for point in line if math.dist(point, tip) >= size] or line[:1]
    length = math.dist(shaft[-1], tip) or 1
    dx, dy = ((tip[axis] - shaft[-1][axis]) / length * size for axis in (0, 1))
    x, y = tip[0] - dx, tip[1] - dy
    return [*shaft, (x, y)], [tip, (x - dy / 2, y + dx / 2), (x + dy / 2, y - dx / 2)]


def _label(name: str) -> str:
    return short(safe(name), _LABEL)


def _width(name: str) -> float:
    # The labels are in a fixed-width font, where East Asian letters take nearly two places.
    return 22 + sum(7.9 if letter < "\u2e80" else 14 for letter in _label(name))


def _corners(node: AgentNode) -> list[Point]:
    return [(node.x + s * node.width / 2, node.y + s * NODE_HEIGHT / 2) for s in (-1, 1)]


def _around(points: list[Point], margin: float) -> Bounds:
    xs, ys = zip(*points, strict=True)
    left, top = min(xs) - margin, min(ys) - margin
    return Bounds(left, top, max(xs) + margin - left, max(ys) + margin - top)
