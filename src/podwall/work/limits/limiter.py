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
# A call waits for a rate's tokens inside its attempt. A long line must not take all of Temporal's
# activities, or all count as crashed if the worker dies, so the rest wait before they start.
_ON_A_TOKEN_RATE = 200
_FIRST_DRAIN_SECONDS = 2.0  # how long a call that must run alone first holds new ones back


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
    """A call is *active* from before its start is written until its ending is written."""

    def __init__(self, ledger: Ledger, clock: Clock) -> None:
        self.threads = FairSemaphore(_SYNC_CALLS)
        self._ledger, self.rates = ledger, RateLimiter(ledger, clock)
        self._slots: defaultdict[str, list[tuple[Function, asyncio.Semaphore]]] = defaultdict(list)
        self._on_token_rate: defaultdict[str, asyncio.Semaphore] = defaultdict(
            lambda: asyncio.Semaphore(_ON_A_TOKEN_RATE)
        )
        self._suspects = asyncio.Lock()
        self._active = 0
        self._is_empty = asyncio.Event()
        self._is_open = asyncio.Event()  # cleared for a call that runs alone
        self._is_open.set()

    def can_start_at_once(self, call: Call, code: Code) -> bool:
        """Whether the call may start in the commit that issues it. Runs in the writer's thread."""
        if not self._is_open.is_set() or call.is_suspect:
            return False
        if call.node.irreversible:
            return False  # a crash before the call would leave the stage needlessly in doubt
        return not is_limited(call, code)

    def enter(self) -> None:
        self._active += 1

    def leave(self) -> None:
        self._active -= 1
        if not self._active:
            self._is_empty.set()

    @asynccontextmanager
    async def admitted(self, attempt: LimitedCall) -> AsyncIterator[None]:
        call, code = attempt.call, attempt.code
        async with AsyncExitStack() as stack:
            if call.is_suspect:  # first, so that it holds no slot of its stage while it waits
                await stack.enter_async_context(self._suspects)
            if call.task is Task.STAGE:
                function = code.function(call.node)
                if function.concurrency is not None:
                    defined = code.program.functions[function.name]  # the original, not an override
                    await stack.enter_async_context(self._slots_of(defined, function.concurrency))
                if function.rate is not None:
                    if function.rate.tokens_per_minute is not None:
                        await stack.enter_async_context(self._on_token_rate[function.rate.name])
                    slot = self.rates.slot(function.rate, lambda: attempt.called)
                    await stack.enter_async_context(slot)
            if call.must_run_alone:
                stack.callback(self._is_open.set)
                await self._drain_worker()
            else:
                while not self._is_open.is_set():
                    await self._is_open.wait()
            self.enter()
            stack.callback(self.leave)
            yield

    def _slots_of(self, function: Function, count: int) -> asyncio.Semaphore:
        """The stage's semaphore.

        It is found by name and then by equality, since two pipelines may give one name to different
        stages, and a callable may be unhashable.
        """
        same_name = self._slots[function.name]
        for known, slots in same_name:
            if known == function:
                return slots
        same_name.append((function, slots := asyncio.Semaphore(count)))
        return slots

    async def _drain_worker(self) -> None:
        """Hold new calls back until none is active.

        A long stage must not block the worker, so after each try that times out, calls are let in
        for three times as long.
        """
        timeout = _FIRST_DRAIN_SECONDS
        while True:
            self._is_open.clear()
            # Queued commits may still start calls. An empty write waits until they are done.
            await self._ledger.write(lambda tx: None, retry_forever=True)
            if await self._is_empty_within(timeout):
                return
            self._is_open.set()
            await asyncio.sleep(0)  # let the waiting calls in
            await self._is_empty_within(3 * timeout)
            timeout *= 2

    async def _is_empty_within(self, seconds: float) -> bool:
        try:
            async with asyncio.timeout(seconds):
                while self._active:
                    self._is_empty.clear()
                    await self._is_empty.wait()
        except TimeoutError:
            return False
        return True
