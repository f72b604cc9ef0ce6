"""One living run of an agent loop's agent. It knows nothing of any model library.

An agent's own code, such as its instructions and its toolsets, may do I/O. So unlike an
orchestrator's function it runs on the worker's event loop, where the order of its calls depends on
timing. Each call therefore has a *key*, which names its place in the conversation. A call whose key
is on record is the recorded call, with the recorded arguments, whatever the agent says today.

Much of a loop's code exists only inside the agent: a request needs the conversation, and a tool its
`deps`. So a call can bring a *body*, which the attempt of its step then runs.
"""

import asyncio
import json
from collections.abc import Awaitable, Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import Context as Variables
from contextvars import ContextVar, copy_context
from dataclasses import dataclass
from inspect import isawaitable
from typing import Any, NoReturn, TypeVar

from podwall.base.errors import ContractError, CutShort
from podwall.core.subcalls import AgentState, Subcall, SubcallLog, SubcallOutcome
from podwall.core.values import Value
from podwall.define.context import Context, Resource
from podwall.define.contracts import Payload
from podwall.define.functions import Callee
from podwall.define.orchestrator import CallError
from podwall.ledger.sql import Tx
from podwall.work.budgets import TokenBudget
from podwall.work.calls.invocation import Invocation
from podwall.work.orchestrators.replay import DivergedError
from podwall.work.programs import Code
from podwall.work.worker_context import WorkerContext

T = TypeVar("T")
Body = Callable[..., Awaitable[Any]]  # it gets the step's inputs
WithStart = Callable[[Tx, TokenBudget], None]  # a write in the commit that starts the step

_POLL = 0.1  # seconds between an attempt's looks at whether it has been interrupted

EXECUTION: ContextVar["AgentExecution"] = ContextVar("podwall_agent_execution")
OPEN_CALL: ContextVar["OpenCall"] = ContextVar("podwall_open_call")  # in its step's attempt


@dataclass(slots=True)
class OpenCall:
    """A call whose outcome the agent waits for."""

    outcome: asyncio.Future[SubcallOutcome]
    body: Body | None
    with_start: WithStart | None
    variables: Variables  # of the agent's task that made it


@dataclass(slots=True)
class NewCall:
    """A call that is not on record yet."""

    label: str
    tool: str | None
    arguments: Payload
    versions: Mapping[str, int]
    after: Sequence[str]


async def run_body(*inputs: Any) -> Any:
    """The function of every step that has a body."""
    call, own = OPEN_CALL.get(), copy_context()
    assert call.body is not None
    for variable, value in call.variables.items():
        if variable not in own:
            variable.set(value)
    return await call.body(*inputs)


class AgentExecution:
    def __init__(
        self, worker: WorkerContext, code: Code, run_id: str, state: AgentState, inputs: list[Any]
    ) -> None:
        """Making one starts the agent."""
        self.code, self.node, self._worker = code, state.node, worker
        self._run_id = run_id
        self.remembered: Payload | None = None  # the agent's new messages, once it has ended
        self.recorded: dict[str, Subcall] = {}
        self.unclaimed: dict[str, Subcall] = {}  # on record, and not made by this execution
        self.open: dict[str, OpenCall] = {}
        self.new: dict[str, NewCall] = {}
        self.abandoned: set[str] = set()  # calls that the agent has stopped waiting for
        self.cancelled: set[int] = set()  # on record as cancelled
        self.branches = 0  # tool calls under way, each of which may yet make a call
        self.last_result: Value | None = None
        self.failures: dict[BaseException, int] = {}  # each CallError, and its subcall
        self.stopped: Exception | None = None  # why it was stopped, which the agent cannot catch
        self._outcomes: dict[int, SubcallOutcome] = {}
        self._withdrawn = state.log.withdrawn
        self._watchers: set[asyncio.Future[None]] = set()
        self._timer: asyncio.TimerHandle | None = None  # which all watchers share
        self._loop = asyncio.get_running_loop()
        function = code.function(state.node)
        self._callees = {callee.label: callee for callee in function.callees}
        self._labels = {block.label for block in state.node.blocks}
        self.follow(state.log)

        async def main() -> Any:
            EXECUTION.set(self)
            result = function.fn(*inputs)
            return await result if isawaitable(result) else result  # a test's fake may be sync

        context = Context(run_id, state.node.stage, 1, state.iteration, state.step, _Host(worker))
        self.invocation = Invocation(main, (), context, known_async=True)
        task = self.invocation.task
        assert task is not None
        worker.agents.add(task)
        task.add_done_callback(worker.agents.discard)
        task.add_done_callback(self._notify)

    # For the agent.

    async def call(
        self,
        key: str,
        callee: Callee,
        values: Sequence[object] = (),
        *,
        body: Body | None = None,
        with_start: WithStart | None = None,
        tool: str | None = None,
        after: Sequence[str] = (),
        versions: Mapping[str, int] | None = None,
    ) -> Any:
        """Give the result of the call at `key`, making it if it is new. Raises `CallError`.

        `after` are the keys of the calls that led to it. `versions` are those of the contracts that
        wrote its arguments, where the callee takes them as plain data.
        """
        subcall = self.recorded.get(key)
        if subcall is None:
            arguments = callee.seal(values)
            self.new[key] = NewCall(
                callee.label, tool, arguments, versions or callee.versions, after
            )
        elif subcall.tool != tool:
            await self.diverge(f"calls '{tool}' where the run called '{subcall.tool}'")
        self.unclaimed.pop(key, None)
        outcome = self._outcomes.get(subcall.index) if subcall else None
        if outcome is None:
            outcome = await self._wait(key, body, with_start)
        else:
            await asyncio.sleep(0)  # a long replay must let the worker's other tasks run
        return await self._read(self._callees.get(self.recorded[key].callee, callee), outcome)

    async def arguments(self, key: str) -> tuple[list[Any], Mapping[str, int]]:
        """Those of a recorded call as plain data, and the versions of their contracts."""
        value = self.recorded[key].arguments
        raw_of = await self._worker.payloads.parts([value])
        return json.loads(raw_of(value)), value.contract_versions

    async def results(self) -> list[tuple[Value, Any]]:
        """Each stored result that the agent has had, with its data."""
        values = [one.result for one in self._outcomes.values() if one.result and one.result.digest]
        raw_of = await self._worker.payloads.parts(values)
        return [(value, json.loads(raw_of(value))) for value in values]

    async def read_past(self, read: Callable[[Tx, str], T]) -> T:
        """Call `read` with the ledger and the id of this run, or in a replay, of the original."""
        if original := self._worker.originals.get(self._run_id):
            with original[0].read() as tx:
                return read(tx, original[1])
        return await self._worker.ledger.read(lambda tx: read(tx, self._run_id), retry_forever=True)

    def can_call(self, label: str) -> bool:
        """A run keeps the graph that it started with, which may lack what today's code has."""
        return label in self._labels

    @contextmanager
    def branch(self) -> Iterator[None]:
        """Put this around each tool call, so that the calls of one reply are reported together."""
        self.branches += 1
        try:
            yield
        finally:
            self.branches -= 1
            if self.open:  # which may have waited for this one
                self._notify()

    async def stop(self, error: Exception) -> NoReturn:
        """End the loop with `error`. This waits for ever, so that no `except` can catch it."""
        self.stopped = self.stopped or error
        self._notify()
        while True:
            await self._loop.create_future()

    async def diverge(self, how: str) -> NoReturn:
        await self.stop(DivergedError(f"has an agent in '{self.node.stage}' that {how}"))

    async def _wait(
        self, key: str, body: Body | None, with_start: WithStart | None
    ) -> SubcallOutcome:
        call = self.open[key] = OpenCall(
            self._loop.create_future(), body, with_start, copy_context()
        )
        self._notify()
        try:
            return await call.outcome
        except asyncio.CancelledError:
            self.open.pop(key, None)
            self.new.pop(key, None)
            self.abandoned.add(key)
            raise

    async def _read(self, callee: Callee, outcome: SubcallOutcome) -> Any:
        if (value := outcome.result) is None:
            assert outcome.failure is not None
            error = CallError(outcome.failure, outcome.may_have_happened)
            self.failures[error] = outcome.index
            raise error
        raw_of, self.last_result = await self._worker.payloads.parts([value]), value
        try:
            return callee.output.read(raw_of(value), self.code.versions_of(value))
        except ContractError as error:
            await self.diverge(
                f"cannot read the result of call {outcome.index} as {callee.output.label}: {error}"
            )

    # For attempts.

    @property
    def is_over(self) -> bool:
        return self.stopped is not None or self.invocation.done

    @property
    def waiting(self) -> int:
        """How many of its calls the run will give an outcome. A cancelled one never gets any."""
        if not self.cancelled:
            return len(self.open)
        subcalls = map(self.recorded.get, self.open)
        return sum(one is None or one.index not in self.cancelled for one in subcalls)

    def follow(self, log: SubcallLog) -> bool:
        """Take in what is new on record. False if the run has gone another way than this agent.

        Attempts share an execution, and come in any order, so a log may be older than the last.
        """
        if log.withdrawn != self._withdrawn:
            return log.withdrawn < self._withdrawn
        for subcall in log.subcalls[len(self.recorded) : log.subcall_count]:
            key = subcall.key or ""
            made = self.new.pop(key, None)
            if made is not None:
                if not subcall.is_call_of(made.label, made.arguments.digest):
                    return False
            elif self.new and key not in self.abandoned:
                return False
            elif key not in self.abandoned:
                self.unclaimed[key] = subcall
            self.recorded[key] = subcall
        for outcome in log.outcomes[len(self._outcomes) : log.outcome_count]:
            self._outcomes[outcome.index] = outcome
            call = self.open.pop(log.subcalls[outcome.index].key or "", None)
            if call is not None and not call.outcome.done():
                call.outcome.set_result(outcome)
        self.cancelled.update(log.cancelled[len(self.cancelled) : log.cancelled_count])
        return True

    async def changed(self) -> None:
        """Wait until the agent makes a call or ends, or else for a moment."""
        watcher = self._loop.create_future()
        self._watchers.add(watcher)
        self._timer = self._timer or self._loop.call_later(_POLL, self._tick)
        await watcher

    def _tick(self) -> None:
        self._timer = None
        self._notify()

    def _notify(self, _: object = None) -> None:
        while self._watchers:
            if not (watcher := self._watchers.pop()).done():
                watcher.set_result(None)


class _Host:
    """Behind `context()` in an agent's own code, which runs again at every replay."""

    def __init__(self, worker: WorkerContext) -> None:
        self.resources: Mapping[Resource[Any], object] = worker.resources

    @property
    def budget(self) -> NoReturn:
        raise CutShort("In an agent loop, only a tool can use the token budget.")

    def progress(self, data: object) -> None:
        raise CutShort("In an agent loop, only a tool can use progress().")
