"""Waiting for a `Rate`, which all workers share through the ledger.

No slot is reserved ahead of its time, so a call that is cancelled while it waits, or whose worker
dies, has used none. In each worker, only the first call in line asks the ledger.
"""

import asyncio
import random
import time
from bisect import insort
from collections import defaultdict
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import asynccontextmanager, contextmanager

from podwall.define.policies import Rate
from podwall.ledger import rates
from podwall.ledger.sql import Tx
from podwall.ledger.store import Ledger
from podwall.ledger.writer import Write
from podwall.work.clock import Clock

_JITTER = 0.02  # seconds by which workers differ in asking, so that the quickest cannot always win


class Stopwatch:
    """The real time during which at least one `running` block was open."""

    def __init__(self) -> None:
        self._open, self._since, self._before = 0, 0.0, 0.0

    @property
    def seconds(self) -> float:
        return self._before + (time.monotonic() - self._since if self._open else 0.0)

    @contextmanager
    def running(self) -> Iterator[None]:
        self._before, self._since = self.seconds, time.monotonic()
        self._open += 1
        try:
            yield
        finally:
            self._before, self._since = self.seconds, time.monotonic()
            self._open -= 1


class Line:
    """One worker's calls that wait for a rate's tokens, in the order of their tickets."""

    def __init__(self) -> None:
        self._waiting: list[tuple[int, asyncio.Event]] = []

    @contextmanager
    def joined(self, ticket: int) -> Iterator[asyncio.Event]:
        """The event is set once the call is the first."""
        place = ticket, asyncio.Event()
        insort(self._waiting, place, key=lambda each: each[0])
        self._waiting[0][1].set()
        try:
            yield place[1]
        finally:
            self._waiting.remove(place)
            if self._waiting:
                self._waiting[0][1].set()


class RateLimiter:
    def __init__(self, ledger: Ledger, clock: Clock) -> None:
        self._ledger, self._clock = ledger, clock
        self._queues: defaultdict[str, asyncio.Lock] = defaultdict(asyncio.Lock)
        self._given_back: defaultdict[str, asyncio.Event] = defaultdict(asyncio.Event)
        self.lines: defaultdict[str, Line] = defaultdict(Line)  # by rate, for its tokens

    @asynccontextmanager
    async def slot(self, rate: Rate | None, was_used: Callable[[], bool]) -> AsyncIterator[None]:
        """Wait for a slot. If the block makes no call after all, the next in line gets it."""
        if rate is None or rate.per_second is None:
            yield
            return
        interval, given_back = 1 / rate.per_second, self._given_back[rate.name]
        taken: rates.Slot | None = None  # set in the commit, which happens even after a cancel
        tries = 0

        def take(tx: Tx) -> rates.Slot:
            nonlocal taken
            taken = rates.take(tx, rate.name, interval, has_waited=tries > 1)
            return taken

        def give_back(tx: Tx) -> None:
            if taken is not None and taken.is_granted:
                rates.give_back(tx, rate.name, taken)

        try:
            async with self._queues[rate.name]:
                while True:
                    given_back.clear()
                    tries += 1
                    if (slot := await self._ledger.write(take, retry_forever=True)).is_granted:
                        break
                    jitter = random.uniform(0, min(interval / 10, _JITTER))
                    await self._sleep(until=slot.next_at + jitter, unless=given_back)
            yield
        finally:
            if tries and not was_used():
                self._ledger.writer.submit(Write(give_back, lambda *_: given_back.set(), True))

    async def _sleep(self, until: float, unless: asyncio.Event) -> None:
        either = [
            asyncio.create_task(self._clock.sleep_until(until)),
            asyncio.create_task(unless.wait()),
        ]
        try:
            await asyncio.wait(either, return_when=asyncio.FIRST_COMPLETED)
        finally:
            for task in either:
                task.cancel()
