"""Threads for sync functions.

Python joins the threads of a `ThreadPoolExecutor` at exit, so one stage that hangs would keep the
process alive. These are daemons, and one that hangs is simply never used again.
"""

import os
import threading
from collections.abc import Callable
from queue import Empty, SimpleQueue

_IDLE_SECONDS = 10.0


class Threads:
    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        """Start with no threads, as a forked child must: it has none of its parent's."""
        self._work: SimpleQueue[Callable[[], None]] = SimpleQueue()
        self._idle = threading.Semaphore(0)

    def run(self, work: Callable[[], None]) -> None:
        """Begin at once. `work` must not raise."""
        if not self._idle.acquire(blocking=False):
            threading.Thread(target=self._serve, name="podwall-stage", daemon=True).start()
        self._work.put(work)

    def _serve(self) -> None:
        while True:
            try:
                self._work.get(timeout=_IDLE_SECONDS)()
            except Empty:
                if self._idle.acquire(blocking=False):
                    return
            else:
                self._idle.release()


THREADS = Threads()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=THREADS.reset)
