"""Removing old runs that have ended and that nothing needs, a page at a time."""

from collections.abc import Callable, Collection, Container, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import takewhile
from typing import Any

from sqlalchemy import ColumnElement, exists, select, tuple_

from podwall.core.values import ENDED
from podwall.ledger import exports, origins, payloads, references, removal, runs, schema
from podwall.ledger.bus import pruning
from podwall.ledger.database import Database
from podwall.ledger.queues import places
from podwall.ledger.sql import Among, Query, Tx

_AT_ONCE = 100  # runs or correlations in one transaction

_run = schema.runs.c
_FROM_CONVERSATIONS = Among(
    select(schema.origins)
    .join(schema.places, schema.places.c.run == schema.origins.c.origin)
    .where(schema.places.c.remembers > 0),
    schema.origins.c.run,
)


@dataclass(slots=True)
class Pruned:
    runs: int = 0
    kept: int = 0  # old enough, but needed by something open
    payloads: int = 0
    bytes: int = 0  # of those payloads
    correlations: int = 0

    def add_payloads(self, sizes: dict[str, int]) -> None:
        self.payloads += len(sizes)
        self.bytes += sum(sizes.values())


def prune(
    database: Database,
    older_than: float,
    actor: str,
    *,
    pipeline: str | None = None,
    dry_run: bool = False,
    stop: Callable[[], bool] = lambda: False,
) -> Pruned:
    """`older_than` is in seconds since a run ended. `stop` is asked before each transaction."""
    with database.read() as tx:
        before = tx.now - older_than
    has_ended = runs.UNINDEXED["status"].in_([status.value for status in ENDED])
    is_old = has_ended & (_run.updated <= before)
    if pipeline is not None:
        is_old &= runs.UNINDEXED["pipeline"] == pipeline
    pruned, held, would_go, would_end = Pruned(), set[str](), set[str](), set[str]()

    def remove(tx: Tx, page: list[str]) -> tuple[set[str], dict[str, int]]:
        ids = _removable(tx, page, is_old, held)
        tx.lock(*(f"run:{one}" for one in ids))
        tx.lock(*(f"sequence:{one}" for one in places.sequences_of(tx, ids)))
        ids = _removable(tx, page, is_old, held)
        return ids, removal.remove_unused(tx, removal.remove_runs(tx, ids, actor))

    def forget(tx: Tx, names: list[str]) -> tuple[int, dict[str, int]]:
        number, named = pruning.remove(tx, names, before)
        return number, removal.remove_unused(tx, named)

    for page in takewhile(lambda _: not stop(), _pages(database, is_old, before)):
        page = [run_id for run_id in page if run_id not in would_go]
        with database.read() as tx:
            ids = _removable(tx, page, is_old, held, would_go)
        if dry_run:
            would_go |= ids
        elif ids:
            ids, sizes = removal.write(database, partial(remove, page=page))
            pruned.runs += len(ids)
            pruned.add_payloads(sizes)
        pruned.kept += len({*page} - ids)
    for names in () if pipeline else pruning.old_correlations(database, before, _AT_ONCE):
        if stop():
            break
        with database.read() as tx:
            names = pruning.spent(tx, names, before, would_go)
        if dry_run:
            would_end.update(names)
        elif names:
            number, sizes = removal.write(database, partial(forget, names=names))
            pruned.correlations += number
            pruned.add_payloads(sizes)
    if dry_run:
        pruned.runs, pruned.correlations = len(would_go), len(would_end)
        with database.read() as tx:
            events = pruning.events_of(tx, would_end)
            named = removal.payloads_of(tx, would_go) | {*events.values()}
            shared = removal.other_users(tx, named, would_go, events)
            pruned.add_payloads(payloads.sizes_of(tx, named - shared.keys()))
    return pruned


def _pages(database: Database, is_old: ColumnElement[bool], before: float) -> Iterator[list[str]]:
    order = (_run.created, _run.id)
    query = select(*order).where(is_old, _run.created <= before).order_by(*order).limit(_AT_ONCE)
    last: Any = (-1.0, "")
    while True:
        with database.read() as tx:
            rows = tx.all(Query(query.where(_run.created >= last[0], tuple_(*order) > last)))
        if not rows:
            return
        yield [run_id for _, run_id in rows]
        last = tuple(rows[-1])


def _removable(
    tx: Tx, page: list[str], is_old: ColumnElement[bool], held: set[str], gone: Container[str] = ()
) -> set[str]:
    """What a conversation still remembers goes whole or not at all, also past this page.

    It goes only with all earlier runs, or the next run would remember those instead. If it stays,
    it is added to `held`, so that a long conversation is not read again for each page.

    A correlation's undo run stays while a turn that it has undone does, since only it says that
    the turn's effects are gone. `gone` has what a dry run would have removed by now.
    """
    ids = _unneeded(tx, {*page} - held, is_old)
    for sequence in places.sequences_of(tx, ids):
        remembered, is_open = places.remembered_in(tx, sequence)
        if remembered.isdisjoint(ids):
            continue
        turns = () if is_open else places.turns(tx, sequence)
        whole = {one.run for one in turns if one.forked_at is None}
        if not is_open and _unneeded(tx, whole, is_old) == whole:
            ids |= whole
        else:
            ids -= remembered
            held |= remembered
    return ids - {
        copy
        for copy, turn in _FROM_CONVERSATIONS.all(tx, ids)
        if turn not in ids and turn not in gone
        if "closed_by" in exports.start_event(tx, copy).links
    }


def _unneeded(tx: Tx, ids: Collection[str], is_old: ColumnElement[bool]) -> set[str]:
    query = select(_run.id).where(is_old)
    for needed in references.NEEDED_RUNS:
        query = query.where(~exists().where(needed.subquery().c[0] == _run.id))
    found = {run_id for (run_id,) in Among(query, _run.id).all(tx, ids)}
    copies = origins.copies_of(tx, found)
    unfinished = {
        run.id for run in runs.among(tx, [copy for copy, _ in copies]) if run.status not in ENDED
    }
    return found - {origin for copy, origin in copies if copy in unfinished}
