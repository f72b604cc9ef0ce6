"""The rows of gated runs, and what a queued one waits for."""

import json
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from enum import StrEnum
from typing import Any

from sqlalchemy import bindparam, func, select

from podwall.core.graph import Graph
from podwall.core.values import digest_of
from podwall.ledger import codec, runs
from podwall.ledger.runs import RunSummary
from podwall.ledger.schema import places
from podwall.ledger.sql import Among, Query, Row, Tx, upsert

_SHOWN = 20  # of a queue's active runs


class PlaceState(StrEnum):
    BEHIND = "behind"
    READY = "ready"
    ACTIVE = "active"
    IDLE = "idle"
    ENDED = "ended"


QUEUED = (PlaceState.BEHIND, PlaceState.READY)


@dataclass(frozen=True, slots=True)
class Place:
    run: str
    state: PlaceState
    since: float | None = None  # when it was last queued
    queue: str | None = None
    lane: str | None = None
    rank: int = 0  # the negative of its priority
    position: int = 0  # in its lane
    sequence: str | None = None
    turn: int = 0  # in its sequence, from 1
    holds: str | None = None  # its sequence, while the turn is its own. A unique index guards this
    forked_at: int | None = None  # of a fork: the turn whose memory it reads
    remembers: int = 0  # how many earlier runs its agent loops read


_place = places.c
_PLACES = select(*_place[Place.__slots__])
_IN_SEQUENCE = _place.sequence == bindparam("sequence")
_IN_QUEUE = (_place.queue == bindparam("queue"), _place.state == bindparam("state"))
_GET = Query(_PLACES.where(_place.run == bindparam("run")))
_PUT = upsert(places)
_DELETE = Query(places.delete().where(_place.run == bindparam("run")))
_HOLDER = Query(_PLACES.where(_place.holds == bindparam("sequence")))
_LAST = Query(_PLACES.where(_IN_SEQUENCE).order_by(_place.turn.desc()).limit(1))
# No run before the holder is open, so these begin at its turn and skip the sequence's history.
_OPEN = (_IN_SEQUENCE, _place.turn >= bindparam("turn"), _place.state != PlaceState.ENDED.value)
_SOME_OPEN = Query(select(_place.run).where(*_OPEN).limit(_SHOWN))
_READERS = Query(
    select(_place.forked_at, func.max(_place.remembers)).where(*_OPEN).group_by(_place.forked_at)
)
_NEXT = Query(
    _PLACES.where(_IN_SEQUENCE, _place.turn > bindparam("turn"))
    .where(_place.state == PlaceState.BEHIND.value)
    .order_by(_place.turn)
    .limit(1)
)
_TURNS = Query(_PLACES.where(_IN_SEQUENCE).order_by(_place.turn))
_EARLIER = Query(
    select(_place.run)
    .where(_IN_SEQUENCE, _place.turn < bindparam("turn"), _place.forked_at.is_(None))
    .order_by(_place.turn.desc())
    .limit(bindparam("most"))
)
_FIRST_READY = Query(
    _PLACES.where(_place.lane == bindparam("lane"), _place.state == PlaceState.READY.value)
    .order_by(_place.position)
    .limit(1)
)
_SEQUENCES = Among(select(_place.sequence), _place.run)
_SOME = Query(select(_place.run).where(*_IN_QUEUE).limit(_SHOWN))
_OLDEST = Query(select(func.min(_place.since)).where(*_IN_QUEUE))


def key_of(*parts: object) -> str:
    """A short name for a sequence or a lane, in which no label can be read."""
    return digest_of(json.dumps(parts).encode())[:32]


def sequence_of(graph: Graph, labels: Mapping[str, str]) -> str | None:
    return key_of(graph.name, *((n, labels[n]) for n in graph.sequence)) if graph.sequence else None


def find(tx: Tx, run_id: str) -> Place | None:
    return _one(tx, _GET, run=run_id)


def put(tx: Tx, place: Place) -> None:
    if place.state is PlaceState.ENDED and place.sequence is None:
        tx.run(_DELETE, run=place.run)
    else:
        row = {name: getattr(place, name) for name in Place.__slots__}
        tx.run(_PUT, **row | {"state": place.state.value})


def holder(tx: Tx, sequence: str) -> Place | None:
    return _one(tx, _HOLDER, sequence=sequence)


def last_turn(tx: Tx, sequence: str) -> int:
    last = _one(tx, _LAST, sequence=sequence)
    return last.turn if last else 0


def successor(tx: Tx, place: Place) -> Place | None:
    return _one(tx, _NEXT, sequence=place.sequence, turn=place.turn)


def turns(tx: Tx, sequence: str) -> list[Place]:
    """Every run of a sequence, in order."""
    return [_place_of(row) for row in tx.all(_TURNS, sequence=sequence)]


def remembered_by(tx: Tx, run_id: str, most: int) -> list[str]:
    """The latest runs before this one in its sequence, the oldest first. Forks do not count."""
    if (place := find(tx, run_id)) is None:
        return []
    turn = place.turn if place.forked_at is None else place.forked_at
    return [row[0] for row in tx.all(_EARLIER, sequence=place.sequence, turn=turn, most=most)][::-1]


def sequences_of(tx: Tx, run_ids: Iterable[str]) -> set[str]:
    return {sequence for (sequence,) in _SEQUENCES.all(tx, run_ids) if sequence}


def remembered_in(tx: Tx, sequence: str) -> tuple[set[str], bool]:
    """The runs that a sequence's open runs and its next one read, and whether any is open."""
    last = _one(tx, _LAST, sequence=sequence)
    head = holder(tx, sequence)
    bounds = {(last.turn + 1, last.remembers)} if last else set()
    if head:
        for forked_at, most in tx.all(_READERS, sequence=sequence, turn=head.turn):
            bounds.add((head.turn if forked_at is None else forked_at, most))
    found = (tx.all(_EARLIER, sequence=sequence, turn=turn, most=most) for turn, most in bounds)
    return {run for rows in found for (run,) in rows}, head is not None


def open_after(tx: Tx, run_id: str) -> list[str]:
    """Some later runs of its sequence that have not ended."""
    place = find(tx, run_id)
    if place is None or place.sequence is None or (head := holder(tx, place.sequence)) is None:
        return []
    turn = max(place.turn + 1, head.turn)
    return [row[0] for row in tx.all(_SOME_OPEN, sequence=place.sequence, turn=turn)]


def first_ready(tx: Tx, lane: str) -> Place | None:
    return _one(tx, _FIRST_READY, lane=lane)


def oldest(tx: Tx, queue: str) -> float | None:
    """Since when the run has been queued that has been queued longest."""
    times = [tx.all(_OLDEST, queue=queue, state=state.value)[0][0] for state in QUEUED]
    return min((at for at in times if at is not None), default=None)


def ahead_of(tx: Tx, run_id: str) -> RunSummary | None:
    """The run that has the turn, if this one awaits its sequence."""
    place = find(tx, run_id)
    if place is None or place.sequence is None or place.state is not PlaceState.BEHIND:
        return None
    head = holder(tx, place.sequence)
    return runs.find(tx, head.run) if head else None


def awaited_by(tx: Tx, run_id: str) -> list[RunSummary]:
    """The runs of which one must move, before this queued one can."""
    head = ahead_of(tx, run_id)
    place = find(tx, head.id if head else run_id)
    if place is None or place.state is not PlaceState.READY:
        return [head] if head else []
    active = tx.all(_SOME, queue=place.queue, state=PlaceState.ACTIVE.value)
    return runs.among(tx, [run for (run,) in active])


def _one(tx: Tx, query: Query, **values: Any) -> Place | None:
    row = tx.one(query, **values)
    return _place_of(row) if row else None


def _place_of(row: Row) -> Place:
    with codec.reading("place in a queue"):
        return Place(row[0], PlaceState(row[1]), *row[2:])
