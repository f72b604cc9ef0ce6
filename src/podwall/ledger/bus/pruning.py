"""Pruning the bus. A correlation's events, deliveries and closure go together, or not at all."""

from collections.abc import Container, Iterable, Iterator, Sequence
from typing import Any

from sqlalchemy import null, select, tuple_, union_all

from podwall.ledger.database import Database
from podwall.ledger.references import OPEN_STATES
from podwall.ledger.schema import closures, deliveries, published, runs
from podwall.ledger.sql import Among, Query, Tx

_EVENTS = Among(select(published.c.id, published.c.digest), published.c.correlation)


def old_correlations(database: Database, before: float, size: int) -> Iterator[list[str]]:
    """Pages of those that have an event from before that time. One may come on several pages."""
    order = published.c["at", "id"]
    query = select(*order, published.c.correlation).where(order.at <= before).order_by(*order)
    last: Any = (-1.0, "")
    while True:
        with database.read() as tx:
            rest = query.where(order.at >= last[0], tuple_(*order) > last)
            rows = tx.all(Query(rest.limit(size)))
        if not rows:
            return
        yield sorted({name for _, _, name in rows})
        last = tuple(rows[-1][:2])


def spent(tx: Tx, names: Sequence[str], before: float, gone: Container[str] = ()) -> list[str]:
    """Those that have been idle since `before`, and have no run that is not `gone`."""
    is_waiting = published.c.send_at.is_not(None) | published.c.awaits.is_not(None)
    is_open = deliveries.c.state.in_(OPEN_STATES)
    reasons_to_keep = (
        select(deliveries.c.correlation, runs.c.id).join(runs, runs.c.id == deliveries.c.run),
        select(closures.c.correlation, runs.c.id).join(runs, runs.c.id == closures.c.undo),
        select(published.c.correlation, null()).where(is_waiting | (published.c.at > before)),
        select(deliveries.c.correlation, null()).where(is_open | (deliveries.c.at > before)),
    )
    query = union_all(*(one.where(one.selected_columns[0].in_(names)) for one in reasons_to_keep))
    held = {name for name, run_id in tx.all(Query(query)) if run_id not in gone}
    return [name for name in names if name not in held]


def events_of(tx: Tx, names: Iterable[str]) -> dict[str, str]:
    """The payload of each event in these correlations."""
    return dict(_EVENTS.all(tx, names))


def remove(tx: Tx, names: Sequence[str], before: float) -> tuple[int, set[str]]:
    """Gives how many of them were still spent, and the payloads that those named."""
    tx.lock(*(f"correlation:{name}" for name in names))
    names = spent(tx, names, before)
    named = {*events_of(tx, names).values()}
    for table in (closures, deliveries, published):
        tx.run(Query(table.delete().where(table.c.correlation.in_(names))))
    return len(names), named
