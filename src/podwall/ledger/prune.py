"""Removing whole runs that have ended, and then the payloads that nothing names.

It is safe beside live workers: it searches in read transactions, and deletes in short write
transactions that first check again what may have changed. It can be stopped at any moment.
"""

import time
from collections.abc import Callable, Container, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar

from sqlalchemy import Select, exists, literal, null, select

from podwall.core.events import RunStarted, Sealed
from podwall.core.values import ENDED
from podwall.ledger import codec, costs, payloads, references
from podwall.ledger.bus import pruning
from podwall.ledger.database import Database, UnavailableError
from podwall.ledger.schema import events, published, runs, tombstones
from podwall.ledger.sql import Query, Tx
from podwall.ledger.writer import OUTAGE_TIMEOUT

T = TypeVar("T")

_RUNS_AT_ONCE = 100
_PAYLOADS_AT_ONCE = 1000
_LONGEST_WRITE = 3600.0  # seconds by which a commit may follow the time that it records

_ENDED = runs.c.status.in_([status.value for status in ENDED])
_OPEN_RUNS = select(runs.c.id).where(~_ENDED)
_REFERENCES = Query(
    select(events.c.kind, events.c.body).where(
        events.c.run.in_(_OPEN_RUNS), events.c.kind.in_([RunStarted.kind, Sealed.kind])
    )
)


@dataclass(frozen=True, slots=True)
class Pruned:
    runs: int
    kept: int  # old enough, but needed by something open
    payloads: int
    bytes: int  # of those payloads
    correlations: int = 0


def prune(
    database: Database,
    older_than: float,
    actor: str,
    *,
    pipeline: str | None = None,
    dry_run: bool = False,
) -> Pruned:
    """`older_than` is in seconds since a run ended."""
    with database.read() as tx:
        before = tx.now - older_than
        old = select(runs.c.id).where(_ENDED, runs.c.updated <= before)
        if pipeline is not None:
            old = old.where(runs.c.pipeline == pipeline)
        found = len(tx.all(Query(old)))
        referenced = _referenced(tx)
        to_remove = [row[0] for row in tx.all(Query(_unneeded(old))) if row[0] not in referenced]
        spent = [] if pipeline else pruning.spent(tx, before, set(to_remove))
        if dry_run:
            sizes = _unused_payloads(tx, set(to_remove), set(spent))
            return Pruned(
                len(to_remove), found - len(to_remove), len(sizes), sum(sizes.values()), len(spent)
            )
    removed = sum(
        _write(database, partial(_remove_runs, ids=ids, actor=actor))
        for ids in _chunks(sorted(to_remove), _RUNS_AT_ONCE)
    )
    forgotten = sum(
        _write(database, partial(pruning.remove, names=names, before=before))
        for names in _chunks(spent, _RUNS_AT_ONCE)
    )
    with database.read() as tx:
        sizes, since = _unused_payloads(tx, without=set()), tx.now - _LONGEST_WRITE
    freed = [
        sizes[digest]
        for digests in _chunks(list(sizes), _PAYLOADS_AT_ONCE)
        for digest in _write(database, partial(_remove_payloads, digests=digests, since=since))
    ]
    return Pruned(removed, found - len(to_remove), len(freed), sum(freed), forgotten)


def _referenced(tx: Tx) -> set[str]:
    """What unfinished runs were started from, or took a value from."""
    ids: set[str] = set()
    for kind, body in tx.all(_REFERENCES):
        match codec.event_of(kind, body):
            case RunStarted(links=links):
                ids.update(links.values())
            case Sealed(origin=(run_id, _)):
                ids.add(run_id)
    return ids


def _unneeded(query: Select[Any]) -> Select[Any]:
    for needed in references.NEEDED_RUNS:
        ids = needed.subquery()
        query = query.where(~exists().where(ids.c[0] == runs.c.id))
    return query


def _remove_runs(tx: Tx, ids: Sequence[str], actor: str) -> int:
    for run_id in ids:
        tx.lock(f"run:{run_id}")
    ids = [row[0] for row in tx.all(Query(_unneeded(select(runs.c.id).where(runs.c.id.in_(ids)))))]
    rows = select(runs.c.id, runs.c.pipeline, runs.c.status, literal(tx.now), literal(actor))
    names = ["run", "pipeline", "status", "at", "actor"]
    tx.run(Query(tombstones.insert().from_select(names, rows.where(runs.c.id.in_(ids)))))
    costs.fold_into_totals(tx, ids)
    for column in (*references.RUN_COLUMNS, runs.c.id):
        tx.run(Query(column.table.delete().where(column.in_(ids))))
    return len(ids)


def _unused_payloads(tx: Tx, without: set[str], spent: Container[str] = ()) -> dict[str, int]:
    """The size of each payload that is unused, not counting uses by `without` and `spent`.

    Those are the runs and the correlations that a dry run would remove.
    """
    unused = dict(payloads.sizes(tx))
    named = select(events.c.run, events.c.payload).where(events.c.payload.is_not(None))
    for run_id, digest in tx.stream(Query(named)):
        if run_id not in without:
            unused.pop(digest, None)
    for column in references.PAYLOAD_COLUMNS:
        correlation = published.c.correlation if column.table is published else null()
        for digest, name in tx.stream(Query(select(column, correlation))):
            if name not in spent:
                unused.pop(digest, None)
    return unused


def _remove_payloads(tx: Tx, digests: Sequence[str], since: float) -> list[str]:
    """Delete the payloads that are still unused.

    Only a recent run can have made the same value since the search.
    """
    payloads.lock_out_writers(tx)
    recent = select(runs.c.id).where(~_ENDED | (runs.c.updated >= since))
    users = [
        select(events.c.payload).where(events.c.run.in_(recent), events.c.payload.in_(digests)),
        *(select(column).where(column.in_(digests)) for column in references.PAYLOAD_COLUMNS),
    ]
    used = {row[0] for query in users for row in tx.all(Query(query))}
    return payloads.delete(tx, [digest for digest in digests if digest not in used])


def _write(database: Database, write: Callable[[Tx], T]) -> T:
    deadline = time.monotonic() + OUTAGE_TIMEOUT
    while True:
        try:
            with database.write() as tx:
                began = time.monotonic()
                result = write(tx)
        except UnavailableError:
            if time.monotonic() > deadline:
                raise
            time.sleep(0.1)
        else:
            time.sleep(time.monotonic() - began)  # workers get the ledger for half of the time
            return result


def _chunks(items: Sequence[T], size: int) -> Iterator[Sequence[T]]:
    return (items[start : start + size] for start in range(0, len(items), size))
