"""The one thread that writes. Writes that queue up during a commit share the next one.

A write is a function of a transaction, and may be run more than once. If it raises an `InputError`,
what it wrote before is kept. If it raises anything else, the rest of its batch is run again without
it.
"""

import asyncio
import logging
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from queue import SimpleQueue
from typing import Any

from podwall.base.errors import InputError, LedgerError
from podwall.ledger.database import Database, KeptConnection, UnavailableError
from podwall.ledger.sql import Tx

OUTAGE_TIMEOUT = 15.0  # seconds that a caller waits for a ledger that is locked, full or down
_BATCH = 256

_log = logging.getLogger("podwall")

Done = Callable[[Any, BaseException | None], None]


@dataclass(slots=True)
class Write:
    apply: Callable[[Tx], Any]
    done: Done  # gets the result or the error, in the order of the commits
    retry_forever: bool = False  # a worker's own write, which is tried for as long as it lives
    on_loop: bool = True  # False for a caller that blocks, perhaps the loop's own thread
    queued: float = field(default_factory=time.monotonic)


class Writer:
    def __init__(self, database: Database, loop: asyncio.AbstractEventLoop) -> None:
        self.on_run_change: list[Callable[[Any], None]] = []  # get each changed run's summary
        self.on_stall: list[Callable[[LedgerError], None]] = []  # told of an outage that lasts
        self._database, self._loop = database, loop
        # On a server, batches would take run locks in conflicting orders and deadlock.
        self._batch = _BATCH if database.path else 1
        self._queue: SimpleQueue[Write | None] = SimpleQueue()
        self._deferred: list[Write] = []
        self._order = threading.Lock()  # so that no write overtakes a deferred one
        self._connection = KeptConnection()
        self._closing = threading.Event()
        self._thread = threading.Thread(target=self._serve, name="podwall-ledger", daemon=True)
        self._thread.start()

    def submit(self, write: Write) -> None:
        self._database.check_process()
        if self._closing.is_set():
            write.done(None, LedgerError("The Runtime is closed."))
        else:
            self._enqueue(write)

    def defer(self, apply: Callable[[Tx], object]) -> None:
        """Queue a write only when the next one comes, so that the two can share a commit.

        It is for a write that nobody waits for, and that another is sure to follow soon.
        """
        with self._order:
            self._deferred.append(Write(apply, lambda *_: None, retry_forever=True, on_loop=False))

    def close(self) -> None:
        """Blocks until what is queued has had one more try."""
        self._closing.set()
        self._enqueue(None)
        self._thread.join()

    def _enqueue(self, write: Write | None) -> None:
        with self._order:
            for each in (*self._deferred, write):
                self._queue.put(each)
            self._deferred.clear()

    def _serve(self) -> None:
        while True:
            batch = [self._queue.get()]
            while len(batch) < self._batch and not self._queue.empty():
                batch.append(self._queue.get())
            self._commit([write for write in batch if write is not None])
            if None in batch:
                self._connection.release()
                return

    def _commit(self, writes: list[Write]) -> None:
        pause, began = 0.0, time.monotonic()
        isolated = 0  # how many of the next writes commit alone, to find the one that fails
        while writes:
            size = 1 if isolated else self._batch
            try:
                with self._database.write(self._connection) as tx:
                    outcomes = [_run(write, tx) for write in writes[:size]]
            except UnavailableError as error:
                if not pause:
                    _log.warning("%s. Trying again.", error)
                writes = self._keep_waiting(writes, error, began)
                pause = min(pause * 2 or 0.02, 1.0)
                self._closing.wait(pause)
            except Exception as error:
                if size == 1 or len(writes) == 1:
                    self._announce([(writes.pop(0), None, error)], {})
                    isolated = max(isolated - 1, 0)
                else:
                    isolated = min(size, len(writes))
            else:
                self._announce(outcomes, tx.changed_runs)
                writes, isolated = writes[len(outcomes) :], max(isolated - 1, 0)
                pause, began = 0.0, time.monotonic()

    def _keep_waiting(self, writes: list[Write], error: LedgerError, began: float) -> list[Write]:
        """Fail the writes, queued ones included, that have timed out. Returns the others."""
        now = time.monotonic()
        for _ in range(self._queue.qsize()):
            if (queued := self._queue.get()) is None:
                self._queue.put(None)
            else:
                writes.append(queued)
        kept = []
        for write in writes:
            if self._closing.is_set() or (
                not write.retry_forever and now - write.queued > OUTAGE_TIMEOUT
            ):
                self._announce([(write, None, error)], {})
            else:
                kept.append(write)
        if now - began > OUTAGE_TIMEOUT:
            for listener in self.on_stall:
                self._call_soon(listener, error)
        return kept

    def _announce(
        self, outcomes: list[tuple[Write, Any, Any]], changed_runs: dict[str, Any]
    ) -> None:
        for write, result, error in outcomes:
            if not write.on_loop:
                write.done(result, error)
        self._call_soon(self._deliver, outcomes, changed_runs)

    def _deliver(
        self, outcomes: list[tuple[Write, Any, Any]], changed_runs: dict[str, Any]
    ) -> None:
        for write, result, error in outcomes:
            if write.on_loop:
                write.done(result, error)
        for summary in changed_runs.values():
            for listener in self.on_run_change:
                listener(summary)

    def _call_soon(self, callback: Callable[..., None], *arguments: Any) -> None:
        if not self._loop.is_closed():
            self._loop.call_soon_threadsafe(callback, *arguments)


def _run(write: Write, tx: Tx) -> tuple[Write, Any, Any]:
    try:
        return write, write.apply(tx), None
    except InputError as error:
        return write, None, error
