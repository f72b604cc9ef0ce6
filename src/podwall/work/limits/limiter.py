"""What a call waits for before its attempt starts: its stage's limits, and other suspects.

A *suspect* is a call whose worker has died under it twice. It may be what kills workers, or may
only have run beside that. Suspects run one at a time, so that they do not kill each other, while
other calls go on. Those can still kill a suspect, so the attempt whose crash would fail it for good
runs with nothing beside it.
"""

import asyncio
from collections import defaultdict
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from typing import Protocol

from podwall.core.commands import Call, Task
from podwall.define.functions import Function
from podwall.ledger.store import Ledger
from podwall.work.clock import Clock
from podwall.work.limits.fairness import FairSemaphore
from podwall.work.limits.rates import RateLimiter
from podwall.work.programs import Code

_SYNC_CALLS = 256
_TO_EMPTY = 2.0  # seconds for which a call that must run alone first holds new ones back


class LimitedCall(Protocol):
    call: Call
    code: Code
    called: bool


def is_limited(call: Call, code: Code) -> bool:
    """Whether its stage has a rate or a concurrency."""
    if call.task is not Task.STAGE:
        return False
    function = code.function(call.node)
    return function.rate is not None or function.concurrency is not None


class CallLimiter:
    """A call is *inside* from before its start is written until its ending is."""

    def __init__(self, ledger: Ledger, clock: Clock) -> None:
        self.threads = FairSemaphore(_SYNC_CALLS)
        self._ledger, self._rates = ledger, RateLimiter(ledger, clock)
        self._slots: defaultdict[str, list[tuple[Function, asyncio.Semaphore]]] = defaultdict(list)
        self._suspects = asyncio.Lock()
        self._inside = 0
        self._is_empty = asyncio.Event()
        self._is_open = asyncio.Event()  # cleared for a call that runs alone
        self._is_open.set()

    def can_start_at_once(self, call: Call, code: Code) -> bool:
        """Whether the call may start in the commit that issues it. For the ledger's thread."""
        if not self._is_open.is_set() or call.is_suspect:
            return False
        if call.node.irreversible:
            return False  # a crash between that commit and the call would leave needless doubt
        return not is_limited(call, code)

    def enter(self) -> None:
        self._inside += 1

    def leave(self) -> None:
        self._inside -= 1
        if not self._inside:
            self._is_empty.set()

    @asynccontextmanager
    async def admitted(self, attempt: LimitedCall) -> AsyncIterator[None]:
        call, code = attempt.call, attempt.code
        async with AsyncExitStack() as stack:
            if call.is_suspect:  # first, so that it holds none of its stage's places meanwhile
                await stack.enter_async_context(self._suspects)
            if call.task is Task.STAGE:
                function = code.function(call.node)
                if function.concurrency is not None:
                    defined = code.program.functions[function.name]  # whatever overrides it
                    await stack.enter_async_context(self._slots_of(defined, function.concurrency))
                if function.rate is not None:
                    slot = self._rates.slot(function.rate, lambda: attempt.called)
                    await stack.enter_async_context(slot)
            if call.must_run_alone:
                stack.callback(self._is_open.set)
                await self._empty_the_worker()
            else:
                while not self._is_open.is_set():
                    await self._is_open.wait()
            self.enter()
            stack.callback(self.leave)
            yield

    def _slots_of(self, function: Function, count: int) -> asyncio.Semaphore:
        """Two pipelines may give one name to different stages. A callable may have no hash."""
        namesakes = self._slots[function.name]
        for known, slots in namesakes:
            if known == function:
                return slots
        namesakes.append((function, slots := asyncio.Semaphore(count)))
        return slots

    async def _empty_the_worker(self) -> None:
        """A long stage must not stop everything, so new calls get three quarters of the wait."""
        patience = _TO_EMPTY
        while True:
            self._is_open.clear()
            # Commits that are under way may still start calls. This one comes after them.
            await self._ledger.write(lambda tx: None, retry_forever=True)
            if await self._is_empty_within(patience):
                return
            self._is_open.set()
            await asyncio.sleep(0)  # for those that wait to come in
            await self._is_empty_within(3 * patience)
            patience *= 2

    async def _is_empty_within(self, seconds: float) -> bool:
        try:
            async with asyncio.timeout(seconds):
                while self._inside:
                    self._is_empty.clear()
                    await self._is_empty.wait()
        except TimeoutError:
            return False
        return True
