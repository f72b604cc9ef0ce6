"""The activities. Each waits for one call, and for those that this worker then begins by itself.

It gives the run's plan when they are all over, or the plan has a call for Temporal to dispatch.

A call's work is a task of its own. If Temporal gives the activity up, the attempt goes on, and the
activity that replaces it waits for that attempt, in this worker or from another. A call that ends
with no activity waiting for it wakes its run in the ledger, for the holder to send the plan.

A worker has only so many activities at once. So when many calls wait here for their stage's limits,
the later ones are *detached*: their activities end, and they wait on in this worker's memory.
"""

import asyncio
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AsyncExitStack, contextmanager, suppress
from contextvars import Context
from dataclasses import dataclass, field, replace
from functools import partial

from temporalio import activity
from temporalio.common import RawValue
from temporalio.exceptions import ApplicationError, ApplicationErrorCategory

from podwall.base.errors import LedgerError, NotFoundError
from podwall.engines.temporal.transactions import Claim, Transactions, label_of
from podwall.engines.temporal.workflow import PATIENCE, Plan
from podwall.ledger import runs, workers
from podwall.ledger.sql import Tx
from podwall.ledger.writer import Write
from podwall.work.calls.attempt import Attempt
from podwall.work.tasks import perform
from podwall.work.worker_context import WorkerContext, worker_of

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
    detached_from: str | None = None  # its pipeline's name, once it is detached
    is_orphaned: bool = False  # it is made here without waiting for its activity
    waiters: list["_Waiter"] = field(default_factory=list)
    recheck: asyncio.Event = field(default_factory=asyncio.Event)

    def live_waiters(self) -> list["_Waiter"]:
        return [waiter for waiter in self.waiters if not waiter.result.done()]


@dataclass(eq=False, slots=True)
class _Waiter:
    """An activity, and the calls that it still waits for."""

    calls: dict[str, str] = field(default_factory=dict)  # each one's label, by its id
    result: asyncio.Future[Plan] = field(default_factory=asyncio.Future)

    def add(self, call: _TrackedCall, label: str) -> None:
        self.calls[call.id] = label
        call.waiters.append(self)


def _no_news(run_id: str) -> Plan:
    return Plan(run_id, seq=-1)  # older than any other plan, so the workflow ignores it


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
        wake: Callable[[str, bool], None],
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
        if call.detached_from is not None:
            return _no_news(run_id)
        info, waiter = activity.info(), _Waiter()
        waiter.add(call, info.activity_type)
        # An earlier release's activities have a shorter timeout.
        interval = (info.heartbeat_timeout or PATIENCE).total_seconds() / 3
        try:
            while not (await asyncio.wait([waiter.result], timeout=interval))[0]:
                activity.heartbeat()
        except asyncio.CancelledError:
            waiter.result.cancel()
            raise _benign_error(
                "Temporal has given this activity up. Its attempt goes on."
            ) from None
        return self.without_detached(waiter.result.result())

    def take_over(self, run_id: str, call_ids: Iterable[str]) -> None:
        """Make calls now, since Temporal may take long to see that their worker is gone."""
        for call_id in call_ids:
            if (run_id, call_id) not in self._calls:
                self._add(run_id, call_id).is_orphaned = True

    def without_detached(self, plan: Plan) -> Plan:
        def is_detached(call_id: str) -> bool:
            call = self._calls.get((plan.run, call_id))
            return call is not None and call.detached_from is not None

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

    def _add(self, run_id: str, call_id: str, begun: Claim | None = None) -> _TrackedCall:
        call = self._calls[run_id, call_id] = _TrackedCall(run_id, call_id)
        fresh = Context()  # a call must not see the context variables of the one before it
        if begun is None:
            call.task = asyncio.create_task(self._run_call(call), context=fresh)
        else:
            assert begun.attempt is not None
            call.claim, call.seen = begun, begun.seq
            self._worker.limiter.enter()
            call.task = asyncio.create_task(self._perform(call, begun.attempt), context=fresh)
            call.task.add_done_callback(lambda _: self._worker.limiter.leave())
        call.task.add_done_callback(partial(self._remove, call))
        if self._watcher is None or self._watcher.done():
            self._watcher = asyncio.create_task(self._watch_ledger())
        return call

    def _remove(self, call: _TrackedCall, task: asyncio.Task[Plan | None]) -> None:
        del self._calls[call.run_id, call.id]
        self.last_ended = self._ledger.loop.time()
        if call.detached_from is not None:
            self.detached[call.detached_from] -= 1
        error = None if task.cancelled() else task.exception()
        plan = None if task.cancelled() or error else task.result()
        if isinstance(error, NotFoundError):  # the run has ended, and has been pruned or erased
            error, plan = None, _no_news(call.run_id)
        elif error:
            self._skip_run(call.run_id, error)
        waiters = call.live_waiters()
        for waiter in waiters:
            del waiter.calls[call.id]
            if error:  # its text may quote a payload
                text = "The run cannot go on. See this worker's log."
                waiter.result.set_exception(ApplicationError(text, non_retryable=True))
            elif plan is None:
                waiter.result.set_exception(_benign_error("This worker is leaving."))
            elif plan.calls or not waiter.calls:  # the rest then get activities of their own
                waiter.result.set_result(replace(plan, calls=[*plan.calls, *waiter.calls.items()]))
        if not waiters and plan is not None and not plan.is_empty:
            self._wake(call.run_id, call.is_orphaned)

    async def _run_call(self, call: _TrackedCall) -> Plan | None:
        transactions, limiter = self._transactions, self._worker.limiter
        while transactions.may_begin:
            if self._is_stale():  # an attempt that began now might at once count as crashed
                await asyncio.sleep(_POLL)
                continue
            call.claim, token = None, self._worker.new_token()
            call.recheck.clear()
            claim = await self._ledger.write(
                partial(
                    transactions.claim, run_id=call.run_id, call_id=call.id, token=token, tried=[]
                ),
                retry_forever=True,
                run_id=call.run_id,
            )
            if isinstance(claim, Plan):
                return claim
            call.claim, call.seen = claim, claim.seq
            if claim.attempt is not None and claim.token is not None:
                limiter.enter()
                try:
                    return await self._perform(call, claim.attempt)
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
                    lambda tx: attempt.begin(tx, journal.open(tx, call.run_id)),
                    retry_forever=True,
                    run_id=call.run_id,
                ):
                    return await self._perform(call, attempt)
        except asyncio.CancelledError:
            if not call.recheck.is_set() or call.task.uncancel():
                raise
        return None

    @contextmanager
    def _waiting_at_limits(self, call: _TrackedCall, pipeline: str) -> Iterator[None]:
        if self._waiting >= _MOST_WAITING and call.detached_from is None:
            hold_run = partial(self._transactions.hold_run, run_id=call.run_id)
            self._ledger.writer.submit(
                Write(hold_run, lambda *_: None, retry_forever=True, run_id=call.run_id)
            )
            self.detached[pipeline] += 1
            call.detached_from = pipeline
            for waiter in call.live_waiters():
                waiter.result.set_result(_no_news(call.run_id))
        has_activity = call.detached_from is None
        call.is_waiting = True
        self._waiting += has_activity
        try:
            yield
        finally:
            call.is_waiting = False
            self._waiting -= has_activity

    async def _perform(self, call: _TrackedCall, attempt: Attempt) -> Plan:
        ending = await perform(attempt)
        finish = partial(self._transactions.finish, attempt=attempt, ending=ending, tried=[])
        plan, following = await self._ledger.write(finish, retry_forever=True, run_id=call.run_id)
        for claim in following:
            assert claim.attempt is not None
            # It is known only if the commit's answer was long lost. Its claim then reports a crash.
            if (call.run_id, (begun := claim.attempt.call).id) not in self._calls:
                added = self._add(call.run_id, begun.id, claim)
                added.is_orphaned = call.is_orphaned
                for waiter in call.live_waiters():
                    waiter.add(added, label_of(begun))
        return plan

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
                # An outage is logged by the writer, and a removed run is seen next time.
                with suppress(LedgerError, NotFoundError):
                    await self._review(claims)

    async def _review(self, claims: dict[_TrackedCall, Claim]) -> None:
        def look(tx: Tx) -> tuple[dict[str, int], dict[str, list[str]]]:
            return runs.last_seqs(tx, {call.run_id for call in claims}), workers.registered(tx)

        last, living = await self._ledger.read(look)
        changed = defaultdict(list)
        for call, claim in claims.items():
            if claim.token and worker_of(claim.token) not in living:
                self._stop_waiting(call)
            if call.run_id not in last:  # it has ended, and has been pruned or erased
                self._apply_review(call, claim, None)
            elif last[call.run_id] > call.seen and not call.task.done():
                changed[call.run_id].append(call)

        async def review(run_id: str, calls: list[_TrackedCall]) -> None:
            ask = partial(self._transactions.review, run_id=run_id, calls=[c.id for c in calls])
            wanted = await self._ledger.write(ask, run_id=run_id)
            for call in calls:
                if call.claim is claims[call]:
                    call.seen = last[run_id]
                    self._apply_review(call, claims[call], wanted.get(call.id))

        await asyncio.gather(*(review(*each) for each in changed.items()))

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
