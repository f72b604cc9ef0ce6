"""What a person may ask of a run just now, arranged for its forms."""

from dataclasses import dataclass

from podwall.console.forms import Field, form_of
from podwall.core import events
from podwall.core.graph import Graph, Node, NodeKind
from podwall.core.state import RunState
from podwall.investigate.offers import Offer, offers
from podwall.ledger.history import History
from podwall.ledger.sql import Tx

_MAX_BLOCKERS = 10


@dataclass(frozen=True)
class Resolution:
    step: str
    findings: dict[events.Finding, Offer]
    form: Field | None  # for a result, if one is offered


@dataclass(frozen=True)
class Choices:
    retry: Offer | None
    cancel: Offer | None
    resolutions: list[Resolution]
    signals: dict[str, Field]


def choices_of(tx: Tx, history: History) -> Choices:
    offered = {offer.request: offer for offer in offers(tx, history, _MAX_BLOCKERS)}
    findings: dict[str, dict[events.Finding, Offer]] = {}
    for request, offer in offered.items():
        if isinstance(request, events.Resolved):
            findings.setdefault(request.step, {})[request.finding] = offer
    graph = history.graph
    return Choices(
        offered.get(events.RetryRequested()),
        offered.get(events.CancelRequested()),
        [
            Resolution(
                step,
                own,
                form_for(graph, graph.node_of(step), "Result")
                if events.Finding.RESULT in own
                else None,
            )
            for step, own in findings.items()
        ],
        signal_forms(history.state),
    )


def signal_forms(state: RunState) -> dict[str, Field]:
    awaited = {
        s.node.text or "": s.node for s in state.waits.values() if s.node.kind is NodeKind.WAIT
    }
    return {name: form_for(state.graph, node, "Value") for name, node in awaited.items()}


def form_for(graph: Graph, node: Node, label: str) -> Field:
    spec = graph.contracts.get(node.contract or "")
    return form_of(spec.schema if spec else {}, label)
