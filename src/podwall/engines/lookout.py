"""Looking in the ledger for runs that are due, and for workers that are gone."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial

from podwall.core.errors import LedgerError
from podwall.ledger import workers
from podwall.ledger.sql import Tx
from podwall.ledger.store import settle
from podwall.work.workshop import Workshop

_POLL = 0.125  # an idle worker's whole cost, against how soon another process wakes a run
_AT_ONCE = 200


class Lookout:
    def __init__(
        self,
        workshop: Workshop,
        gone: Callable[[Tx], list[str]],
        take_up: Callable[[str], Awaitable[None]],
        room: Callable[[], int],
    ) -> None:
        self._workshop, self._ledger, self._me = workshop, workshop.ledger, workshop.name
        self._gone, self._take_up, self._room = gone, take_up, room
        self._offers = workers.Offers(workshop.name, workshop.serves)
        self._ignored: set[str] = set()
        self._nap: asyncio.Future[None] = self._ledger.loop.create_future()
        self._task: asyncio.Task[None] | None = None

    async def open(self) -> None:
        await self._ledger.write(self._register)
        self._task = asyncio.create_task(self._keep_looking())

    def close(self) -> None:
        if self._task is not None:
            self._task.cancel()

    def look_now(self) -> None:
        settle(self._nap, None, None)

    def ignore(self, run_id: str) -> None:
        self._ignored.add(run_id)

    async def idle(self) -> None:
        def has_work(tx: Tx) -> bool:
            runs = self._offers.unsettled(tx, len(self._ignored) + 1)
            runs += workers.held_and_due(tx, self._me)
            return bool(self._gone(tx)) or not self._ignored.issuperset(runs)

        stalls: list[LedgerError] = []
        self._ledger.writer.on_stall.append(stalls.append)
        try:
            while await self._ledger.read(has_work):
                if stalls:
                    raise stalls[0]
                await asyncio.sleep(_POLL / 2)
        finally:
            self._ledger.writer.on_stall.remove(stalls.append)

    def _register(self, tx: Tx) -> None:
        for worker in self._gone(tx):
            workers.remove(tx, worker)
        workers.register(tx, self._me, self._workshop.serves)
        for name in self._workshop.serves:
            if code := self._workshop.catalog.named(name):
                workers.wake_doubtful(tx, name, code.stored.digest)

    async def _keep_looking(self) -> None:
        loop = self._ledger.loop
        while True:
            self._nap = loop.create_future()
            found = False
            with suppress(LedgerError, OSError):  # it may pass, and the writer tells of it
                found = await self._look()
            if not found:
                alarm = loop.call_later(_POLL, self.look_now)
                await self._nap
                alarm.cancel()

    async def _look(self) -> bool:
        most = min(self._room(), _AT_ONCE) + len(self._ignored)

        def look(tx: Tx) -> tuple[list[str], list[str]]:
            return self._gone(tx), workers.held_and_due(tx, self._me) + self._offers.due(tx, most)

        gone, due = await self._ledger.read(look)
        for worker in gone:
            await self._ledger.write(partial(workers.remove, worker=worker), insistent=True)
        due = [run_id for run_id in due if run_id not in self._ignored]
        if due:
            await asyncio.gather(*map(self._take_up, due))
        return bool(gone or due)
