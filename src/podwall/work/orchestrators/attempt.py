"""One attempt of an orchestrator: give its function the new outcomes, and report what it does.

The function stays alive between attempts, for as long as its run is in this worker's memory.
Otherwise it is replayed from its start.

It is given a result only once that is committed, so calls in a row take two commits each. Giving it
the result early would save one, but a crash in the function would then lose the stage's work.
"""

import asyncio
import weakref
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

from podwall.core import events
from podwall.core.graph import Node
from podwall.core.subcalls import (
    NO_ARGUMENTS,
    CallCancelled,
    CallMade,
    CallUncaught,
    SubcallLog,
    Suspended,
)
from podwall.core.values import Value
from podwall.define.contracts import Payload
from podwall.define.orchestrator import CallError
from podwall.work.calls import handoff
from podwall.work.calls.attempt import Attempt, Ending
from podwall.work.calls.faults import Stopped, fault_of
from podwall.work.orchestrators.execution import Execution
from podwall.work.orchestrators.replay import DivergedError, Replay
from podwall.work.programs import incompatible
from podwall.work.worker_context import Divergence

_AT_ONCE = 200  # outcomes, after which a long replay lets the worker's other tasks run


async def orchestrate(attempt: Attempt) -> Ending:
    call, worker, log = attempt.call, attempt.worker, attempt.call.log
    assert log is not None
    kept = kept_of(attempt)
    # Taken out while in use, so that an attempt which has lost its token cannot share it.
    replay: Replay | None = kept.pop(call.step, None)
    try:
        if replay is None or replay.code is not attempt.code:
            replay = await _start(attempt)
        await _catch_up(attempt, replay, log)
        if replay.execution.is_over and worker.replays_orchestrators:
            # So that a test finds a function that would go wrong only after a crash.
            await _catch_up(attempt, await _start(attempt), log)
    except DivergedError as error:
        return declined(attempt, call.step, call.node, error)
    if replay.execution.is_over:
        result, raised = replay.execution.outcome()
        if raised is not None:
            return _failed(attempt, replay, raised)
        ending = _sealed(attempt, replay, log, result)
    else:
        kept[call.step] = replay
        ending = Ending(Suspended(call.step, attempt.token, replay.received))
    _report_calls(attempt, replay, log.subcall_count)
    return ending


def declined(attempt: Attempt, step: str, node: Node, error: DivergedError) -> Ending:
    """Have this worker start nothing more in the run, since `step` has left its record."""
    call, failure = attempt.call, incompatible(attempt.run_id, node.stage, str(error))
    attempt.worker.diverged[attempt.run_id] = Divergence(step, failure, call.issued)
    return Ending(events.Interrupted(call.step, attempt.token, called=False))


def kept_of(attempt: Attempt) -> dict[str, Any]:
    """The run's living functions, by step."""
    run = attempt.worker.ledger.journal.in_memory(attempt.run_id)
    return run.orchestrators if run else {}


def _report_calls(attempt: Attempt, replay: Replay, since: int) -> None:
    """Its new calls and cancels enter the ledger together with the ending, or not at all."""
    step, token = attempt.call.step, attempt.token
    for index, made in enumerate(replay.execution.made[since:], since):
        callee, arguments = made.callee, Payload(made.arguments or b"", made.digest)
        report_call(
            attempt, index, callee.label, arguments, after=made.after, versions=callee.versions
        )
    for index in replay.new_cancels():
        report(attempt, CallCancelled(step, token, index))


def report_call(
    attempt: Attempt,
    index: int,
    callee: str,
    arguments: Payload,
    *,
    after: tuple[int, ...],
    versions: Mapping[str, int],
    key: str | None = None,
    tool: str | None = None,
) -> None:
    step, token = attempt.call.step, attempt.token
    raw, digest = (None, None) if arguments.raw == NO_ARGUMENTS else arguments
    if digest is not None:
        attempt.worker.payloads.put(digest, arguments.raw)
    made = CallMade(step, token, index, callee, digest, after, {**versions}, key, tool)
    report(attempt, made, raw)


def report(attempt: Attempt, event: events.Report, payload: bytes | None = None) -> None:
    attempt.reports.append((event, payload))


async def _start(attempt: Attempt) -> Replay:
    call, code = attempt.call, attempt.code
    raws = await handoff.raw_inputs(attempt, call.inputs)
    arguments = handoff.arguments_of(attempt, code.function(call.node), raws)
    replay = Replay(code, attempt.run_id, call.step, call.iteration, arguments)
    weakref.finalize(replay, _close, replay.execution, asyncio.get_running_loop())
    return replay


async def _catch_up(attempt: Attempt, replay: Replay, log: SubcallLog) -> None:
    load = attempt.worker.payloads.parts
    while outcomes := replay.outstanding(log, _AT_ONCE):
        replay.deliver(log, outcomes, await load([each.result for each in outcomes if each.result]))
        if len(outcomes) == _AT_ONCE:
            await asyncio.sleep(0)
        if attempt.interrupted:
            raise Stopped
    replay.compare(log, await load(replay.doubtful(log)))


def _sealed(attempt: Attempt, replay: Replay, log: SubcallLog, result: object) -> Ending:
    waited_for = set(replay.execution.waited_for())
    results = (o.result for o in log.outcomes[: log.outcome_count] if o.index in waited_for)
    return sealed_after(attempt, result, results)


def sealed_after(attempt: Attempt, result: object, results: Iterable[Value | None]) -> Ending:
    """Its parents are the `results` that the function last waited for, if there are any."""
    contract = attempt.code.function(attempt.call.node).output
    ending = handoff.sealed(attempt, contract, handoff.checked(attempt, contract, result))
    if parents := {value.version for value in results if value and value.version is not None}:
        assert isinstance(ending.event, events.Sealed)
        ending.event = replace(ending.event, parents=tuple(sorted(parents)))
    return ending


def _failed(attempt: Attempt, replay: Replay, error: BaseException) -> Ending:
    """Its last calls and cancels are not reported: the halt of its saga stops them all."""
    if (cause := uncaught(replay, error)) is None:
        raise fault_of(error)
    step, token = attempt.call.step, attempt.token
    if replay.last and cause is replay.last_error:
        report(attempt, CallUncaught(step, token, replay.last.index))
    return Ending(events.AttemptFailed(step, token, cause.failure, fatal=True))


def uncaught(replay: Replay, error: BaseException) -> CallError | None:
    """The failed call that ends the function. Of several, the latest can be made again."""
    causes = call_errors(error)
    return replay.last_error if replay.last_error in causes else next(iter(causes), None)


def call_errors(error: BaseException) -> list[CallError]:
    """A `TaskGroup` wraps them."""
    if isinstance(error, BaseExceptionGroup):
        return [found for inner in error.exceptions for found in call_errors(inner)]
    return [error] if isinstance(error, CallError) else []


def _close(execution: Execution, loop: asyncio.AbstractEventLoop) -> None:
    """Any thread may drop a run, but users' code runs on the worker's loop while there is one."""
    if loop.is_running():
        loop.call_soon_threadsafe(execution.close)
    else:
        execution.close()
