"""A lease on PostgreSQL: a row in `pulses` that expires, by the server's clock, unless renewed.

Temporal notices that an activity has gone silent, but that also happens when Temporal restarts or a
stage blocks the event loop. So an attempt counts as crashed only once its worker's lease is over.
"""

import threading
import time
from collections.abc import Collection
from concurrent.futures import Future
from contextlib import AbstractContextManager, suppress
from pathlib import Path
from typing import Protocol

from sqlalchemy import ClauseElement, Dialect, Double, bindparam, func, select, union

from podwall.base.errors import LedgerError
from podwall.ledger import workers
from podwall.ledger.schema import pulses, runs
from podwall.ledger.schema import workers as registry
from podwall.ledger.sql import Query, Tx

LEASE = 8.0  # seconds
# A new worker waits this long before it declares others dead: an outage may just have ended.
NEWCOMERS_WAIT = LEASE / 2
_RENEW_EVERY = 1.5

# Leases go by the server's own clock, even where a test gives the runs another.
_NOW = func.date_part("epoch", func.clock_timestamp())
_UNTIL = _NOW + bindparam("lease", type_=Double)
_LIVING = select(pulses.c.worker).where(pulses.c.until > _NOW)
_EXPIRED = Query(
    union(
        select(registry.c.id).where(registry.c.id.not_in(_LIVING)),
        # A worker that was wrongly taken for dead, and so removed, may have taken a run since.
        select(runs.c.worker).where(
            runs.c.due <= bindparam("now"),
            runs.c.worker.is_not(None),
            runs.c.worker.not_in(_LIVING),
        ),
    )
)


def _upsert(_: Dialect) -> ClauseElement:
    from sqlalchemy.dialects.postgresql import insert  # slow to import, and needless on SQLite

    row = insert(pulses).values(worker=bindparam("me"), until=_UNTIL)
    return row.on_conflict_do_update(index_elements=[pulses.c.worker], set_={"until": _UNTIL})


_RENEW = Query(_upsert)


def renew(tx: Tx, worker: str, seconds: float) -> None:
    tx.run(_RENEW, me=worker, lease=seconds)


def expired(tx: Tx) -> list[str]:
    return [row[0] for row in tx.all(_EXPIRED, now=tx.now)]


class Writable(Protocol):
    """What a lease needs of `Database`, which itself asks who is alive before it migrates."""

    @property
    def locks(self) -> Path | None: ...

    def write(self) -> AbstractContextManager[Tx]: ...

    def close(self) -> None: ...


class DatabaseLease:
    def __init__(self, database: Writable, name: str, serves: Collection[str]) -> None:
        self._database, self._name, self._serves = database, name, serves
        self._leaving = threading.Event()
        self._running: Collection[Future[None]] = ()
        self._renewed = self._quiet_until = 0.0

    def acquire(self) -> None:
        with self._database.write() as tx:
            renew(tx, self._name, LEASE)
        self._renewed = time.monotonic()
        self._quiet_until = self._renewed + NEWCOMERS_WAIT
        threading.Thread(target=self._keep_renewing, name="podwall-lease", daemon=True).start()

    def release(self, after: Collection[Future[None]] = ()) -> None:
        self._running = after
        self._leaving.set()

    def is_stale(self) -> bool:
        return time.monotonic() - self._renewed > LEASE / 2

    def dead_peers(self, tx: Tx) -> list[str]:
        """After an outage, or a pause of its own, a worker gives the others time to come back."""
        if self.is_stale() or time.monotonic() < self._quiet_until:
            return []
        return [worker for worker in expired(tx) if worker != self._name]

    def is_unsure(self) -> bool:
        return False  # a lease has either ended or not

    def forget(self, worker: str) -> None:
        pass  # its lease is deleted together with its row

    def _keep_renewing(self) -> None:
        while not self._leaving.wait(_RENEW_EVERY):
            self._renew(self._serves)
        while not all(exited.done() for exited in self._running):
            self._renew(())
            time.sleep(_RENEW_EVERY)
        if self._running:
            self._database.close()  # the Runtime has closed it, and renewing opened it again

    def _renew(self, serves: Collection[str]) -> None:
        with suppress(LedgerError):
            with self._database.write() as tx:
                renew(tx, self._name, LEASE)
                if not self._leaving.is_set() and self._name not in workers.registered(tx):
                    workers.register(tx, self._name, serves)  # it was taken for dead
            if self.is_stale():
                self._quiet_until = time.monotonic() + LEASE / 2
            self._renewed = time.monotonic()
