"""One attempt of an orchestrator: give its function the new outcomes, and report what it does.

The function stays alive between attempts, for as long as its run is in this worker's memory.
Otherwise it is replayed from its start.
"""

import asyncio
import weakref
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar

from podwall.core import events
from podwall.core.subcalls import CallCancelled, CallMade, CallUncaught, SubcallLog, Suspended
from podwall.define.orchestrator import CallError
from podwall.ledger.journal import OpenRun
from podwall.ledger.sql import Tx
from podwall.work.calls import handoff
from podwall.work.calls.attempt import Attempt, Ending
from podwall.work.calls.faults import Stopped, fault_of
from podwall.work.orchestrators.execution import Execution
from podwall.work.orchestrators.replay import DivergedError, Replay
from podwall.work.programs import incompatible

T = TypeVar("T")

_AT_ONCE = 200  # outcomes, after which a long replay lets the worker's other tasks run


async def orchestrate(attempt: Attempt) -> Ending:
    call, worker = attempt.call, attempt.worker
    assert call.log is not None
    run = worker.ledger.journal.in_memory(attempt.run_id)
    kept = run.orchestrators if run else {}
    # Taken out while in use, so that an attempt which has lost its token cannot share it.
    replay: Replay | None = kept.pop(call.step, None)
    try:
        if replay is None or replay.code is not attempt.code:
            replay = await _start(attempt)
        await _catch_up(attempt, replay, call.log)
        if replay.execution.is_over and worker.replays_orchestrators:
            await _replay_once_more(attempt, call.log)
    except DivergedError as error:
        failure = incompatible(attempt.run_id, call.node.stage, str(error))
        worker.diverged[attempt.run_id] = call.step, failure
        return Ending(events.Interrupted(call.step, attempt.token, called=False))
    if not replay.execution.is_over:
        kept[call.step] = replay
        _report_calls(attempt, replay, call.log)
        return Ending(Suspended(call.step, attempt.token, replay.received))
    result, error = replay.execution.outcome()
    if error is not None:
        return _failed(attempt, replay, error)
    contract = replay.execution.function.output
    ending = handoff.sealed(attempt, contract, handoff.checked(attempt, contract, result))
    _report_calls(attempt, replay, call.log)
    waited_for = (replay.versions.get(index) for index in replay.execution.waited_for())
    if parents := tuple(dict.fromkeys(each for each in waited_for if each is not None)):
        assert isinstance(ending.event, events.Sealed)
        ending.event = replace(ending.event, parents=parents)
    return ending


async def _start(attempt: Attempt) -> Replay:
    call, code = attempt.call, attempt.code
    raws = await handoff.raw_inputs(attempt, call.inputs)
    arguments = handoff.arguments_of(attempt, code.function(call.node), raws)
    replay = await _outside_any_task(partial(Replay, code, attempt.run_id, call, arguments))
    weakref.finalize(replay, _close, replay.execution, asyncio.get_running_loop())
    return replay


async def _catch_up(attempt: Attempt, replay: Replay, log: SubcallLog) -> None:
    load = attempt.worker.payloads.parts
    while outcomes := replay.outstanding(log, _AT_ONCE):
        if attempt.interrupted:
            raise Stopped
        raw_of = await load([outcome.result for outcome in outcomes if outcome.result])
        await _outside_any_task(partial(replay.deliver, log, outcomes, raw_of))
    replay.compare(log, await load(replay.doubtful(log)))


async def _replay_once_more(attempt: Attempt, log: SubcallLog) -> None:
    """So that a test finds a function that would only go wrong after a crash."""
    await _catch_up(attempt, await _start(attempt), log)


def _report_calls(attempt: Attempt, replay: Replay, log: SubcallLog) -> None:
    """They enter the ledger together with the attempt's ending, or not at all."""
    step, token = attempt.call.step, attempt.token
    reports: list[tuple[events.Report, bytes | None]] = []
    for index in range(log.subcall_count, len(replay.execution.made)):
        made = replay.execution.made[index]
        callee = made.callee
        event = CallMade(step, token, index, callee.label, made.digest, made.after, callee.versions)
        reports.append((event, made.arguments))
        attempt.worker.payloads.put(made.digest, made.arguments or b"")
    reports += [(CallCancelled(step, token, index), None) for index in replay.new_cancels()]
    attempt.with_ending.append(partial(_append, attempt, reports))


def _failed(attempt: Attempt, replay: Replay, error: BaseException) -> Ending:
    """Its last calls and cancels are not reported: the halt of its saga stops them all."""
    causes = _call_errors(error)
    if not causes:
        raise fault_of(error)
    step, token = attempt.call.step, attempt.token
    cause = replay.last_error if replay.last_error in causes else causes[0]
    assert cause is not None
    if cause is replay.last_error:
        uncaught = CallUncaught(step, token, replay.last_index)
        attempt.with_ending.append(partial(_append, attempt, [(uncaught, None)]))
    return Ending(events.AttemptFailed(step, token, cause.failure, fatal=True))


def _call_errors(error: BaseException) -> list[CallError]:
    """A `TaskGroup` wraps them."""
    if isinstance(error, BaseExceptionGroup):
        return [found for inner in error.exceptions for found in _call_errors(inner)]
    return [error] if isinstance(error, CallError) else []


def _append(attempt: Attempt, reports: Any, tx: Tx, run: OpenRun, _: Ending) -> None:
    for event, payload in reports:
        run.append(tx, event, attempt.author, payload)


def _outside_any_task(work: Callable[[], T]) -> asyncio.Future[T]:
    """asyncio does not let one loop's tasks run inside a task of another."""
    loop = asyncio.get_running_loop()
    future: asyncio.Future[T] = loop.create_future()

    def run() -> None:
        if not future.cancelled():
            try:
                future.set_result(work())
            except Exception as error:
                future.set_exception(error)

    loop.call_soon(run)
    return future


def _close(execution: Execution, loop: asyncio.AbstractEventLoop) -> None:
    """Any thread may drop a run, but users' code runs on the worker's loop while there is one."""
    if loop.is_running():
        loop.call_soon_threadsafe(execution.close)
    else:
        execution.close()
