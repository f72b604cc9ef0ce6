"""Pruning the bus. A correlation's events, deliveries and closure go together, or not at all."""

from collections.abc import Container, Sequence
from typing import Any

from sqlalchemy import CompoundSelect, null, select, union_all

from podwall.ledger.references import OPEN_STATES
from podwall.ledger.schema import closures, deliveries, published, runs
from podwall.ledger.sql import Query, Tx


def spent(tx: Tx, before: float, to_remove: Container[str]) -> list[str]:
    """The correlations that have been idle since `before`, with no run outside `to_remove`."""
    names = {name for (name,) in tx.stream(Query(select(published.c.correlation).distinct()))}
    reasons = tx.stream(Query(_reasons_to_keep(before)))
    return sorted(names - {name for name, run_id in reasons if run_id not in to_remove})


def remove(tx: Tx, names: Sequence[str], before: float) -> int:
    for name in names:
        tx.lock(f"correlation:{name}")
    reasons = _reasons_to_keep(before).subquery()
    held = {row[0] for row in tx.all(Query(select(reasons.c[0]).where(reasons.c[0].in_(names))))}
    names = [name for name in names if name not in held]
    for table in (closures, deliveries, published):
        tx.run(Query(table.delete().where(table.c.correlation.in_(names))))
    return len(names)


def _reasons_to_keep(before: float) -> CompoundSelect[Any]:
    """A row for each reason to keep a correlation, with the run, if a run is the reason."""
    is_waiting = published.c.send_at.is_not(None) | published.c.awaits.is_not(None)
    is_open = deliveries.c.state.in_(OPEN_STATES)
    return union_all(
        select(deliveries.c.correlation, runs.c.id).join(runs, runs.c.id == deliveries.c.run),
        select(closures.c.correlation, runs.c.id).join(runs, runs.c.id == closures.c.undo),
        select(published.c.correlation, null()).where(is_waiting | (published.c.at > before)),
        select(deliveries.c.correlation, null()).where(is_open | (deliveries.c.at > before)),
    )
