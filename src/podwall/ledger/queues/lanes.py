"""A queue's settings and counts, and the order of its lanes."""

from dataclasses import dataclass

from sqlalchemy import bindparam, select

from podwall.core.graph import QueueSpec
from podwall.ledger.schema import lanes, queues
from podwall.ledger.sql import Query, Tx, upsert


@dataclass(slots=True)
class QueueState:
    name: str
    concurrency: int
    max_depth: int
    active: int = 0
    queued: int = 0  # also those that await their sequence
    counter: int = 0

    def next_number(self) -> int:
        self.counter += 1
        return self.counter


_QUEUES = select(*queues.c[QueueState.__slots__])
_ALL = Query(_QUEUES.order_by(queues.c.name))
_GET = Query(_QUEUES.where(queues.c.name == bindparam("queue")))
_PUT = upsert(queues)
_OPEN = upsert(lanes, overwrite=False)
_THIS = lanes.c.id == bindparam("lane")
_CLOSE = Query(lanes.delete().where(_THIS))
_SEND_BACK = Query(lanes.update().where(_THIS).values(ticket=bindparam("ticket")))
_FIRST = Query(
    select(lanes.c.id)
    .where(lanes.c.queue == bindparam("queue"))
    .order_by(lanes.c.rank, lanes.c.ticket)
    .limit(1)
)


def all_queues(tx: Tx) -> list[QueueState]:
    return [QueueState(*row) for row in tx.all(_ALL)]


def find(tx: Tx, name: str) -> QueueState | None:
    row = tx.one(_GET, queue=name)
    return QueueState(*row) if row else None


def lock(tx: Tx, spec: QueueSpec) -> QueueState:
    """The queue, which is the caller's until the commit. `spec` counts only if it is new."""
    tx.lock(f"queue:{spec.name}")
    return find(tx, spec.name) or QueueState(spec.name, spec.concurrency, spec.max_depth)


def save(tx: Tx, queue: QueueState) -> None:
    tx.run(_PUT, **{name: getattr(queue, name) for name in QueueState.__slots__})


def open_lane(tx: Tx, queue: QueueState, lane: str, rank: int) -> None:
    tx.run(_OPEN, id=lane, queue=queue.name, rank=rank, ticket=queue.next_number())


def close_lane(tx: Tx, lane: str) -> None:
    tx.run(_CLOSE, lane=lane)


def send_back(tx: Tx, queue: QueueState, lane: str) -> None:
    tx.run(_SEND_BACK, lane=lane, ticket=queue.next_number())


def first_lane(tx: Tx, queue: str) -> str | None:
    row = tx.one(_FIRST, queue=queue)
    return row[0] if row else None
