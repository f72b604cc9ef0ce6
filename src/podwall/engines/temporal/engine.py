"""A worker on Temporal: the runs that it holds, the queues that it polls, and its shutdown."""

import asyncio
import hashlib
import logging
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import TypeVar

from temporalio.client import Client

from podwall.base.errors import LedgerError, NotFoundError
from podwall.core.values import ENDED
from podwall.engines.poller import Poller
from podwall.engines.temporal import connection
from podwall.engines.temporal.activities import Activities
from podwall.engines.temporal.backlog import Backlog
from podwall.engines.temporal.queues import OwnQueue, Queue
from podwall.engines.temporal.transactions import Handover, Transactions
from podwall.ledger import identity, workers
from podwall.ledger.liveness import lease_for
from podwall.ledger.runs import RunSummary
from podwall.ledger.sql import Tx
from podwall.ledger.writer import Write
from podwall.work.runs.starts import Start
from podwall.work.runs.watcher import POLL, RunWatcher
from podwall.work.worker_context import WorkerContext

_BATCH_SIZE = 50  # due runs resumed per poll; few, so that workers share a backlog
_INTERRUPT_GRACE = 1.0  # seconds for an attempt that is interrupted as the worker leaves
_DISMISS_TIMEOUT = 3.0
_SETTLE_SECONDS = 0.2  # for a workflow to get its last activity's result

_log = logging.getLogger("podwall")

Q = TypeVar("Q", bound=Queue)


class TemporalEngine:
    _client: Client
    _prefix: str

    def __init__(self, setting: str, worker: WorkerContext, watcher: RunWatcher) -> None:
        self._server = connection.parse(setting)
        self._worker, self._ledger, self._watcher = worker, worker.ledger, watcher
        self._lease = lease_for(worker.ledger.database, worker.name, worker.serves)
        self._transactions = Transactions(worker)
        self._activities = Activities(
            worker, self._transactions, self._lease.is_stale, self._skip_run, self._make_due
        )
        self._backlog = Backlog(self._ledger, partial(self._resume, was_withheld=True))
        self._poller = Poller(
            worker,
            "Temporal",
            self._lease,
            self._resume,
            self._waiting,
            _BATCH_SIZE,
            workers.remove_and_wake,
        )
        served = [code for name in worker.serves if (code := worker.programs.named(name))]
        self._served = {code.program: code for code in served}
        self._shared: Queue | None = None
        self._own: OwnQueue | None = None
        self._ignored: set[str] = set()
        self._is_open = False

    async def open(self) -> None:
        self._client = await connection.connect(*self._server, self._worker.name)
        self._prefix = f"podwall-{await self._ledger.write(identity.of_ledger)}"
        await asyncio.to_thread(self._lease.acquire)
        self._is_open = True
        self._ledger.writer.on_run_change.append(self._on_change)
        if self._served:
            self._shared = self._new_queue(Queue, self._shared_queue_name())
        await self._poller.open()

    async def start(self, start: Start) -> RunSummary:
        def write(tx: Tx) -> tuple[RunSummary, Handover | None]:
            self._poller.begin_working(tx)
            return self._transactions.start(tx, start)

        async def start_and_hand_over() -> RunSummary:
            summary, handover = await self._ledger.write(
                write, run_id=start.run_id, is_new_work=True
            )
            self._hand_over(handover, is_new=True)
            return summary

        return await asyncio.shield(start_and_hand_over())

    def wake(self, run_id: str) -> None:
        self._poller.poll_now()

    def holds(self, run_id: str) -> bool:
        return self._own is not None and run_id in self._own

    async def is_ready(self) -> bool:
        return not self._poller.is_shut_out and await connection.answers(self._client)

    async def idle(self) -> None:
        """Also waits for runs that other workers hold, since those workers may be dead."""
        available = workers.AvailableRuns(self._worker.name, self._worker.serves)
        while True:
            await self._poller.idle()
            moving = partial(available.moving, most=len(self._ignored) + 1)
            if self._ignored.issuperset(await self._ledger.read(moving, retry_forever=True)):
                return
            await asyncio.sleep(POLL)

    async def close(self, drain: float) -> None:
        """Let the runs that only this worker serves go on for half of `drain`.

        After that no attempt begins, and those under way get the rest of the time.
        """
        if not self._is_open:
            return
        now = self._ledger.loop.time
        deadline = now() + drain
        try:
            self._poller.close()
            await _within(drain / 2, self._finish_own_runs())
            self._transactions.may_begin = False
            self._activities.stop_waiting()
            self._submit(partial(workers.stop_serving, worker=self._worker.name))
            if self._shared is not None:
                self._shared.stop()
            await _within(deadline - now(), _until(lambda: not self._activities))
            for attempt in self._activities.attempts():
                attempt.interrupt()
            await _within(_INTERRUPT_GRACE, _until(lambda: not self._activities))
            if self._own is not None:
                await _within(_DISMISS_TIMEOUT, self._own.dismiss())
        finally:
            self._release_runs()
        if polling := [queue.polling for queue in self._queues()]:
            await asyncio.wait(polling, timeout=_DISMISS_TIMEOUT)

    def _new_queue(self, kind: type[Q], name: str) -> Q:
        return kind(
            self._client, self._prefix, name, self._activities.activity, self._backlog.adapt
        )

    def _shared_queue_name(self) -> str:
        """Workers share a queue if they serve the same graphs, so a deploy gets a new one."""
        codes = sorted((code.graph.name, code.stored.digest) for code in self._served.values())
        return f"{codes[0][0]:.60}-{hashlib.sha256(repr(codes).encode()).hexdigest()[:12]}"

    def _waiting(self, pipeline: str) -> int:
        return self._activities.detached[pipeline] + self._backlog.count(pipeline)

    def _queues(self) -> list[Queue]:
        return [queue for queue in (self._shared, self._own) if queue is not None]

    def _hand_over(self, handover: Handover | None, *, is_new: bool) -> None:
        if handover is None or not self._transactions.may_begin:
            return
        plan = self._activities.without_detached(handover.plan)
        if plan.is_empty and not handover.plan.is_empty:
            return
        if handover.backlog is not None:
            key = (handover.code.graph.name, handover.backlog)
            if not self._backlog.admits(key, plan.run, plan.seq, handover.is_orphaned):
                return
        if handover.is_orphaned:
            self._activities.take_over(plan.run, handover.unstarted)
        queue = self._shared if handover.code.program in self._served else None
        if queue is None:
            queue = self._own = self._own or self._new_queue(OwnQueue, self._worker.name)
        queue.hand_over(plan, is_new=is_new, is_under_way=not handover.unstarted)

    def _make_due(self, run_id: str, is_orphaned: bool) -> None:
        """Have the run's holder give its workflow a new plan."""
        wake = partial(self._transactions.make_due, run_id=run_id, is_orphaned=is_orphaned)
        self._ledger.writer.submit(
            Write(wake, lambda *_: self._poller.poll_now(), retry_forever=True, run_id=run_id)
        )

    def _on_change(self, summary: RunSummary) -> None:
        if self._own is not None and summary.status in ENDED:
            self._own.forget_later(summary.id)

    async def _resume(
        self, run_id: str, was_orphaned: bool = False, *, was_withheld: bool = False
    ) -> None:
        resume = partial(self._transactions.resume, run_id=run_id)
        try:
            handover = await self._ledger.write(resume, retry_forever=True, run_id=run_id)
            if handover and was_orphaned:
                handover = replace(handover, is_orphaned=True)
            self._hand_over(handover, is_new=was_withheld)
        except NotFoundError:  # it has ended, and has been pruned or erased
            pass
        except Exception as error:
            self._skip_run(run_id, error)

    def _skip_run(self, run_id: str, error: BaseException) -> None:
        """One damaged run must not stop the others. It is tried again by the next worker."""
        if self._is_open:
            _log.error(
                "Run %r cannot go on in this worker: %s", run_id, error, extra={"run": run_id}
            )
            self._watcher.fail(run_id, error)
            self._poller.ignore(run_id)
            self._ignored.add(run_id)

    async def _finish_own_runs(self) -> None:
        def unserved(tx: Tx) -> bool:
            me, everyone = self._worker.name, workers.registered(tx)
            served_by_others = {
                name for other in everyone if other != me for name in everyone[other]
            }
            return any(
                run_id not in self._ignored
                and (pipeline not in served_by_others or pipeline not in self._worker.serves)
                for run_id, pipeline in workers.held_and_active(tx, me)
            )

        with suppress(LedgerError):
            while await self._ledger.read(unserved):
                await asyncio.sleep(POLL)
        if self._shared is not None:
            await asyncio.sleep(
                self._activities.last_ended + _SETTLE_SECONDS - self._ledger.loop.time()
            )

    def _release_runs(self) -> None:
        self._is_open = self._transactions.may_begin = False
        invocations = (
            each for attempt in self._activities.attempts() for each in attempt.invocations
        )
        live = [invocation.exited for invocation in invocations if not invocation.exited.done()]
        self._activities.close()
        self._backlog.close()
        for queue in self._queues():
            queue.stop()
        with suppress(OSError):
            self._lease.release(after=live)
        self._submit(partial(self._leave, is_busy=bool(live)))

    def _leave(self, tx: Tx, is_busy: bool) -> None:
        me = self._worker.name
        if is_busy:
            workers.stop_serving(tx, me)
        else:
            workers.remove(tx, me)
            tx.on_commit.append(partial(self._lease.forget, me))

    def _submit(self, write: Callable[[Tx], None]) -> None:
        # Not awaited, since the ledger may be down. Then the other workers find this one dead.
        self._ledger.writer.submit(Write(write, lambda *_: None, on_loop=False))


async def _within(seconds: float, work: Awaitable[None]) -> None:
    with suppress(TimeoutError):
        async with asyncio.timeout(seconds):
            await work


async def _until(condition: Callable[[], bool]) -> None:
    while not condition():
        await asyncio.sleep(0.01)
