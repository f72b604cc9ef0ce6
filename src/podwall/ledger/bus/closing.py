"""Closing a correlation after a dead letter: wait for its deliveries to end, then undo them."""

from dataclasses import replace

from podwall.choreography import undo
from podwall.choreography.rules import ChoreographySpec, DeliveryState
from podwall.core import events
from podwall.core.state import RunState
from podwall.core.values import Status, digest_of
from podwall.ledger import codec, history, payloads, runs
from podwall.ledger.bus import messages
from podwall.ledger.bus.messages import Closure, Delivery
from podwall.ledger.graphs import StoredGraph
from podwall.ledger.journal import Author, Journal
from podwall.ledger.sql import Tx


def close(
    tx: Tx, journal: Journal, by: Author, spec: ChoreographySpec, closing: undo.Closing
) -> None:
    messages.put_closure(tx, Closure(spec.name, closing, tx.now))
    for delivery in _deliveries(tx, spec.name, closing.correlation):
        if delivery.state is DeliveryState.PENDING and delivery.run:
            cancel_if_idle(tx, journal, by, delivery.run)
    undo_if_drained(tx, journal, by, spec, closing.correlation)


def undo_if_drained(
    tx: Tx, journal: Journal, by: Author, spec: ChoreographySpec, correlation: str
) -> None:
    """Start undoing a closed correlation, if none of its deliveries runs any more."""
    closure = messages.closures_of(tx, correlation)[spec.name]
    if not closure.settled and not messages.has_any(tx, closure, DeliveryState.PENDING):
        deliveries = _deliveries(tx, spec.name, correlation)
        done = [
            each.run for each in deliveries if each.state is DeliveryState.CONSUMED and each.run
        ]
        states = [history.load(tx, run_id).state for run_id in done if runs.find(tx, run_id)]
        undo = _start_undoing(tx, journal, by, spec, closure, states)
        messages.put_closure(tx, replace(closure, settled=True, undo=undo))


def may_reopen(tx: Tx, closure: Closure) -> bool:
    """Whether closing has changed nothing: no effect was undone, and no delivery refused."""
    return (
        closure.settled
        and not closure.undo
        and not messages.has_any(tx, closure, DeliveryState.REFUSED)
    )


def _deliveries(tx: Tx, choreography: str, correlation: str) -> list[Delivery]:
    everyone = messages.deliveries_of(tx, correlation)
    return [each for each in everyone if each.choreography == choreography]


def cancel_if_idle(tx: Tx, journal: Journal, by: Author, run_id: str) -> None:
    """Cancel a delivery that has not begun, or that waits and so might never end."""
    run = journal.open(tx, run_id)
    state = run.state
    has_begun = state.version_count > 1 or any(
        job.token or job.step.called or job.failures for job in state.jobs.values()
    )
    is_idle = state.status in (Status.WAITING, Status.QUEUED) or (
        state.status is Status.RUNNING and not has_begun
    )
    if is_idle and not state.saga.halted:
        run.wake_at(tx, tx.now)
        run.append(tx, events.CancelRequested(), by)


def _start_undoing(
    tx: Tx,
    journal: Journal,
    by: Author,
    spec: ChoreographySpec,
    closure: Closure,
    done: list[RunState],
) -> str | None:
    graph, inherited_values = undo.plan(spec.undo_pipeline, spec.owner, done)
    if not inherited_values:
        return None
    closing = closure.closing
    raw = codec.encode(closing).encode()
    links = {"correlation": closing.correlation, "closed_by": closing.delivery}
    if dead := messages.find_delivery(tx, closing.delivery):
        links["traceparent"] = messages.get(tx, dead.event).traceparent
    run_id = f"{closing.correlation}:{spec.undo_pipeline}"
    while runs.find(tx, run_id) or runs.was_pruned(tx, run_id):
        run_id += "+"
    stored = StoredGraph(graph)
    run = journal.begin(tx, run_id, stored, raw, digest_of(raw), by, links=links)
    assert run is not None
    for inherited in inherited_values:
        step, value = inherited.node.id, inherited.value
        raw = payloads.raw(tx, value)
        run.append(tx, events.Inherited(step, by.actor, origin=(inherited.run, inherited.step)), by)
        if inherited is inherited_values[-1]:  # before the run can complete
            run.append(tx, events.CancelRequested(), by)
        origin = None if value.version is None else (inherited.run, value.version)
        parents = tuple(each.version or 0 for each in run.state.steps[step].inputs)
        sealed = events.Sealed(
            step=step,
            token=by.actor,
            digest=digest_of(raw),
            contract=inherited.contract,
            parents=parents,
            versions=value.contract_versions,
            origin=origin,
        )
        run.append(tx, sealed, by, raw)
    tx.changed_runs[run_id] = replace(run.summary, due=tx.now)
    return run_id
