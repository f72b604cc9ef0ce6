"""One attempt at a call, from its start in the ledger to its ending there.

An engine waits for the limiter, writes `begin`, awaits `tasks.perform`, and writes `finish`. Every
write in between carries the attempt's token, and is refused once the job has another.
"""

import asyncio
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any, Protocol

from podwall.base.errors import ConflictError, ContractError
from podwall.base.shell import command
from podwall.core import events
from podwall.core.admission import refusal
from podwall.core.commands import Call, Task
from podwall.core.graph import DEFAULT_TIMEOUT
from podwall.core.subcalls import CallMade, Suspended
from podwall.core.values import ErrorKind
from podwall.define.context import Context, Resource
from podwall.define.contracts import Payload
from podwall.define.functions import is_async
from podwall.ledger import inbox
from podwall.ledger.journal import OpenRun
from podwall.ledger.sql import Tx
from podwall.ledger.writer import Write
from podwall.work.budgets import Early, TokenBudget
from podwall.work.calls.faults import Fault, Stopped, fault_of
from podwall.work.calls.invocation import Invocation
from podwall.work.limits.rates import Stopwatch
from podwall.work.outside_values import as_json
from podwall.work.programs import Code
from podwall.work.worker_context import WorkerContext

OVERRUN_GRACE = 10.0  # seconds past its timeout, after which an attempt makes its run stuck
_CANCEL_GRACE = 1.0
_LEAST_EXTENSION = 0.05
_MIN_COMPENSATION_TIMEOUT = 30.0


@dataclass(slots=True)
class Ending:
    """How an attempt ended: the event to append, and the payload that the event names."""

    event: events.Report
    payload: Payload | None = None
    call_key: bytes | None = None


class RecordKeeper(Protocol):
    def read(self, family: Any, key: str) -> Any: ...
    def update(self, family: Any, key: str, fn: Callable[[Any], Any]) -> Any: ...


class Attempt:
    def __init__(
        self, worker: WorkerContext, code: Code, run_id: str, call: Call, token: str | None = None
    ) -> None:
        self.worker, self.code, self.run_id, self.call = worker, code, run_id, call
        self.token = token or worker.new_token()
        self.author = worker.author(code)
        self.called = False  # a user's function has been entered
        self.interrupted = False
        self.rate_wait = Stopwatch()  # for a rate's tokens, which is no part of the timeout
        self.early: Early | None = None
        self.invocations: set[Invocation] = set()  # the user's functions that are under way
        self.record_updates: defaultdict[tuple[str, str], int] = defaultdict(int)
        self.other_records: RecordKeeper | None = None  # a replay's, in place of the ledger's
        # Writes that share the ending's commit and come just before it, unless it is refused.
        self.with_ending: list[Callable[[Tx, OpenRun, Ending], None]] = []
        # An orchestrator's events, with their payloads. They too come just before the ending.
        self.reports: list[tuple[events.Report, bytes | None]] = []
        self._was_accepted = False

    def begin(self, tx: Tx, run: OpenRun) -> bool:
        """Append the start. False if the run has withdrawn the call, or another attempt has it."""
        call = self.call
        if (job := run.state.jobs.get(call.step)) and job.token == self.token:
            return True
        kind = events.CompensationStarted if call.task is Task.COMPENSATE else events.AttemptStarted
        started = kind(call.step, self.token, call.attempt, call.id)
        if refusal(run.state, started):
            return False
        run.append(tx, started, self.author)
        self.early = None  # of a start that was rolled back
        if call.inside and (agent := run.orchestrators.get(call.inside[0].step)):
            agent.starting(tx, self, call.inside[1])
        return True

    def begin_unrecorded(self, run: OpenRun) -> bool:
        """Let an orchestrator's living function go on, and leave its start to `finish`.

        It has no effect to undo. If it kills its worker, the next one has no living function, and
        so records a start, by which the crashes are counted.
        """
        if is_living := self.call.step in run.orchestrators:
            self.token = self.call.id
        return is_living

    def finish(self, tx: Tx, run: OpenRun, ending: Ending) -> bool:
        """Write the ending. False if another ending came first."""
        began_unrecorded = self.token == self.call.id
        if began_unrecorded:
            match ending.event, self.reports:
                case Suspended(), [(CallMade() as made, arguments)] if not refusal(run.state, made):
                    run.append(tx, made, self.author, arguments)  # also as its start and its ending
                    return True
            self.begin(tx, run)
        if refusal(run.state, ending.event):
            if isinstance(ending.event, events.Sealed) and not self._was_accepted:
                self._page_late_result(tx, ending.payload)
            return False
        # If the commit's reply is lost, this runs again and is refused. That is no late result.
        self._was_accepted = True
        if self.early:
            self.early.give_back(tx)
        for write in self.with_ending:
            write(tx, run, ending)
        for report, raw in self.reports:
            run.append(tx, report, self.author, raw)
        raw = ending.payload.raw if ending.payload else None
        run.append(tx, ending.event, self.author, raw, call_key=ending.call_key)
        return True

    def check_token(self, run: OpenRun) -> None:
        """Raise `ConflictError` unless this is still its job's current attempt."""
        if reason := refusal(run.state, events.Report(self.call.step, self.token)):
            raise ConflictError(f"Run '{run.id}' {reason}.")

    def interrupt(self) -> None:
        self.interrupted = True
        if not self.call.node.irreversible:
            for invocation in self.invocations:
                invocation.cancel()

    @property
    def resources(self) -> Mapping[Resource[Any], object]:
        return self.worker.resources

    @property
    def budget(self) -> TokenBudget:
        return TokenBudget(self)

    def progress(self, data: object) -> None:
        payload = as_json(data, "The progress")
        self.append_later(events.Progress(self.call.step, self.token, payload.digest), payload)

    def append_later(self, event: events.Report, payload: Payload | None = None) -> None:
        """Append an event without waiting for it. Any thread may call this."""
        ledger = self.worker.ledger

        def write(tx: Tx) -> None:
            run = ledger.journal.open(tx, self.run_id)
            run.append(tx, event, self.author, payload.raw if payload else None)

        ledger.writer.submit(Write(write, lambda *_: None, retry_forever=True, on_loop=False))

    def context(self) -> Context:
        call = self.call
        run_id, step = call.origin or (self.run_id, call.step)
        return Context(run_id, call.node.stage, call.attempt, call.iteration, step, self)

    async def invoke(self, fn: Callable[..., Any], arguments: Sequence[Any]) -> Any:
        """Call a user's function under the node's timeout. Raises `Fault` or `Stopped`."""
        timeout = self.call.node.timeout or DEFAULT_TIMEOUT
        if self.call.task is Task.COMPENSATE:
            timeout = max(timeout, _MIN_COMPENSATION_TIMEOUT)
        known_async = is_async(fn)
        threads, stage = self.worker.limiter.threads, (self.code.graph.name, self.call.node.stage)
        async with nullcontext() if known_async else threads.slot(stage):
            if self.interrupted:
                raise Stopped
            self.called = True
            invocation = Invocation(fn, arguments, self.context(), known_async=known_async)
            self.invocations.add(invocation)
            in_time, excused = await invocation.wait(timeout), 0.0
            while not in_time and (waited := self.rate_wait.seconds) > excused:
                in_time = await invocation.wait(max(waited - excused, _LEAST_EXTENSION))
                excused = waited
        if not in_time:
            await self._after_timeout(invocation)
        self.invocations.discard(invocation)
        if not in_time:
            raise Fault(ErrorKind.TIMEOUT, f"It did not end within its timeout of {timeout:g} s.")
        if invocation.error is None:
            return invocation.result
        if invocation.cancelled and isinstance(invocation.error, asyncio.CancelledError):
            raise Stopped
        raise fault_of(invocation.error, irreversible=self.call.node.irreversible)

    async def _after_timeout(self, invocation: Invocation) -> None:
        node = self.call.node
        if node.irreversible:
            invocation.exited.add_done_callback(lambda _: self._report_late(invocation))
            return
        invocation.cancel()
        if node.compensation is None:
            if invocation.task is not None:
                await invocation.wait(_CANCEL_GRACE)
        elif not await invocation.wait(OVERRUN_GRACE):  # a compensation must not overlap it
            self.append_later(events.Overran(self.call.step, self.token))
            await invocation.wait()

    def _report_late(self, invocation: Invocation) -> None:
        if invocation.error is not None:
            return
        try:
            payload = as_json(invocation.result, "The result", binary=True)
        except ContractError:
            payload = None
        write = Write(
            lambda tx: self._page_late_result(tx, payload),
            lambda *_: None,
            retry_forever=True,
            on_loop=False,
        )
        self.worker.ledger.writer.submit(write)

    def _page_late_result(self, tx: Tx, payload: Payload | None) -> None:
        node, owner = self.call.node, self.code.graph.owner
        if self.call.task is Task.STAGE and (node.irreversible or node.compensation):
            shown = f": {payload.raw.decode():.500}" if payload else ""
            text = (
                f"Run '{self.run_id}' had given up an attempt of stage '{node.stage}', which then "
                f"returned a result{shown}\nIts effect may stand. "
                f"Owner: {owner}. See: {command('why', self.run_id)}"
            )
            inbox.page(tx, self.run_id, owner, f"late:{self.call.step}", text)
