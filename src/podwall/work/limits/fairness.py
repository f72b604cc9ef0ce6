"""A bound that several parties share, where none can keep the others waiting."""

import asyncio
from collections import Counter, deque
from collections.abc import AsyncIterator, Hashable
from contextlib import asynccontextmanager


class FairSemaphore:
    """A free place goes to the party that has the fewest. One that has none never waits."""

    def __init__(self, places: int) -> None:
        self._free = places  # below zero by the parties that were let in although it was full
        self._taken: Counter[Hashable] = Counter()
        self._waiting: dict[Hashable, deque[asyncio.Future[None]]] = {}

    @asynccontextmanager
    async def place(self, party: Hashable) -> AsyncIterator[None]:
        if self._has_room(party):
            self._take(party)
        else:
            await self._wait(party)
        try:
            yield
        finally:
            self._release(party)

    def _has_room(self, party: Hashable) -> bool:
        return self._free > 0 or not self._taken[party]

    def _take(self, party: Hashable) -> None:
        self._free -= 1
        self._taken[party] += 1

    async def _wait(self, party: Hashable) -> None:
        granted = asyncio.get_running_loop().create_future()
        self._waiting.setdefault(party, deque()).append(granted)
        try:
            await granted
        except asyncio.CancelledError:
            if not granted.cancelled():
                self._release(party)
            raise

    def _release(self, party: Hashable) -> None:
        self._free += 1
        self._taken[party] -= 1
        while self._waiting:
            following = min(self._waiting, key=self._taken.__getitem__)
            if not self._has_room(following):
                return
            line = self._waiting.pop(following)
            if not (granted := line.popleft()).cancelled():
                self._take(following)
                granted.set_result(None)
            if line:
                self._waiting[following] = line  # at the end, so that equals take turns
