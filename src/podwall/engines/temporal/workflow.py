"""The one workflow. It knows no graph and no payload.

Running workflows replay this code, so the commands that it gives, and their order, may change only
behind `workflow.patched`. Recorded histories in the tests hold it to that.
"""

import asyncio
import zlib
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import timedelta

from temporalio import workflow
from temporalio.common import RetryPolicy
from temporalio.exceptions import ActivityError

NAME = "podwall"
TIMER = ""  # in place of a call's id: the activity that fires the run's timers

# For an activity's heartbeat and a workflow's task. The ledger's lease finds lost workers, so this
# can be long. A short one would time out on a busy server, and add to its load.
PATIENCE = timedelta(seconds=60)
# A workflow continues as new long before this, unless its queue has lost all its workers.
LIFETIME = timedelta(days=30)
_RENEW_AFTER = timedelta(days=7)
_MOST_PENDING = 1000  # the server refuses more than 2,000
_ID_LENGTH = 200
# A stage's retries are the core's. These only find another worker for a call.
_REDELIVERY = RetryPolicy(timedelta(seconds=0.2), maximum_interval=timedelta(seconds=2))


@dataclass
class Plan:
    """What a run needs, as of its event `seq`."""

    run: str
    seq: int
    calls: list[tuple[str, str]] = field(default_factory=list)  # each one's id, and its label
    wake_in: float | None = None

    @property
    def is_empty(self) -> bool:
        return not self.calls and self.wake_in is None


@workflow.defn(name=NAME)
class RunWorkflow:
    """It ends when it has nothing to dispatch or time. A run that is woken later gets another."""

    @workflow.init
    def __init__(self, plan: Plan) -> None:
        self._run, self._seq = plan.run, -1
        self._wanted: dict[str, str] = {}
        self._pending: dict[str, str] = {}
        self._wake_at: float | None = None
        self._changed = self._dismissed = False
        self.follow(plan)

    @workflow.run
    async def run(self, plan: Plan) -> None:
        while not self._dismissed:
            self._changed = False
            if self._wake_at is not None and self._wake_at <= workflow.time():
                self._wake_at, self._wanted[TIMER] = None, "(timer)"
            if not (self._wanted or self._pending) and self._wake_at is None:
                return
            if self._is_long():
                workflow.continue_as_new(self._remaining_plan())
            self._dispatch()
            delay = self._wake_in()
            with suppress(TimeoutError):
                await workflow.wait_condition(
                    lambda: self._changed,
                    timeout=delay and min(max(delay, 0.001), _RENEW_AFTER.total_seconds()),
                )

    @workflow.signal
    def follow(self, plan: Plan) -> None:
        """Plans may come out of order. A call that is no longer wanted finds that out itself."""
        self._wanted |= {call: label for call, label in plan.calls if call not in self._pending}
        if plan.seq >= self._seq:
            self._seq = plan.seq
            self._wake_at = None if plan.wake_in is None else workflow.time() + plan.wake_in
        self._changed = True

    @workflow.signal
    def dismiss(self) -> None:
        """The queue's only worker is leaving."""
        self._dismissed = self._changed = True

    def _dispatch(self) -> None:
        # The server refuses an id that is pending, and every timer's activity has the same one.
        ready = [call for call in self._wanted if call not in self._pending]
        for call in ready[: _MOST_PENDING - len(self._pending)]:
            label = self._pending[call] = self._wanted.pop(call)
            workflow.start_activity(
                label,
                args=[self._run, call],
                result_type=Plan,
                activity_id=_activity_id(call),
                start_to_close_timeout=LIFETIME,
                heartbeat_timeout=PATIENCE,
                retry_policy=_REDELIVERY,
            ).add_done_callback(lambda handle, call=call: self._on_activity_done(call, handle))  # type: ignore[misc]

    def _on_activity_done(self, call: str, handle: asyncio.Future[Plan]) -> None:
        del self._pending[call]
        self._changed = True
        with suppress(ActivityError, asyncio.CancelledError):  # the run's holder asks again
            if (plan := handle.result()).seq >= self._seq:
                self.follow(plan)

    def _wake_in(self) -> float | None:
        return None if self._wake_at is None else self._wake_at - workflow.time()

    def _is_long(self) -> bool:
        info = workflow.info()
        is_old = workflow.now() - info.workflow_start_time >= _RENEW_AFTER
        return is_old or info.is_continue_as_new_suggested()

    def _remaining_plan(self) -> Plan:
        """Pending activities are dropped. Their attempts go on, and new ones wait for them."""
        calls = list((self._pending | self._wanted).items())
        return Plan(self._run, self._seq, calls, self._wake_in())


def _activity_id(call: str) -> str:
    if len(call) > _ID_LENGTH:
        return f"{zlib.crc32(call.encode()):08x}..{call[-_ID_LENGTH:]}"
    return call or "(timer)"
