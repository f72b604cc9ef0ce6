"""Waiting for runs to complete_future, whichever process moves them."""

import asyncio
import itertools
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial

from podwall.base.errors import LedgerError
from podwall.core.values import ACTIVE, ENDED
from podwall.ledger import runs
from podwall.ledger.runs import RunSummary
from podwall.ledger.store import complete_future
from podwall.work.worker_context import WorkerContext

POLL = 0.05
# Runs that this worker holds are polled too, less often: another process can end one.
_HELD_POLL_EVERY = 20

# For each waiter's future: whether it waits for the run's end, and not just for it to settle.
Waiters = dict[asyncio.Future[RunSummary], bool]


class RunWatcher:
    def __init__(self, worker: WorkerContext) -> None:
        self.is_held: Callable[[str], bool] = lambda run_id: False
        self._worker = worker
        self._waiters: dict[str, Waiters] = {}
        self._poller: asyncio.Task[None] | None = None
        worker.ledger.writer.on_run_change.append(self._on_change)
        worker.ledger.writer.on_stall.append(self.fail_all)

    async def settled(
        self, run_id: str, first: Callable[[], Awaitable[RunSummary]], *, ended: bool = False
    ) -> RunSummary:
        """Wait until the run ends, waits or is stuck. `first` gives its state to begin with."""
        future: asyncio.Future[RunSummary] = asyncio.get_running_loop().create_future()
        waiters = self._waiters.setdefault(run_id, {})
        waiters[future] = ended
        try:
            self._resolve_waiters(await first(), {future: ended})
            if not future.done() and (self._poller is None or self._poller.done()):
                self._poller = asyncio.create_task(self._poll())
            return await future
        finally:
            if not future.cancel() and not future.cancelled():
                future.exception()  # mark it as retrieved, or asyncio would log it
            del waiters[future]
            if not waiters:
                del self._waiters[run_id]

    def fail(self, run_id: str, error: BaseException) -> None:
        for future in self._waiters.get(run_id, ()):
            complete_future(future, None, error)

    def fail_all(self, error: BaseException) -> None:
        for run_id in self._waiters:
            self.fail(run_id, error)

    def close(self) -> None:
        self.fail_all(LedgerError("The Runtime is closed. The run is kept, for the next worker."))
        if self._poller is not None:
            self._poller.cancel()

    def _on_change(self, summary: RunSummary) -> None:
        if summary.id in self._waiters:
            self._resolve_waiters(summary, self._waiters[summary.id])

    def _resolve_waiters(self, summary: RunSummary, waiters: Waiters) -> None:
        is_settled = summary.status not in ACTIVE and not self._is_about_to_move(summary)
        for future, needs_end in waiters.items():
            if summary.status in ENDED or (is_settled and not needs_end):
                complete_future(future, summary, None)

    def _is_about_to_move(self, summary: RunSummary) -> bool:
        worker = self._worker
        is_ours = summary.pipeline in worker.serves or summary.starter == worker.name
        return is_ours and summary.due is not None and summary.due <= worker.clock.now()

    async def _poll(self) -> None:
        for count in itertools.count(1):
            await asyncio.sleep(POLL)
            if not self._waiters:
                return
            # Copy the waiters: one that arrives during the read must not get an older state.
            asked = {
                run_id: dict(waiters)
                for run_id, waiters in self._waiters.items()
                if count % _HELD_POLL_EVERY == 0 or not self.is_held(run_id)
            }
            if asked:
                with suppress(LedgerError):  # a lasting outage fails the waiters, by `on_stall`
                    read = partial(runs.among, ids=list(asked))
                    for summary in await self._worker.ledger.read(read):
                        self._resolve_waiters(summary, asked[summary.id])
