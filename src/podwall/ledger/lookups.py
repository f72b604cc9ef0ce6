"""What investigations ask of the ledger beyond one run's own history."""

import json
from collections.abc import Collection, Iterator

from sqlalchemy import bindparam, select

from podwall.core.events import Event
from podwall.ledger import breakers, codec
from podwall.ledger.breakers import BreakerChange
from podwall.ledger.records import Stored, stored_of
from podwall.ledger.schema import events, records, runs
from podwall.ledger.sql import Query, Tx

_RECORD = (
    select(*records.c["version", "data", "versions"])
    .where(records.c.name == bindparam("name"), records.c.key == bindparam("key"))
    .order_by(records.c.version.desc())
    .limit(1)
)
_RECORD_BY_VERSION = Query(_RECORD.where(records.c.version <= bindparam("bound")))
_RECORD_BY_TIME = Query(_RECORD.where(records.c.at <= bindparam("bound")))


def breaker_changes_until(tx: Tx, name: str, at: float, most: int) -> list[BreakerChange]:
    """The last ones up to a moment, the oldest first."""
    return breakers.changes(tx, name, most, until=at)[::-1]


def events_of_graph(
    tx: Tx, pipeline: str, graph: str, kinds: Collection[str], since: float = 0.0
) -> Iterator[tuple[str, float, Event]]:
    """Events of some kinds with their run and time, in every run of a graph, run by run."""
    query = (
        select(*events.c["run", "at", "kind", "body"])
        .join_from(runs, events, events.c.run == runs.c.id)
        .where(runs.c.graph == graph, runs.c.created >= since, events.c.kind.in_(list(kinds)))
        .where(runs.c.pipeline == pipeline)  # lets the query use `runs_by_pipeline`
        .order_by(runs.c.created, runs.c.id, events.c.seq)
    )
    for run_id, at, kind, body in tx.all(Query(query)):
        yield run_id, at, codec.event_of(kind, body)


def record_at(tx: Tx, name: str, key: str, version: int | None, at: float) -> Stored | None:
    """A record at a version, or if that is not known, at a moment."""
    query, bound = (_RECORD_BY_TIME, at) if version is None else (_RECORD_BY_VERSION, version)
    row = tx.one(query, name=name, key=json.dumps(key), bound=bound)
    return stored_of(row)
