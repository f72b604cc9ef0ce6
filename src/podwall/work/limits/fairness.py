"""A semaphore that several keys share, where no key can starve the others."""

import asyncio
from collections import Counter, deque
from collections.abc import AsyncIterator, Hashable
from contextlib import asynccontextmanager


class FairSemaphore:
    """A free slot goes to the key that holds the fewest. A key that holds none never waits."""

    def __init__(self, slots: int) -> None:
        self._free = slots  # negative while keys that held none are let in past the limit
        self._taken: Counter[Hashable] = Counter()
        self._waiting: dict[Hashable, deque[asyncio.Future[None]]] = {}

    @asynccontextmanager
    async def slot(self, key: Hashable) -> AsyncIterator[None]:
        if self._has_room(key):
            self._take(key)
        else:
            await self._wait(key)
        try:
            yield
        finally:
            self._release(key)

    def _has_room(self, key: Hashable) -> bool:
        return self._free > 0 or not self._taken[key]

    def _take(self, key: Hashable) -> None:
        self._free -= 1
        self._taken[key] += 1

    async def _wait(self, key: Hashable) -> None:
        granted = asyncio.get_running_loop().create_future()
        self._waiting.setdefault(key, deque()).append(granted)
        try:
            await granted
        except asyncio.CancelledError:
            if not granted.cancelled():
                self._release(key)
            raise

    def _release(self, key: Hashable) -> None:
        self._free += 1
        self._taken[key] -= 1
        while self._waiting:
            following = min(self._waiting, key=self._taken.__getitem__)
            if not self._has_room(following):
                return
            queue = self._waiting.pop(following)
            if not (granted := queue.popleft()).cancelled():
                self._take(following)
                granted.set_result(None)
            if queue:
                self._waiting[following] = queue  # move to the end, so that ties alternate
