"""Whether a worker lives. It holds a lock on a file, which the system frees when it dies.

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

from filelock import FileLock

from podwall.core.errors import LedgerError
from podwall.ledger import liveness, workers
from podwall.ledger.sql import Tx

_RENEW_EVERY = 0.5  # seconds
_MISSING_FOR = 3.0  # seconds after which a worker without a lock file counts as dead


class Presence:
    def __init__(self, folder: Path, name: str) -> None:
        self._folder, self._name = folder, name
        self._lock: FileLock | None = None
        self._inode: int | None = None
        self._renewing = threading.Lock()
        self._leaving = threading.Event()
        self._stay_for: Collection[Future[None]] = ()
        self._missing_since: dict[str, float] = {}

    def arrive(self) -> None:
        try:
            self._renew()
        except OSError as error:
            raise LedgerError(f"The worker's lock file cannot be made: {error}") from None
        threading.Thread(target=self._keep_renewing, name="podwall-presence", daemon=True).start()

    def leave(self, after: Collection[Future[None]] = ()) -> None:
        """While a stage still runs in this process, its run must not be taken over."""
        with self._renewing:
            self._stay_for = after
            self._leaving.set()
            if not after:
                self._release()

    def gone(self, tx: Tx) -> list[str]:
        now, missing, dead = time.monotonic(), {}, []
        for other in workers.registered(tx).keys() | workers.holders(tx):
            is_held = other == self._name or liveness.holds_its_lock(self._folder, other)
            if is_held is None:
                missing[other] = self._missing_since.get(other, now)
            if is_held is False or now - missing.get(other, now) > _MISSING_FOR:
                dead.append(other)
        self._missing_since = missing
        return dead

    def is_unsure(self) -> bool:
        """Whether some worker was neither dead nor alive at the last look."""
        return bool(self._missing_since)

    def forget(self, worker: str) -> None:
        """Call it once the ledger no longer lists the worker."""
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
            self._release()

    def _is_needed(self) -> bool:
        return not (self._leaving.is_set() and all(left.done() for left in self._stay_for))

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
        self._release()
        self._lock, self._inode = lock, inode

    def _release(self) -> None:
        if self._lock is not None:
            self._lock.release()
        self._lock = None
