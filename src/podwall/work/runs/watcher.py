"""Waiting for runs to settle, whichever process moves them."""

import asyncio
import itertools
import logging
from collections.abc import Awaitable, Callable, Container
from contextlib import suppress
from functools import partial

from podwall.base.errors import LedgerError, NotFoundError
from podwall.base.shell import command
from podwall.core.values import ENDED, Status
from podwall.ledger import liveness, runs
from podwall.ledger.queues import places
from podwall.ledger.runs import RunSummary
from podwall.ledger.sql import Tx
from podwall.ledger.store import complete_future
from podwall.work.worker_context import WorkerContext

_AT_REST = (Status.WAITING, Status.STUCK)
POLL = 0.05
# Runs that this worker holds are polled too, less often: another process can end one.
_HELD_POLL_EVERY = 20
_MANY_QUEUED = 200  # past so many, queued runs are polled as seldom as those

_log = logging.getLogger("podwall")

# For each waiter's future: whether it waits for the run's end, and not just for it to settle.
Waiters = dict[asyncio.Future[RunSummary], bool]


class RunWatcher:
    def __init__(self, worker: WorkerContext) -> None:
        self.is_held: Callable[[str], bool] = lambda run_id: False
        self._worker = worker
        self._waiters: dict[str, Waiters] = {}
        self._queued: set[str] = set()  # those with waiters that were queued at the last poll
        self._found: set[str] = set()  # those with waiters that have been seen in the ledger
        self._has_warned = False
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
            self._found.add(run_id)
            if not future.done() and (self._poller is None or self._poller.done()):
                self._poller = asyncio.create_task(self._poll())
            return await future
        finally:
            if not future.cancel() and not future.cancelled():
                future.exception()  # mark it as retrieved, or asyncio would log it
            del waiters[future]
            if not waiters:
                del self._waiters[run_id]
                self._queued.discard(run_id)
                self._found.discard(run_id)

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

    def _resolve_waiters(
        self, summary: RunSummary, waiters: Waiters, ahead: RunSummary | None = None
    ) -> None:
        """A queued run has settled only if the run `ahead` of it in its sequence has."""
        last = ahead or summary
        is_settled = last.status in _AT_REST and not self._is_about_to_move(last)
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
            is_full = count % _HELD_POLL_EVERY == 0
            rested = self._queued if len(self._queued) > _MANY_QUEUED else ()
            # Copy the waiters: one that arrives during the read must not get an older state.
            asked = {
                run_id: dict(waiters)
                for run_id, waiters in self._waiters.items()
                if is_full or not (self.is_held(run_id) or run_id in rested)
            }
            if asked:
                with suppress(LedgerError):  # a lasting outage fails the waiters, by `on_stall`
                    await self._look_at(asked, warn=is_full)

    async def _look_at(self, asked: dict[str, Waiters], *, warn: bool) -> None:
        gone = asked.keys() & self._found  # the others' starts may not be committed yet
        read = partial(self._read, ids=list(asked), warn=warn)
        for summary, ahead in await self._worker.ledger.read(read):
            gone.discard(summary.id)
            if summary.status is Status.QUEUED and summary.id in self._waiters:
                self._queued.add(summary.id)
            else:
                self._queued.discard(summary.id)
            self._resolve_waiters(summary, asked[summary.id], ahead)
        for run_id in gone:
            error = NotFoundError(f"Run '{run_id}' has ended, and has been pruned or erased since.")
            for future in asked[run_id]:
                complete_future(future, None, error)

    def _read(
        self, tx: Tx, ids: list[str], *, warn: bool
    ) -> list[tuple[RunSummary, RunSummary | None]]:
        found = runs.among(tx, ids)
        queued = [run.id for run in found if run.status is Status.QUEUED]
        ahead = {run_id: places.ahead_of(tx, run_id) for run_id in queued}
        if warn and queued and not self._has_warned and not may_be_admitted(tx, queued[0]):
            self._has_warned = True
            _log.warning(
                "Run %r is queued behind runs that no worker serves. See: %s",
                queued[0],
                command("why", queued[0]),
            )
        return [(run, ahead.get(run.id)) for run in found]


def may_be_admitted(tx: Tx, run_id: str, ignored: Container[str] = ()) -> bool:
    """Whether a living worker sees to any of the runs that a queued one waits for."""
    awaited = places.awaited_by(tx, run_id)
    return any(run.id not in ignored and liveness.is_attended(tx, run) for run in awaited)
