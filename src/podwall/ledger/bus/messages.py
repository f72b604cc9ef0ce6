"""The rows of the bus: choreographies, published events, deliveries and closed correlations."""

import json
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from sqlalchemy import Select, bindparam, select, tuple_

from podwall.base.errors import NotFoundError
from podwall.choreography.rules import ChoreographySpec, DeliveryState, Message, run_id_of
from podwall.choreography.undo import Closing
from podwall.core.values import Failure
from podwall.ledger import codec
from podwall.ledger.schema import choreographies, closures, deliveries, published
from podwall.ledger.sql import Query, Row, Tx, upsert


@dataclass(frozen=True, slots=True)
class Published:
    message: Message
    repeats: int  # how often it came again, and was dropped
    unsent: bool  # to the broker


@dataclass(frozen=True, slots=True)
class Delivery:
    event: str
    subscriber: str
    choreography: str
    correlation: str
    tries: int
    run: str | None  # of the latest try, unless that was over before any code saw it
    at: float
    state: DeliveryState
    failure: Failure | None = None
    discarded_by: str | None = None

    @property
    def id(self) -> str:
        return run_id_of(self.event, self.subscriber, 1)


@dataclass(frozen=True, slots=True)
class Closure:
    choreography: str
    closing: Closing
    at: float
    settled: bool = False  # its running deliveries have ended
    undo: str | None = None  # the run that undoes it, if there was anything to undo


_SPECS = Query(select(choreographies.c.wiring).order_by(choreographies.c.name))
_PUT_SPEC = upsert(choreographies)

_FIELDS = Message.__slots__
_FLAGS = ("received", "outbound", "is_json")
_PUBLISHED = select(*published.c[_FIELDS], published.c.repeats, published.c.send_at)
_THIS = published.c.id == bindparam("event")
_GET = Query(_PUBLISHED.where(_THIS))
_ANY_PUBLISHED = Query(select(published.c.id).limit(1))
_ADD = Query(published.insert())
_REPEAT = Query(published.update().where(_THIS).values(repeats=published.c.repeats + 1))
_SEND_AT = Query(published.update().where(_THIS).values(send_at=bindparam("send_at")))
_AWAITS = Query(published.update().where(_THIS).values(awaits=bindparam("awaits")))
_OLDEST_FIRST = (published.c.at, published.c.hops, published.c.id)
_AWAITING = Query(
    _PUBLISHED.where(published.c.awaits == bindparam("contract")).order_by(*_OLDEST_FIRST)
)
_CORRELATED = Query(
    _PUBLISHED.where(published.c.correlation == bindparam("correlation")).order_by(*_OLDEST_FIRST)
)
_UNSENT = Query(
    _PUBLISHED.where(published.c.send_at <= bindparam("by"))
    .order_by(published.c.send_at)
    .limit(bindparam("most"))
)

_DELIVERIES = select(*deliveries.c[Delivery.__slots__])
_PUT_DELIVERY = upsert(deliveries)
_DELIVERY = Query(_DELIVERIES.where(deliveries.c.id == bindparam("id")))
_OF_CORRELATION = Query(
    _DELIVERIES.join(published, published.c.id == deliveries.c.event)
    .where(deliveries.c.correlation == bindparam("correlation"))
    .order_by(published.c.hops, deliveries.c.at, deliveries.c.id)
)
_ANY = Query(
    select(deliveries.c.id)
    .where(*(deliveries.c[n] == bindparam(n) for n in ("correlation", "choreography", "state")))
    .limit(1)
)
_STATES = Query(
    select(deliveries.c.state)
    .where(deliveries.c.correlation == bindparam("correlation"))
    .distinct()
)

_CLOSURES = select(*closures.c["choreography", "closing", "at", "settled", "undo"])
_CLOSURES_OF = Query(_CLOSURES.where(closures.c.correlation == bindparam("correlation")))
_PUT_CLOSURE = upsert(closures)
_REOPEN = Query(
    closures.delete().where(
        closures.c.correlation == bindparam("correlation"),
        closures.c.choreography == bindparam("choreography"),
    )
)


def specs(tx: Tx) -> dict[str, ChoreographySpec]:
    return {spec.name: spec for spec in (_spec_of(row[0]) for row in tx.cached(_SPECS))}


def put_spec(tx: Tx, spec: ChoreographySpec) -> None:
    tx.invalidate(_SPECS)
    tx.run(_PUT_SPEC, name=spec.name, wiring=codec.encode(spec))


def find(tx: Tx, event: str) -> Published | None:
    row = tx.one(_GET, event=event) if event.isprintable() else None
    return _published_of(row) if row else None


def get(tx: Tx, event: str) -> Message:
    """An event that a delivery names."""
    return _published_of(tx.all(_GET, event=event)[0]).message


def add(tx: Tx, message: Message) -> None:
    values = {name: getattr(message, name) for name in _FIELDS}
    values |= {"versions": json.dumps(message.versions)}
    values |= {name: int(values[name]) for name in _FLAGS}
    tx.run(_ADD, **values, repeats=0, send_at=tx.now if message.outbound else None, awaits=None)


def count_repeat(tx: Tx, event: str) -> None:
    tx.run(_REPEAT, event=event)


def set_awaiting(tx: Tx, message: Message, awaiting: bool) -> None:
    tx.run(_AWAITS, event=message.id, awaits=message.contract if awaiting else None)


def awaiting(tx: Tx, contract: str) -> list[Message]:
    return [_published_of(row).message for row in tx.all(_AWAITING, contract=contract)]


def correlated(tx: Tx, correlation: str) -> list[Published]:
    rows = tx.all(_CORRELATED, correlation=correlation) if correlation.isprintable() else ()
    return [_published_of(row) for row in rows]


def has_published(tx: Tx) -> bool:
    return tx.one(_ANY_PUBLISHED) is not None


def latest_roots(
    tx: Tx, limit: int, *, state: DeliveryState | None = None, past: Message | None = None
) -> list[Published]:
    """The events that began a correlation in this ledger, the newest first.

    With `state`, only correlations that have such a delivery. `past` is the last one seen.
    """
    cause, order = published.alias(), (published.c.at, published.c.id)
    query = _PUBLISHED.where(~select(cause.c.id).where(cause.c.id == published.c.cause).exists())
    if state is not None:
        # The dead have an index of their own, and are few.
        is_dead = deliveries.c.died.is_not(None)
        has_state = is_dead if state is DeliveryState.DEAD else deliveries.c.state == state.value
        chosen = select(deliveries.c.correlation).where(has_state)
        query = query.where(published.c.correlation.in_(chosen))
    if past is not None:
        query = query.where(tuple_(*order) < (past.at, past.id))
    query = query.order_by(*(column.desc() for column in order)).limit(limit)
    return [_published_of(row) for row in tx.all(Query(query))]


def states_of(tx: Tx, correlation: str) -> set[DeliveryState]:
    return {DeliveryState(state) for (state,) in tx.all(_STATES, correlation=correlation)}


def unsent(tx: Tx, by: float, most: int) -> list[Message]:
    return [_published_of(row).message for row in tx.all(_UNSENT, by=by, most=most)]


def send_at(tx: Tx, message: Message, at: float | None) -> None:
    """None means that the broker has it."""
    tx.run(_SEND_AT, event=message.id, send_at=at)


def put_delivery(tx: Tx, delivery: Delivery) -> None:
    values = {name: getattr(delivery, name) for name in Delivery.__slots__}
    failure, is_dead = delivery.failure, delivery.state is DeliveryState.DEAD
    values |= {"state": delivery.state.value, "failure": failure and codec.encode(failure)}
    tx.run(_PUT_DELIVERY, **values, id=delivery.id, died=delivery.at if is_dead else None)


def find_delivery(tx: Tx, delivery_id: str) -> Delivery | None:
    row = tx.one(_DELIVERY, id=delivery_id) if delivery_id.isprintable() else None
    return _delivery_of(row) if row else None


def get_delivery(tx: Tx, delivery_id: str) -> Delivery:
    if (found := find_delivery(tx, delivery_id)) is None:
        raise NotFoundError(
            f"There is no dead letter {delivery_id!r:.200}. See: podwall dead-letters"
        )
    return found


def deliveries_of(tx: Tx, correlation: str) -> list[Delivery]:
    """Each comes after its cause."""
    return [_delivery_of(row) for row in tx.all(_OF_CORRELATION, correlation=correlation)]


def has_any(tx: Tx, closure: Closure, state: DeliveryState) -> bool:
    """Whether a closed correlation has a delivery in that state."""
    where = {"correlation": closure.closing.correlation, "choreography": closure.choreography}
    return tx.one(_ANY, **where, state=state.value) is not None


def dead(tx: Tx, *, subscriber: str | None = None, limit: int | None = None) -> list[Delivery]:
    """The oldest first."""
    query: Select[Any] = _DELIVERIES.where(deliveries.c.died.is_not(None))
    if subscriber is not None:
        query = query.where(deliveries.c.subscriber == subscriber)
    query = query.order_by(deliveries.c.died, deliveries.c.id).limit(limit)
    return [_delivery_of(row) for row in tx.all(Query(query))]


def closures_of(tx: Tx, correlation: str) -> dict[str, Closure]:
    """By the choreography for which the correlation is closed."""
    return {
        name: Closure(name, codec.decode(Closing, closing), at, bool(settled), undo)
        for name, closing, at, settled, undo in tx.cached(_CLOSURES_OF, correlation=correlation)
    }


def put_closure(tx: Tx, closure: Closure) -> None:
    tx.invalidate(_CLOSURES_OF)
    tx.run(
        _PUT_CLOSURE,
        correlation=closure.closing.correlation,
        choreography=closure.choreography,
        closing=codec.encode(closure.closing),
        at=closure.at,
        settled=int(closure.settled),
        undo=closure.undo,
    )


def reopen(tx: Tx, closure: Closure) -> None:
    tx.invalidate(_CLOSURES_OF)
    tx.run(_REOPEN, correlation=closure.closing.correlation, choreography=closure.choreography)


@lru_cache(maxsize=256)
def _spec_of(text: str) -> ChoreographySpec:
    return codec.decode(ChoreographySpec, text)


def _published_of(row: Row) -> Published:
    fields: dict[str, Any] = dict(zip((*_FIELDS, "repeats", "send_at"), row, strict=True))
    repeats, unsent = fields.pop("repeats"), fields.pop("send_at") is not None
    fields |= {name: bool(fields[name]) for name in _FLAGS} | {
        "versions": json.loads(fields["versions"])
    }
    return Published(Message(**fields), repeats, unsent)


def _delivery_of(row: Row) -> Delivery:
    fields: dict[str, Any] = dict(zip(Delivery.__slots__, row, strict=True))
    failure = fields["failure"] and codec.decode(Failure, fields["failure"])
    fields |= {"state": DeliveryState(fields["state"]), "failure": failure}
    return Delivery(**fields)
