"""Breakers, shared by name between every worker on the ledger."""

import math
from collections.abc import Callable
from dataclasses import dataclass

from sqlalchemy import bindparam, select

from podwall.base.errors import NotFoundError
from podwall.core import breaker
from podwall.core.breaker import Circuit, CircuitState
from podwall.ledger.schema import breaker_changes, breakers
from podwall.ledger.sql import Query, Row, Tx, upsert


@dataclass(frozen=True, slots=True)
class BreakerChange:
    name: str
    position: CircuitState
    at: float
    actor: str
    run: str | None


_CIRCUITS = select(*breakers.c["name", "position", "failures", "until", "generation"])
_ALL = Query(_CIRCUITS.order_by(breakers.c.name))
_GET = Query(_CIRCUITS.where(breakers.c.name == bindparam("name")))
_PUT = upsert(breakers)
_ADD_CHANGE = Query(breaker_changes.insert())
_CHANGES = Query(
    select(*(breaker_changes.c[name] for name in BreakerChange.__slots__))
    .where(breaker_changes.c.name == bindparam("name"), breaker_changes.c.at <= bindparam("until"))
    .order_by(breaker_changes.c.generation.desc())
    .limit(bindparam("most"))
)


def change(
    tx: Tx, name: str, rule: Callable[[Circuit], Circuit], actor: str, run_id: str | None = None
) -> tuple[Circuit, Circuit]:
    """Apply one of the core's rules under the breaker's lock. Gives the old and new circuit."""
    rows = tx.cached_for_epoch(_GET, name=name)
    if rows and rule(old := _circuit_of(rows[0])) == old:
        return old, old  # as for most calls, which thus do not wait for each other
    tx.lock(f"breaker:{name}")
    row = tx.one(_GET, name=name)
    old = _circuit_of(row) if row else Circuit()
    new = rule(old)
    named = {"name": name, "position": new.position.value, "generation": new.generation}
    if new != old or row is None:
        tx.run(_PUT, **named, failures=new.failures, until=new.until)
        tx.invalidate(_GET)
    if new.generation != old.generation:
        tx.run(_ADD_CHANGE, **named, at=tx.now, actor=actor, run=run_id)
    return old, new


def reset(tx: Tx, name: str, actor: str, seen: int | None = None) -> BreakerChange | None:
    """If it has closed since the generation `seen`, change nothing, and return that change."""
    if name not in circuits(tx):
        raise NotFoundError(f"There is no breaker {name!r:.200}. See: podwall breakers")
    tx.lock(f"breaker:{name}")
    later = [] if seen is None else changes(tx, name, max(circuit(tx, name).generation - seen, 0))
    closing = next((one for one in reversed(later) if one.position is CircuitState.CLOSED), None)
    if closing is None:
        change(tx, name, breaker.reset, actor)
    return closing


def circuit(tx: Tx, name: str) -> Circuit:
    rows = tx.cached_for_epoch(_GET, name=name)
    return _circuit_of(rows[0]) if rows else Circuit()


def circuits(tx: Tx) -> dict[str, Circuit]:
    return {row[0]: _circuit_of(row) for row in tx.all(_ALL)}


def changes(tx: Tx, name: str, most: int, until: float = math.inf) -> list[BreakerChange]:
    """A breaker's changes up to a time, the latest first."""
    rows = tx.all(_CHANGES, name=name, most=most, until=until)
    return [
        BreakerChange(name=name, position=CircuitState(position), at=at, actor=actor, run=run)
        for _, position, at, actor, run in rows
    ]


def _circuit_of(row: Row) -> Circuit:
    _, position, failures, until, generation = row
    return Circuit(
        position=CircuitState(position), failures=failures, until=until, generation=generation
    )
