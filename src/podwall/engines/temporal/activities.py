"""The activities. Each waits for one call to end, and gives the plan that follows.

A call's work is a task of its own. If Temporal gives the activity up, the attempt goes on, and the
activity that replaces it waits for that attempt, in this worker or from another.

A worker has only so many activities at once. So when many calls wait here for their stage's limits,
the later ones are *detached*: their activities end, they wait on in this worker's memory, and each
wakes its run when it is over.
"""

import asyncio
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import AsyncExitStack, contextmanager, suppress
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from temporalio import activity
from temporalio.common import RawValue
from temporalio.exceptions import ApplicationError, ApplicationErrorCategory

from podwall.base.errors import LedgerError
from podwall.engines.temporal.transactions import Claim, Transactions
from podwall.engines.temporal.workflow import HEARTBEAT, Plan
from podwall.ledger import runs, workers
from podwall.ledger.sql import Tx
from podwall.ledger.writer import Write
from podwall.work.calls.attempt import Attempt
from podwall.work.tasks import perform
from podwall.work.worker_context import WorkerContext, worker_of

HEARTBEAT_INTERVAL = HEARTBEAT / 5
_POLL = 0.1
_MOST_WAITING = 50  # calls that keep their activities while they wait for the limiter


@dataclass(eq=False, slots=True)
class _TrackedCall:
    run_id: str
    id: str
    task: asyncio.Task[Plan | None] = field(init=False)  # None: left to another worker
    claim: Claim | None = None
    seen: int = -1  # the run's last event that has been looked at for this call
    is_waiting: bool = False
    # Resolves to the pipeline's name when the call is detached.
    detached: asyncio.Future[str] = field(default_factory=asyncio.Future)
    recheck: asyncio.Event = field(default_factory=asyncio.Event)


def _benign_error(message: str) -> ApplicationError:
    """An error that the SDK does not log with a traceback."""
    return ApplicationError(message, category=ApplicationErrorCategory.BENIGN)


class Activities:
    def __init__(
        self,
        worker: WorkerContext,
        transactions: Transactions,
        is_stale: Callable[[], bool],
        skip_run: Callable[[str, BaseException], None],
        wake: Callable[[str], None],
    ) -> None:
        self._worker, self._ledger, self._transactions = worker, worker.ledger, transactions
        self._is_stale, self._skip_run, self._wake = is_stale, skip_run, wake
        self._calls: dict[tuple[str, str], _TrackedCall] = {}
        self._watcher: asyncio.Task[None] | None = None
        self._waiting = 0  # calls that wait for the limiter and are not detached
        self.detached: Counter[str] = Counter()  # how many, by pipeline
        self.last_ended = float("-inf")  # in the loop's time

    @activity.defn(dynamic=True)
    async def activity(self, arguments: Sequence[RawValue]) -> Plan:
        run_id, call_id = activity.payload_converter().from_payloads([a.payload for a in arguments])
        call = self._calls.get((run_id, call_id)) or self._add(run_id, call_id)
        task = call.task
        either: list[asyncio.Future[Any]] = [task, call.detached]
        endings = partial(asyncio.wait, either, return_when=asyncio.FIRST_COMPLETED)
        try:
            while not (await endings(timeout=HEARTBEAT_INTERVAL.total_seconds()))[0]:
                activity.heartbeat()
        except asyncio.CancelledError:
            raise _benign_error(
                "Temporal has given this activity up. Its attempt goes on."
            ) from None
        if not task.done():
            return Plan(run_id, seq=-1)  # older than any other plan, so the workflow ignores it
        if not task.cancelled() and task.exception():  # its text may quote a payload
            raise ApplicationError(
                "The run cannot go on. See this worker's log.", non_retryable=True
            )
        if task.cancelled() or (plan := task.result()) is None:
            raise _benign_error("This worker is leaving.")
        return self.without_detached(plan)

    def without_detached(self, plan: Plan) -> Plan:
        def is_detached(call_id: str) -> bool:
            call = self._calls.get((plan.run, call_id))
            return call is not None and call.detached.done()

        return replace(plan, calls=[call for call in plan.calls if not is_detached(call[0])])

    def attempts(self) -> list[Attempt]:
        return [c.claim.attempt for c in self._calls.values() if c.claim and c.claim.attempt]

    def stop_waiting(self) -> None:
        """Give back the calls that have no attempt under way here."""
        for call in self._calls.values():
            self._stop_waiting(call)

    def close(self) -> None:
        for task in [self._watcher, *(call.task for call in self._calls.values())]:
            if task is not None:
                task.cancel()

    def __len__(self) -> int:
        return len(self._calls)

    def _add(self, run_id: str, call_id: str) -> _TrackedCall:
        call = self._calls[run_id, call_id] = _TrackedCall(run_id, call_id)
        call.task = asyncio.create_task(self._run_call(call))
        call.task.add_done_callback(partial(self._remove, call))
        if self._watcher is None or self._watcher.done():
            self._watcher = asyncio.create_task(self._watch_ledger())
        return call

    def _remove(self, call: _TrackedCall, task: asyncio.Task[Plan | None]) -> None:
        del self._calls[call.run_id, call.id]
        self.last_ended = self._ledger.loop.time()
        if call.detached.done():
            self.detached[call.detached.result()] -= 1
            self._wake(call.run_id)
        if not task.cancelled() and (error := task.exception()):
            self._skip_run(call.run_id, error)

    async def _run_call(self, call: _TrackedCall) -> Plan | None:
        transactions, limiter = self._transactions, self._worker.limiter
        while transactions.may_begin:
            if self._is_stale():  # an attempt that began now might at once count as crashed
                await asyncio.sleep(_POLL)
                continue
            call.claim, token = None, self._worker.new_token()
            call.recheck.clear()
            claim = await self._ledger.write(
                partial(transactions.claim, run_id=call.run_id, call_id=call.id, token=token),
                retry_forever=True,
            )
            if isinstance(claim, Plan):
                return claim
            call.claim, call.seen = claim, claim.seq
            if claim.attempt is not None and claim.token is not None:
                limiter.enter()
                try:
                    return await self._perform(claim.attempt)
                finally:
                    limiter.leave()
            if not transactions.may_begin:
                break
            if claim.attempt is None:
                await call.recheck.wait()
            elif plan := await self._wait_and_perform(call, claim.attempt):
                return plan
        return None

    async def _wait_and_perform(self, call: _TrackedCall, attempt: Attempt) -> Plan | None:
        journal = self._ledger.journal
        try:
            async with AsyncExitStack() as stack:
                with self._waiting_at_limits(call, attempt.code.graph.name):
                    await stack.enter_async_context(self._worker.limiter.admitted(attempt))
                if await self._ledger.write(
                    lambda tx: attempt.begin(tx, journal.open(tx, call.run_id)), retry_forever=True
                ):
                    return await self._perform(attempt)
        except asyncio.CancelledError:
            if not call.recheck.is_set() or call.task.uncancel():
                raise
        return None

    @contextmanager
    def _waiting_at_limits(self, call: _TrackedCall, pipeline: str) -> Iterator[None]:
        if self._waiting >= _MOST_WAITING and not call.detached.done():
            hold_run = partial(self._transactions.hold_run, run_id=call.run_id)
            self._ledger.writer.submit(Write(hold_run, lambda *_: None, retry_forever=True))
            self.detached[pipeline] += 1
            call.detached.set_result(pipeline)
        has_activity = not call.detached.done()
        call.is_waiting = True
        self._waiting += has_activity
        try:
            yield
        finally:
            call.is_waiting = False
            self._waiting -= has_activity

    async def _perform(self, attempt: Attempt) -> Plan:
        ending = await perform(attempt)
        finish = partial(self._transactions.finish, attempt=attempt, ending=ending)
        return await self._ledger.write(finish, retry_forever=True)

    def _stop_waiting(self, call: _TrackedCall) -> None:
        is_elsewhere = call.claim is not None and call.claim.attempt is None
        if (call.is_waiting or is_elsewhere) and not call.recheck.is_set():
            call.recheck.set()
            if call.is_waiting:
                call.task.cancel()

    async def _watch_ledger(self) -> None:
        """Poll for calls that another process has interrupted or withdrawn."""
        while self._calls:
            calls = [call for call in self._calls.values() if call.claim]
            await asyncio.sleep(_POLL)
            if claims := {c: c.claim for c in calls if c.claim and not c.task.done()}:
                with suppress(LedgerError):  # may be transient, and the writer logs it
                    await self._review(claims)

    async def _review(self, claims: dict[_TrackedCall, Claim]) -> None:
        def look(tx: Tx) -> tuple[dict[str, int], dict[str, list[str]]]:
            return runs.last_seqs(tx, {call.run_id for call in claims}), workers.registered(tx)

        last, living = await self._ledger.read(look)
        changed = defaultdict(list)
        for call, claim in claims.items():
            if claim.token and worker_of(claim.token) not in living:
                self._stop_waiting(call)
            if last.get(call.run_id, -1) > call.seen:
                changed[call.run_id].append(call)
        for run_id, calls in changed.items():
            review = partial(
                self._transactions.review, run_id=run_id, calls=[call.id for call in calls]
            )
            wanted = await self._ledger.write(review)
            for call in calls:
                if call.claim is claims[call]:
                    call.seen = last[run_id]
                    self._apply_review(call, claims[call], wanted.get(call.id))

    def _apply_review(
        self, call: _TrackedCall, claim: Claim, wanted: tuple[str, bool] | None
    ) -> None:
        """Stop a call that the run has moved past. `wanted` is from `Transactions.review`."""
        if claim.attempt is None:
            if wanted is None:
                self._stop_waiting(call)
        elif wanted not in (("", False), (claim.attempt.token, False)):
            claim.attempt.interrupt()
            self._stop_waiting(call)
