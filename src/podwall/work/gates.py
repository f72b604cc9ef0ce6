"""What a call waits for before its attempt starts: its stage's limits, and room to run alone."""

import asyncio
from collections import defaultdict
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager

from podwall.core.commands import Call, Task
from podwall.define.functions import Function
from podwall.define.policies import Rate
from podwall.ledger import breakers
from podwall.ledger.store import Ledger
from podwall.work.clock import Clock
from podwall.work.code import Code

_SYNC_CALLS = 256


class Gates:
    """A call is *inside* from before its start is written until its ending is."""

    def __init__(self, ledger: Ledger, clock: Clock) -> None:
        self.threads = asyncio.Semaphore(_SYNC_CALLS)
        self._ledger, self._clock = ledger, clock
        self._slots: defaultdict[str, list[tuple[Function, asyncio.Semaphore]]] = defaultdict(list)
        self._rates: defaultdict[str, asyncio.Lock] = defaultdict(asyncio.Lock)
        self._floor = asyncio.Lock()  # held by a call that runs alone
        self._loners = 0  # that wait or run
        self._inside = 0
        self._empty = asyncio.Event()

    def are_open(self, call: Call, code: Code) -> bool:
        """Whether the call may start in the commit that issues it. For the ledger's thread."""
        if self._loners or call.alone or call.node.irreversible:
            return False  # a crash between that commit and the call would leave needless doubt
        if call.task is not Task.STAGE:
            return True
        function = code.function(call.node)
        return function.rate is None and function.concurrency is None

    def enter(self) -> None:
        self._inside += 1

    def leave(self) -> None:
        self._inside -= 1
        if not self._inside:
            self._empty.set()

    @asynccontextmanager
    async def passage(self, call: Call, code: Code) -> AsyncIterator[None]:
        async with AsyncExitStack() as stack:
            if call.task is Task.STAGE:
                function = code.function(call.node)
                if function.concurrency is not None:
                    defined = code.program.functions[function.name]  # whatever overrides it
                    await stack.enter_async_context(self._slots_of(defined, function.concurrency))
                if function.rate is not None:
                    await self.take_turn(function.rate)
            if call.alone:
                await stack.enter_async_context(self._alone())
            elif self._loners:
                async with self._floor:
                    pass
            self.enter()
            stack.callback(self.leave)
            yield

    async def take_turn(self, rate: Rate) -> None:
        # One reservation at a time, so that a worker which dies leaves no long queue of them.
        async with self._rates[rate.name]:
            turn = await self._ledger.write(
                lambda tx: breakers.take_turn(tx, rate.name, 1 / rate.per_second), insistent=True
            )
            await self._clock.sleep_until(turn)

    def _slots_of(self, function: Function, count: int) -> asyncio.Semaphore:
        """Two pipelines may give one name to different stages. A callable may have no hash."""
        namesakes = self._slots[function.name]
        for known, slots in namesakes:
            if known == function:
                return slots
        namesakes.append((function, slots := asyncio.Semaphore(count)))
        return slots

    @asynccontextmanager
    async def _alone(self) -> AsyncIterator[None]:
        self._loners += 1
        try:
            async with self._floor:
                # Commits that are under way may still start calls. This one comes after them.
                await self._ledger.write(lambda tx: None, insistent=True)
                while self._inside:
                    self._empty.clear()
                    await self._empty.wait()
                yield
        finally:
            self._loners -= 1
