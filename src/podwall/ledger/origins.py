"""Which runs hold values of other runs: forks, cached fallbacks, and runs that undo others."""

from collections.abc import Collection, Iterator
from contextlib import suppress

from sqlalchemy import or_, select

from podwall.base.errors import LedgerError
from podwall.core import events
from podwall.ledger import codec, schema
from podwall.ledger.lookups import FORKED_FROM
from podwall.ledger.sql import Query, Tx, chunks, upsert

_ADD = upsert(schema.origins, overwrite=False)
_event = schema.events.c
_MAY_HAVE_ONE = Query(
    select(_event.run, _event.kind, _event.body).where(
        or_(*(_event.body.like(f'%"{key}":%') for key in ("origin", FORKED_FROM)))
    )
)


def origin_of(event: events.Event) -> str | None:
    if isinstance(event, events.Sealed | events.Inherited):
        return event.origin[0] if event.origin else None
    return event.links.get(FORKED_FROM) if isinstance(event, events.RunStarted) else None


def follow(tx: Tx, run_id: str, event: events.Event) -> None:
    if (origin := origin_of(event)) and origin != run_id:
        tx.run(_ADD, run=run_id, origin=origin)


def copies_of(tx: Tx, ids: Collection[str]) -> list[tuple[str, str]]:
    """Each run that took something from one of these, with that one."""
    if tx.on_format_1:
        return [(run_id, origin) for run_id, origin in _from_events(tx) if origin in ids]
    queries = (select(schema.origins).where(schema.origins.c.origin.in_(c)) for c in chunks(ids))
    return [(run_id, origin) for query in queries for run_id, origin in tx.all(Query(query))]


def fill_from_events(tx: Tx) -> None:
    """For a ledger that has just left format 1."""
    for run_id, origin in _from_events(tx):
        tx.run(_ADD, run=run_id, origin=origin)


def _from_events(tx: Tx) -> Iterator[tuple[str, str]]:
    for run_id, kind, body in tx.all(_MAY_HAVE_ONE):
        with suppress(LedgerError):  # a damaged event is for `verify` to report
            if (origin := origin_of(codec.event_of(kind, body))) and origin != run_id:
                yield run_id, origin
