"""A task queue: polling it, and handing plans to the workflows on it."""

import asyncio
import logging
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import timedelta
from typing import Any

from temporalio.client import (
    Client,
    WorkflowExecutionDescription,
    WorkflowExecutionStatus,
    WorkflowHandle,
)
from temporalio.common import WorkflowIDConflictPolicy
from temporalio.exceptions import TemporalError, WorkflowAlreadyStartedError
from temporalio.service import RPCError, RPCStatusCode
from temporalio.worker import UnsandboxedWorkflowRunner, Worker

from podwall.engines.temporal.workflow import LIFETIME, NAME, PATIENCE, Plan, RunWorkflow

_MOST_CALLS = 1000  # in one worker at a time
_SENDERS = 16
_PAUSE = 1.0
_RPC_TIMEOUT = timedelta(seconds=30)
# A workflow's task waits so long for the worker that has it in memory, which may be gone.
_STICKY_TIMEOUT = timedelta(seconds=5)

_log = logging.getLogger("podwall")

Handle = WorkflowHandle[Any, Any]


@dataclass(frozen=True, slots=True)
class _Unsent:
    plan: Plan
    is_new: bool
    is_under_way: bool


class Queue:
    """A Temporal task queue. Making one starts polling it.

    `on_answer` gets the seconds that the server took to accept each plan.
    """

    def __init__(
        self,
        client: Client,
        prefix: str,
        name: str,
        activity: Callable[..., Any],
        on_answer: Callable[[float], None],
    ) -> None:
        self._on_answer = on_answer
        self._client, self._prefix, self._activity = client, prefix, activity
        self._name = f"{prefix}/{name}"
        self._unsent: dict[str, _Unsent] = {}
        self._senders: set[asyncio.Task[None]] = set()
        self._is_down = False
        self._stopped = asyncio.Event()
        self.polling = asyncio.create_task(self._keep_polling())

    def hand_over(self, plan: Plan, *, is_new: bool, is_under_way: bool) -> None:
        """Send a plan to the run's workflow in the background, retrying while Temporal is down.

        A run that `is_new` probably has no workflow. One that `is_under_way` has begun every call.
        """
        self._unsent[plan.run] = _Unsent(plan, is_new, is_under_way)
        if len(self._senders) < _SENDERS and not self._stopped.is_set():
            self._senders.add(asyncio.create_task(self._keep_sending()))

    def stop(self) -> None:
        """Take nothing more. `polling` ends when the activities have."""
        self._stopped.set()
        for sender in self._senders:
            sender.cancel()

    def _sent(self, run_id: str, handle: Handle) -> None:
        pass

    async def _keep_polling(self) -> None:
        stopped = asyncio.create_task(self._stopped.wait())
        while not self._stopped.is_set():
            try:
                worker = self._worker()
                running = asyncio.create_task(worker.run())
                await asyncio.wait([running, stopped], return_when=asyncio.FIRST_COMPLETED)
                if not running.done():
                    await worker.shutdown()
                await running
            except Exception as error:
                _log.warning("Polling Temporal failed: %s. Trying again.", error)
                await asyncio.wait([stopped], timeout=_PAUSE)

    def _worker(self) -> Worker:
        return Worker(
            self._client,
            task_queue=self._name,
            build_id=NAME,  # by default it hashes every imported module, and blocks the loop
            workflows=[RunWorkflow],
            activities=[self._activity],
            workflow_runner=UnsandboxedWorkflowRunner(),  # it runs none of the user's code
            max_concurrent_activities=_MOST_CALLS,
            sticky_queue_schedule_to_start_timeout=_STICKY_TIMEOUT,
            max_heartbeat_throttle_interval=PATIENCE / 3,
            graceful_shutdown_timeout=LIFETIME,  # the engine ends them
        )

    async def _keep_sending(self) -> None:
        try:
            while self._unsent:
                unsent = self._unsent.pop(next(iter(self._unsent)))
                try:
                    began = time.monotonic()
                    await self._send(unsent)
                    self._on_answer(time.monotonic() - began)
                    self._is_down = False
                except TemporalError as error:
                    if not self._is_down:
                        _log.warning("Temporal failed: %s. Trying again.", error)
                    self._is_down = True
                    self._unsent.setdefault(unsent.plan.run, replace(unsent, is_new=False))
                    await asyncio.sleep(_PAUSE)
        finally:
            self._senders.discard(asyncio.current_task())

    async def _send(self, unsent: _Unsent) -> None:
        """A workflow on another queue is replaced, since that queue may have no worker left."""
        plan = unsent.plan
        workflow_id = f"{self._prefix}/{plan.run}"
        conflict = WorkflowIDConflictPolicy.FAIL
        if plan.is_empty or not unsent.is_new:
            handle = self._client.get_workflow_handle(workflow_id)
            try:
                found = await handle.describe(rpc_timeout=_RPC_TIMEOUT)
                if found.status is WorkflowExecutionStatus.RUNNING:
                    if found.task_queue == self._name and _has_every_call(found, unsent):
                        return
                    if found.task_queue == self._name or plan.is_empty:
                        await handle.signal(RunWorkflow.follow, plan, rpc_timeout=_RPC_TIMEOUT)
                        return
                    conflict = WorkflowIDConflictPolicy.TERMINATE_EXISTING
            except RPCError as error:
                if error.status is not RPCStatusCode.NOT_FOUND:
                    raise
        if plan.is_empty:
            return
        try:
            handle = await self._client.start_workflow(
                NAME,
                plan,
                id=workflow_id,
                task_queue=self._name,
                id_conflict_policy=conflict,
                run_timeout=LIFETIME,
                task_timeout=PATIENCE,
                request_eager_start=True,
                rpc_timeout=_RPC_TIMEOUT,
            )
        except WorkflowAlreadyStartedError:
            await self._send(replace(unsent, is_new=False))
        else:
            self._sent(plan.run, handle)


def _has_every_call(workflow: WorkflowExecutionDescription, unsent: _Unsent) -> bool:
    """Whether an activity sees to each of the plan's calls, as its own or as one that followed.

    If so, a signal would only lengthen the history, since each activity returns a newer plan.
    """
    plan = unsent.plan
    pending = {each.activity_id for each in workflow.raw_description.pending_activities}
    if not (plan.calls and pending and plan.wake_in is None):
        return False
    return unsent.is_under_way or pending >= {call for call, _ in plan.calls}


class OwnQueue(Queue):
    """A queue that only this worker polls. It must `dismiss` its workflows when it leaves."""

    def __init__(
        self,
        client: Client,
        prefix: str,
        name: str,
        activity: Callable[..., Any],
        on_answer: Callable[[float], None],
    ) -> None:
        super().__init__(client, prefix, name, activity, on_answer)
        self._open: dict[str, Handle] = {}

    def __contains__(self, run_id: str) -> bool:
        return run_id in self._open or run_id in self._unsent

    def forget_later(self, run_id: str) -> None:
        """The run has ended, so its workflow will soon end by itself."""

        def forget(handle: Handle | None) -> None:
            if self._open.get(run_id) is handle:
                self._open.pop(run_id, None)

        asyncio.get_running_loop().call_later(
            _RPC_TIMEOUT.total_seconds(), forget, self._open.get(run_id)
        )

    async def dismiss(self) -> None:
        async def dismiss(handle: Handle) -> None:
            own = self._client.get_workflow_handle(handle.id, run_id=handle.result_run_id)
            with suppress(TemporalError):  # it has ended
                await own.signal(RunWorkflow.dismiss, rpc_timeout=_RPC_TIMEOUT)
                await own.result(rpc_timeout=_RPC_TIMEOUT)

        await asyncio.gather(*map(dismiss, reversed(self._open.values())))

    def _sent(self, run_id: str, handle: Handle) -> None:
        self._open[run_id] = handle
