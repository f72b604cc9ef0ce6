"""Limits of tokens a minute, shared by name between every worker on the ledger.

A provider may count a request at any moment between its start and its end. So a request's tokens
stand against the rate from its grant until a minute after its end: first all that it reserved,
and once it is settled what it used. No minute of the provider's can then hold more than the limit.

A call that must wait takes a ticket, and no later call passes it.
"""

import hashlib
from typing import NamedTuple

from sqlalchemy import bindparam, func, select

from podwall.core.budget import Charge
from podwall.ledger.schema import rate_tickets as tickets
from podwall.ledger.schema import rate_tokens as held
from podwall.ledger.sql import Query, Tx, upsert

_MINUTE = 60.0

_OF_RATE = held.c.name == bindparam("rate")
_EXPIRE = Query(held.delete().where(_OF_RATE, held.c.until < bindparam("now")))
_HELD = Query(select(func.sum(held.c.tokens)).where(_OF_RATE))
_HOLD = upsert(held)
_FREE = Query(held.delete().where(held.c.id == bindparam("id")))
_IN_LINE = tickets.c.name == bindparam("rate")
_LAST = Query(select(func.max(tickets.c.number)).where(_IN_LINE))
_FIRST_OF_OTHERS = Query(
    select(func.min(tickets.c.number)).where(_IN_LINE, tickets.c.worker != bindparam("worker"))
)
_NUMBER = Query(select(tickets.c.number).where(tickets.c.id == bindparam("id")))
_OF_RUN = Query(
    select(tickets.c.name, tickets.c.number)
    .where(tickets.c.run == bindparam("run"))
    .order_by(tickets.c.number)
)
_AHEAD = Query(select(func.count()).where(_IN_LINE, tickets.c.number < bindparam("number")))
_JOIN = Query(tickets.insert())
_LEAVE = Query(tickets.delete().where(tickets.c.id == bindparam("id")))


class Caller(NamedTuple):
    id: str
    worker: str
    run: str


class Ticket(NamedTuple):
    number: int


def admit(tx: Tx, rate: str, limit: int, tokens: int, caller: Caller) -> Ticket | None:
    """None if the call may go, and must then `hold` its tokens. Otherwise its place in line.

    Of one worker's calls that have tickets, only the first may ask again.
    """
    tx.lock(f"rate:{rate}")
    last = tx.all(_LAST, rate=rate)[0][0]
    own = None if last is None else tx.one(_NUMBER, id=caller.id)
    if own is None:
        is_first = last is None
    else:
        other = tx.all(_FIRST_OF_OTHERS, rate=rate, worker=caller.worker)[0][0]
        is_first = other is None or own[0] < other
    if is_first:
        tx.run(_EXPIRE, rate=rate, now=tx.now)
        if (tx.all(_HELD, rate=rate)[0][0] or 0) + tokens <= limit:
            if own is not None:
                leave(tx, caller)
            return None
    if own is not None:
        return Ticket(own[0])
    number = (last or 0) + 1
    tx.run(_JOIN, name=rate, number=number, **caller._asdict())
    return Ticket(number)


def awaited_by(tx: Tx, run_id: str) -> tuple[str, int] | None:
    """The rate for which a call of this run waits, and how many calls are ahead of it."""
    if (own := tx.one(_OF_RUN, run=run_id)) is None:
        return None
    return own[0], tx.all(_AHEAD, rate=own[0], number=own[1])[0][0]


def leave(tx: Tx, caller: Caller) -> None:
    tx.run(_LEAVE, id=caller.id)


def hold(tx: Tx, rate: str, run_id: str, seq: int, tokens: int, longest: float) -> None:
    """`longest` bounds the request's seconds, in case its worker dies and nobody takes over."""
    tx.run(
        _HOLD, id=_id_of(run_id, seq), name=rate, tokens=tokens, until=tx.now + longest + _MINUTE
    )


def settle(tx: Tx, run_id: str, charge: Charge) -> None:
    if charge.reserved.rate is None:
        return
    if charge.cost.tokens:
        hold(tx, charge.reserved.rate, run_id, charge.seq, charge.cost.tokens, 0.0)
    else:
        tx.run(_FREE, id=_id_of(run_id, charge.seq))


def _id_of(run_id: str, seq: int) -> str:
    """A hash, since the row must count for its minute even if the run is removed."""
    return hashlib.sha256(f"{run_id}\n{seq}".encode()).hexdigest()[:32]
