"""The one thread that writes. Writes that queue up during a commit share the next one.

A write is a function of a transaction, and may be run more than once. If it raises an `InputError`,
what it wrote before is kept. If it raises anything else, the rest of its batch is run again without
it.

On PostgreSQL other workers write meanwhile, so a shared commit must not take locks in an order of
its own. It first locks, all at once, the runs that its writes name. A write that then needs any
other lock is the last of its commit.
"""

import asyncio
import logging
import threading
import time
from collections import deque
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from queue import SimpleQueue
from typing import Any

from podwall.base.errors import InputError, LedgerError
from podwall.ledger.database import Database, KeptConnection, UnavailableError
from podwall.ledger.sql import Tx

OUTAGE_TIMEOUT = 15.0  # seconds that a caller waits for a ledger that is locked, full or down
_BATCH = 256
_SERVER_BATCH = 64  # PostgreSQL's lock table has room for about so many per connection
_NEW_WORK = 16  # writes of new work in one batch

_log = logging.getLogger("podwall")

Done = Callable[[Any, BaseException | None], None]


@dataclass(slots=True)
class Write:
    apply: Callable[[Tx], Any]
    done: Done  # gets the result or the error, in the order of the commits
    retry_forever: bool = False  # a worker's own write, which is tried for as long as it lives
    on_loop: bool = True  # False for a caller that blocks, perhaps the loop's own thread
    run_id: str | None = None  # the run that it opens first, if that is known
    is_new_work: bool = False  # other writes may overtake it, so that begun work goes first
    queued: float = field(default_factory=time.monotonic)


class Writer:
    def __init__(
        self,
        database: Database,
        loop: asyncio.AbstractEventLoop,
        lock_runs: Callable[[Tx, Collection[str]], None],
    ) -> None:
        self.on_run_change: list[Callable[[Any], None]] = []  # get each changed run's summary
        self.on_stall: list[Callable[[LedgerError], None]] = []  # told of an outage that lasts
        self._database, self._loop, self._lock_runs = database, loop, lock_runs
        self._batch = _BATCH if database.path else _SERVER_BATCH
        self._new_work: deque[Write] = deque()  # taken from the queue, and not yet in a batch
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
        is_open = True
        while is_open or self._new_work:
            batch: list[Write] = []
            while len(batch) < self._batch and not (
                self._queue.empty() and (batch or self._new_work or not is_open)
            ):
                if (write := self._queue.get()) is None:
                    is_open = False
                else:
                    (self._new_work if write.is_new_work else batch).append(write)
            batch += [self._new_work.popleft() for _ in range(min(len(self._new_work), _NEW_WORK))]
            self._commit(batch)
        self._connection.release()

    def _apply(self, tx: Tx, writes: list[Write]) -> list[tuple[Write, Any, Any]]:
        """Run as many of the writes as can share this commit."""
        if self._database.path is None and writes[1:]:
            self._lock_runs(tx, {write.run_id for write in writes if write.run_id})
        outcomes, locks = [], len(tx.locked)
        for write in writes:
            outcomes.append(_run(write, tx))
            if len(tx.locked) > locks:
                break
        return outcomes

    def _commit(self, writes: list[Write]) -> None:
        pause, began = 0.0, time.monotonic()
        isolated = 0  # how many of the next writes commit alone, to find the one that fails
        most = self._batch
        while writes:
            size = 1 if isolated else most
            try:
                with self._database.write(self._connection) as tx:
                    outcomes = self._apply(tx, writes[:size])
            except UnavailableError as error:
                if not pause:
                    _log.warning("%s. Trying again.", error)
                if self._database.path is None:  # it may have been a deadlock
                    isolated = min(size, len(writes))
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
                # After a commit that was cut short, the next does not lock many runs in vain.
                most = len(outcomes) if len(outcomes) < size else min(2 * most, self._batch)
                writes, isolated = writes[len(outcomes) :], max(isolated - 1, 0)
                pause, began = 0.0, time.monotonic()

    def _keep_waiting(self, writes: list[Write], error: LedgerError, began: float) -> list[Write]:
        """Fail the writes, queued ones included, that have timed out. Returns the others."""
        now = time.monotonic()
        writes += self._new_work
        self._new_work.clear()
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
