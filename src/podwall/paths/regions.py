"""What goes on in a stretch that has no script: who takes part, and by which routes."""

from collections import Counter
from dataclasses import dataclass

from podwall.paths.folding import causal_order, fold_repeats
from podwall.paths.log import Edges, Route
from podwall.paths.scripts import VARIES, Segment, runs_of, tally, unbroken

_RARE = 0.02


@dataclass(frozen=True)
class Region:
    agents: list[str]
    """The busiest first."""
    after: str | None
    before: str | None
    hub: str | None
    routes: Counter[Route]
    route_of: dict[int, Route]
    """The folded route of each signature."""
    codes: frozenset[str]
    is_one_choice: bool
    """The first handoff settles the rest of the route."""


def describe(everyone: list[Segment], edges: Edges, scripted: set[str]) -> Region:
    """`scripted` are the agents that have a place on the spine."""
    segments = unbroken([segment for segment in everyone if segment.route])
    runs = runs_of(segments)
    senders = tally(segments, lambda route: {edges[code].sender for code in set(route)})
    recipients = tally(segments, lambda route: {edges[code].recipient for code in set(route)})
    after = _usual(tally(segments, lambda route: [edges[route[0]].sender]), runs)
    before = _usual(tally(segments, lambda route: [edges[route[-1]].recipient]), runs)

    # The agents just before and after the region belong to the spine, unless they also talk inside.
    present = senders | recipients
    boundaries = {boundary for boundary in (after, before) if boundary}
    outside = {
        boundary
        for boundary in boundaries
        if min(senders[boundary], recipients[boundary]) < VARIES * runs
    }
    inside = {agent: count for agent, count in present.items() if agent not in outside} or present
    busiest = max(inside.values())
    # A rare message does not put an agent in the region, least of all one that is on the spine.
    agents = [
        agent
        for agent, count in sorted(inside.items(), key=lambda item: (-item[1], item[0]))
        if count >= (VARIES if agent in scripted else _RARE) * busiest
        and (count > 1 or count >= VARIES * busiest)
    ]

    traffic = tally(segments, iter)
    touches: Counter[str] = Counter()
    for code, messages in traffic.items():
        touches.update(dict.fromkeys(edges[code], messages))
    hub = _usual(touches, traffic.total())

    route_of = _folded(everyone, edges)
    routes: Counter[Route] = Counter()
    for segment in unbroken(everyone):
        routes[route_of[segment.signature]] += segment.runs
    return Region(
        agents,
        after,
        before,
        hub if hub in agents and len(agents) > 2 else None,
        routes,
        route_of,
        frozenset(traffic),
        _is_one_choice(routes),
    )


def _usual(counts: Counter[str], total: int) -> str | None:
    agent = min(counts, key=lambda agent: (-counts[agent], agent))
    return agent if counts[agent] > (1 - VARIES) * total else None


def _folded(segments: list[Segment], edges: Edges) -> dict[int, Route]:
    """Routes that differ only in loops or in order get the same one of them."""
    examples: dict[Route, Route] = {}
    folded = {}
    for route in dict.fromkeys(segment.route for segment in segments):
        own = fold_repeats(causal_order(route, edges))
        key = "".join(sorted(own)) if len(set(own)) == len(own) else own
        folded[route] = examples.setdefault(key, own)
    return {segment.signature: folded[segment.route] for segment in segments}


def _is_one_choice(routes: Counter[Route]) -> bool:
    commonest: Counter[str] = Counter()
    for route, runs in routes.items():
        if runs > 1:  # A route seen once shows nothing about what follows its first step.
            commonest[route[:1]] = max(commonest[route[:1]], runs)
    return commonest.total() > (1 - VARIES) * routes.total()
