"""The event loop's side of the local engine: the runs that it holds, and their attempts."""

import asyncio
import logging
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial

from podwall.base.errors import InputError
from podwall.core.values import ACTIVE
from podwall.engines.local.transactions import Dispatch, Transactions
from podwall.engines.poller import Poller
from podwall.ledger import workers
from podwall.ledger.files import ReplacedError
from podwall.ledger.journal import OpenRun
from podwall.ledger.liveness import lease_for
from podwall.ledger.runs import RunSummary
from podwall.ledger.sql import Tx
from podwall.ledger.store import complete_future
from podwall.ledger.writer import Write
from podwall.work.calls.attempt import Attempt
from podwall.work.runs.starts import Start
from podwall.work.runs.watcher import RunWatcher
from podwall.work.tasks import perform
from podwall.work.worker_context import WorkerContext

_BATCH_SIZE = 200  # due runs resumed per poll
_INTERRUPT_GRACE = 1.0  # seconds for an attempt that is interrupted as the worker leaves

_log = logging.getLogger("podwall")


@dataclass(slots=True)
class _RunningCall:
    attempt: Attempt
    task: asyncio.Task[None] = field(init=False)
    is_waiting: bool = False


@dataclass(slots=True)
class _HeldRun:
    run: OpenRun  # so that the journal keeps its state
    active: bool = True
    calls: dict[str, _RunningCall] = field(default_factory=dict)
    wake_at: float | None = None
    timer: asyncio.Task[None] | None = None


class LocalEngine:
    def __init__(self, worker: WorkerContext, watcher: RunWatcher) -> None:
        database = worker.ledger.database
        if database.path is None:
            raise InputError(
                "The local engine needs a SQLite ledger, since it finds lost workers by file "
                "locks. With PostgreSQL, use --engine temporal://host:port/namespace."
            )
        self._worker, self._ledger, self._watcher = worker, worker.ledger, watcher
        self._lease = lease_for(database, worker.name, worker.serves)
        self._transactions = Transactions(worker)
        self._counts: Counter[str] = Counter()  # of the held runs, by pipeline
        self._poller = Poller(
            worker, "local", self._lease, self._resume, self._counts.__getitem__, _BATCH_SIZE
        )
        self._held: dict[str, _HeldRun] = {}
        self._closed = False

    async def open(self) -> None:
        self._lease.acquire()
        await self._poller.open()

    async def start(self, start: Start) -> RunSummary:
        def write(tx: Tx) -> Dispatch:
            self._poller.begin_working(tx)
            return self._transactions.start(tx, start)

        return (await self._commit(write, retry_forever=False)).summary

    def wake(self, run_id: str) -> None:
        self._poller.poll_now()

    def holds(self, run_id: str) -> bool:
        return run_id in self._held

    async def is_ready(self) -> bool:
        return not self._poller.is_shut_out

    async def idle(self) -> None:
        await self._poller.idle()

    async def close(self, drain: float) -> None:
        """Let runs go on for half of `drain`, and the attempts under way for the other half."""
        try:
            self._poller.close()
            await self._until(lambda: not any(h.active for h in self._held.values()), drain / 2)
            self._transactions.may_begin = False
            for running in self._running():
                if running.is_waiting:
                    self._interrupt(running)
            await self._until(lambda: not self._running(only_active=True), drain / 2)
            for running in self._running():
                self._interrupt(running)
            await self._until(lambda: not self._running(), _INTERRUPT_GRACE)
        finally:
            await self._release_runs()

    def _commit(
        self,
        write: Callable[[Tx], Dispatch],
        ended: Attempt | None = None,
        *,
        retry_forever: bool = True,
    ) -> asyncio.Future[Dispatch]:
        """Apply each `Dispatch` in the order of the commits, so that no call is launched twice."""
        future: asyncio.Future[Dispatch] = self._ledger.loop.create_future()

        def done(dispatch: Dispatch | None, error: BaseException | None) -> None:
            if dispatch is not None and not self._closed:
                if ended is not None:
                    self._forget(ended)
                self._apply(dispatch)
            complete_future(future, dispatch, error)

        transactions = self._transactions
        queued = Write(lambda tx: transactions.begin_at_once(tx, write(tx)), done, retry_forever)
        self._ledger.writer.submit(queued)
        return future

    def _apply(self, dispatch: Dispatch) -> None:
        run_id = dispatch.run.id
        held = self._held.get(run_id) or _HeldRun(dispatch.run)
        held.active = dispatch.summary.status in ACTIVE
        for attempt, begun in dispatch.attempts:
            self._launch(held, attempt, begun=begun)
        for call_id in dispatch.interrupts if dispatch.held else list(held.calls):
            if running := held.calls.get(call_id):
                self._interrupt(running)
        wake_at = dispatch.wake_at if dispatch.held else None
        if wake_at != held.wake_at:
            if held.timer is not None:
                held.timer.cancel()
            held.wake_at = wake_at
            held.timer = (
                None if wake_at is None else asyncio.create_task(self._resume_at(held, wake_at))
            )
        self._counts[dispatch.summary.pipeline] += dispatch.held - (run_id in self._held)
        if dispatch.held:
            self._held[run_id] = held
        else:
            self._held.pop(run_id, None)

    def _launch(self, held: _HeldRun, attempt: Attempt, *, begun: bool) -> None:
        existing = held.calls.get(attempt.call.id)
        if existing is not None and (not begun or existing.attempt.token == attempt.token):
            return  # a run that is folded anew repeats its calls
        if existing is not None:
            self._interrupt(existing)
        if begun:
            self._worker.limiter.enter()
        elif not self._transactions.may_begin:
            return
        running = held.calls[attempt.call.id] = _RunningCall(attempt, is_waiting=not begun)
        work = self._perform(attempt) if begun else self._begin(running)
        running.task = asyncio.create_task(work)
        running.task.add_done_callback(partial(self._on_task_done, attempt, begun))

    async def _begin(self, running: _RunningCall) -> None:
        attempt = running.attempt
        async with self._worker.limiter.admitted(attempt):
            running.is_waiting = False
            begin = partial(self._transactions.begin, attempt=attempt)
            if await self._ledger.write(begin, retry_forever=True):
                await self._perform(attempt)
                return
        self._forget(attempt)
        await self._resume(attempt.run_id)  # another process has withdrawn the call

    async def _perform(self, attempt: Attempt) -> None:
        ending = await perform(attempt)
        finish = partial(self._transactions.finish, attempt=attempt, ending=ending)
        await self._commit(finish, attempt)

    def _on_task_done(self, attempt: Attempt, begun: bool, task: asyncio.Task[None]) -> None:
        if begun:
            self._worker.limiter.leave()
        if not task.cancelled() and (error := task.exception()):
            self._forget(attempt)
            self._skip_run(attempt.run_id, error)

    def _interrupt(self, running: _RunningCall) -> None:
        running.attempt.interrupt()
        if running.is_waiting:
            running.task.cancel()
            self._forget(running.attempt)

    def _forget(self, attempt: Attempt) -> None:
        calls = held.calls if (held := self._held.get(attempt.run_id)) else {}
        if (running := calls.get(attempt.call.id)) and running.attempt is attempt:
            del calls[attempt.call.id]

    async def _resume_at(self, held: _HeldRun, at: float) -> None:
        await self._worker.clock.sleep_until(at)
        held.wake_at = held.timer = None
        await self._resume(held.run.id)

    async def _resume(self, run_id: str) -> None:
        try:
            await self._commit(partial(self._transactions.wake, run_id=run_id))
        except Exception as error:
            self._skip_run(run_id, error)

    def _skip_run(self, run_id: str, error: BaseException) -> None:
        """One damaged run must not stop the others. It is tried again by the next worker."""
        if not self._closed:
            if not isinstance(error, ReplacedError):  # that is said once, for all runs
                _log.error(
                    "Run %r cannot go on in this worker: %s", run_id, error, extra={"run": run_id}
                )
            self._watcher.fail(run_id, error)
            self._poller.ignore(run_id)
            if held := self._held.get(run_id):
                held.active = False

    def _running(self, *, only_active: bool = False) -> list[_RunningCall]:
        held = (each for each in self._held.values() if each.active or not only_active)
        return [running for each in held for running in each.calls.values()]

    async def _until(self, condition: Callable[[], bool], seconds: float) -> None:
        deadline = self._ledger.loop.time() + seconds
        while not condition() and self._ledger.loop.time() < deadline:
            await asyncio.sleep(0.01)

    async def _release_runs(self) -> None:
        """Give up this worker's runs, except those whose functions are still running here."""
        self._closed, self._transactions.may_begin = True, False
        attempts = [running.attempt for running in self._running()]
        live = {i.exited: a.run_id for a in attempts for i in a.invocations if not i.exited.done()}
        tasks = [running.task for running in self._running()]
        for task in [*tasks, *(held.timer for held in self._held.values() if held.timer)]:
            task.cancel()
        me, kept = self._worker.name, set(live.values())
        free = [run_id for run_id in self._held if run_id not in kept]

        def release_runs(tx: Tx) -> None:
            if not kept:
                workers.remove(tx, me)
                tx.on_commit.append(partial(self._lease.forget, me))
                return
            workers.register(tx, me, ())
            for run_id in free:
                workers.park(tx, run_id, me, tx.now)

        # Not awaited, since the database may be locked. Closing the ledger tries the write once. If
        # that fails, the next worker finds this one dead and takes over.
        self._ledger.writer.submit(Write(release_runs, lambda *_: None, on_loop=False))
        with suppress(OSError):
            self._lease.release(after=live)
