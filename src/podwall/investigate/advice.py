"""The commands to suggest for a run in any state. APP and JSON in them are placeholders."""

from collections.abc import Sequence

from podwall.base.shell import command
from podwall.choreography.rules import DeliveryState
from podwall.core import events
from podwall.core.graph import NodeKind
from podwall.core.state import Step
from podwall.core.values import ACTIVE, Status
from podwall.investigate.effects import GONE, effects_handed_on, effects_of, has_effect
from podwall.investigate.offers import Offer, offers
from podwall.ledger import inbox, liveness
from podwall.ledger.analysis import RunAnalysis, listing, subcalls_around
from podwall.ledger.bus import closing, messages
from podwall.ledger.queues import places
from podwall.ledger.sql import Tx

Advice = list[dict[str, str]]

_MAX_BLOCKERS = 3


def advice(
    tx: Tx, analysis: RunAnalysis, *, open_breakers: list[str], rejected: list[str]
) -> Advice:
    """`rejected` names the pod steps whose checkpoint rejected the proposal."""
    state, run = analysis.state, analysis.id
    found: Advice = []
    if state.stranded:
        found += _suggest("with the code that the run began on, or with upgrade=", "worker", "APP")
    if state.overrun:
        found += _suggest("if it never ends: stop its worker, and start another", "worker", "APP")
    offered = offers(tx, analysis.history, _MAX_BLOCKERS)
    cancel = [one for one in offered if isinstance(one.request, events.CancelRequested)]
    found += [_suggest_offer(one) for one in offered if one not in cancel]
    for step in list(state.waits.values())[:_MAX_BLOCKERS]:
        if step.node.kind is NodeKind.ASK:
            item = inbox.id_of(run, "question", step.id)
            found += _suggest("to see the question and the form of its answer", "inbox", item)
            found += _suggest(f"to answer for {step.node.owner}", "answer", item, "JSON")
        else:
            found += _suggest("to give the signal", "signal", run, step.node.text or "", "JSON")
    for name in open_breakers:
        found += _suggest("to see when the breaker lets a call through", "breakers", name)
    if "delivery" in state.links and state.status in (Status.FAILED, Status.CANCELLED):
        found += _after_delivery(tx, analysis)
    elif state.status is Status.FAILED:
        found += _after_failure(analysis)
    for pod in rejected[:1]:
        reason = "to try a changed checkpoint on this proposal, with no model call"
        found += _suggest(reason, "replay", "APP", run, options=["--stage", pod])
    if state.status in ACTIVE:
        found += _while_active(tx, analysis)
    if state.status is Status.QUEUED:
        found += _while_queued(tx, run)
    found += map(_suggest_offer, cancel)
    if state.status is Status.COMPLETED and not found:
        found += _suggest("to see one version whole", "show", run, options=["--version", "N"])
        reason = "if the output is wrong, to find the first version that is"
        found += _suggest(reason, "bisect", run, options=["--check", "FILE.py:FUNCTION"])
    return list({one["command"]: one for one in found}.values())


def _suggest(reason: str, *words: str, options: Sequence[str] = ()) -> Advice:
    return [{"command": command(*words, options=options), "reason": reason, "follows": ""}]


def _suggest_offer(offer: Offer) -> dict[str, str]:
    reason = offer.meaning[0].lower() + offer.meaning[1:]
    return {"command": offer.command, "reason": reason, "follows": offer.follows}


def _to_replay(analysis: RunAnalysis) -> Advice:
    step = analysis.failed_step(analysis.state.saga)
    if step is None or not (step.node.kind is NodeKind.STAGE or step.node.role):
        return []
    if step.node.role:  # --stage would let the agent's own tools run
        return _suggest("to try today's agent on the same inputs", "replay", "APP", analysis.id)
    if has_effect(step.node) or step in effects_handed_on(analysis):
        return []
    reason = "to try today's code on the same inputs"
    return _suggest(reason, "replay", "APP", analysis.id, options=["--stage", step.id])


def _after_delivery(tx: Tx, analysis: RunAnalysis) -> Advice:
    """For a subscriber's run, suggest redelivery: a fork would publish nothing, so is refused."""
    links = analysis.state.links
    found = _to_replay(analysis) if analysis.state.status is Status.FAILED else []
    delivery = messages.find_delivery(tx, links["delivery"])
    if delivery and delivery.state is DeliveryState.DEAD and delivery.run == analysis.id:
        closure = messages.closures_of(tx, delivery.correlation).get(delivery.choreography)
        if analysis.state.saga.kept:
            reason, option = "a redelivery would repeat the effect that was kept", "--discard"
        elif closure is None or closing.may_reopen(tx, closure):
            reason, option = "once the cause is mended, to deliver the event again", "--redeliver"
        else:
            reason = "its correlation is closed: publish the first event with a new id instead"
            option = "--discard"
        found += _suggest(reason, "dead-letters", delivery.id, options=[option])
    return found + _suggest("to see what became of each event", "trace", links["correlation"])


def _after_failure(analysis: RunAnalysis) -> Advice:
    step = analysis.failed_step(analysis.state.saga)
    if step is None:
        return []
    undone = [one.primary or one for one, effect in effects_of(analysis).items() if effect in GONE]
    names = earliest(analysis, [*undone, step])
    if subcalls_around(step) and all(one.node is not step.node for one in undone):
        # Its stage's other calls may be many, and their results are good.
        names = [step.id if name == step.node.id else name for name in names]
    options = [word for name in names for word in ("--from", name)]
    reason = "to run it again from there" + (", making the undone effects anew" if undone else "")
    if kept := [one.node.stage for one in analysis.state.saga.kept]:
        reason += f"; it needs --force if that repeats {listing(kept)}"
    return _to_replay(analysis) + _suggest(reason, "fork", "APP", analysis.id, options=options)


def earliest(analysis: RunAnalysis, steps: list[Step]) -> list[str]:
    """The steps' node ids, without those that depend on another of them."""
    graph = analysis.history.graph
    names = dict.fromkeys(step.node.id for step in steps)
    later: set[str] = set()
    for node in graph.within(graph.root):
        if node.id in later or any(need in names or need in later for need in node.needs()):
            later |= {node.id, *(name for block in node.blocks for name in block.nodes)}
    return [name for name in names if name not in later]


def _while_active(tx: Tx, analysis: RunAnalysis) -> Advice:
    run = analysis.history.summary
    if liveness.is_attended(tx, run):
        return _suggest("if its worker has died, to take the run over", "worker", "APP")
    return _suggest(f"since no worker serves '{run.pipeline}'", "worker", "APP")


def _while_queued(tx: Tx, run: str) -> Advice:
    found: Advice = []
    for other in places.awaited_by(tx, run)[:1]:
        found += _suggest("to see a run that it waits for", "why", other.id)
        if other.status in ACTIVE and not liveness.is_attended(tx, other):
            found += _suggest(f"since no worker serves '{other.pipeline}'", "worker", "APP")
    return found if places.ahead_of(tx, run) else found + _suggest("to see its queue", "queues")
