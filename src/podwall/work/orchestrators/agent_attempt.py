"""The attempts that need an agent loop's living agent: the loop's own, and its steps'.

They share one agent for as long as the run is in this worker's memory. Whichever finds none, as
after a crash or on another worker, starts one, which replays the record.
"""

import asyncio
import weakref
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress
from dataclasses import replace

from podwall.core import events
from podwall.core.graph import DEFAULT_TIMEOUT
from podwall.core.subcalls import (
    AgentState,
    CallCancelled,
    CallUncaught,
    Remembered,
    Suspended,
)
from podwall.core.values import ErrorKind
from podwall.ledger.sql import Tx
from podwall.work.calls import handoff
from podwall.work.calls.attempt import Attempt, Ending
from podwall.work.calls.faults import Fault, Stopped, fault_of
from podwall.work.calls.invocation import Invocation
from podwall.work.orchestrators.agent import OPEN_CALL, AgentExecution
from podwall.work.orchestrators.attempt import (
    call_errors,
    declined,
    kept_of,
    report,
    report_call,
    sealed_after,
)
from podwall.work.orchestrators.replay import DivergedError

_SIBLING_GRACE = 1.0  # seconds that a new call waits for the others of its reply
_CLAIM_GRACE = 5.0  # seconds for an agent that waits already to make a recorded call


class _Kept:
    """The agent is stopped once neither its run nor any attempt has this."""

    def __init__(self, execution: AgentExecution) -> None:
        self.execution = execution
        weakref.finalize(self, _stop, execution.invocation, asyncio.get_running_loop())

    def starting(self, tx: Tx, attempt: Attempt, key: str) -> None:
        """The step of the call at `key` starts in this commit. Runs in the writer's thread."""
        if (call := self.execution.open.get(key)) and call.with_start:
            call.with_start(tx, attempt.budget)


def _stop(agent: Invocation, loop: asyncio.AbstractEventLoop) -> None:
    """Any thread may drop a run."""
    if not agent.done:
        with suppress(RuntimeError):  # the loop has closed
            loop.call_soon_threadsafe(agent.cancel)


async def drive(attempt: Attempt) -> Ending:
    """The loop's own attempt: give the agent the new outcomes, and report what it does next."""
    call, is_waiting = attempt.call, False
    assert call.log is not None
    state = AgentState(call.step, call.node, call.inputs, call.iteration, call.log)
    kept = await _living(attempt, state)
    execution = kept.execution
    try:
        await _catch_up(attempt, execution)
        if execution.is_over:
            return await _ended(attempt, state, execution)
        _report_calls(attempt, state, execution)
        is_waiting = True
        return Ending(Suspended(call.step, attempt.token, state.log.outcome_count))
    except DivergedError as error:
        return declined(attempt, call.step, call.node, error)
    finally:
        if not is_waiting and kept_of(attempt).get(call.step) is kept:
            del kept_of(attempt)[call.step]


@asynccontextmanager
async def inside_agent(attempt: Attempt, state: AgentState, key: str) -> AsyncIterator[None]:
    """Bring the agent to the call at `key`, whose body `run_body` can run inside this block.

    Raises `DivergedError` if the agent does not get there.
    """
    kept = await _living(attempt, state)
    execution = kept.execution
    if key not in execution.open:
        await _catch_up(attempt, execution, unless=lambda: key in execution.open)
    call = execution.open.get(key)
    if call is None or call.body is None:
        raise _not_repeated(execution, key)
    OPEN_CALL.set(call)
    yield


async def _living(attempt: Attempt, state: AgentState) -> _Kept:
    def current() -> _Kept | None:
        kept: _Kept | None = kept_of(attempt).get(state.step)
        if kept is None or kept.execution.code is not attempt.code or kept.execution.is_over:
            return None
        return kept if kept.execution.follow(state.log) else None

    if kept := current():
        return kept
    kept_of(attempt).pop(state.step, None)
    start = await _starter(attempt, state)
    # Another attempt may have started one while the inputs were read.
    kept = kept_of(attempt)[state.step] = current() or start()
    return kept


async def _starter(attempt: Attempt, state: AgentState) -> Callable[[], _Kept]:
    raws, function = (
        await handoff.raw_inputs(attempt, state.inputs),
        attempt.code.function(state.node),
    )
    inputs = [
        handoff.read(attempt, wanted.contract, value, raw, require=not state.log.subcall_count)
        for wanted, value, raw in zip(function.inputs, state.inputs, raws, strict=False)
    ]
    return lambda: _Kept(
        AgentExecution(attempt.worker, attempt.code, attempt.run_id, state, inputs)
    )


async def _catch_up(
    attempt: Attempt, execution: AgentExecution, unless: Callable[[], bool] = lambda: False
) -> None:
    """Wait until the agent has made every recorded call, and has ended or waits for the run."""
    now = asyncio.get_running_loop().time
    deadline, waiting_since = now() + DEFAULT_TIMEOUT, now()
    while not execution.is_over and not unless():
        if attempt.interrupted:
            raise Stopped
        if not execution.waiting:
            waiting_since = now()
        elif execution.unclaimed:
            if now() > waiting_since + _CLAIM_GRACE:
                break
        elif execution.waiting >= execution.branches or now() > waiting_since + _SIBLING_GRACE:
            return
        if now() > deadline:
            message = f"Its agent's own code ran for {DEFAULT_TIMEOUT:g} s without making a call."
            raise Fault(ErrorKind.TIMEOUT, message, fatal=True)
        await execution.changed()
    if isinstance(execution.stopped, DivergedError):
        raise execution.stopped
    if execution.unclaimed and not unless():
        raise _not_repeated(execution, next(iter(execution.unclaimed)))


def _not_repeated(execution: AgentExecution, key: str) -> DivergedError:
    subcall, error = execution.recorded[key], execution.stopped or execution.invocation.error
    cause = (
        f"It raised {fault_of(error).message.rstrip('.')}. If that has passed, retry the run"
        if error
        else "Its hooks and validators must do the same at every replay"
    )
    return DivergedError(
        f"has an agent in '{execution.node.stage}' that does not repeat call {subcall.index}, to "
        f"'{subcall.tool or subcall.callee}', when the run is replayed. {cause}"
    )


def _report_calls(attempt: Attempt, state: AgentState, execution: AgentExecution) -> None:
    step, token, recorded = state.step, attempt.token, execution.recorded
    if not execution.is_over:
        for index, (key, new) in enumerate(execution.new.items(), state.log.subcall_count):
            after = tuple(recorded[one].index for one in new.after if one in recorded)
            report_call(
                attempt,
                index,
                new.label,
                new.arguments,
                after=after,
                versions=new.versions,
                key=key,
                tool=new.tool,
            )
    left = {*execution.abandoned, *(execution.open if execution.is_over else ())}
    for index in sorted(
        {recorded[key].index for key in left if key in recorded} - execution.cancelled
    ):
        report(attempt, CallCancelled(step, token, index))


async def _ended(attempt: Attempt, state: AgentState, execution: AgentExecution) -> Ending:
    error = execution.stopped or execution.invocation.error
    if error is None:
        if attempt.worker.replays_orchestrators and state.log.outcome_count:
            await _replay_once_more(attempt, state)
        ending = sealed_after(attempt, execution.invocation.result, [execution.last_result])
        _report_calls(attempt, state, execution)
        if messages := execution.remembered:
            report(attempt, Remembered(state.step, attempt.token, messages.digest), messages.raw)
        return ending
    cause = next((one for one in call_errors(error) if one in execution.failures), None)
    if cause is None:
        raise fault_of(error)
    report(attempt, CallUncaught(state.step, attempt.token, execution.failures[cause]))
    return Ending(events.AttemptFailed(state.step, attempt.token, cause.failure, fatal=True))


async def _replay_once_more(attempt: Attempt, state: AgentState) -> None:
    """So that a test finds an agent that would go wrong only after a crash.

    It is not given the last outcome, or its output function would run twice.
    """
    log = replace(state.log, outcome_count=state.log.outcome_count - 1)
    kept = (await _starter(attempt, replace(state, log=log)))()
    await _catch_up(attempt, kept.execution)
