"""Events on the wire: CloudEvents 1.0, with W3C trace context.

Ours leave in structured mode. Others' may come in structured or binary mode, or as bare JSON.
"""

import json
from collections.abc import Mapping
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from typing import Annotated, Any
from urllib.parse import unquote

from pydantic import AfterValidator, Base64Bytes, BaseModel, Field, Json, PositiveInt

from podwall.base.errors import ContractError
from podwall.base.trace_context import TRACEPARENT, parent_of
from podwall.choreography import rules as rules
from podwall.choreography.rules import Message
from podwall.core.limits import NAME_LENGTH
from podwall.core.values import digest_of
from podwall.define import canonical, decimals
from podwall.define.contracts import Contract

_NO_SOURCE = "/unknown"
_TRACESTATE_LENGTH = 512


@dataclass(frozen=True, slots=True)
class BrokerMessage:
    """What a broker carries. Its `id` is the same each time that it is sent or delivered."""

    id: str
    body: bytes
    headers: Mapping[str, str]


@dataclass(frozen=True, slots=True)
class Decoded:
    message: Message
    raw: bytes  # its data as canonical JSON, or the body as received if there is an `error`
    error: str | None = None


def _printable(text: str) -> str:
    if not text.isprintable() or not text.strip():
        raise ValueError("it must be printable text")
    return text


_Text = Annotated[str, Field(max_length=2000), AfterValidator(_printable)]
_Id = Annotated[str, Field(max_length=NAME_LENGTH), AfterValidator(_printable)]


class _Attributes(BaseModel, coerce_numbers_to_str=True):
    id: _Id
    source: _Text
    correlationid: _Id | None = None
    causationid: _Text | None = None
    hops: Annotated[int, Field(ge=0, lt=2**31)] | None = None
    dataversion: PositiveInt | None = None
    partversions: Json[dict[str, PositiveInt]] | None = None
    data_base64: Base64Bytes | None = None


def encode(message: Message, raw: bytes) -> BrokerMessage:
    parts = {name: n for name, n in message.versions.items() if name != message.contract}
    trace = {TRACEPARENT: message.traceparent, "tracestate": message.tracestate}
    context = {name: value for name, value in trace.items() if value}
    attributes = {
        "specversion": "1.0",
        "id": message.id,
        "source": message.source,
        "type": message.contract,
        "time": datetime.fromtimestamp(message.at, UTC).isoformat(),
        "datacontenttype": "application/json",
        "correlationid": message.correlation,
        "causationid": message.cause,
        "hops": message.hops,
        "dataversion": message.versions.get(message.contract, 1),
        "partversions": json.dumps(parts) if parts else None,
    }
    head = json.dumps({k: v for k, v in attributes.items() if v is not None} | context).encode()
    identity = json.dumps(
        [message.source, message.id, message.correlation, message.contract, message.digest]
    )
    headers = {"content-type": "application/cloudevents+json"} | context
    return BrokerMessage(_short_hash(identity), b'%b, "data": %b}' % (head[:-1], raw), headers)


def decode(received: BrokerMessage, contract: str) -> Decoded:
    """Never raises: a message that cannot be read becomes an event too, with an `error`."""
    headers = {name.lower(): value for name, value in received.headers.items()}
    given = {k[3:]: unquote(v) for k, v in headers.items() if k.startswith(("ce-", "ce_"))}
    own = _short_hash(received.id)
    message = Message(
        id=own,
        correlation=own,
        contract=contract,
        digest="",
        source=_NO_SOURCE,
        at=0.0,
        traceparent="",
        received=True,
    )
    try:
        data = _json_of(received.body)
        if "specversion" not in given:
            is_structured = isinstance(data, dict) and "specversion" in data
            given, data = (data, data.get("data")) if is_structured else ({}, data)
        if given:
            attributes = _attributes_of(given)
            message = _described(message, attributes)
            if attributes.data_base64 is not None:
                data = _json_of(attributes.data_base64)
        raw, error = _canonical(data), None
    except ContractError as cause:
        raw, error = received.body, f"It cannot be read: {cause}."
    message = replace(message, digest=digest_of(raw), is_json=error is None)
    return Decoded(_traced(message, headers | given), raw, error)


def _attributes_of(given: dict[str, Any]) -> _Attributes:
    if given["specversion"] != "1.0":
        raise ContractError(f"it has the unknown CloudEvents version {given['specversion']!r:.40}")
    attributes: _Attributes = Contract.of(_Attributes).check(given, coerce=True)
    return attributes


def _described(message: Message, attributes: _Attributes) -> Message:
    versions = (attributes.partversions or {}) | {message.contract: attributes.dataversion or 1}
    return replace(
        message,
        id=attributes.id,
        correlation=attributes.correlationid or attributes.id,
        source=attributes.source,
        cause=attributes.causationid,
        hops=attributes.hops or 0,
        versions={name: n for name, n in versions.items() if n > 1},
    )


def _traced(message: Message, carrier: Mapping[str, Any]) -> Message:
    """As the W3C asks, a context that is invalid is dropped, and a new trace begins."""
    parent = parent_of({TRACEPARENT: str(carrier.get(TRACEPARENT))})
    if parent is None:
        return replace(message, traceparent=rules.new_traceparent(message.correlation, message.id))
    state = str(carrier.get("tracestate") or "")
    is_fit = state.isascii() and state.isprintable() and 0 < len(state) <= _TRACESTATE_LENGTH
    traceparent = f"00-{parent.trace_id}-{parent.span_id}-{parent.flags:02x}"
    return replace(message, traceparent=traceparent, tracestate=state if is_fit else None)


def _json_of(body: bytes) -> Any:
    canonical.check_size(len(body))
    try:
        return decimals.loads(body)
    except RecursionError:
        raise ContractError(canonical.TOO_DEEP) from None
    except ValueError as error:
        raise ContractError(f"it is not JSON ({error})") from None


def _canonical(data: Any) -> bytes:
    try:
        return decimals.dumps(data, canonical.dumps)
    except RecursionError:
        raise ContractError(canonical.TOO_DEEP) from None
    except ValueError as error:  # NaN, or half of a surrogate pair
        raise ContractError(f"it is not JSON ({error})") from None


def _short_hash(text: str) -> str:
    return digest_of(text.encode(errors="replace"))[:24]
