"""Checking a ledger against itself, without the user's code.

The chain shows a change made past the triggers. It cannot stop someone who owns the database from
working out a whole new chain, or from removing every trace of a run.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field

from sqlalchemy import bindparam, exists, select, text

from podwall.base.errors import LedgerError
from podwall.core.events import Entry, RunStarted, Sealed, StatusChanged
from podwall.core.graph import INPUT
from podwall.core.values import Status
from podwall.ledger import (
    codec,
    costs,
    graphs,
    history,
    payloads,
    references,
    runs,
    schema,
    triggers,
)
from podwall.ledger.database import Database, UnavailableError
from podwall.ledger.history import Version
from podwall.ledger.queues import places
from podwall.ledger.runs import RunSummary
from podwall.ledger.sql import Query, Tx

_events, _runs = schema.events.c, schema.runs.c
_RUN = bindparam("run", type_=_runs.id.type)
_IDS = Query(select(_runs.id).order_by(_runs.created, _runs.id))
_HEAD = Query(select(_runs.seq, _runs.head).where(_runs.id == _RUN))
_ROWS = Query(
    select(*_events["seq", "at", "kind", "body", "actor", "revision", "payload", "hash"])
    .where(_events.run == _RUN)
    .order_by(_events.seq)
)
_LABELS = Query(select(*schema.labels.c["name", "value"]).where(schema.labels.c.run == _RUN))
_NAMED = Query(
    select(_events.payload).where(_events.run == _RUN, _events.payload.is_not(None)).distinct()
)


@dataclass(frozen=True, slots=True)
class Problem:
    run: str | None  # None if it is the whole ledger's
    kind: str  # file, trigger, chain, history, summary, version, payload or graph
    message: str


@dataclass(slots=True)
class Verification:
    runs: int = 0
    events: int = 0
    payloads: int = 0
    problems: list[Problem] = field(default_factory=list)


def verify(database: Database, run_id: str | None = None) -> Verification:
    """Check one run and what it names, or everything. It sees one moment, and blocks nobody."""
    report = Verification()
    try:
        with database.read() as tx:
            for problem in _Verifier(tx, report).problems(run_id):
                report.problems.append(problem)
    except UnavailableError:
        raise
    except LedgerError as error:
        report.problems.append(Problem(None, "file", f"{error}. The rest was not checked."))
    return report


class _Verifier:
    def __init__(self, tx: Tx, report: Verification) -> None:
        self._tx, self._found = tx, report
        self._payloads: dict[str, str | None] = {}  # by digest: its damage
        self._graphs: dict[str, bool] = {}

    def problems(self, only: str | None) -> Iterator[Problem]:
        tx = self._tx
        if only is None and tx.dialect == "sqlite":
            findings = tx.all(Query(text("PRAGMA integrity_check(5)")))
            yield from (
                Problem(None, "file", f"SQLite says: {f}") for (f,) in findings if f != "ok"
            )
        for name in triggers.missing(tx):
            yield Problem(None, "trigger", f"The trigger {name} is missing, off or changed.")
        if only is not None and not (only.isprintable() and tx.one(_HEAD, run=only)):
            runs.get(tx, only)  # says why not
        for run_id in [only] if only else [row[0] for row in tx.all(_IDS)]:
            self._found.runs += 1
            yield from (Problem(run_id, kind, message) for kind, message in self._run(run_id))
        if only is None:
            yield from self._orphans()
        self._found.payloads = len(self._payloads)

    def _run(self, run_id: str) -> Iterator[tuple[str, str]]:
        entries: list[Entry] = []
        links = [b""]
        for seq, at, kind, body, actor, revision, payload, link in self._tx.all(_ROWS, run=run_id):
            self._found.events += 1
            if seq != len(entries):
                yield "history", f"Event {len(entries)} is lost."
                return
            try:
                entry = Entry(seq, at, codec.event_of(kind, body), actor, revision)
                intact = codec.link(links[-1], run_id, entry, body) == link
            except (LedgerError, TypeError, ValueError) as error:
                yield "chain", f"Event {seq} cannot be read: {error}"
                return
            if not intact or payload != getattr(entry.event, "digest", None):
                yield "chain", f"Event {seq} ({kind}) is not as it was written."
                return
            entries.append(entry)
            links.append(link)
        seq, head = self._tx.one(_HEAD, run=run_id) or (None, None)  # a damaged index may miss it
        if not entries or seq is None or seq not in range(-1, len(entries)):
            yield "history", f"Its history is cut short after {len(entries)} events."
            return
        if links[seq + 1] != head:
            yield "chain", f"Its events up to {seq} are not those that it recorded."
        try:
            yield from self._tables(runs.get(self._tx, run_id), entries)
        except (LedgerError, TypeError, ValueError) as error:
            yield "summary", f"Its rows cannot be read: {error}"
        for (digest,) in self._tx.all(_NAMED, run=run_id):
            if damage := self._damage(digest):
                yield "payload", f"Payload {digest[:12]} is {damage}."

    def _tables(self, summary: RunSummary, entries: list[Entry]) -> Iterator[tuple[str, str]]:
        """The rows of `runs` and `versions` must say what the events say."""
        start = entries[0].event
        assert isinstance(start, RunStarted)
        if summary.graph != start.graph or not self._has_graph(start.graph):
            yield "graph", f"Its graph {start.graph[:12]} is lost or changed."
            return
        run = history.load(self._tx, summary.id)
        last = StatusChanged(Status.RUNNING)
        first = Sealed(step=INPUT, token="", digest=start.digest, contract=start.contract)
        expected = {_version_of(summary.id, entries[0], first, "input")}
        for entry in entries:
            if isinstance(event := entry.event, StatusChanged):
                last = event
            elif isinstance(event, Sealed):
                step = run.state.steps[event.step]
                expected.add(
                    _version_of(summary.id, entry, event, (step.primary or step).node.stage)
                )
        stored = (summary.pipeline, summary.owner, summary.status, summary.error, summary.output)
        if stored != (run.graph.name, run.graph.owner, last.status, last.error, run.state.output):
            yield "summary", f"Its row in `runs` ({summary.status}) disagrees with its events."
        if not summary.labels == start.labels == dict(self._tx.all(_LABELS, run=summary.id)):
            yield "summary", "Its labels disagree with its events."
        if not costs.agree(self._tx, run.state):
            yield "summary", "Its costs disagree with its events."
        place, state = places.find(self._tx, summary.id), run.state
        is_active = place is not None and place.state is places.PlaceState.ACTIVE
        if state.is_gated and is_active != (state.has_place and not state.ended):
            yield "summary", "Its place in its queue or sequence disagrees with its events."
        for version in sorted({row.version for row in expected ^ set(run.versions)}):
            yield "version", f"Its row of version {version} disagrees with its events."

    def _orphans(self) -> Iterator[Problem]:
        """What no run that is in the ledger accounts for."""
        tx = self._tx
        lost: set[str] = set()
        for column in references.RUN_COLUMNS:
            orphans = select(column).where(column.is_not(None), ~exists().where(_runs.id == column))
            lost.update(row[0] for row in tx.all(Query(orphans.distinct())))
        for run_id in sorted(lost):
            yield Problem(
                run_id, "history", "Its row in `runs` is lost, though parts of it remain."
            )
        for column in references.PAYLOAD_COLUMNS:
            for (digest,) in tx.all(Query(select(column).where(column.is_not(None)).distinct())):
                if digest not in self._payloads and self._damage(digest):
                    message = f"Payload {digest[:12]} of `{column.table.name}` is lost or changed."
                    yield Problem(None, "payload", message)
        for digest in dict(payloads.sizes(tx)):
            if digest not in self._payloads and self._damage(digest):
                yield Problem(None, "payload", f"Payload {digest[:12]} is changed.")

    def _damage(self, digest: str) -> str | None:
        if digest not in self._payloads:
            self._payloads[digest] = payloads.damage(self._tx, digest)
        return self._payloads[digest]

    def _has_graph(self, digest: str) -> bool:
        if digest not in self._graphs:
            self._graphs[digest] = graphs.is_intact(self._tx, digest)
        return self._graphs[digest]


def _version_of(run_id: str, entry: Entry, event: Sealed, stage: str) -> Version:
    return Version(
        run=run_id,
        version=event.version or 0,
        seq=entry.seq,
        at=entry.at,
        step=event.step,
        stage=stage,
        contract=event.contract,
        digest=event.digest,
        fallback=event.fallback,
        parents=event.parents,
    )
