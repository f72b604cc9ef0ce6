"""The one thread that writes. Jobs that queue up during a commit share the next one.

A job is a function of a transaction, and may be run more than once. If it raises an `InputError`,
what it wrote before is kept. If it raises anything else, its neighbours are run again without it.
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

PATIENCE = 15.0  # seconds that a caller waits for a ledger that is locked, full or down
_BATCH = 256

_log = logging.getLogger("podwall")

Done = Callable[[Any, BaseException | None], None]


@dataclass(slots=True)
class Write:
    write: Callable[[Tx], Any]
    done: Done  # gets the result or the error, in the order of the commits
    retry_forever: bool = False  # a worker's own write, which is tried for as long as it lives
    on_loop: bool = True  # False for a caller that blocks, perhaps the loop's own thread
    queued: float = field(default_factory=time.monotonic)


class Writer:
    def __init__(self, database: Database, loop: asyncio.AbstractEventLoop) -> None:
        self.on_news: list[Callable[[Any], None]] = []
        self.on_stall: list[Callable[[LedgerError], None]] = []
        self._database, self._loop = database, loop
        # On a server, batches would take run locks in rival orders and deadlock.
        self._batch = _BATCH if database.path else 1
        self._queue: SimpleQueue[Write | None] = SimpleQueue()
        self._line = KeptConnection()
        self._closing = threading.Event()
        self._thread = threading.Thread(target=self._serve, name="podwall-ledger", daemon=True)
        self._thread.start()

    def submit(self, job: Write) -> None:
        self._database.check_process()
        if self._closing.is_set():
            job.done(None, LedgerError("The Runtime is closed."))
        else:
            self._queue.put(job)

    def close(self) -> None:
        """Blocks until what is queued has had one more try."""
        self._closing.set()
        self._queue.put(None)
        self._thread.join()

    def _serve(self) -> None:
        while True:
            batch = [self._queue.get()]
            while len(batch) < self._batch and not self._queue.empty():
                batch.append(self._queue.get())
            self._commit([job for job in batch if job is not None])
            if None in batch:
                self._line.release()
                return

    def _commit(self, jobs: list[Write]) -> None:
        pause, began = 0.0, time.monotonic()
        apart = 0  # how many of the next jobs get a commit each, as one of them is bad
        while jobs:
            size = 1 if apart else self._batch
            try:
                with self._database.write(self._line) as tx:
                    endings = [_run(job, tx) for job in jobs[:size]]
            except UnavailableError as error:
                if not pause:
                    _log.warning("%s. Trying again.", error)
                jobs = self._keep_waiting(jobs, error, began)
                pause = min(pause * 2 or 0.02, 1.0)
                self._closing.wait(pause)
            except Exception as error:
                if size == 1 or len(jobs) == 1:
                    self._announce([(jobs.pop(0), None, error)], {})
                    apart = max(apart - 1, 0)
                else:
                    apart = min(size, len(jobs))
            else:
                self._announce(endings, tx.news)
                jobs, apart = jobs[len(endings) :], max(apart - 1, 0)
                pause, began = 0.0, time.monotonic()

    def _keep_waiting(self, jobs: list[Write], error: LedgerError, began: float) -> list[Write]:
        """Fail the jobs whose callers have waited long enough, those still queued included."""
        now = time.monotonic()
        for _ in range(self._queue.qsize()):
            if (queued := self._queue.get()) is None:
                self._queue.put(None)
            else:
                jobs.append(queued)
        kept = []
        for job in jobs:
            if self._closing.is_set() or (not job.retry_forever and now - job.queued > PATIENCE):
                self._announce([(job, None, error)], {})
            else:
                kept.append(job)
        if now - began > PATIENCE:
            for listener in self.on_stall:
                self._call_soon(listener, error)
        return kept

    def _announce(self, endings: list[tuple[Write, Any, Any]], news: dict[str, Any]) -> None:
        for job, result, error in endings:
            if not job.on_loop:
                job.done(result, error)
        self._call_soon(self._deliver, endings, news)

    def _deliver(self, endings: list[tuple[Write, Any, Any]], news: dict[str, Any]) -> None:
        for job, result, error in endings:
            if job.on_loop:
                job.done(result, error)
        for summary in news.values():
            for listener in self.on_news:
                listener(summary)

    def _call_soon(self, callback: Callable[..., None], *arguments: Any) -> None:
        if not self._loop.is_closed():
            self._loop.call_soon_threadsafe(callback, *arguments)


def _run(job: Write, tx: Tx) -> tuple[Write, Any, Any]:
    try:
        return job, job.write(tx), None
    except InputError as error:
        return job, None, error
