"""Which workers are alive. Each holds a lease for as long as it runs, of one of two kinds.

On SQLite all workers share a host, and the lease is a file lock (`file_lease`). On PostgreSQL it is
a row that expires unless it is renewed (`database_lease`). A worker that was killed stays in the
`workers` table until another one finds that its lease is over, and removes it.
"""

from collections.abc import Collection
from concurrent.futures import Future
from typing import Protocol

from podwall.ledger import workers
from podwall.ledger.liveness import database_lease, file_lease
from podwall.ledger.runs import RunSummary
from podwall.ledger.sql import Tx


class Lease(Protocol):
    """One worker's proof that it lives, and its view of the others' proofs."""

    def acquire(self) -> None:
        """Take the lease, and keep renewing it on a thread. It blocks."""

    def release(self, after: Collection[Future[None]] = ()) -> None:
        """Give the lease up once `after` are done, so that no running stage is started twice."""

    def is_stale(self) -> bool:
        """Whether the others may have taken this worker for dead, or are about to."""

    def dead_peers(self, tx: Tx) -> list[str]:
        """The other workers that are registered or hold runs, and whose leases are over."""

    def is_unsure(self) -> bool:
        """Whether `dead_peers` last met a worker that was neither surely dead nor alive."""

    def forget(self, worker: str) -> None:
        """Clean up after a worker that the ledger no longer lists."""


def lease_for(database: database_lease.Writable, name: str, serves: Collection[str]) -> Lease:
    if database.locks is not None:
        return file_lease.FileLease(database.locks, name)
    return database_lease.DatabaseLease(database, name, serves)


def living(tx: Tx) -> dict[str, list[str]]:
    """Each living worker's name, and the pipelines that it serves. It needs no lease of its own."""
    everyone = workers.registered(tx)
    if tx.locks is None:
        expired = set(database_lease.expired(tx))
        return {name: serves for name, serves in everyone.items() if name not in expired}
    try:
        return {name: own for name, own in everyone.items() if file_lease.is_held(tx.locks, name)}
    except OSError:  # a reader may lack the right to try the locks
        return everyone


def served(tx: Tx) -> set[str]:
    return {pipeline for serves in living(tx).values() for pipeline in serves}


def is_attended(tx: Tx, run: RunSummary) -> bool:
    """Whether a living worker holds a run, has started it, or serves its pipeline."""
    own = (run.worker, run.starter)
    return any(name in own or run.pipeline in serves for name, serves in living(tx).items())
