"""What `prune` and `erase` share: deleting whole runs, with the payloads that only they use.

Each does so in short transactions that first check again what may have changed. A run goes in one
commit with its payloads, so either can be killed at any moment, and repeated.
"""

import time
from collections.abc import Callable, Collection, Container, Iterable
from typing import TypeVar

from sqlalchemy import Text, bindparam, func, select

from podwall.ledger import costs, payloads, references, runs, schema
from podwall.ledger.database import Database, UnavailableError
from podwall.ledger.schema import events, pruning, published, tombstones
from podwall.ledger.sql import Among, Query, Tx, chunks
from podwall.ledger.writer import OUTAGE_TIMEOUT

T = TypeVar("T")

_LIFT = Query(pruning.insert().values(actor="prune"))
_RESTORE = Query(pruning.delete())
_BURY = Query(tombstones.insert())
_RUNS = Among(select(*schema.runs.c["id", "pipeline", "status"]), schema.runs.c.id)
_NAMED = Among(select(events.c.payload).where(events.c.payload.is_not(None)), events.c.run)
_DIGEST = bindparam("digest", type_=Text)
_NEXT_RUN, _NEXT_EVENT = (
    Query(select(func.min(user)).where(names_it, user > bindparam("last")))
    for user, names_it in (
        (events.c.run, schema.names_payload(_DIGEST)),
        (published.c.id, published.c.digest == _DIGEST),
    )
)


def write(database: Database, change: Callable[[Tx], T]) -> T:
    """One transaction in which the triggers are lifted."""
    deadline = time.monotonic() + OUTAGE_TIMEOUT
    while True:
        try:
            with database.write() as tx:
                began = time.monotonic()
                tx.run(_LIFT)
                result = change(tx)
                tx.run(_RESTORE)
        except UnavailableError:
            if time.monotonic() > deadline:
                raise
            time.sleep(0.1)
        else:
            time.sleep(time.monotonic() - began)  # workers get the ledger for half of the time
            return result


def payloads_of(tx: Tx, run_ids: Iterable[str]) -> set[str]:
    return {digest for (digest,) in _NAMED.all(tx, run_ids)}


def add_tombstone(tx: Tx, run_id: str, pipeline: str, status: str, actor: str) -> None:
    stone = {"run": runs.hashed(run_id), "pipeline": pipeline, "status": status}
    tx.run(_BURY, **stone, at=tx.now, actor=actor)


def remove_runs(tx: Tx, ids: Collection[str], actor: str, *, fate: str | None = None) -> set[str]:
    """The caller has their locks. Gives the payloads that they named."""
    named = payloads_of(tx, ids)
    for run_id, pipeline, status in _RUNS.all(tx, ids):
        add_tombstone(tx, run_id, pipeline, fate or status, actor)
    for chunk in chunks(ids):
        costs.fold_into_totals(tx, chunk)
        for column in (*references.RUN_COLUMNS, schema.runs.c.id):
            tx.run(Query(column.table.delete().where(column.in_(chunk))))
    return named


def remove_unused(tx: Tx, digests: Iterable[str]) -> dict[str, int]:
    """Delete those payloads that nothing names any more, and give their sizes."""
    unused = payloads.unused(tx, digests)
    if unused and tx.dialect != "sqlite":
        payloads.lock(tx, unused)
        unused = payloads.unused(tx, unused)  # a worker may have made the same value meanwhile
    sizes = payloads.sizes_of(tx, unused)
    payloads.delete(tx, unused)
    return sizes


def other_users(
    tx: Tx, digests: Collection[str], run_ids: Container[str], event_ids: Container[str]
) -> dict[str, str]:
    """For each payload that would outlive these runs and events: something that still names it."""
    found: dict[str, str] = {}
    if tx.on_format_1:  # it has no index of payloads' users
        for noun, gone, columns in (
            ("run", run_ids, events.c["run", "payload"]),
            ("event", event_ids, published.c["id", "digest"]),
        ):
            for user, digest in tx.stream(Query(select(*columns))):
                if digest in digests and user not in gone:
                    found.setdefault(digest, f"{noun} '{user}'")
        return found
    for digest in digests:
        for noun, gone, query in (("run", run_ids, _NEXT_RUN), ("event", event_ids, _NEXT_EVENT)):
            user = ""
            while digest not in found and (user := tx.all(query, digest=digest, last=user)[0][0]):
                if user not in gone:
                    found[digest] = f"{noun} '{user}'"
    return found
