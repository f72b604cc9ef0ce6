"""A lease on SQLite: a lock on a file, which the operating system frees when its worker dies.

A lock that is free proves that its worker is dead. A lock file that is missing proves nothing,
since people and cleaners of temporary files delete them. So each worker keeps putting its own
back, and is taken for dead only if it fails to.
"""

import secrets
import threading
import time
from collections.abc import Collection
from concurrent.futures import Future
from contextlib import suppress
from pathlib import Path

from filelock import FileLock, Timeout

from podwall.base.errors import LedgerError
from podwall.ledger import workers
from podwall.ledger.sql import Tx

_RENEW_EVERY = 0.5  # seconds
_MISSING_FOR = 3.0  # seconds after which a worker without a lock file counts as dead


def is_held(folder: Path, worker: str) -> bool | None:
    """Whether a worker holds its lock. None if its lock file is missing."""
    path = folder / Path(worker).name
    if not path.exists():
        return None
    try:
        with FileLock(path, blocking=False):
            return False
    except Timeout:
        return True


class FileLease:
    def __init__(self, folder: Path, name: str) -> None:
        self._folder, self._name = folder, name
        self._lock: FileLock | None = None
        self._inode: int | None = None
        self._renewing = threading.Lock()
        self._leaving = threading.Event()
        self._running: Collection[Future[None]] = ()
        self._missing_since: dict[str, float] = {}

    def acquire(self) -> None:
        try:
            self._renew()
        except OSError as error:
            raise LedgerError(f"The worker's lock file cannot be made: {error}") from None
        threading.Thread(target=self._keep_renewing, name="podwall-lease", daemon=True).start()

    def release(self, after: Collection[Future[None]] = ()) -> None:
        with self._renewing:
            self._running = after
            self._leaving.set()
            if not after:
                self._unlock()

    def is_stale(self) -> bool:
        return False  # a lock does not run out

    def dead_peers(self, tx: Tx) -> list[str]:
        now, missing, dead = time.monotonic(), {}, []
        for other in workers.registered(tx).keys() | workers.holders(tx):
            is_alive = other == self._name or is_held(self._folder, other)
            if is_alive is None:
                missing[other] = self._missing_since.get(other, now)
            if is_alive is False or now - missing.get(other, now) > _MISSING_FOR:
                dead.append(other)
        self._missing_since = missing
        return dead

    def is_unsure(self) -> bool:
        return bool(self._missing_since)

    def forget(self, worker: str) -> None:
        with suppress(OSError):
            (self._folder / Path(worker).name).unlink(missing_ok=True)

    def _keep_renewing(self) -> None:
        """On a thread, so that a stage which blocks the event loop does not make it look dead."""
        while self._is_needed():
            time.sleep(_RENEW_EVERY)
            with self._renewing, suppress(OSError):
                if self._is_needed() and self._folder.parent.exists():
                    self._renew()
        with self._renewing:
            self._unlock()

    def _is_needed(self) -> bool:
        return not (self._leaving.is_set() and all(exited.done() for exited in self._running))

    def _renew(self) -> None:
        path = self._folder / self._name
        with suppress(FileNotFoundError):
            if path.stat().st_ino == self._inode:
                return
        # Locked under another name first: a free lock under its own would mean that it is dead.
        draft = path.with_name(f"{self._name}.{secrets.token_hex(4)}")
        lock = FileLock(draft, thread_local=False)
        lock.acquire()
        inode = draft.stat().st_ino
        draft.replace(path)
        self._unlock()
        self._lock, self._inode = lock, inode

    def _unlock(self) -> None:
        if self._lock is not None:
            self._lock.release()
        self._lock = None
