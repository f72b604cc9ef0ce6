"""Which runs hold values of other runs: forks, cached fallbacks, and runs that undo others."""

from collections.abc import Collection, Iterator
from contextlib import suppress

from sqlalchemy import or_, select

from podwall.base.errors import LedgerError
from podwall.core import events
from podwall.ledger import codec, exports, runs, schema
from podwall.ledger.sql import Among, Query, Tx, upsert

FORKED_FROM = "forked_from"  # the key in `RunStarted.links`

_ADD = upsert(schema.origins, overwrite=False)
_COPIES = Among(select(schema.origins), schema.origins.c.origin)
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
    return [(run_id, origin) for run_id, origin in _COPIES.all(tx, ids)]


def forks_of(tx: Tx, run_id: str) -> list[str]:
    """The forks of a run, with their own forks, the oldest first."""
    forks, new = set[str](), {run_id}
    while new := {
        copy
        for copy, origin in copies_of(tx, new)
        if exports.start_event(tx, copy).links.get(FORKED_FROM) == origin
    }:
        forks |= new
    return [run.id for run in sorted(runs.among(tx, [*forks]), key=lambda run: run.created)]


def fill_from_events(tx: Tx) -> None:
    """For a ledger that has just left format 1."""
    for run_id, origin in _from_events(tx):
        tx.run(_ADD, run=run_id, origin=origin)


def _from_events(tx: Tx) -> Iterator[tuple[str, str]]:
    for run_id, kind, body in tx.all(_MAY_HAVE_ONE):
        with suppress(LedgerError):  # a damaged event is for `verify` to report
            if (origin := origin_of(codec.event_of(kind, body))) and origin != run_id:
                yield run_id, origin
