"""The one place that knows what runs next, what is retried and what is undone.

`decide` takes the next event of a run, brings the state up to date, and returns the commands that
follow. It reads no clock and uses no chance, so any process that folds the same events has the same
state and the same outstanding calls. Its cost is that of the steps which the event touches.
"""

from collections.abc import Callable, Iterable
from typing import Any

from podwall.core import (
    breaker,
    budget,
    debates,
    events,
    pods,
    queueing,
    reports,
    requests,
    subcalls,
)
from podwall.core import saga as sagas
from podwall.core.commands import Call, Command, Interrupt
from podwall.core.events import Entry, Event
from podwall.core.graph import Graph
from podwall.core.state import RunState
from podwall.core.values import Failure, Status

# Every event, with what follows from it. Those with None are only on record, and change no state.
EVENTS: dict[type[Event], Callable[[RunState, Any], None] | None] = {
    events.RunStarted: reports.run_started,
    events.Queued: queueing.queued,
    events.Admitted: queueing.admitted,
    events.AttemptStarted: reports.attempt_started,
    events.CompensationStarted: reports.attempt_started,
    events.Inherited: reports.inherited,
    events.Reused: reports.reused,
    events.Sealed: reports.sealed,
    events.Chose: reports.construct_reported,
    events.Counted: reports.construct_reported,
    events.Compensated: reports.compensated,
    events.AttemptFailed: reports.attempt_failed,
    events.CompensationFailed: reports.attempt_failed,
    events.Interrupted: reports.interrupted,
    events.Crashed: reports.crashed,
    events.Overran: reports.overran,
    events.TimerFired: reports.timer_fired,
    events.Stranded: reports.stranded,
    events.Adopted: reports.adopted,
    events.CancelRequested: requests.cancel_requested,
    events.RetryRequested: requests.retry_requested,
    events.Answered: requests.answered,
    events.Signalled: requests.signalled,
    events.Resolved: requests.resolved,
    budget.Reserved: debates.reserved,
    budget.Settled: debates.settled,
    pods.DebateOpened: debates.opened,
    pods.TurnTaken: debates.turn_ended,
    pods.TurnFailed: debates.turn_ended,
    pods.WallDecided: debates.decided,
    subcalls.CallMade: reports.call_made,
    subcalls.CallCancelled: reports.construct_noted,
    subcalls.CallUncaught: reports.call_uncaught,
    subcalls.Suspended: reports.construct_reported,
    subcalls.Remembered: None,
    breaker.BreakerChanged: None,
    events.Progress: None,
    events.RecordRead: None,
    events.RecordWritten: None,
    events.StatusChanged: None,
    events.RetryScheduled: None,
    events.Asked: None,
    events.QuestionClosed: None,
    events.AwaitingSignal: None,
    events.Paged: None,
    events.PageCleared: None,
}


def decide(state: RunState, entry: Entry) -> list[Command]:
    """Apply an event that `admission.refusal` has let through."""
    state.seq, state.now = entry.seq, entry.at
    handler = EVENTS[type(entry.event)]
    if handler is None:
        return []
    handler(state, entry.event)
    # Everything that can go forward does so before any saga takes its next step of undoing.
    while state.pending or state.changed_sagas:
        if state.pending:
            state.pending.popleft()()
        else:
            sagas.unwind(state, state.changed_sagas.popitem()[0])
    if state.ended and state.stranded:
        reports.adopted(state, entry.event)
    status, error = _status(state)
    if status is not state.status or error != state.error:
        state.status, state.error = status, error
        queueing.follow_status(state)
        state.note(events.StatusChanged(status, error))
    commands, state.commands = state.commands, []
    return commands


def fold(run_id: str, graph: Graph, entries: Iterable[Entry]) -> RunState:
    state = RunState(run_id, graph)
    for entry in entries:
        decide(state, entry)
    return state


def outstanding(state: RunState) -> list[Call | Interrupt]:
    """Every command that has been issued and not yet seen through."""
    commands: list[Call | Interrupt] = []
    for job in state.jobs.values():
        if job.call is not None:
            commands.append(job.call)
            if job.interrupted:
                commands.append(Interrupt(job.call.id))
    return commands


def _status(state: RunState) -> tuple[Status, Failure | None]:
    if state.ended:
        return state.ended, state.saga.failure
    if state.stranded:
        return Status.STUCK, state.stranded
    if len(state.jobs) > len(state.overrun):
        return Status.COMPENSATING if state.saga.halted else Status.RUNNING, state.saga.failure
    if queueing.wants_place(state):
        return Status.QUEUED, None
    if state.blockers:
        return Status.STUCK, next(iter(state.blockers.values())).failure
    return Status.WAITING, None
