"""Rates, shared by name between every worker on the ledger. Each row says when it is next free."""

from typing import NamedTuple

from sqlalchemy import bindparam, select

from podwall.ledger.schema import rates
from podwall.ledger.sql import Query, Tx, upsert

_THIS = rates.c.name == bindparam("rate")
_FREE_AT = Query(select(rates.c.free_at).where(_THIS))
_PUT = upsert(rates)
_GIVE_BACK = Query(
    rates.update()
    .where(_THIS, rates.c.free_at == bindparam("next_at"))
    .values(free_at=bindparam("now"))
)


class Slot(NamedTuple):
    is_granted: bool
    next_at: float


def take(tx: Tx, name: str, interval: float, *, has_waited: bool = False) -> Slot:
    """Take the rate's slot, if it is free now."""
    tx.lock(f"rate:{name}")
    row = tx.one(_FREE_AT, rate=name)
    if row and row[0] > tx.now:
        return Slot(False, row[0])
    # A caller that has waited always comes a little late, which must not slow the rate down.
    began = row[0] if row and has_waited and tx.now - row[0] < interval else tx.now
    tx.run(_PUT, name=name, free_at=began + interval)
    return Slot(True, began + interval)


def give_back(tx: Tx, name: str, slot: Slot) -> None:
    """Return a slot that was not used. It has no effect once a later slot has been taken."""
    tx.lock(f"rate:{name}")
    tx.run(_GIVE_BACK, rate=name, next_at=slot.next_at, now=tx.now)
