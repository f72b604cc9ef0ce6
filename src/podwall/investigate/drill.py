"""What each failure of a graph would leave behind, as JSON data. No stage is called."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial

from podwall.base.text import count
from podwall.choreography.rules import ChoreographySpec, Subscriber
from podwall.core.graph import Graph, Node, NodeKind, Role
from podwall.core.requests import has_landed
from podwall.core.state import Step
from podwall.investigate.faults import DrillFault, Scenario, faults_of
from podwall.investigate.routes import ArmChoices, Routes, shortened
from podwall.investigate.views import View
from podwall.ledger.analysis import listing, loop_around

FailsAfter = dict[str, dict[str, None]]  # by irreversible node: those that can fail after it
# By node, and then by orchestrator around it: the callee that it is part of. None is the function.
Callees = dict[str, dict[str, str | None]]


def drill(graph: Graph) -> View:
    """`outcomes` has one entry for each node, fault (under `mishap`) and distinct ending:

    status      of the run, once nothing more happens by itself
    served      the fallback or the `recover` that carried the run on
    told        the agent loop whose model was told of it, and went on
    undone      the stages that were compensated, in order
    left        in a stuck run, the effects that stand or are in doubt
    stuck_at    the stages that need an operator
    after       those in `stuck_at` that succeeded and cannot be undone
    paged       the owners who are paged
    arms        the choices that lead to this ending, if other choices end differently
    """
    short = shortened(graph)
    routes, outcomes, dry_runs = Routes(short), [], 0
    for node in short.within(short.root):
        through = list(routes.through(node))
        for fault in faults_of(node):
            scenarios = [Scenario(short, route, routes.step_of(node), fault) for route in through]
            dry_runs += len(scenarios)
            outcomes += _distinct(node, fault, zip(through, scenarios, strict=True))
    faultless = [Scenario(short, route) for route in routes.through(None)]
    callees = _callees_around(graph)
    is_chosen, is_assumed = partial(_is_chosen, graph, callees), partial(_is_order_assumed, callees)
    chosen = _fails_after(outcomes, is_chosen)
    assumed = _fails_after(outcomes, lambda *pair: is_assumed(*pair) and not is_chosen(*pair))
    certain = _fails_after(outcomes, lambda *pair: not (is_assumed(*pair) or is_chosen(*pair)))
    return {
        "pipeline": graph.name,
        "owner": graph.owner,
        "dry_runs": dry_runs + len(faultless),
        "outcomes": outcomes,
        "hazards": [*_after_irreversible(certain)],
        "warnings": [
            *_assumed_orders(graph, assumed),
            *_agent_loops(graph),
            *(_irreversible_tool(name, [*nodes]) for name, nodes in chosen.items()),
            *_endless_waits(graph, faultless),
            *_single_attempt_compensations(graph),
        ],
    }


def drill_subscribers(
    choreography: ChoreographySpec, graphs: Mapping[str, Graph]
) -> Iterator[View]:
    """Drill each subscriber, and add the hazard that a later one in its saga fails."""
    for subscriber in choreography.subscribers:
        found = drill(graph := graphs[subscriber.pipeline])
        later = [one.pipeline for one in _downstream(choreography, subscriber) if one.in_saga]
        in_loops = {one.id for loop in _loops(graph) for one in graph.inside(loop)}
        for node in graph.nodes.values():
            if node.irreversible and later and node.id in in_loops:
                found["warnings"].append(_irreversible_tool(node.id, later))
            elif node.irreversible and later:
                text = (
                    f"{listing(later)} can close the saga after {node.id}, which cannot be undone, "
                    "and leave its undoing stuck. Put that stage last, or take them out of saga=."
                )
                hazard = {"kind": "fails_after_irreversible", "node": node.id, "nodes": later}
                found["hazards"].append(hazard | {"text": text})
        yield found


def _downstream(choreography: ChoreographySpec, first: Subscriber) -> list[Subscriber]:
    found: list[Subscriber] = []
    pending = [first]
    while pending:
        for taker in (
            one for given in pending.pop().gives for one in choreography.subscribers_of(given)
        ):
            if taker not in found:
                found.append(taker)
                pending.append(taker)
    return found


def _distinct(
    node: Node, fault: DrillFault, scenarios: Iterable[tuple[ArmChoices, Scenario]]
) -> list[View]:
    found: dict[str, tuple[View, ArmChoices]] = {}
    for route, scenario in scenarios:
        if scenario.was_injected:
            ending = _ending(scenario)
            found.setdefault(repr(ending), (ending, route))
    routes = [route for _, route in found.values()]
    return [
        {
            "node": node.id,
            "mishap": fault.value,
            **ending,
            "arms": _distinguishing_arms(route, routes),
        }
        for ending, route in found.values()
    ]


def _distinguishing_arms(route: ArmChoices, routes: list[ArmChoices]) -> ArmChoices:
    return {at: arm for at, arm in route.items() if any(other.get(at) != arm for other in routes)}


def _ending(scenario: Scenario) -> View:
    state = scenario.dry.state
    blockers = list(state.blockers.values())
    left = [*state.saga.landed, *state.saga.effects, *(blocker.step for blocker in blockers)]
    return {
        "status": state.status.value,
        "served": None if blockers else _served(scenario),
        "told": None if blockers else _told(scenario),
        "undone": _names(scenario.undone),
        "left": _names(left) if blockers else [],
        "stuck_at": _names(blocker.step for blocker in blockers),
        "after": _names(blocker.step for blocker in blockers if has_landed(blocker)),
        "paged": list(dict.fromkeys(page.owner for page in scenario.dry.pages)),
    }


def _served(scenario: Scenario) -> str | None:
    steps = scenario.dry.state.steps
    target = steps[scenario.target or ""]
    if target.promise.value is None:
        openers = [s.opener for s in target.frame.saga.lineage if s.opener and s.is_undone]
        caught = [one for one in openers if one.node.kind is not NodeKind.ORCHESTRATOR]
        return caught[-1].node.id if caught else None
    fallbacks = (target.primary or target).node.fallbacks
    reached = filter(None, (steps.get(name + target.frame.suffix) for name in fallbacks))
    return next((step.node.id for step in reached if step.result), None)


def _told(scenario: Scenario) -> str | None:
    step = scenario.dry.state.steps[scenario.target or ""]
    if step.node.role is Role.APPROVAL and (loop := loop_around(step)):  # silence refuses the call
        return loop.step.node.id
    for saga in reversed(step.frame.saga.lineage) if step.promise.value is None else ():
        if saga.opener and saga.is_undone and saga.opener.result:
            return saga.opener.node.id if saga.opener.node.role else None
    return None


def _names(steps: Iterable[Step]) -> list[str]:
    return list(dict.fromkeys(step.node.id for step in steps))


def _fails_after(outcomes: list[View], counts: Callable[[str, str], bool]) -> FailsAfter:
    later: FailsAfter = {}
    for outcome in outcomes:
        for name in outcome["after"]:
            if counts(name, outcome["node"]):
                later.setdefault(name, {})[outcome["node"]] = None
    return later


def _callees_around(graph: Graph) -> Callees:
    found: Callees = {name: {} for name in graph.nodes}
    for node in _orchestrators(graph):
        found[node.id][node.id] = None
        for block in node.blocks:
            for inner in graph.within(block):
                found[inner.id][node.id] = block.label
    return found


def _orchestrators(graph: Graph) -> list[Node]:
    return [node for node in graph.nodes.values() if node.kind is NodeKind.ORCHESTRATOR]


def _loops(graph: Graph) -> list[Node]:
    return [node for node in graph.nodes.values() if node.role is Role.AGENT]


def _is_chosen(graph: Graph, callees: Callees, first: str, second: str) -> bool:
    """Whether `first` is part of a tool that a model may call, and `second` is not part of it."""
    tools = ((at, label) for at, label in callees[first].items() if graph.nodes[at].role and label)
    return any(callees[second].get(at) != label for at, label in tools)


def _agent_loops(graph: Graph) -> Iterator[View]:
    for node in _loops(graph):
        text = (
            f"The model of {node.id} picks its calls. The drill assumed that it calls each tool in "
            "tools= once. A tool of the agent's own that nothing there describes acts as a plain "
            "stage: it runs at least once, and is never undone."
        )
        yield {"kind": "agent_loop", "node": node.id, "nodes": [], "text": text}


def _irreversible_tool(name: str, later: list[str]) -> View:
    text = (
        f"A model may call {name}, which cannot be undone. A later failure of {listing(later)} "
        "leaves the run stuck, until an operator retries it or uses resolve --keep."
    )
    return {"kind": "irreversible_tool", "node": name, "nodes": later, "text": text}


def _is_order_assumed(callees: Callees, first: str, second: str) -> bool:
    """Whether only an orchestrator's function knows which of two nodes comes first."""
    return any(callees[second].get(at, label) != label for at, label in callees[first].items())


def _assumed_orders(graph: Graph, later: FailsAfter) -> Iterator[View]:
    for node in (one for one in _orchestrators(graph) if one.role is None):
        labels = [block.label for block in node.blocks]
        text = (
            f"{node.id} picks its calls as it goes. The drill assumed that it calls each of these "
            f"once, in this order, and catches nothing: {listing(labels)}."
        )
        yield {"kind": "assumed_order", "node": node.id, "nodes": labels, "text": text}
    for name, nodes in later.items():
        text = (
            f"In the assumed order, {listing([*nodes])} can fail after {name}, which cannot be "
            f"undone, and leave the run stuck. Call {name} last, or catch what fails after it."
        )
        yield {"kind": "may_fail_after_irreversible", "node": name, "nodes": [*nodes], "text": text}


def _after_irreversible(later: FailsAfter) -> Iterator[View]:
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


def _endless_waits(graph: Graph, faultless: list[Scenario]) -> Iterator[View]:
    held: dict[str, dict[str, None]] = {}
    for scenario in faultless:
        for name, effects in scenario.held_while_waiting.items():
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


def _single_attempt_compensations(graph: Graph) -> Iterator[View]:
    for node in graph.nodes.values():
        if node.compensation is not None and node.compensation.attempts == 1:
            text = f"The compensation of {node.id} has one attempt: one error leaves a run stuck."
            yield {"kind": "single_undo", "node": node.id, "nodes": [node.id], "text": text}
