"""What became of the events of a correlation, and dead letters, as JSON data.

A trace is flat, with each event naming its cause and following it, so that a long chain needs no
deep nesting. `depth` says how far to indent it.
"""

import json
from collections import defaultdict
from typing import Any

from podwall.base.errors import NotFoundError
from podwall.choreography.rules import DeliveryState, Message, Subscriber, source_of
from podwall.investigate.views import View, timestamp
from podwall.ledger import codec, history, liveness, payloads, runs
from podwall.ledger.bus import messages
from podwall.ledger.bus.messages import Closure, Delivery, Published
from podwall.ledger.sql import Tx

NEVER_PUBLISHED = "never_published"
NO_SUBSCRIBER = "no_subscriber"
# An event has the first of these that any of its deliveries has.
_WORST_FIRST = (
    DeliveryState.DEAD,
    DeliveryState.DISCARDED,
    DeliveryState.PENDING,
    DeliveryState.REFUSED,
    DeliveryState.CONSUMED,
)
_SHOWN_BYTES = 2000


def trace(tx: Tx, given: str) -> View:
    """`given` is the id of a correlation, or of one of its events or runs."""
    correlation = _correlation_of(tx, given)
    closures = messages.closures_of(tx, correlation).values()
    return {
        "correlation": correlation,
        "events": _Tree(tx, correlation).events(),
        "closed": [_closure(tx, closure) for closure in closures],
    }


def latest(
    tx: Tx, limit: int = 50, *, state: DeliveryState | None = None, past: str = ""
) -> list[View]:
    """The events that began the latest correlations, the newest first.

    `status` is the worst of all the deliveries in the correlation.
    """
    last = messages.find(tx, past) if past else None
    if past and last is None:
        raise NotFoundError(f"There is no event {past!r:.200}.")
    roots = messages.latest_roots(tx, limit, state=state, past=last.message if last else None)
    return [
        _heading(each) | {"status": _worst(messages.states_of(tx, each.message.correlation))}
        for each in roots
    ]


def _worst(states: set[DeliveryState]) -> str:
    return next((state.value for state in _WORST_FIRST if state in states), NO_SUBSCRIBER)


def dead_letter(tx: Tx, delivery: Delivery) -> View:
    message = messages.get(tx, delivery.event)
    about = {"event": message.id, "contract": message.contract, "correlation": message.correlation}
    return _delivery(tx, delivery) | about | {"data": _data(tx, message)}


def broker_status(published: Published) -> str | None:
    """Whether an event was sent to or received from a broker. None for a local event."""
    if published.message.outbound:
        return "unsent" if published.unsent else "sent"
    return "received" if published.message.received else None


class _Tree:
    def __init__(self, tx: Tx, correlation: str) -> None:
        self._tx, self._published = tx, messages.correlated(tx, correlation)
        self._subscribers = [s for each in messages.specs(tx).values() for s in each.subscribers]
        self._served = liveness.served(tx)
        self._deliveries: defaultdict[str, list[Delivery]] = defaultdict(list)
        for delivery in messages.deliveries_of(tx, correlation):
            self._deliveries[delivery.event].append(delivery)
        known = {each.message.id for each in self._published}
        self._caused_by: defaultdict[str | None, list[Published]] = defaultdict(list)
        for each in self._published:
            self._caused_by[each.message.cause if each.message.cause in known else None].append(
                each
            )

    def events(self) -> list[View]:
        views: list[View] = []
        seen: set[str] = set()
        # Outside publishers can name causes that form a cycle, which no root leads to. So every
        # event is a starting point, after the roots.
        stack = [(each, 0) for each in reversed(self._caused_by[None] + self._published)]
        while stack:
            published, depth = stack.pop()
            if (own := published.message.id) in seen:
                continue
            seen.add(own)
            views.append(self._event(published, depth))
            for delivery in self._deliveries[own]:
                views += self._missing(delivery, depth + 1)
            stack += [(each, depth + 1) for each in reversed(self._caused_by[own])]
        return views

    def _event(self, published: Published, depth: int) -> View:
        message, deliveries = published.message, self._deliveries[published.message.id]
        status = _worst({delivery.state for delivery in deliveries})
        publishers = (
            s.pipeline for s in self._subscribers if source_of(s.pipeline) == message.source
        )
        return _heading(published) | {
            "status": status,
            "depth": depth,
            "cause": message.cause,
            "run": message.run,
            "duplicates": published.repeats,
            "publisher": next(publishers, message.source if message.received else None),
            "broker": broker_status(published),
            "data": _data(self._tx, message),
            "deliveries": [
                _delivery(self._tx, each) | {"served": each.subscriber in self._served}
                for each in deliveries
            ],
        }

    def _missing(self, delivery: Delivery, depth: int) -> list[View]:
        """What a delivery could have published and has not, and what would have followed."""
        caused = [each.message for each in self._caused_by[delivery.event]]
        given = {m.contract for m in caused if delivery.run and m.run == delivery.run}
        own = [each for each in self._subscribers if each.pipeline == delivery.subscriber]
        stack = [(s, name, depth) for s in own for name in reversed(s.gives) if name not in given]
        views, seen = [], set(given)
        while stack:
            subscriber, contract, level = stack.pop()
            if contract in seen:
                continue
            seen.add(contract)
            views.append(_never_published(subscriber, contract, level, delivery.event))
            takers = [each for each in self._subscribers if contract in each.takes]
            stack += [(each, name, level + 1) for each in takers for name in each.gives]
        return views


def _correlation_of(tx: Tx, given: str) -> str:
    if messages.correlated(tx, given):
        return given
    if published := messages.find(tx, given):
        return published.message.correlation
    if delivery := messages.find_delivery(tx, given):
        return delivery.correlation
    if runs.find(tx, given) and (named := history.load(tx, given).state.links.get("correlation")):
        return named
    raise NotFoundError(
        f"{given!r:.200} was never published: this ledger has no correlation, event or delivery "
        "with that id, unless it has been pruned."
    )


def _heading(published: Published) -> View:
    message = published.message
    return {
        "id": message.id,
        "correlation": message.correlation,
        "contract": message.contract,
        "source": message.source,
        "at": timestamp(message.at),
        "traceparent": message.traceparent,
    }


def _never_published(subscriber: Subscriber, contract: str, depth: int, cause: str) -> View:
    absent = ("id", "correlation", "at", "traceparent", "run", "broker", "data")
    return dict.fromkeys(absent) | {
        "contract": contract,
        "source": source_of(subscriber.pipeline),
        "publisher": subscriber.pipeline,
        "status": NEVER_PUBLISHED,
        "depth": depth,
        "cause": cause,
        "duplicates": 0,
        "deliveries": [],
    }


def _delivery(tx: Tx, delivery: Delivery) -> View:
    run = runs.find(tx, delivery.run) if delivery.run else None
    error = delivery.failure or (run.error if run else None)
    return {
        "id": delivery.id,
        "subscriber": delivery.subscriber,
        "status": delivery.state.value,
        "discarded_by": delivery.discarded_by,
        "tries": delivery.tries,
        "at": timestamp(delivery.at),
        "run": delivery.run,
        "run_status": run.status.value if run else None,
        "unclaimed": bool(run and run.due is not None and run.due <= tx.now and not run.worker),
        "error": error and codec.plain(error),
    }


def _closure(tx: Tx, closure: Closure) -> View:
    run = runs.find(tx, closure.undo) if closure.undo else None
    return {
        "choreography": closure.choreography,
        "at": timestamp(closure.at),
        "delivery": closure.closing.delivery,
        "error": codec.plain(closure.closing.failure),
        "settled": closure.settled,
        "undo": closure.undo,
        "undo_status": run.status.value if run else None,
        "undo_error": codec.plain(run.error) if run and run.error else None,
        "kept": _kept(tx, closure),
    }


def _kept(tx: Tx, closure: Closure) -> list[str]:
    """The stages whose effects a person let stand, in a delivery or in the undo run."""
    deliveries = messages.deliveries_of(tx, closure.closing.correlation)
    ids = [
        *(one.run for one in deliveries if one.choreography == closure.choreography),
        closure.undo,
    ]
    states = (history.load(tx, one).state for one in ids if one and runs.find(tx, one))
    return list(dict.fromkeys(step.node.stage for state in states for step in state.saga.kept))


def _data(tx: Tx, message: Message) -> Any:
    """A message that is not JSON is given as text, cut short."""
    raw = payloads.raw(tx, message.digest)
    return json.loads(raw) if message.is_json else raw[:_SHOWN_BYTES].decode(errors="replace")
