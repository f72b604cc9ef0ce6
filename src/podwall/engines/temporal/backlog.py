"""Runs that need nothing but a place at one limited stage, kept from Temporal until it is near.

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

_AHEAD = 40  # runs that Temporal has, for each stage
_POLL = 0.1

Stage = tuple[str, str]  # its pipeline's name and its own


@dataclass(slots=True)
class _Line:
    sent: dict[str, int] = field(default_factory=dict)  # by run: its last event then
    kept: dict[str, None] = field(default_factory=dict)  # in order


class Backlog:
    def __init__(self, ledger: Ledger, take_up: Callable[[str], Awaitable[None]]) -> None:
        self._ledger, self._take_up = ledger, take_up
        self._lines: defaultdict[Stage, _Line] = defaultdict(_Line)
        self._task: asyncio.Task[None] | None = None

    def admits(self, stage: Stage, run_id: str, seq: int) -> bool:
        """Whether to hand the run over now. If not, it is taken up again in its turn."""
        line = self._lines[stage]
        if run_id in line.sent or (len(line.sent) < _AHEAD and not line.kept):
            line.sent[run_id] = seq
            return True
        line.kept[run_id] = None
        if self._task is None or self._task.done():
            self._task = asyncio.create_task(self._keep_releasing())
        return False

    def count(self, pipeline: str) -> int:
        return sum(len(line.kept) for (name, _), line in self._lines.items() if name == pipeline)

    def close(self) -> None:
        if self._task is not None:
            self._task.cancel()

    async def _keep_releasing(self) -> None:
        while lines := [line for line in self._lines.values() if line.kept]:
            await asyncio.gather(*map(self._release, lines))
            await asyncio.sleep(_POLL)

    async def _release(self, line: _Line) -> None:
        sent = dict(line.sent)
        last = await self._ledger.read(partial(runs.last_seqs, ids=sent), retry_forever=True)
        for run_id, seq in sent.items():
            if last.get(run_id) != seq:
                del line.sent[run_id]
        following = list(islice(line.kept, _AHEAD - len(line.sent)))
        for run_id in following:
            del line.kept[run_id]
            line.sent[run_id] = -1  # its place, which it gives up again unless it is admitted
        await asyncio.gather(*map(self._take_up, following))
