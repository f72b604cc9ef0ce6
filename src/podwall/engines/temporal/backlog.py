"""Holding runs back until Temporal, and the limited stage that they wait for, have room.

Handed over all at once, a thousand runs would only fill the task queue, ahead of every other
pipeline's, and a busy server would time their tasks out and do them again. So a worker hands over a
few, and one more whenever the ledger shows that one of those has moved. How many depends on how
quickly the server answers.
"""

import asyncio
import time
from collections import defaultdict
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from functools import partial
from itertools import islice

from podwall.ledger import runs
from podwall.ledger.store import Ledger

# How many runs of one backlog Temporal may have that have not moved since it got them.
_LEAST_SENT, _MOST_SENT = 6, 40
_SLOW_ANSWER = 0.5  # seconds
_QUIET = 2.0  # seconds without an answer, after which one more run is tried
_POLL = 0.1
_LONGEST_STAY = 90.0  # seconds; a run that neither moves nor is handed over again is damaged

Key = tuple[str, str]  # a pipeline's name, and what its runs wait for


@dataclass(slots=True)
class _Runs:
    sent: dict[str, tuple[int, float]] = field(default_factory=dict)  # each one's seq, and when
    withheld: dict[str, bool] = field(default_factory=dict)  # in order: whether it is orphaned


class Backlog:
    def __init__(self, ledger: Ledger, resume: Callable[[str, bool], Awaitable[None]]) -> None:
        self._ledger, self._resume = ledger, resume
        self._runs: defaultdict[Key, _Runs] = defaultdict(_Runs)
        self._task: asyncio.Task[None] | None = None
        self._window, self._adapted = _LEAST_SENT, 0.0

    def adapt(self, seconds: float) -> None:
        """Temporal has taken so long to accept a plan."""
        wanted = self._window // 2 if seconds > _SLOW_ANSWER else self._window + 1
        self._window = min(max(wanted, _LEAST_SENT), _MOST_SENT)
        self._adapted = time.monotonic()

    def admits(self, key: Key, run_id: str, seq: int, is_orphaned: bool) -> bool:
        """Whether to hand the run over now. If not, it is resumed when there is room."""
        backlog = self._runs[key]
        if run_id in backlog.sent or (len(backlog.sent) < self._window and not backlog.withheld):
            backlog.sent[run_id] = seq, time.monotonic()
            return True
        backlog.withheld.setdefault(run_id, is_orphaned)
        if self._task is None or self._task.done():
            self._task = asyncio.create_task(self._keep_releasing())
        return False

    def count(self, pipeline: str) -> int:
        return sum(
            len(backlog.withheld) for (name, _), backlog in self._runs.items() if name == pipeline
        )

    def close(self) -> None:
        if self._task is not None:
            self._task.cancel()

    async def _keep_releasing(self) -> None:
        while backlogs := [backlog for backlog in self._runs.values() if backlog.withheld]:
            # If the runs all wait for their stage, nothing is sent, and no answer shows a recovery.
            if time.monotonic() - self._adapted > _QUIET:
                self._window = max(self._window, *(len(backlog.sent) for backlog in backlogs))
                self.adapt(0.0)
            await asyncio.gather(*map(self._release, backlogs))
            await asyncio.sleep(_POLL)

    async def _release(self, backlog: _Runs) -> None:
        sent = dict(backlog.sent)
        last = await self._ledger.read(partial(runs.last_seqs, ids=sent), retry_forever=True)
        now = time.monotonic()
        for run_id, (seq, since) in sent.items():
            if last.get(run_id) != seq or now - since > _LONGEST_STAY:
                del backlog.sent[run_id]
        following = list(islice(backlog.withheld.items(), max(self._window - len(backlog.sent), 0)))
        for run_id, _ in following:
            del backlog.withheld[run_id]
            # Reserves a slot, which the next poll frees unless `admits` takes it.
            backlog.sent[run_id] = -1, now
        await asyncio.gather(*(self._resume(*each) for each in following))
