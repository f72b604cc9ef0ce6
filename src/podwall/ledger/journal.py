"""Appending to a run: the one way by which an event enters the ledger.

Under the run's lock, the state catches up with what other processes wrote, the core admits the
event or refuses it, and the event, its notes and the tables that follow it are written together.
"""

import json
from collections import OrderedDict, deque
from collections.abc import Callable, Collection, Mapping
from functools import partial
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

from sqlalchemy import bindparam

from podwall.base.errors import LedgerError
from podwall.core import events
from podwall.core.admission import refusal, refused
from podwall.core.commands import Call, Interrupt, Note
from podwall.core.decide import decide, outstanding
from podwall.core.events import Entry, Event
from podwall.core.graph import INPUT
from podwall.core.state import RunState
from podwall.core.values import ACTIVE, Status
from podwall.ledger import codec, costs, graphs, history, inbox, origins, payloads, runs, schema
from podwall.ledger.graphs import StoredGraph
from podwall.ledger.runs import RunSummary
from podwall.ledger.sql import Append, Query, Tx

_RECENT_RUNS = 64
_UNCLAIMED_RUNS = 2000

_ADD_RUN = Query(schema.runs.insert())
_ADD_LABEL = Append(schema.labels)
_ADD_EVENT = Append(schema.events)
_ADD_VERSION = Append(schema.versions)
_THIS_RUN = schema.runs.update().where(schema.runs.c.id == bindparam("run"))
_STATUS_COLUMNS = ("status", "updated", "output", "error", "seq", "head")
_SET_STATUS = Query(_THIS_RUN.values({name: bindparam(name) for name in _STATUS_COLUMNS}))
_SET_ENDED = Query(
    _THIS_RUN.values({name: bindparam(name) for name in (*_STATUS_COLUMNS, "due", "worker")})
)
_SET_DUE = Query(_THIS_RUN.values(due=bindparam("due")))


class Author(NamedTuple):
    actor: str
    revision: str | None = None


class OpenRun:
    """A run's state, kept between transactions. Use it only as `Journal.open` hands it over."""

    def __init__(self, summary: RunSummary, stored: StoredGraph, journal: "Journal") -> None:
        self.id, self.summary, self.stored = summary.id, summary, stored
        self._journal = journal
        self.parsed: OrderedDict[str, Any] = OrderedDict()  # payloads by digest: see `PayloadCache`
        self.orchestrators: dict[str, Any] = {}  # their living functions, by step
        self.forget()

    def forget(self) -> None:
        """Drop the state, which may hold rolled-back events. The next use folds the run again."""
        self.state = RunState(self.id, self.stored.graph)
        self._head = b""
        self.epoch: object | None = None  # in which it was last known to be up to date
        self._new_commands: list[Call | Interrupt] | None = None

    def catch_up(self, tx: Tx) -> None:
        """Apply the events that other processes have appended since the last time."""
        if tx.epoch is self.epoch:
            return
        length = history.least_length(tx, self.id) if self.state.seq < 0 else 0
        for entry, link in history.linked_entries(tx, self.id, self.state.seq, head=self._head):
            event = entry.event
            if entry.seq != self.state.seq + 1:
                raise self._lost_events()
            self._head = link
            self._apply(entry)
            if isinstance(event, events.StatusChanged):
                self._update_summary(entry.at)
        if self.state.seq + 1 < length:  # going on from here could call a sealed stage again
            raise self._lost_events()
        self.epoch = tx.epoch

    def take_commands(self) -> list[Call | Interrupt]:
        """The commands issued since the last call, or after a fold, all outstanding ones."""
        commands = outstanding(self.state) if self._new_commands is None else self._new_commands
        self._new_commands = []
        return commands

    def repeat_commands(self) -> None:
        """Make the next `take_commands` return every outstanding command."""
        self._new_commands = None

    def append(
        self,
        tx: Tx,
        event: Event,
        by: Author,
        payload: bytes | None = None,
        *,
        call_key: bytes | None = None,
    ) -> None:
        """Append an event, or raise `ConflictError` and write nothing.

        `payload` is the one that the event names, unless the ledger has it already. `call_key` is
        what the cached fallback finds a sealed result by.
        """
        if reason := refusal(self.state, event):
            raise refused(self.id, reason)
        if payload is not None:
            payloads.put(tx, vars(event)["digest"], payload)
        if isinstance(event, events.Sealed):
            fields: dict[str, Any] = {**vars(event), "version": self.state.version_count}
            event = events.Sealed(**fields)  # `replace` takes twice as long
            self._add_version(tx, event, call_key)
        with_notes, written, charged = [event], [], len(self.state.spending.charges)
        for each in with_notes:
            written.append(entry := self._write(tx, each, by))
            with_notes += self._apply(entry)
        if charges := self.state.spending.charges[charged:]:
            costs.record(tx, self.state, charges)
        if isinstance(with_notes[-1], events.StatusChanged):  # it follows all other notes
            self._write_status(tx)
        for entry in written:
            for follow in self._journal.followers:
                follow(tx, self, entry)
        if self.state.is_gated and isinstance(with_notes[-1], events.StatusChanged | events.Queued):
            for listener in self._journal.on_gated_change:
                listener(tx, self, by)

    def fire_timers(self, tx: Tx, by: Author) -> None:
        while (timer := self.state.next_timer()) and timer[0] <= tx.now and not self.state.ended:
            self.append(tx, events.TimerFired(timer[1]), by)

    def wake_at(self, tx: Tx, due: float | None) -> None:
        if not self.state.ended:
            tx.run(_SET_DUE, run=self.id, due=due)

    def _lost_events(self) -> LedgerError:
        return LedgerError(f"Run '{self.id}' has lost events. See: podwall verify")

    def _apply(self, entry: Entry) -> list[Event]:
        notes = []
        for command in decide(self.state, entry):
            if isinstance(command, Note):
                notes.append(command.event)
            elif self._new_commands is not None:
                self._new_commands.append(command)
        return notes

    def _write(self, tx: Tx, event: Event, by: Author) -> Entry:
        entry = Entry(self.state.seq + 1, tx.now, event, by.actor, by.revision)
        body = codec.encode(event)
        self._head = codec.link(self._head, self.id, entry, body)
        tx.add(
            _ADD_EVENT,
            run=self.id,
            seq=entry.seq,
            at=entry.at,
            kind=event.kind,
            body=body,
            actor=by.actor,
            revision=by.revision,
            payload=getattr(event, "digest", None),
            hash=self._head,
        )
        return entry

    def _add_version(self, tx: Tx, event: events.Sealed, call_key: bytes | None) -> None:
        step = self.state.steps.get(event.step)  # the run's input has none
        tx.add(
            _ADD_VERSION,
            run=self.id,
            version=event.version,
            seq=self.state.seq + 1,
            at=tx.now,
            step=event.step,
            stage=(step.primary or step).node.stage if step else "input",
            contract=event.contract,
            digest=event.digest,
            parents=str([*event.parents]),  # for integers, the same as json.dumps, and quicker
            fallback=event.fallback,
            call=call_key,
        )

    def _update_summary(self, at: float) -> RunSummary:
        state, old = self.state, self.summary
        if state.status not in ACTIVE:
            self.parsed, self.orchestrators = OrderedDict(), {}
        self.summary = RunSummary(
            id=old.id,
            pipeline=old.pipeline,
            owner=old.owner,
            graph=old.graph,
            status=state.status,
            created=old.created,
            updated=at,
            output=state.output,
            usage=state.spending.usage,
            error=state.error,
            labels=old.labels,
        )
        return self.summary

    def _write_status(self, tx: Tx) -> None:
        summary = tx.changed_runs[self.id] = self._update_summary(tx.now)
        tx.run(
            _SET_ENDED if self.state.ended else _SET_STATUS,
            run=self.id,
            status=summary.status.value,
            updated=tx.now,
            output=summary.output and codec.encode(summary.output),
            error=summary.error and codec.encode(summary.error),
            seq=self.state.seq,
            head=self._head,
        )


def _follow_tables(tx: Tx, run: OpenRun, entry: Entry) -> None:
    inbox.follow(tx, run.id, entry.event)
    origins.follow(tx, run.id, entry.event)


class Journal:
    def __init__(self) -> None:
        # Each keeps a table in step with the events, in their transaction.
        self.followers: list[Callable[[Tx, OpenRun, Entry], None]] = [_follow_tables]
        # Each is told, after the followers, that a run in a queue or a sequence has changed.
        self.on_gated_change: list[Callable[[Tx, OpenRun, Author], None]] = []
        # Each gets the digest and the input of a run that is begun here without a holder.
        self.on_unclaimed: list[Callable[[str, bytes], None]] = []
        self._runs: WeakValueDictionary[str, OpenRun] = WeakValueDictionary()
        self._recent: deque[OpenRun] = deque(maxlen=_RECENT_RUNS)
        # Runs begun here that no worker holds yet, such as deliveries. They are kept in memory,
        # since this worker will probably resume them.
        self._unclaimed: OrderedDict[str, OpenRun] = OrderedDict()
        self._graphs: dict[str, StoredGraph] = {}
        self._graphs_seen: dict[str, object] = {}  # by digest: the epoch in which it was last seen

    def open(self, tx: Tx, run_id: str) -> OpenRun:
        """Lock a run until the commit, and bring its state up to date."""
        tx.lock(f"run:{run_id}")
        run = self._runs.get(run_id)
        unclaimed = self._unclaimed.pop(run_id, None)
        is_stale = unclaimed is not None and tx.epoch is not unclaimed.epoch
        if run is None:
            summary = runs.get(tx, run_id)
            run = self._remember(OpenRun(summary, self.graph(tx, summary.graph), self))
        elif run.state.ended or run.state.seq < 0 or is_stale:
            run.summary = runs.get(tx, run_id)  # it may have been pruned or rolled back
        tx.on_rollback.append(run.forget)
        run.catch_up(tx)
        return run

    def lock_all(self, tx: Tx, run_ids: Collection[str]) -> None:
        """Do in two round trips what `open` would ask of the server for each of these runs."""
        tx.lock(*(f"run:{run_id}" for run_id in run_ids))
        known = {run_id: run for run_id in run_ids if (run := self._runs.get(run_id))}
        for run_id, head in runs.heads(tx, known).items() if known else ():
            if head == known[run_id]._head:
                known[run_id].epoch = tx.epoch

    def in_memory(self, run_id: str) -> OpenRun | None:
        """The run, if it is loaded. Any thread may ask, but must not touch the run's state."""
        return self._runs.get(run_id)

    def drop_cached_runs(self) -> None:
        """Let go of the runs that nothing else refers to."""
        self._recent.clear()
        self._unclaimed.clear()

    def graph(self, tx: Tx, digest: str) -> StoredGraph:
        if digest not in self._graphs:
            self._graphs[digest] = graphs.get(tx, digest)
        return self._graphs[digest]

    def begin(
        self,
        tx: Tx,
        run_id: str,
        stored: StoredGraph,
        raw: bytes,
        digest: str,
        by: Author,
        *,
        links: Mapping[str, str] | None = None,
        worker: str | None = None,
        versions: dict[str, int] | None = None,
        labels: dict[str, str] | None = None,
        priority: int = 0,
        queued: bool = False,
    ) -> OpenRun | None:
        """Start a run, held by `worker` or else due now. None if the id is already a run's.

        `versions` are those that wrote the input, where they may not be the graph's. A run that
        is `queued` is due only once it has been admitted.
        """
        tx.lock(f"run:{run_id}")
        if runs.find(tx, run_id):
            return None
        runs.refuse_pruned(tx, run_id)
        self._put_graph(tx, stored)
        graph = stored.graph
        spec = graph.contracts[graph.input or ""]
        summary = RunSummary(
            id=run_id,
            pipeline=graph.name,
            owner=graph.owner,
            graph=stored.digest,
            status=Status.RUNNING,
            created=tx.now,
            updated=tx.now,
            labels=labels or {},
        )
        tx.run(
            _ADD_RUN,
            id=run_id,
            pipeline=graph.name,
            owner=graph.owner,
            graph=stored.digest,
            status=summary.status.value,
            created=tx.now,
            updated=tx.now,
            seq=-1,
            head=b"",
            due=None if worker or queued else tx.now,
            worker=worker,
            starter=worker,
            labels=json.dumps(labels, ensure_ascii=False) if labels else None,
        )
        for name, value in summary.labels.items():
            tx.add(_ADD_LABEL, run=run_id, name=name, value=value, created=tx.now)
        run = self._remember(OpenRun(summary, self._graphs[stored.digest], self))
        tx.on_rollback += [run.forget, partial(self._forget_run, run_id)]
        run.epoch = tx.epoch
        run._add_version(tx, events.Sealed(INPUT, "", digest, spec.label), None)
        started = events.RunStarted(
            graph=stored.digest,
            digest=digest,
            contract=spec.label,
            format=events.FORMAT,
            rules=max(graph.rules, 2 if labels else 1),  # no newer than the run needs
            versions=spec.versions if versions is None else versions,
            links=dict(links or {}),
            labels=summary.labels,
            priority=priority,
            queued=queued,
        )
        run.append(tx, started, by, raw)
        if worker is not None or run.state.status is Status.QUEUED:
            return run
        if queued:
            run.wake_at(tx, tx.now)
        if self.on_unclaimed:
            self._unclaimed[run_id] = run
            if len(self._unclaimed) > _UNCLAIMED_RUNS:
                self._unclaimed.popitem(last=False)
            for listener in self.on_unclaimed:
                listener(digest, raw)
        return run

    def _put_graph(self, tx: Tx, stored: StoredGraph) -> None:
        """Store the graph, checking again after any other writer: it may have restored a backup."""
        digest = stored.digest
        if self._graphs_seen.get(digest) is not tx.epoch:
            if not graphs.has(tx, digest):
                graphs.put(tx, stored)
            self._graphs.setdefault(digest, stored)
            self._graphs_seen[digest] = tx.epoch
            tx.on_rollback.append(self._graphs_seen.clear)

    def _remember(self, run: OpenRun) -> OpenRun:
        self._runs[run.id] = run
        self._recent.append(run)
        return run

    def _forget_run(self, run_id: str) -> None:
        """Its start was rolled back, so another process may use the id for another graph."""
        self._runs.pop(run_id, None)
        self._unclaimed.pop(run_id, None)
