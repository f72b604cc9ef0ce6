"""The two sides of a handoff: each reader's own copy of its inputs, and the sealed result."""

import hashlib
from collections.abc import Sequence
from typing import Any

from podwall.base.errors import ContractError
from podwall.core import events
from podwall.core.graph import NodeKind
from podwall.core.values import Value
from podwall.define.contracts import Contract, Payload
from podwall.define.functions import Function
from podwall.work.calls.attempt import Attempt, Ending
from podwall.work.calls.faults import Fault, breach


async def raw_inputs(attempt: Attempt, values: Sequence[Value]) -> list[bytes]:
    if not values:
        return []
    is_in_a_loop = "[" in attempt.call.step
    part = await attempt.worker.payloads.parts(values, attempt.run_id if is_in_a_loop else None)
    parts = []
    for value in values:
        try:
            parts.append(part(value))
        except ContractError as error:
            raise refused(attempt.call.node.stage, value, error) from None
    return parts


def read(attempt: Attempt, contract: Contract, value: Value, raw: bytes, *, require: bool) -> Any:
    try:
        return contract.read(raw, attempt.code.versions_of(value), require=require)
    except ContractError as error:
        raise refused(attempt.call.node.stage, value, error) from None


def arguments_of(
    attempt: Attempt, function: Function, raws: Sequence[bytes], *, require: bool = True
) -> list[Any]:
    return [
        read(attempt, wanted.contract, value, raw, require=require)
        for wanted, value, raw in zip(function.inputs, attempt.call.inputs, raws, strict=False)
    ]


def refused(stage: str, value: Value, error: ContractError) -> Fault:
    what = "an argument" if value.version is None else f"version {value.version}"
    source = f"{what} from '{value.stage}'" if value.digest else "a constant"
    return breach(f"Stage '{stage}' refused {source}", error, fatal=True)


def checked(attempt: Attempt, contract: Contract, result: object) -> Payload:
    """A function's result as a payload. Raises a `Fault` if it breaks the contract."""
    try:
        return contract.seal(result)
    except ContractError as error:
        raise invalid(attempt.call.node.stage, contract, error) from None


def invalid(stage: str, contract: Contract, error: ContractError) -> Fault:
    return breach(f"Stage '{stage}' gave no valid {contract.name}", error)


def sealed(
    attempt: Attempt,
    contract: Contract,
    payload: Payload,
    *,
    call_key: bytes | None = None,
    origin: tuple[str, int] | None = None,
) -> Ending:
    """The ending that makes `payload` the step's result."""
    call = attempt.call
    fallback = None
    if call.stands_in_for is not None:
        kind = call.node.kind
        fallback = f"use:{call.node.function}" if kind is NodeKind.STAGE else kind.value
    attempt.worker.payloads.put(payload.digest, payload.raw)
    event = events.Sealed(
        step=call.step,
        token=attempt.token,
        digest=payload.digest,
        contract=contract.label,
        parents=call.parents,
        versions=contract.versions,
        fallback=fallback,
        origin=origin,
    )
    return Ending(event, payload, call_key)


def call_key(function: Function, raws: Sequence[bytes]) -> bytes:
    """The key by which the cached fallback finds a result for the same stage and inputs.

    Line breaks can separate the parts, since canonical JSON holds none.
    """
    parts = [function.name.encode(), function.output.label.encode(), *raws]
    return hashlib.sha256(b"\n".join(parts)).digest()[:16]
