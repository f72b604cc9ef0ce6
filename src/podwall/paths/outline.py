"""The spine as a program: agents in waves, the loops around them, and the regions between."""

from dataclasses import dataclass
from itertools import groupby, pairwise

from podwall.paths.folding import layers
from podwall.paths.log import Edges, Route
from podwall.paths.regions import Region
from podwall.paths.report import LogReport
from podwall.paths.scripts import Loop, Script

Wave = list[str]
"""Agents that work side by side."""


@dataclass(frozen=True)
class Repeat:
    body: list["Step"]
    at_most: int
    is_optional: bool
    """Some runs do not enter it."""


Step = Wave | Repeat | Region


def waves(route: Route, edges: Edges) -> list[Wave]:
    """The first senders, and then who works next. One who waits for more messages comes later."""
    steps = [[edges[code] for code in layer] for layer in layers(route, edges)]
    found = [{edge.sender for edge in step} for step in steps[:1]]
    for step, following in pairwise([*steps, []]):
        waiting = {edge.recipient for edge in following} - {edge.sender for edge in following}
        found.append({edge.recipient for edge in step} - waiting)
    return [sorted(wave) for wave in found if wave]


def outline(report: LogReport) -> list[Step]:
    steps: list[Step] = []
    boundary: list[Step] = []
    for _, group in groupby(report.structure.flow, type):
        stretches = list(group)
        if scripts := [stretch for stretch in stretches if isinstance(stretch, Script)]:
            steps += _scripted(report, scripts, boundary)
            boundary = []
        for region in stretches:
            if isinstance(region, Region):
                steps += [*(boundary or ([] if steps else _boundary(region.after, region))), region]
                boundary = _boundary(region.before, region)
    return steps + boundary


def _boundary(agent: str | None, region: Region) -> list[Step]:
    return [[agent]] if agent and agent not in region.agents else []


def _scripted(report: LogReport, scripts: list[Script], boundary: list[Step]) -> list[Step]:
    edges = report.log.edges
    forward: list[Step] = [*waves("".join(script.route for script in scripts), edges)] or boundary
    detours: list[tuple[int, Repeat]] = []
    rounds: list[Loop] = []
    so_far = ""
    for script in scripts:
        so_far += script.route
        for loop in report.loops(script):
            if _span(forward, _agents_on(loop, edges)):
                rounds.append(loop)
            else:
                before = forward[: len(waves(so_far, edges)) or len(boundary)]
                detours.append(_detour(loop, before, edges))
    steps = list(forward)
    for place, detour in sorted(detours, key=lambda placed: placed[0])[::-1]:
        steps.insert(place, detour)
    # Inner loops first. Of two that cross, which no program can nest, the shorter is kept.
    for loop in sorted(rounds, key=lambda loop: len(loop.route)):
        span = _span(steps, _agents_on(loop, edges))
        if span and not (len(steps[span]) == 1 and isinstance(steps[span.start], Repeat)):
            steps[span] = [Repeat(steps[span], loop.most + 1, is_optional=False)]
    return steps


def _detour(loop: Loop, before: list[Step], edges: Edges) -> tuple[int, Repeat]:
    """A loop that is not a row of steps, turned to begin where it leaves them, and its place."""
    firsts: dict[str, int] = {}
    for place, step in enumerate(before, 1):
        firsts = dict.fromkeys(_agents_in(step), place) | firsts
    turns = [edges[code] for code in loop.route]
    if new := [index for index, edge in enumerate(turns) if edge.recipient not in firsts]:
        start = new[0]
    else:
        start = max(range(len(turns)), key=lambda index: firsts.get(turns[index].sender, 0))
    met = max((firsts.get(agent, 0) for agent in _agents_on(loop, edges)), default=0) or len(before)
    exits = (n for n, step in enumerate(before, 1) if turns[start].sender in _agents_in(step))
    body = waves(loop.route[start:] + loop.route[:start], edges)[1:]
    place = next((n for n in exits if n >= met), len(before))
    return place, Repeat([*body], loop.most, is_optional=True)


def _agents_on(loop: Loop, edges: Edges) -> set[str]:
    return {agent for code in loop.route for agent in edges[code]}


def _agents_in(step: Step) -> set[str]:
    if isinstance(step, Repeat):
        return set() if step.is_optional else set().union(*map(_agents_in, step.body))
    return set(step.agents if isinstance(step, Region) else step)


def _span(steps: list[Step], agents: set[str]) -> slice | None:
    """The first steps in a row that have all of these agents, and no other."""
    start, met = 0, set[str]()
    for index, step in enumerate(steps):
        met |= _agents_in(step)
        if met == agents:
            return slice(start, index + 1)
        if not met <= agents:
            start, met = index + 1, set()
    return None
