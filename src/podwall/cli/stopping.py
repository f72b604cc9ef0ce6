"""Ctrl-C and SIGTERM: the first lets running stages finish, and the second ends the process."""

import asyncio
import os
import signal
from collections.abc import Awaitable
from types import TracebackType
from typing import Self

from podwall.cli import output


class Stop:
    """Enter it outside the Runtime's block, so that it also covers the drain."""

    def __init__(self) -> None:
        self.exit_code = 0  # after a signal, 128 plus its number, as in a shell
        self._asked = asyncio.Event()
        self._loop = asyncio.get_running_loop()

    def __enter__(self) -> Self:
        self._before = {n: signal.signal(n, self._on) for n in (signal.SIGINT, signal.SIGTERM)}
        return self

    def __exit__(self, kind: object, error: object, traceback: TracebackType | None) -> None:
        for number, handler in self._before.items():
            signal.signal(number, handler)

    async def interrupts(self, *work: Awaitable[object]) -> bool:
        """Whether a signal comes before any of `work` ends. Unfinished work is then cancelled."""
        tasks = [asyncio.ensure_future(each) for each in (*work, self._asked.wait())]
        await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        first = next(task for task in tasks if task.done())
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
        if first is not tasks[-1]:
            first.result()
            return False
        output.warn("Stopping once the running stages end. Press Ctrl-C again to stop at once.")
        return True

    def _on(self, number: int, _: object) -> None:
        if self.exit_code:
            os._exit(self.exit_code)  # as safe as a kill: what is sealed is on disk
        self.exit_code = 128 + number
        self._loop.call_soon_threadsafe(self._asked.set)
