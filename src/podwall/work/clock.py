"""The time of backoffs, deadlines, cooldowns and ages. A stage's own timeout is in real time."""

import asyncio
import time

_RECHECK_SECONDS = 0.25


class Clock:
    """The wall clock. Subclass it and override `now`, to give `Runtime(clock=)` another.

    It times backoffs, the timeouts of waits, cooldowns and ages. A stage's own timeout is always in
    real time.
    """

    def now(self) -> float:
        """Seconds since the Unix epoch. It is called from several threads."""
        return time.time()

    async def sleep_until(self, moment: float) -> None:
        while (left := moment - self.now()) > 0:
            await asyncio.sleep(min(left, _RECHECK_SECONDS))  # a clock may jump
