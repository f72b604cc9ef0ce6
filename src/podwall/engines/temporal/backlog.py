"""Holding back the runs that only wait for one limited stage, until a slot is near.

Handed over all at once, a thousand such runs would only wait in some worker, but their workflows
would fill the task queue, ahead of every other pipeline's. So for each such stage a worker hands
over a few, and one more whenever the ledger shows that one of those has moved.
"""

import asyncio
from collections import defaultdict
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from functools import partial
from itertools import islice

from podwall.ledger import runs
from podwall.ledger.store import Ledger

_MOST_SENT = 40  # runs that Temporal has, for each stage
_POLL = 0.1

StageKey = tuple[str, str]  # its pipeline's name and its own


@dataclass(slots=True)
class _StageBacklog:
    sent: dict[str, int] = field(default_factory=dict)  # by run: its last seq when it was sent
    withheld: dict[str, None] = field(default_factory=dict)  # in order


class Backlog:
    def __init__(self, ledger: Ledger, resume: Callable[[str], Awaitable[None]]) -> None:
        self._ledger, self._resume = ledger, resume
        self._stages: defaultdict[StageKey, _StageBacklog] = defaultdict(_StageBacklog)
        self._task: asyncio.Task[None] | None = None

    def admits(self, stage: StageKey, run_id: str, seq: int) -> bool:
        """Whether to hand the run over now. If not, it is resumed when there is room."""
        backlog = self._stages[stage]
        if run_id in backlog.sent or (len(backlog.sent) < _MOST_SENT and not backlog.withheld):
            backlog.sent[run_id] = seq
            return True
        backlog.withheld[run_id] = None
        if self._task is None or self._task.done():
            self._task = asyncio.create_task(self._keep_releasing())
        return False

    def count(self, pipeline: str) -> int:
        return sum(
            len(backlog.withheld) for (name, _), backlog in self._stages.items() if name == pipeline
        )

    def close(self) -> None:
        if self._task is not None:
            self._task.cancel()

    async def _keep_releasing(self) -> None:
        while backlogs := [backlog for backlog in self._stages.values() if backlog.withheld]:
            await asyncio.gather(*map(self._release, backlogs))
            await asyncio.sleep(_POLL)

    async def _release(self, backlog: _StageBacklog) -> None:
        sent = dict(backlog.sent)
        last = await self._ledger.read(partial(runs.last_seqs, ids=sent), retry_forever=True)
        for run_id, seq in sent.items():
            if last.get(run_id) != seq:
                del backlog.sent[run_id]
        following = list(islice(backlog.withheld, _MOST_SENT - len(backlog.sent)))
        for run_id in following:
            del backlog.withheld[run_id]
            # Reserves a slot, which the next poll frees unless `admits` takes it.
            backlog.sent[run_id] = -1
        await asyncio.gather(*map(self._resume, following))
