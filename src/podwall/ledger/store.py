"""A ledger as an event loop uses it: reads and writes that never block the loop."""

import asyncio
import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from typing import Any, TypeVar

from podwall.base.errors import LedgerError
from podwall.ledger.bus.routing import new_journal
from podwall.ledger.database import Database, UnavailableError
from podwall.ledger.sql import Tx
from podwall.ledger.writer import Write, Writer

T = TypeVar("T")


class Ledger:
    def __init__(self, database: Database) -> None:
        self.database = database
        self.journal = new_journal()  # for use inside writes only
        self.loop = asyncio.get_running_loop()
        self._thread = threading.get_ident()
        self.writer = Writer(database, self.loop, self.journal.lock_all)
        self.lost: asyncio.Future[LedgerError] = self.loop.create_future()  # see `give_up`
        # Not the loop's own executor, which users' code may fill.
        self._readers = ThreadPoolExecutor(4, "podwall-reader")

    async def read(self, read: Callable[[Tx], T], *, retry_forever: bool = False) -> T:
        """Read on a thread. With `retry_forever`, wait out an outage instead of raising."""
        self.database.check_process()
        while True:
            try:
                return await self.loop.run_in_executor(self._readers, self.read_blocking, read)
            except UnavailableError:
                if not retry_forever:
                    raise
                await asyncio.sleep(0.2)

    def is_on_loop(self) -> bool:
        self.database.check_process()  # a forked child would wait for a loop that it lacks
        return threading.get_ident() == self._thread

    def read_blocking(self, read: Callable[[Tx], T]) -> T:
        with self.database.read() as tx:
            return read(tx)

    def write(
        self,
        write: Callable[[Tx], T],
        *,
        retry_forever: bool = False,
        run_id: str | None = None,
        is_new_work: bool = False,
    ) -> asyncio.Future[T]:
        """The write is queued at once, and happens even if nobody awaits it. See `Write`."""
        future: asyncio.Future[T] = self.loop.create_future()
        done = partial(complete_future, future)
        self.writer.submit(Write(write, done, retry_forever, True, run_id, is_new_work))
        return future

    def write_blocking(self, write: Callable[[Tx], T], *, retry_forever: bool = False) -> T:
        future: Future[T] = Future()
        self.writer.submit(
            Write(write, partial(complete_future, future), retry_forever, on_loop=False)
        )
        return future.result()

    def give_up(self, error: LedgerError) -> None:
        """Tell everyone who waits on this ledger that it will never be usable again."""
        complete_future(self.lost, error, None)
        for listener in self.writer.on_stall:
            listener(error)

    async def close(self) -> None:
        await self.loop.run_in_executor(self._readers, self.writer.close)
        self._readers.shutdown()
        self.database.close()


def complete_future(
    future: asyncio.Future[Any] | Future[Any], result: object, error: BaseException | None
) -> None:
    """Give a future its result or its error, unless it is done already."""
    if future.done():  # its caller was cancelled
        return
    if error is None:
        future.set_result(result)
    else:
        future.set_exception(error)
