"""What a Runtime returns to its caller: a run, an entry of the inbox, an event."""

from dataclasses import dataclass, field
from typing import Any, Generic, TypeVar

from podwall.core import events
from podwall.core.budget import UNUSED, Usage
from podwall.core.subcalls import CallMade
from podwall.core.values import Failure, Status
from podwall.ledger import codec, graphs, history, inbox, loops, payloads, runs
from podwall.ledger.sql import Tx

R_co = TypeVar("R_co", covariant=True)


@dataclass(frozen=True)
class Run(Generic[R_co]):
    """A snapshot of a run. It does not change: call `Runtime.get` for a newer one.

    Attributes:
        id: The run's id.
        pipeline: Its pipeline's name.
        status: Check it before using `output`, since a failed run raises nothing.
        output: The result once it has completed, and None until then. If the Runtime lacks the
            pipeline's code, this is plain JSON data.
        error: The `Failure` of a run that has failed or is stuck.
        labels: Those that its pipeline takes from its input, and those that its start added.
        usage: The tokens and dollars of its model calls so far, as a `Usage`.
    """

    id: str
    pipeline: str
    status: Status
    output: R_co | None
    error: Failure | None
    labels: dict[str, str] = field(default_factory=dict, hash=False)
    usage: Usage = UNUSED


@dataclass(frozen=True)
class InboxItem:
    """An open question or page, from `Runtime.inbox`.

    Attributes:
        id: What `Runtime.answer` takes for a question, and `Runtime.dismiss` for a page.
        run: The id of its run, or None for a page that is about an event and no run.
        owner: Whose inbox it is in.
        kind: "question" or "page".
        text: What it says.
        about: The values that a question shows, as plain JSON data.
        schema: The JSON Schema of a question's answer, or None for a page.
    """

    id: str
    run: str | None
    owner: str
    kind: inbox.Kind
    text: str
    about: list[Any]
    schema: dict[str, Any] | None


@dataclass(frozen=True)
class RunEvent:
    """One event of a run's history, from `Runtime.events`.

    Attributes:
        seq: Its place in the run, from 0. Pass it as `after=` to go on from here.
        at: When it was recorded, in seconds since the Unix epoch.
        kind: Such as "attempt_started", "sealed" or "progress".
        stage: The name of the stage that it is about, if any. For an agent's tool, the tool's.
        actor: The worker or the person who caused it.
        data: The event's fields, or for "progress" what the stage gave to `context().progress`.
            An orchestrator's "call_made" also has the call's `arguments`, as a list.
    """

    seq: int
    at: float
    kind: str
    stage: str | None
    actor: str
    data: Any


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
    stages = loops.StageNames(tx, run_id, graphs.get(tx, summary.graph).graph)
    run_events = []
    for entry in entries:
        seq, at, event, actor, _ = entry
        if isinstance(event, events.Progress):
            data = payloads.data(tx, event.digest)
        else:
            data = codec.plain(event)
        if isinstance(event, CallMade):
            data["arguments"] = payloads.data(tx, event.arguments())
        run_events.append(RunEvent(seq, at, event.kind, stages.of(entry), actor, data))
    return run_events, summary.status
