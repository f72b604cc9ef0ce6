"""Requests to a run that are safe to send twice, and that tell the loser who came first.

A form carries the seq of the latest rival that it has seen: a request about the same thing. Under
the run's lock, a later rival refuses the form. If that rival is the same request by the same
person, as after a double click, the form has succeeded.
"""

from collections.abc import Awaitable, Callable, Iterable

from podwall.base.errors import ConflictError
from podwall.console.site import Site
from podwall.core import events
from podwall.core.events import Entry, Event
from podwall.core.graph import Graph, NodeKind
from podwall.core.state import RunState
from podwall.ledger import history
from podwall.ledger.history import History
from podwall.ledger.runs import RunSummary
from podwall.ledger.sql import Tx
from podwall.work.runs.requests import Requests

Make = Callable[[Requests], Awaitable[RunSummary]]

_DEEDS = {
    events.Answered: "answered this question",
    events.Signalled: "gave this signal",
    events.CancelRequested: "cancelled the run",
    events.RetryRequested: "asked for a retry",
    events.Resolved: "resolved a stage",
}


def latest_rival(run: History, request: Event) -> Entry | None:
    return next(iter(_rivals(reversed(run.entries), run.graph, request)), None)


def seen_of(run: History, request: Event) -> int:
    return rival.seq if (rival := latest_rival(run, request)) else 0


async def make_once(
    site: Site, run: History, request: Event, make: Make, by: str, seen: int | None
) -> None:
    """`request` is the event that `make` appends. Without `seen`, only the run can refuse it."""

    def rival(tx: Tx) -> Entry | None:
        later = [] if seen is None else history.entries(tx, run.summary.id, seen)
        return next(iter(_rivals(later, run.graph, request)), None)

    def check(tx: Tx, state: RunState) -> None:
        if isinstance(request, events.Signalled):
            signals = state.signals.get(request.name)
            if not (signals and signals.waiting):  # or it would be kept for a later wait
                raise ConflictError(
                    f"Run '{state.run_id}' is not waiting for the signal {request.name!r:.80}."
                )

    first = await _unless(site, rival, make, check)
    if first is None or (first.actor == by and _gist(first.event) == _gist(request)):
        return
    if isinstance(first.event, events.TimerFired):
        raise ConflictError("The wait for this signal timed out after the form was drawn.")
    raise ConflictError(f"{first.actor} {_DEEDS[type(first.event)]} before you did this.")


async def signal_once(site: Site, run_id: str, request: events.Signalled, make: Make) -> None:
    """For a signal with an idempotency key."""

    def earlier(tx: Tx) -> Entry | None:
        signals = (e for e in history.entries(tx, run_id) if isinstance(e.event, events.Signalled))
        return next((one for one in signals if vars(one.event)["key"] == request.key), None)

    if (first := await _unless(site, earlier, make)) and first.event != request:
        raise ConflictError(
            f"Run '{run_id}' has another signal with the key '{request.key}'. Use a new key."
        )


async def _unless(
    site: Site,
    find: Callable[[Tx], Entry | None],
    make: Make,
    check: Callable[[Tx, RunState], None] = lambda tx, state: None,
) -> Entry | None:
    """Make the request, or else return the entry that `find` has found in its way."""

    def check_all(tx: Tx, state: RunState) -> None:
        if find(tx):
            raise ConflictError("A rival came first.")
        check(tx, state)

    try:
        await site.runtime._request(make, check_all)
    except ConflictError:  # which a rival can also cause before the lock is taken
        if (found := await site.read_async(find)) is None:
            raise
        return found
    return None


def _rivals(entries: Iterable[Entry], graph: Graph, request: Event) -> Iterable[Entry]:
    return (entry for entry in entries if _is_rival(entry.event, graph, request))


def _is_rival(event: Event, graph: Graph, request: Event) -> bool:
    match request, event:
        case events.Answered(step), events.Answered(other):
            return step == other
        case events.Signalled(name), events.Signalled(other):
            return name == other
        case events.Signalled(name), events.TimerFired(step):
            return (node := graph.node_of(step)).kind is NodeKind.WAIT and node.text == name
        case events.Resolved(name), events.Resolved(step):
            return name in (step, graph.node_of(step).stage)
        case events.CancelRequested() | events.RetryRequested(), _:
            # Each of these changes what the form said would follow.
            kinds = (events.CancelRequested, events.RetryRequested, events.Resolved)
            return isinstance(event, kinds)
    return False


def _gist(event: Event) -> object:
    return event.kind, getattr(event, "digest", None), getattr(event, "finding", None)
