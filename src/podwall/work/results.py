"""What a Runtime returns to its caller: a run, an entry of the inbox, an event."""

from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from podwall.core import events
from podwall.core.values import Failure, Status
from podwall.ledger import codec, graphs, history, inbox, payloads, runs
from podwall.ledger.sql import Tx

R_co = TypeVar("R_co", covariant=True)


@dataclass(frozen=True)
class Run(Generic[R_co]):
    """A run at one moment. Without its pipeline's code, `output` is plain JSON data."""

    id: str
    pipeline: str
    status: Status
    output: R_co | None
    error: Failure | None


@dataclass(frozen=True)
class InboxItem:
    id: str
    run: str | None  # None for a page about the bus
    owner: str
    kind: inbox.Kind
    text: str
    about: list[Any]  # the values that a question shows
    schema: dict[str, Any] | None  # of a question's answer


@dataclass(frozen=True)
class RunEvent:
    seq: int
    at: float
    kind: str
    stage: str | None
    actor: str
    data: Any  # the event's fields, or for `progress` what the stage gave


def inbox_items(tx: Tx, owner: str | None) -> list[InboxItem]:
    known: dict[str, graphs.StoredGraph] = {}
    items = []
    for item in inbox.open_items(tx, owner=owner):
        schema = None
        if item.kind == "question" and item.run:
            digest = runs.get(tx, item.run).graph
            if digest not in known:
                known[digest] = graphs.get(tx, digest)
            graph = known[digest].graph
            schema = graph.contracts[graph.node_of(item.subject).contract or ""].schema
        about = [payloads.shown(tx, value) for value in item.about]
        items.append(InboxItem(item.id, item.run, item.owner, item.kind, item.text, about, schema))
    return items


def events_after(tx: Tx, run_id: str, after: int) -> tuple[list[RunEvent], Status]:
    summary = runs.get(tx, run_id)
    entries = history.entries(tx, run_id, after)
    if not entries:
        return [], summary.status
    graph = graphs.get(tx, summary.graph).graph
    run_events = []
    for seq, at, event, actor, _ in entries:
        if isinstance(event, events.Progress):
            data = payloads.data(tx, event.digest)
        else:
            data = codec.plain(event)
        step = getattr(event, "step", None)
        stage = graph.node_of(step).stage if step else None
        run_events.append(RunEvent(seq, at, event.kind, stage, actor, data))
    return run_events, summary.status
