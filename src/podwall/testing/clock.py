"""Time for tests: it passes as usual, and can also jump."""

import threading
import time

from podwall.core.events import Entry
from podwall.ledger.journal import OpenRun
from podwall.ledger.sql import Tx
from podwall.work.clock import Clock


class SkippingClock(Clock):
    def __init__(self) -> None:
        self._ahead = 0.0
        self._lock = threading.Lock()

    def now(self) -> float:
        return time.time() + self._ahead

    def skip_to(self, moment: float) -> None:
        with self._lock:
            self._ahead += max(0.0, moment - self.now())

    def skip_backoffs(self, tx: Tx, run: OpenRun, entry: Entry) -> None:
        """Called on each event. If all of a run's jobs are in backoff, jump to the first retry."""
        jobs = run.state.jobs
        if jobs and not any(job.call for job in jobs.values()):
            moment = min(run.state.timers[step] for step in jobs)
            self.skip_to(moment)
            tx.now = max(tx.now, moment)  # so that the timer fires in this very commit
