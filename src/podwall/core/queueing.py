"""A run's own side of queues and sequences. `ledger/queues` decides who is admitted next.

A gated run makes calls only while it has a place. Without one, what it would do is kept in
`awaiting_place`, and its status is `queued`. Compensations need no place, since an effect should
not stand for as long as a queue is full.
"""

from podwall.base.errors import InputError
from podwall.core import events, jobs
from podwall.core.limits import PRIORITY
from podwall.core.state import RunState
from podwall.core.values import Status


def queued(state: RunState, event: events.Event) -> None:
    state.is_gated = True
    _give_up_place(state)


def admitted(state: RunState, event: events.Admitted) -> None:
    state.has_place = True
    state.pending.extend(state.awaiting_place.values())
    state.awaiting_place.clear()


def wants_place(state: RunState) -> bool:
    return bool(state.awaiting_place) and not state.saga.halted


def follow_status(state: RunState) -> None:
    """A run that waits or is stuck frees its place in a queue. It keeps its turn in a sequence."""
    if state.is_gated and state.graph.queue and state.status in (Status.WAITING, Status.STUCK):
        _give_up_place(state)


def check_priority(priority: object) -> int:
    if not isinstance(priority, int) or abs(priority) > PRIORITY:
        raise InputError(
            f"A priority is a whole number of at most ±{PRIORITY:,}, not {priority!r:.40}."
        )
    return int(priority)


def _give_up_place(state: RunState) -> None:
    state.has_place = False
    for job in [job for job in state.jobs.values() if job.token is None]:
        jobs.halt(state, job)
