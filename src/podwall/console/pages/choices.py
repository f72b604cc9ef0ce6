"""What a person may ask of a run just now, arranged for its forms."""

from dataclasses import dataclass

from podwall.console.form_values import Field, texts_of
from podwall.console.forms import form_for
from podwall.console.rivals import latest_rival, seen_of
from podwall.core import events
from podwall.core.graph import Node, NodeKind
from podwall.investigate.offers import Offer, offers
from podwall.ledger import payloads
from podwall.ledger.analysis import RunAnalysis
from podwall.ledger.sql import Tx

_MAX_BLOCKERS = 10


@dataclass(frozen=True)
class ValueForm:
    field: Field
    seen: int
    refused: dict[str, str]  # the texts of the last value, if a worker has refused that


@dataclass(frozen=True)
class Resolution:
    step: str
    findings: dict[events.Finding, Offer]
    seen: int
    form: ValueForm | None  # for a result, if one is offered


@dataclass(frozen=True)
class Choices:
    retry: Offer | None
    cancel: Offer | None
    seen: int  # for those two
    resolutions: list[Resolution]
    signals: dict[str, ValueForm]


def choices_of(tx: Tx, analysis: RunAnalysis) -> Choices:
    history = analysis.history
    offered = {offer.request: offer for offer in offers(tx, history, _MAX_BLOCKERS)}
    findings: dict[str, dict[events.Finding, Offer]] = {}
    for request, offer in offered.items():
        if isinstance(request, events.Resolved):
            findings.setdefault(request.step, {})[request.finding] = offer
    resolutions = []
    for step, own in findings.items():
        request, form = events.Resolved(step, events.Finding.RESULT), None
        if events.Finding.RESULT in own:
            form = value_form(tx, analysis, history.graph.node_of(step), request, "Result")
        resolutions.append(Resolution(step, own, seen_of(history, request), form))
    nodes = (step.node for step in analysis.state.waits.values())
    awaited = {node.text or "": node for node in nodes if node.kind is NodeKind.WAIT}
    return Choices(
        offered.get(events.RetryRequested()),
        offered.get(events.CancelRequested()),
        seen_of(history, events.CancelRequested()),
        resolutions,
        {
            name: value_form(tx, analysis, node, events.Signalled(name, ""), "Value")
            for name, node in awaited.items()
        },
    )


def value_form(
    tx: Tx, analysis: RunAnalysis, node: Node, request: events.Event, label: str
) -> ValueForm:
    field = form_for(analysis.history.graph, node, label)
    last, refused = latest_rival(analysis.history, request), {}
    if last and last.seq in analysis.refused:
        refused = texts_of(field, payloads.data(tx, vars(last.event)["digest"]))
    return ValueForm(field, last.seq if last else 0, refused)
