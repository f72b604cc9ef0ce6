"""Whether a worker on another host lives. It renews a lease in the ledger, on the server's clock.

Temporal notices that an activity has gone silent, but that also happens when Temporal restarts or a
stage blocks the event loop. So an attempt counts as crashed only once its worker's lease is over.
"""

import threading
import time
from collections.abc import Collection
from concurrent.futures import Future
from contextlib import suppress

from podwall.core.errors import LedgerError
from podwall.ledger import pulses, workers
from podwall.ledger.database import Database
from podwall.ledger.sql import Tx

LEASE = 8.0
NEWCOMERS_WAIT = LEASE / 2  # a new worker cannot know whether an outage has just ended
_BEAT = 1.5


class Pulse:
    def __init__(self, database: Database, name: str, serves: Collection[str]) -> None:
        self._database, self._name, self._serves = database, name, serves
        self._leaving = threading.Event()
        self._stay_for: Collection[Future[None]] = ()
        self._beaten = self._judges_from = 0.0

    def arrive(self) -> None:
        with self._database.write() as tx:
            pulses.renew(tx, self._name, LEASE)
        self._beaten = time.monotonic()
        self._judges_from = self._beaten + NEWCOMERS_WAIT
        threading.Thread(target=self._keep_beating, name="podwall-pulse", daemon=True).start()

    def leave(self, after: Collection[Future[None]] = ()) -> None:
        """While a stage still runs in this process, its call must not be made again."""
        self._stay_for = after
        self._leaving.set()

    def is_stale(self) -> bool:
        """Whether the others may have taken this worker for dead, or are about to."""
        return time.monotonic() - self._beaten > LEASE / 2

    def gone(self, tx: Tx) -> list[str]:
        """After an outage, or a pause of its own, a worker gives the others time to come back."""
        if self.is_stale() or time.monotonic() < self._judges_from:
            return []
        return [worker for worker in pulses.silent(tx) if worker != self._name]

    def is_unsure(self) -> bool:
        return False  # a lease has either ended or not

    def forget(self, worker: str) -> None:
        pass  # its lease is deleted together with its row

    def _keep_beating(self) -> None:
        while not self._leaving.wait(_BEAT):
            self._beat(self._serves)
        while not all(left.done() for left in self._stay_for):
            self._beat(())
            time.sleep(_BEAT)
        if self._stay_for:
            self._database.close()  # the Runtime has closed it, and beating opened it again

    def _beat(self, serves: Collection[str]) -> None:
        with suppress(LedgerError):
            with self._database.write() as tx:
                pulses.renew(tx, self._name, LEASE)
                if not self._leaving.is_set() and self._name not in workers.registered(tx):
                    workers.register(tx, self._name, serves)  # it was taken for dead
            if self.is_stale():
                self._judges_from = time.monotonic() + LEASE / 2
            self._beaten = time.monotonic()
