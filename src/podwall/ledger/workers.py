"""Which workers there are, which runs each holds or has declined, and which runs are due."""

import json
from collections.abc import Collection, Mapping

from sqlalchemy import ColumnElement, Text, bindparam, exists, func, or_, select

from podwall.core.values import ACTIVE, ENDED, Status
from podwall.ledger.schema import declines, places, pulses, rate_tickets, runs, workers
from podwall.ledger.sql import Query, Tx, upsert

# The wake-up of a run whose work was left by a worker. It is before all others, so it goes first.
ORPHANED = 0.0

_ME, _RUN = bindparam("me", type_=Text), bindparam("run_id", type_=Text)
_ACTIVE = runs.c.status.in_([status.value for status in ACTIVE])
_UNFINISHED = runs.c.status.in_([status.value for status in Status if status not in ENDED])
_QUEUED = runs.c.status == Status.QUEUED.value
_REGISTER = upsert(workers, keep="engine")
_IS_REGISTERED = Query(select(workers.c.id).where(workers.c.id == _ME))
_SET_ENGINE = Query(workers.update().where(workers.c.id == _ME).values(engine=bindparam("engine")))
_ENGINES = Query(select(workers.c.id, workers.c.engine).where(workers.c.engine.is_not(None)))
_NEXT_HOLDER = Query(select(func.min(runs.c.worker)).where(runs.c.worker > bindparam("last")))
_ALL = Query(select(workers.c.id, workers.c.serves))
_REMOVE = Query(workers.delete().where(workers.c.id == _ME))
_HOLD = Query(
    runs.update()
    .where(runs.c.id == _RUN, or_(runs.c.worker.is_(None), runs.c.worker == _ME))
    .values(worker=_ME, due=None)
)
_PARK = Query(
    runs.update()
    .where(runs.c.id == _RUN, runs.c.worker == _ME)
    .values(worker=None, due=bindparam("due"))
)
_ASSIGN = Query(runs.update().where(runs.c.id == _RUN).values(worker=_ME, due=bindparam("due")))
_SET_HOLDER = Query(runs.update().where(runs.c.id == _RUN).values(worker=_ME))
_WAKE_BY = Query(
    runs.update()
    .where(runs.c.id == _RUN, or_(runs.c.due.is_(None), runs.c.due > bindparam("due")))
    .values(due=bindparam("due"))
)
_DELETE_LEASE = Query(pulses.delete().where(pulses.c.worker == _ME))
_DELETE_TICKETS = Query(rate_tickets.delete().where(rate_tickets.c.worker == _ME))
_HELD_AND_ACTIVE = Query(select(runs.c.id, runs.c.pipeline).where(runs.c.worker == _ME, _ACTIVE))
_RELEASE_ALL = Query(runs.update().where(runs.c.worker == _ME).values(worker=None, due=ORPHANED))
_WAKE_HELD = Query(runs.update().where(runs.c.worker.is_not(None)).values(due=ORPHANED))
_JOIN = Query(runs.update().where(runs.c.id == _RUN).values(starter=_ME))
_DECLINE = upsert(declines, overwrite=False)
_DECLINERS = Query(select(declines.c.worker).where(declines.c.run == _RUN))
_FORGET_DECLINES = Query(declines.delete().where(declines.c.run == _RUN))
_FORGET_ALL_DECLINES = Query(declines.delete())
_WAKE_DECLINED = Query(
    runs.update().where(runs.c.id.in_(select(declines.c.run)), _UNFINISHED).values(due=0.0)
)
_WAKE_AFTER_DEPLOY = Query(
    runs.update()
    .where(_UNFINISHED, runs.c.pipeline == bindparam("name"), runs.c.worker.is_(None))
    .where(~_QUEUED)  # there may be very many, and each is looked at when it is admitted
    .where(or_(runs.c.graph != bindparam("digest"), runs.c.status == Status.STUCK.value))
    .values(due=bindparam("now"))
)
_HOLDER = Query(select(runs.c.worker).where(runs.c.id == _RUN))
_HOLDER_AND_DUE = Query(select(runs.c.worker, runs.c.due).where(runs.c.id == _RUN))
_MINE_DUE = Query(select(runs.c.id).where(runs.c.due <= bindparam("now"), runs.c.worker == _ME))


def register(tx: Tx, worker: str, serves: Collection[str]) -> None:
    tx.run(_REGISTER, id=worker, serves=json.dumps(sorted(serves)))


def registered(tx: Tx) -> dict[str, list[str]]:
    """Each worker's id, and the pipelines that it serves."""
    return {worker: json.loads(serves) for worker, serves in tx.all(_ALL)}


def is_registered(tx: Tx, worker: str) -> bool:
    return tx.one(_IS_REGISTERED, me=worker) is not None


def set_engine(tx: Tx, worker: str, engine: str) -> None:
    tx.run(_SET_ENGINE, me=worker, engine=engine)


def engines(tx: Tx) -> dict[str, str]:
    """The engine of each worker that runs stages."""
    return dict(tx.all(_ENGINES))


def holders(tx: Tx) -> list[str]:
    """Every worker that holds a run, registered or not, by one index seek each."""
    found = [""]
    while worker := tx.all(_NEXT_HOLDER, last=found[-1])[0][0]:
        found.append(worker)
    return found[1:]


def remove(tx: Tx, worker: str) -> None:
    """Remove a worker and release its runs.

    Declined runs are woken too: if they were left for this worker, they must now be marked as
    stranded.
    """
    tx.run(_DELETE_LEASE, me=worker)
    tx.run(_DELETE_TICKETS, me=worker)
    if tx.run(_REMOVE, me=worker) + tx.run(_RELEASE_ALL, me=worker):
        tx.run(_WAKE_DECLINED)
        tx.run(_FORGET_ALL_DECLINES)


def remove_and_wake(tx: Tx, worker: str) -> None:
    """Remove a dead worker that may have had calls of any run, and have the holders look."""
    was_registered = is_registered(tx, worker)
    remove(tx, worker)
    if was_registered:
        tx.run(_WAKE_HELD)


def stop_serving(tx: Tx, worker: str) -> None:
    """Release a worker's runs, but keep it registered, since its attempts still run."""
    register(tx, worker, ())
    tx.run(_RELEASE_ALL, me=worker)


def assign(tx: Tx, run_id: str, worker: str | None, due: float | None) -> None:
    """Set a run's holder and wake-up, whoever held it before. The caller has the run's lock."""
    tx.run(_ASSIGN, run_id=run_id, me=worker, due=due)


def set_holder(tx: Tx, run_id: str, worker: str) -> None:
    """Like `assign`, but the run keeps its wake-up."""
    tx.run(_SET_HOLDER, run_id=run_id, me=worker)


def wake_by(tx: Tx, run_id: str, due: float) -> None:
    """Wake the run at `due`, unless it has an earlier wake-up."""
    tx.run(_WAKE_BY, run_id=run_id, due=due)


def hold(tx: Tx, run_id: str, worker: str) -> bool:
    """Take or keep a run, and clear its wake-up. False if another worker has it."""
    return tx.run(_HOLD, run_id=run_id, me=worker) > 0


def park(tx: Tx, run_id: str, worker: str, due: float | None) -> None:
    """Release a run that the worker holds, and set its wake-up."""
    tx.run(_PARK, run_id=run_id, me=worker, due=due)


def join(tx: Tx, run_id: str, worker: str) -> None:
    tx.run(_JOIN, run_id=run_id, me=worker)


def decline(tx: Tx, run_id: str, pipeline: str, worker: str) -> bool:
    """True if every worker that serves the pipeline has now declined the run."""
    tx.run(_DECLINE, run=run_id, worker=worker)
    declined = {row[0] for row in tx.all(_DECLINERS, run_id=run_id)}
    return all(other in declined for other, serves in registered(tx).items() if pipeline in serves)


def forget_declines(tx: Tx, run_id: str) -> None:
    tx.run(_FORGET_DECLINES, run_id=run_id)


def wake_after_deploy(tx: Tx, pipeline: str, graph: str) -> None:
    """Wake the runs that new code may strand, and the stuck ones that it may free."""
    tx.run(_WAKE_AFTER_DEPLOY, name=pipeline, digest=graph, now=tx.now)


def holder(tx: Tx, run_id: str) -> str | None:
    row = tx.one(_HOLDER, run_id=run_id)
    return row[0] if row else None


def holder_and_due(tx: Tx, run_id: str) -> tuple[str | None, float | None]:
    worker, due = tx.one(_HOLDER_AND_DUE, run_id=run_id) or (None, None)
    return worker, due


def held_and_due(tx: Tx, worker: str) -> list[str]:
    return [row[0] for row in tx.all(_MINE_DUE, me=worker, now=tx.now)]


def held_and_active(tx: Tx, worker: str) -> list[tuple[str, str]]:
    """Each run's id and pipeline."""
    return [(run_id, pipeline) for run_id, pipeline in tx.all(_HELD_AND_ACTIVE, me=worker)]


class AvailableRuns:
    """The runs that nobody holds and one worker may take: of its pipelines, or started by it."""

    def __init__(self, worker: str, serves: Collection[str]) -> None:
        declined = exists().where(declines.c.run == runs.c.id, declines.c.worker == worker)
        wanted: ColumnElement[bool] = runs.c.starter == worker
        if serves:
            wanted |= runs.c.pipeline.in_(list(serves))
        free = runs.c.worker.is_(None) & wanted & ~declined
        due = runs.c.due <= bindparam("now")
        some = select(runs.c.id).limit(bindparam("most"))
        oldest = some.add_columns(runs.c.pipeline).where(free, due).order_by(runs.c.due)
        self._due = Query(oldest)
        self._due_of = Query(oldest.where(runs.c.pipeline == bindparam("name")))
        self._active = Query(some.where(_ACTIVE, free | (runs.c.worker == worker)))
        self._anywhere = Query(some.where(_ACTIVE, wanted, ~declined))
        own, head, its_run = places.alias(), places.alias(), runs.alias()
        is_held_up = exists().where(
            own.c.run == runs.c.id,
            head.c.holds == own.c.sequence,
            its_run.c.id == head.c.run,
            its_run.c.status.in_([Status.WAITING.value, Status.STUCK.value]),
        )
        self._queued = Query(some.where(_QUEUED, wanted, ~is_held_up))

    def queued(self, tx: Tx, most: int) -> list[str]:
        """Some queued runs, but none whose sequence waits or is stuck."""
        return [row[0] for row in tx.all(self._queued, most=most)]

    def moving(self, tx: Tx, most: int) -> list[str]:
        """Up to `most` active runs that the worker could work on, whoever holds them."""
        return [row[0] for row in tx.all(self._anywhere, most=most)]

    def due(self, tx: Tx, most: int) -> list[str]:
        return [row[0] for row in tx.all(self._due, now=tx.now, most=most)]

    def due_fairly(
        self, tx: Tx, room: Mapping[str, int], most: int, ignored: Collection[str]
    ) -> list[str]:
        """About `most` due runs, shared among the pipelines, each up to its `room`."""
        rows = tx.all(self._due, now=tx.now, most=most + len(ignored))
        if len(rows) == most + len(ignored):  # a backlog, behind which others may be hidden
            share = max(1, most // len({name for _, name in rows}))
            limits = {name: min(free, share) + len(ignored) for name, free in room.items() if free}
            rows = [
                row
                for name, limit in limits.items()
                for row in tx.all(self._due_of, now=tx.now, name=name, most=limit)
            ]
        left, found = dict(room), []
        for run_id, name in rows:
            if run_id not in ignored and left.setdefault(name, most) > 0:
                left[name] -= 1
                found.append(run_id)
        return found

    def unsettled(self, tx: Tx, most: int) -> list[str]:
        """Some due or active runs that the worker holds or may take."""
        return self.due(tx, most) + [row[0] for row in tx.all(self._active, most=most)]
