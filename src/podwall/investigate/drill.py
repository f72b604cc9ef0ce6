"""What each failure of a graph would leave behind, as JSON data. No stage is called."""

from collections.abc import Iterable, Iterator, Mapping

from podwall.base.text import count
from podwall.choreography.rules import ChoreographySpec, Subscriber
from podwall.core.graph import Graph, Node, NodeKind
from podwall.core.requests import has_landed
from podwall.core.state import Step
from podwall.investigate.mishaps import Mishap, Night, mishaps_of
from podwall.investigate.routes import Route, Routes, shortened
from podwall.investigate.views import View
from podwall.ledger.analysis import listing


def drill(graph: Graph) -> View:
    """`outcomes` has one entry for each node, mishap and distinct ending:

    status      of the run, once nothing more happens by itself
    served      the fallback or the `recover` that carried the run on
    undone      the stages that were compensated, in order
    left        in a stuck run, the effects that stand or are in doubt
    stuck_at    the stages that need an operator
    after       those of them that succeeded and cannot be undone
    paged       owners
    arms        the choices that lead here, if others end differently
    """
    short = shortened(graph)
    routes, outcomes, played = Routes(short), [], 0
    for node in short.within(short.root):
        through = list(routes.through(node))
        for mishap in mishaps_of(node):
            nights = [Night(short, route, routes.step_of(node), mishap) for route in through]
            played += len(nights)
            outcomes += _distinct(node, mishap, zip(through, nights, strict=True))
    calm = [Night(short, route) for route in routes.through(None)]
    return {
        "pipeline": graph.name,
        "owner": graph.owner,
        "dry_runs": played + len(calm),
        "outcomes": outcomes,
        "hazards": [*_after_irreversible(outcomes)],
        "warnings": [*_endless_waits(graph, calm), *_single_undos(graph)],
    }


def drill_subscribers(wiring: ChoreographySpec, graphs: Mapping[str, Graph]) -> Iterator[View]:
    """Each alone, and in a saga with the subscribers that follow from what it publishes."""
    for subscriber in wiring.subscribers:
        found = drill(graph := graphs[subscriber.pipeline])
        later = [one.pipeline for one in _following(wiring, subscriber) if one.in_saga]
        for node in graph.nodes.values():
            if node.irreversible and later:
                text = (
                    f"{listing(later)} can close the saga after {node.id}, which cannot be undone, "
                    "and leave its undoing stuck. Put that stage last, or take them out of saga=."
                )
                hazard = {"kind": "fails_after_irreversible", "node": node.id, "nodes": later}
                found["hazards"].append(hazard | {"text": text})
        yield found


def _following(wiring: ChoreographySpec, first: Subscriber) -> list[Subscriber]:
    found: list[Subscriber] = []
    pending = [first]
    while pending:
        for taker in (one for given in pending.pop().gives for one in wiring.takers(given)):
            if taker not in found:
                found.append(taker)
                pending.append(taker)
    return found


def _distinct(node: Node, mishap: Mishap, nights: Iterable[tuple[Route, Night]]) -> list[View]:
    found: dict[str, tuple[View, Route]] = {}
    for route, night in nights:
        if night.has_struck:
            ending = _ending(night)
            found.setdefault(repr(ending), (ending, route))
    routes = [route for _, route in found.values()]
    return [
        {"node": node.id, "mishap": mishap.value, **ending, "arms": _apart(route, routes)}
        for ending, route in found.values()
    ]


def _apart(route: Route, routes: list[Route]) -> Route:
    return {at: arm for at, arm in route.items() if any(other.get(at) != arm for other in routes)}


def _ending(night: Night) -> View:
    state = night.dry.state
    blockers = list(state.blockers.values())
    left = [*state.saga.landed, *state.saga.effects, *(blocker.step for blocker in blockers)]
    return {
        "status": state.status.value,
        "served": None if blockers else _served(night),
        "undone": _names(night.undone),
        "left": _names(left) if blockers else [],
        "stuck_at": _names(blocker.step for blocker in blockers),
        "after": _names(blocker.step for blocker in blockers if has_landed(blocker)),
        "paged": list(dict.fromkeys(page.owner for page in night.dry.pages)),
    }


def _served(night: Night) -> str | None:
    steps = night.dry.state.steps
    victim = steps[night.victim or ""]
    if victim.promise.value is None:
        caught = [s.opener for s in victim.frame.saga.lineage if s.opener and s.is_undone]
        return caught[-1].node.id if caught else None
    fallbacks = (victim.primary or victim).node.fallbacks
    reached = filter(None, (steps.get(name + victim.frame.suffix) for name in fallbacks))
    return next((step.node.id for step in reached if step.result), None)


def _names(steps: Iterable[Step]) -> list[str]:
    return list(dict.fromkeys(step.node.id for step in steps))


def _after_irreversible(outcomes: list[View]) -> Iterator[View]:
    later: dict[str, dict[str, None]] = {}
    for outcome in outcomes:
        for name in outcome["after"]:
            later.setdefault(name, {})[outcome["node"]] = None
    for name, nodes in later.items():
        others = [node for node in nodes if node != name]
        if others:
            text = (
                f"{listing(others)} can fail after {name}, which cannot be undone, and leave the "
                f"run stuck. Make {name} wait with .after(), or give what follows it a fallback "
                "that cannot fail, such as or_skip or or_ask, or a recover of its own."
            )
            yield {"kind": "fails_after_irreversible", "node": name, "nodes": others, "text": text}
        if name in nodes:
            text = (
                f"{name} cannot be undone, and can fail for one item or iteration after it has "
                "succeeded for another. Put each in a recover of its own."
            )
            yield {"kind": "irreversible_in_loop", "node": name, "nodes": [name], "text": text}


def _endless_waits(graph: Graph, calm: list[Night]) -> Iterator[View]:
    held: dict[str, dict[str, None]] = {}
    for night in calm:
        for name, effects in night.held_while_waiting.items():
            held.setdefault(name, {}).update(dict.fromkeys(effects))
    for name, standing in held.items():
        node = graph.nodes[name]
        whom = node.owner if node.kind is NodeKind.ASK else f"the signal '{node.text}'"
        if standing:
            text = (
                f"{name} waits for {whom} with no timeout, and can keep "
                f"{count(len(standing), 'effect')} standing for ever: {listing([*standing])}."
            )
            yield {"kind": "endless_wait", "node": name, "nodes": [*standing], "text": text}


def _single_undos(graph: Graph) -> Iterator[View]:
    for node in graph.nodes.values():
        if node.compensation is not None and node.compensation.attempts == 1:
            text = f"The compensation of {node.id} has one attempt: one error leaves a run stuck."
            yield {"kind": "single_undo", "node": node.id, "nodes": [node.id], "text": text}
