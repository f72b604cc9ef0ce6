"""Moving places as runs change, and admitting the next runs in the same commit."""

import logging
from collections import deque
from collections.abc import Mapping
from dataclasses import replace

from podwall.base.errors import LedgerError, NotFoundError, QueueFullError
from podwall.core import events
from podwall.core.graph import Graph, QueueSpec
from podwall.core.limits import PRIORITY
from podwall.core.values import Status
from podwall.ledger.journal import Author, Journal, OpenRun
from podwall.ledger.origins import FORKED_FROM
from podwall.ledger.queues import lanes, places
from podwall.ledger.queues.lanes import QueueState
from podwall.ledger.queues.places import QUEUED, Place, PlaceState
from podwall.ledger.sql import Tx

_WOKEN = -PRIORITY - 1  # the rank of a run that has had a place before

_log = logging.getLogger("podwall")


def refuse_if_full(tx: Tx, graph: Graph, labels: Mapping[str, str]) -> None:
    if graph.queue is None:
        return
    if sequence := places.sequence_of(graph, labels):
        tx.lock(f"sequence:{sequence}")
    queue = lanes.lock(tx, graph.queue)
    if queue.queued >= queue.max_depth:
        raise QueueFullError(
            f"The queue '{queue.name}' is full: {queue.queued:,} runs are queued, and its "
            f"max_depth is {queue.max_depth:,}. Try again later. See: podwall queues"
        )


class Gate:
    """One admission can end a run and so admit another, so the work is a loop and no recursion."""

    def __init__(self, journal: Journal) -> None:
        self._journal = journal
        self._changed: deque[OpenRun] = deque()
        self._to_fill: dict[QueueSpec, None] = {}
        self._is_busy = False

    def configure(self, tx: Tx, spec: QueueSpec, by: Author) -> None:
        queue = lanes.lock(tx, spec)
        lanes.save(tx, replace(queue, concurrency=spec.concurrency, max_depth=spec.max_depth))
        self._to_fill[spec] = None
        self._settle(tx, by, None)

    def follow(self, tx: Tx, run: OpenRun, by: Author) -> None:
        self._changed.append(run)
        if not self._is_busy:
            self._settle(tx, Author(by.actor), run)

    def _settle(self, tx: Tx, by: Author, origin: OpenRun | None) -> None:
        """Every run that is admitted is woken, but for `origin`, which its caller sees to."""
        self._is_busy = True
        try:
            while self._changed or self._to_fill:
                if self._changed:
                    run = self._update(tx, self._changed.popleft())
                else:
                    run = self._take_next(tx, next(iter(self._to_fill)))
                if run is not None:
                    run.append(tx, events.Admitted(), by)
                    if run is not origin and not run.state.ended:
                        run.wake_at(tx, tx.now)
                        tx.changed_runs[run.id] = replace(run.summary, due=tx.now)
        finally:
            self._is_busy = False
            self._changed.clear()
            self._to_fill.clear()

    def _update(self, tx: Tx, run: OpenRun) -> OpenRun | None:
        """Have the run's place follow its state. Gives the run if no queue stands in its way."""
        state, spec = run.state, run.state.graph.queue
        if state.has_place and not state.ended:
            return None
        sequence = places.sequence_of(state.graph, run.summary.labels)
        if sequence:
            tx.lock(f"sequence:{sequence}")
        queue = lanes.lock(tx, spec) if spec else None
        old = places.find(tx, run.id)
        if old is None and state.ended:
            return None
        new = old or _entered(tx, run, sequence, queue)
        if state.ended:
            new = replace(new, state=PlaceState.ENDED, queue=None, lane=None, holds=None)
        elif new.state is PlaceState.ACTIVE and queue:
            lane = places.key_of(queue.name, _WOKEN)
            new = replace(new, state=PlaceState.IDLE, lane=lane, rank=_WOKEN)
        if new.state is PlaceState.IDLE and state.status is Status.QUEUED:
            new = replace(new, state=PlaceState.READY if queue else PlaceState.ACTIVE)
            if queue and new.rank == _WOKEN:
                new = replace(new, position=queue.next_number(), since=tx.now)
        elif new.state is PlaceState.READY and state.status is not Status.QUEUED:
            new = replace(new, state=PlaceState.IDLE)
        _move(tx, queue, old, new)
        if spec and queue and queue.queued and queue.active < queue.concurrency:
            self._to_fill[spec] = None
        if old and old.holds and state.ended:
            self._pass_turn(tx, old)
        return run if new.state is PlaceState.ACTIVE else None

    def _pass_turn(self, tx: Tx, ended: Place) -> None:
        if (place := places.successor(tx, ended)) is None:
            return
        run = self._open(tx, place.run)
        queue = None
        if place.queue:  # after a deploy, it may be another than that of the run before
            tx.lock(f"queue:{place.queue}")
            queue = lanes.find(tx, place.queue)
        _move(tx, queue, place, replace(place, state=PlaceState.IDLE, holds=place.sequence))
        if run is not None:
            self._changed.append(run)

    def _take_next(self, tx: Tx, spec: QueueSpec) -> OpenRun | None:
        queue = lanes.lock(tx, spec)
        lane = lanes.first_lane(tx, queue.name) if queue.active < queue.concurrency else None
        if lane is None or (place := places.first_ready(tx, lane)) is None:
            del self._to_fill[spec]
            return None
        run = self._open(tx, place.run)
        _move(tx, queue, place, replace(place, state=PlaceState.ACTIVE if run else PlaceState.IDLE))
        if queue.active >= queue.concurrency or not queue.queued:
            del self._to_fill[spec]
        return run

    def _open(self, tx: Tx, run_id: str) -> OpenRun | None:
        """A damaged run must not keep the one before it from ending."""
        try:
            return self._journal.open(tx, run_id)
        except (LedgerError, NotFoundError) as error:
            _log.error("Run %r cannot be admitted: %s", run_id, error)
            return None


def _entered(tx: Tx, run: OpenRun, sequence: str | None, queue: QueueState | None) -> Place:
    """The place of a new run, at the end of its sequence and of its lane."""
    graph, rank = run.state.graph, -run.state.priority
    place = Place(run.id, PlaceState.IDLE, tx.now)
    if queue and graph.queue:
        lane = places.key_of(queue.name, rank, run.summary.labels.get(graph.queue.fair_by or ""))
        place = replace(place, queue=queue.name, lane=lane, rank=rank, position=queue.next_number())
    if sequence is None:
        return place
    is_behind, turn = places.holder(tx, sequence), places.last_turn(tx, sequence) + 1
    return replace(
        place,
        state=PlaceState.BEHIND if is_behind else PlaceState.IDLE,
        sequence=sequence,
        turn=turn,
        holds=None if is_behind else sequence,
        forked_at=_forked_at(tx, run, sequence),
        remembers=max((node.remember for node in graph.nodes.values()), default=0),
    )


def _forked_at(tx: Tx, run: OpenRun, sequence: str) -> int | None:
    if FORKED_FROM not in run.state.links:
        return None
    original = places.find(tx, run.state.links[FORKED_FROM])
    if original is None or original.sequence != sequence:
        return 0
    return original.turn if original.forked_at is None else original.forked_at


def _move(tx: Tx, queue: QueueState | None, old: Place | None, new: Place) -> None:
    """Store a place, and keep its queue's counts and lanes in step."""
    if new == old:
        return
    places.put(tx, new)
    if queue is None:
        return
    was = old and old.state
    queue.active += (new.state is PlaceState.ACTIVE) - (was is PlaceState.ACTIVE)
    queue.queued += (new.state in QUEUED) - (was in QUEUED)
    if new.lane and new.state is PlaceState.READY:
        lanes.open_lane(tx, queue, new.lane, new.rank)
    elif old and old.lane and was is PlaceState.READY:
        if places.first_ready(tx, old.lane) is None:
            lanes.close_lane(tx, old.lane)
        elif new.state is PlaceState.ACTIVE:
            lanes.send_back(tx, queue, old.lane)
    lanes.save(tx, queue)
