"""Reading a run's events and versions. It needs none of the user's code."""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

from sqlalchemy import bindparam, func, select

from podwall.base.errors import LedgerError
from podwall.core.decide import fold
from podwall.core.events import FORMAT, RULES, Entry, RunStarted
from podwall.core.graph import Graph
from podwall.core.state import RunState
from podwall.core.values import Value
from podwall.ledger import codec, graphs, runs, schema
from podwall.ledger.runs import RunSummary
from podwall.ledger.schema import events, versions
from podwall.ledger.sql import Query, Row, Tx


@dataclass(frozen=True, slots=True)
class Version:
    run: str
    version: int
    seq: int  # of the event that sealed it
    at: float
    step: str
    stage: str
    contract: str
    digest: str
    fallback: str | None
    parents: tuple[int, ...]


@dataclass(frozen=True)
class History:
    """Everything that the ledger has on one run, except its payloads."""

    summary: RunSummary
    graph: Graph
    entries: list[Entry]
    versions: list[Version]

    @cached_property
    def state(self) -> RunState:
        return fold(self.summary.id, self.graph, self.entries)


_END = 2**62
_PAGE = 16
_EVENTS = Query(
    select(*events.c["seq", "at", "kind", "body", "actor", "revision", "hash"])
    .where(events.c.run == bindparam("run"), events.c.seq >= bindparam("after"))
    .where(events.c.seq <= bindparam("last"))
    .order_by(events.c.seq)
)
_FIRST = Query(
    select(events.c.kind, events.c.body).where(events.c.run == bindparam("run"), events.c.seq == 0)
)
VERSIONS = select(*(versions.c[name] for name in Version.__slots__))
_VERSIONS = Query(VERSIONS.where(versions.c.run == bindparam("run")).order_by(versions.c.version))
_MENTIONED = Query(
    select(
        schema.runs.c.seq,
        select(func.max(versions.c.seq))
        .where(versions.c.run == bindparam("run"))
        .scalar_subquery(),
    ).where(schema.runs.c.id == bindparam("run"))
)


def least_length(tx: Tx, run_id: str) -> int:
    """The fewest events that a run must have, going by the other tables.

    The hash chain cannot show that events were cut off its end.
    """
    mentioned = tx.one(_MENTIONED, run=run_id) or ()
    with codec.reading(f"row of run {run_id!r}"):
        last = max([0, *(int(seq) for seq in mentioned if seq)])  # every run has event 0
    return last + 1


def linked_entries(
    tx: Tx, run_id: str, after: int = -1, last: int = _END, *, head: bytes = b""
) -> list[tuple[Entry, bytes]]:
    """The entries past a seq, each with its hash. Raises if the chain is broken.

    `head` is the hash that the caller knows for the entry `after`.
    """
    rows = tx.all(_EVENTS, run=run_id, after=after, last=last)
    if not rows and after >= 0:  # not even the last one that the caller saw
        runs.get(tx, run_id)  # raises if it has been pruned since
    if head and (not rows or rows[0][-1] != head):
        raise LedgerError(
            f"Run '{run_id}' has lost events since this worker read it. If a backup has been "
            "restored, restart the worker. See: podwall verify"
        )
    found, previous = [], b""
    for seq, at, kind, body, actor, revision, link in rows:
        with codec.reading(f"event of run '{run_id}'"):
            if seq > after:
                entry = Entry(seq, at, codec.event_of(kind, body), actor, revision)
                if codec.link(previous, run_id, entry, body) != link:
                    raise ValueError
                found.append((entry, link))
                if isinstance(entry.event, RunStarted):
                    _refuse_newer(run_id, entry.event)
        previous = link
    return found


def _refuse_newer(run_id: str, started: RunStarted) -> None:
    if started.format > FORMAT or started.rules > RULES:
        raise LedgerError(f"Run '{run_id}' is from a newer podwall. Upgrade podwall.")


def entries(tx: Tx, run_id: str, after: int = -1) -> list[Entry]:
    return [entry for entry, _ in linked_entries(tx, run_id, after)]


def backwards(tx: Tx, run_id: str, last: int) -> Iterator[Entry]:
    """From a seq towards the start, read only as far as the caller goes."""
    for end in range(last, -1, -_PAGE):
        yield from (entry for entry, _ in linked_entries(tx, run_id, end - _PAGE, end)[::-1])


def input_of(tx: Tx, run_id: str) -> Value:
    """Version 0 of a run that exists."""
    kind, body = tx.all(_FIRST, run=run_id)[0]
    started = codec.event_of(kind, body)
    assert isinstance(started, RunStarted)
    return Value(0, started.digest, contract_versions=started.versions)


def version_of(row: Row) -> Version:
    run, version, seq, at, step, stage, contract, digest, fallback, parents = row
    with codec.reading("version"):
        return Version(
            run=run,
            version=version,
            seq=seq,
            at=at,
            step=step,
            stage=stage,
            contract=contract,
            digest=digest,
            fallback=fallback,
            parents=tuple(json.loads(parents)),
        )


def versions_of(tx: Tx, run_id: str) -> list[Version]:
    return [version_of(row) for row in tx.all(_VERSIONS, run=run_id)]


def load(tx: Tx, run_id: str) -> History:
    summary = runs.get(tx, run_id)
    graph = graphs.get(tx, summary.graph).graph
    return History(summary, graph, entries(tx, run_id), versions_of(tx, run_id))
