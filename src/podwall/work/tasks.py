"""How each kind of call is carried out."""

import json
from collections.abc import Awaitable, Callable
from typing import get_args

from podwall.base.errors import ContractError, LimitError
from podwall.core import events
from podwall.core.breaker import is_outage
from podwall.core.commands import Task
from podwall.core.constructs import construct_of
from podwall.core.graph import OTHERWISE
from podwall.core.limits import EACH_ITEMS
from podwall.core.values import ErrorKind, Failure, Value
from podwall.define import canonical
from podwall.define.contracts import Contract, Payload
from podwall.define.functions import Function, positional_count
from podwall.define.naming import upgraded_json
from podwall.define.pod_code import PodCode
from podwall.ledger import cached_results
from podwall.work.calls import handoff
from podwall.work.calls.attempt import Attempt, Ending
from podwall.work.calls.breakers import BreakerCall
from podwall.work.calls.faults import Fault, Stopped, breach
from podwall.work.orchestrators.agent_attempt import drive, inside_agent
from podwall.work.orchestrators.attempt import declined, orchestrate
from podwall.work.orchestrators.replay import DivergedError
from podwall.work.pods.debate import debate


async def perform(attempt: Attempt) -> Ending:
    """Carry out an attempt that has begun. Only a damaged ledger makes this raise."""
    call, tracing = attempt.call, attempt.worker.tracing
    for variable, value in attempt.worker.variables_of(attempt.run_id).items():
        variable.set(value)  # for this task alone
    try:
        if tracing is None:
            return await _TASKS[call.task](attempt)
        with tracing.inside(attempt.token):
            return await _TASKS[call.task](attempt)
    except Stopped:
        return Ending(events.Interrupted(call.step, attempt.token, attempt.called))
    except Fault as fault:
        who = "The compensation of stage" if call.task is Task.COMPENSATE else "Stage"
        fault.log(f"{who} '{call.node.stage}'", attempt.run_id, call.node.stage, call.attempt)
        kind = events.CompensationFailed if call.task is Task.COMPENSATE else events.AttemptFailed
        failure = fault.failure_of(call.node.stage)
        return Ending(
            kind(
                call.step,
                attempt.token,
                failure,
                called=attempt.called,
                fatal=fault.fatal,
                retry_after=fault.retry_after,
                traceback=fault.trace,
                trouble=fault.trouble,
            )
        )


async def _stage(attempt: Attempt) -> Ending:
    node = attempt.call.node
    function = attempt.code.function(node)
    if isinstance(function.fn, PodCode):
        return await debate(attempt, function.fn)
    if attempt.call.inside is None:
        return await _call(attempt, function)
    agent, key = attempt.call.inside
    try:
        async with inside_agent(attempt, agent, key):
            return await _call(attempt, function)
    except DivergedError as error:
        return declined(attempt, agent.step, agent.node, error)


async def _call(attempt: Attempt, function: Function) -> Ending:
    node = attempt.call.node
    raws = await handoff.raw_inputs(attempt, attempt.call.inputs)
    arguments = handoff.arguments_of(attempt, function, raws)
    if function.breaker is None:
        result = await attempt.invoke(function.fn, arguments)
    else:
        breaker_call = BreakerCall(attempt, function.breaker)
        async with breaker_call.admitted():
            attempt.with_ending.append(
                lambda tx, _, ending: breaker_call.count(tx, _is_healthy(ending))
            )
            result = await attempt.invoke(function.fn, arguments)
    payload = handoff.checked(attempt, function.output, result)
    is_reusable = not (node.compensation or node.irreversible or node.role)
    key = handoff.call_key(function, raws) if is_reusable else None
    return handoff.sealed(attempt, function.output, payload, call_key=key)


def _is_healthy(ending: Ending) -> bool | None:
    """Whether a breaker counts the ending as a success or a failure. None if as neither."""
    if isinstance(ending.event, events.AttemptFailed) and not ending.event.fatal:
        return False if is_outage(ending.event.trouble or events.Trouble.DOWN) else None
    return isinstance(ending.event, events.Sealed) or None


async def _compensate(attempt: Attempt) -> Ending:
    call = attempt.call
    function = attempt.code.function(call.node)
    assert function.compensate is not None
    result = None
    if call.subject is not None:
        [raw] = await handoff.raw_inputs(attempt, [call.subject])
        result = handoff.read(attempt, function.output, call.subject, raw, require=False)
    raws = await handoff.raw_inputs(attempt, call.inputs)
    arguments = [result, *handoff.arguments_of(attempt, function, raws, require=False)]
    await attempt.invoke(function.compensate, arguments[: positional_count(function.compensate)[1]])
    return Ending(events.Compensated(call.step, attempt.token))


async def _choose(attempt: Attempt) -> Ending:
    call, node = attempt.call, attempt.call.node
    function = attempt.code.function(node)
    raws = await handoff.raw_inputs(attempt, call.inputs)
    result = await attempt.invoke(function.fn, handoff.arguments_of(attempt, function, raws))
    arm = handoff.checked(attempt, function.output, result).raw.decode()
    if construct_of(node).tests_each_frame:
        return Ending(events.Chose(call.step, attempt.token, arm))
    labels = [block.label for block in node.blocks]
    if arm not in labels:
        if OTHERWISE not in labels:
            message = f"'{function.name}' gave {arm:.200}, and the switch has no case for it."
            raise Fault(ErrorKind.CONTRACT, message)
        arm = OTHERWISE
    others = (block for block in node.blocks if block.label != arm)
    skipped = tuple(inner.id for block in others for inner in attempt.code.graph.within(block))
    return Ending(events.Chose(call.step, attempt.token, arm, skipped))


async def _count(attempt: Attempt) -> Ending:
    call = attempt.call
    [raw] = await handoff.raw_inputs(attempt, call.inputs)
    items = json.loads(raw)
    if not isinstance(items, list):
        raise handoff.refused(call.node.stage, call.inputs[0], ContractError("it is not a list"))
    if len(items) > EACH_ITEMS:
        excess = f"its {len(items):,} items are past the limit of {EACH_ITEMS:,} in one each"
        raise handoff.refused(call.node.stage, call.inputs[0], LimitError(excess))
    return Ending(events.Counted(call.step, attempt.token, len(items)))


async def _gather(attempt: Attempt) -> Ending:
    code, values = attempt.code, attempt.call.inputs
    contract = code.contract(attempt.call.node)
    items = [json.loads(raw) for raw in await handoff.raw_inputs(attempt, values)]
    try:
        if all(code.versions_of(value) == contract.versions for value in values):
            return handoff.sealed(attempt, contract, Payload.of(canonical.dumps(items)))
        [kind] = get_args(contract.annotation)
        raws = (
            upgraded_json(kind, i, code.versions_of(v)) for i, v in zip(items, values, strict=True)
        )
        whole = contract.read(b"[%b]" % b",".join(raws), contract.versions)
        payload = contract.seal(whole, require=False)
    except ContractError as error:
        raise breach("The results of each cannot be kept as one list", error) from None
    return handoff.sealed(attempt, contract, payload)


async def _recall(attempt: Attempt) -> Ending:
    node = attempt.call.node
    function, max_age = attempt.code.function(node), node.max_age or 0.0
    key = handoff.call_key(function, await handoff.raw_inputs(attempt, attempt.call.inputs))
    found = await attempt.worker.ledger.read(
        lambda tx: cached_results.earlier_result(tx, key, max_age), retry_forever=True
    )
    if found is None:
        message = f"There is no current result for the same inputs from the last {max_age:g} s."
        raise Fault(ErrorKind.EXCEPTION, message)
    version, raw = found
    value = Value(version.version, version.digest, version.stage, function.output.versions)
    handoff.read(attempt, function.output, value, raw, require=True)
    origin = (version.run, version.version)
    return handoff.sealed(attempt, function.output, Payload(raw, version.digest), origin=origin)


async def _default(attempt: Attempt) -> Ending:
    node = attempt.call.node
    if node.default == "null":
        return handoff.sealed(attempt, Contract.of(type(None)), Payload.of(b"null"))
    contract, raw = attempt.code.contract(node), (node.default or "").encode()
    value = handoff.read(attempt, contract, Value(), raw, require=False)
    return handoff.sealed(attempt, contract, handoff.checked(attempt, contract, value))


async def _accept(attempt: Attempt) -> Ending:
    call, code = attempt.call, attempt.code
    assert call.subject is not None
    contract = code.contract(call.node)
    asked_in = code.graph.contracts[call.node.contract or ""].versions
    [raw] = await handoff.raw_inputs(attempt, [call.subject])
    try:
        same = asked_in == contract.versions
        payload = contract.seal(contract.parse(raw) if same else contract.read(raw, asked_in))
    except ContractError as error:
        raise Fault(ErrorKind.CONTRACT, str(error)) from None
    return handoff.sealed(attempt, contract, payload)


async def _describe(attempt: Attempt) -> Ending:
    contract = Contract.of(Failure)
    return handoff.sealed(attempt, contract, contract.seal(attempt.call.failure))


async def _orchestrate(attempt: Attempt) -> Ending:
    return await (drive if attempt.call.node.role else orchestrate)(attempt)


_TASKS: dict[Task, Callable[[Attempt], Awaitable[Ending]]] = {
    Task.STAGE: _stage,
    Task.COMPENSATE: _compensate,
    Task.CHOOSE: _choose,
    Task.COUNT: _count,
    Task.GATHER: _gather,
    Task.RECALL: _recall,
    Task.DEFAULT: _default,
    Task.ACCEPT: _accept,
    Task.DESCRIBE: _describe,
    Task.ORCHESTRATE: _orchestrate,
}
