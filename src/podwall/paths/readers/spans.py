"""OpenTelemetry traces: a trace is a run, and a call of an agent or tool is two messages."""

import json
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise, product
from typing import Any

from podwall.paths.log import BadRecord, LogBuilder, name, parse_time

CALLER = "user"
"""Whoever started a trace. Spans do not name it."""

_SPAN_ID = ("spanId", "span_id", "context.span_id")
_TRACE_ID = ("traceId", "trace_id", "context.trace_id")
_PARENT_ID = ("parentSpanId", "parent_span_id", "parent_id")
_START = ("startTimeUnixNano", "start_time_unix_nano", "start_time", "startTime")
_END = ("endTimeUnixNano", "end_time_unix_nano", "end_time", "endTime")
_RESOURCES = ("resourceSpans", "resource_spans", "batches")
_SCOPES = ("scopeSpans", "scope_spans", "instrumentationLibrarySpans")
_AGENT_NAME = ("gen_ai.agent.name", "agent.name", "graph.node.id")
_TOOL_NAME = ("gen_ai.tool.name", "tool.name")


@dataclass(eq=False, slots=True)
class _Call:
    name: str
    start: float
    end: float
    is_tool: bool
    is_named: bool
    caller: "_Call | None" = None

    @property
    def identity(self) -> str:
        """A server and the framework inside it may both report one agent, as a-b and a_b."""
        return self.name.replace("-", "_")


def is_span(record: dict[str, Any]) -> bool:
    return _first(record, _SPAN_ID) is not None and any(key in record for key in _START)


def spans_in(record: dict[str, Any]) -> list[Any] | None:
    """The spans of an OTLP export, or of an object that lists them under `spans`."""
    resources = _first(record, _RESOURCES)
    if resources is None:
        return record["spans"] if isinstance(record.get("spans"), list) else None
    try:
        scopes = [scope for resource in resources for scope in _first(resource, _SCOPES) or ()]
        return [span for scope in scopes for span in scope.get("spans") or ()]
    except (AttributeError, TypeError):
        raise BadRecord("not OTLP: expected lists of resources, scopes and spans") from None


class Traces:
    """Gathers spans from every file first, since a child is usually exported before its parent."""

    def __init__(self) -> None:
        self._parents: dict[str, dict[str, str]] = defaultdict(dict)
        self._calls: dict[str, dict[str, _Call]] = defaultdict(dict)

    @property
    def are_all_unmarked(self) -> bool:
        return bool(self._parents) and not self._calls

    def add(self, span: object) -> None:
        if not isinstance(span, dict):
            raise BadRecord(f"a span must be a JSON object, not {span!r:.60}")
        trace = name(_first(span, _TRACE_ID), "the trace id")
        span_id = name(_first(span, _SPAN_ID), "the span id")
        if call := _call(span):
            self._calls[trace][span_id] = call
        self._parents[trace][span_id] = str(_first(span, _PARENT_ID))

    def write(self, log: LogBuilder) -> None:
        for trace, calls in self._calls.items():
            _find_callers(calls, self._parents[trace])
            for time, sender, recipient in _messages(list(calls.values())):
                log.add(trace, time, sender, recipient)


def _first(record: dict[str, Any], keys: tuple[str, ...]) -> Any:
    for key in keys:
        value = record.get(key)
        if value is None and key.startswith("context.") and type(record.get("context")) is dict:
            value = record["context"].get(key.removeprefix("context."))
        if value is not None:
            return value
    return None


def _call(span: dict[str, Any]) -> _Call | None:
    attributes = _attributes(span)
    operation = attributes.get("gen_ai.operation.name")
    kind = str(attributes.get("openinference.span.kind") or span.get("span_kind")).upper()
    agent, tool = _first(attributes, _AGENT_NAME), _first(attributes, _TOOL_NAME)
    node = _graph_node(attributes) if kind in ("AGENT", "CHAIN") else None
    if node and not agent:
        # OpenInference calls whatever has "agent" in its name an AGENT, even a router or a tool.
        kind = "TOOL" if tool else "CHAIN"
    is_unmarked = operation is None and kind == "NONE"
    is_tool = operation == "execute_tool" or kind == "TOOL" or (is_unmarked and bool(tool))
    if is_tool:
        given = tool
    elif operation == "invoke_agent" or kind == "AGENT" or (is_unmarked and agent):
        given = agent
    elif node and node == span.get("name") and node != "__start__":
        given = node
    else:
        return None
    label = name(given or span.get("name"), "the span's name")
    start = parse_time(_first(span, _START))
    return _Call(
        label.removeprefix("invoke_agent ").removeprefix("execute_tool "),
        start,
        max(start, parse_time(_first(span, _END) or start)),
        is_tool,
        is_named=bool(given),
    )


def _attributes(span: dict[str, Any]) -> dict[str, Any]:
    given = span.get("attributes") or {}
    if isinstance(given, dict):
        return given
    try:
        return {item["key"]: (item.get("value") or {}).get("stringValue") for item in given}
    except (AttributeError, KeyError, TypeError):
        raise BadRecord("attributes must be an object, or a list of keys and values") from None


def _graph_node(attributes: dict[str, Any]) -> Any:
    """Every span inside a LangGraph node names the node, but only its own span has that name."""
    try:
        return json.loads(attributes["metadata"])["langgraph_node"]
    except (KeyError, TypeError, ValueError):
        return None


def _find_callers(calls: dict[str, _Call], parents: dict[str, str]) -> None:
    children = defaultdict(list)
    for span, parent in parents.items():
        children[parent if parent in parents else None].append(span)
    stack: list[tuple[str, _Call | None]] = [(span, None) for span in children[None]]
    while stack:
        span, caller = stack.pop()
        if call := calls.get(span):
            call.caller = caller
        stack += [(child, call or caller) for child in children[span]]
    # Some exporters hang an agent that a tool runs on the workflow. Only the times tell.
    tools: list[_Call] = []
    outermost: dict[str, _Call] = {}
    for call in sorted(calls.values(), key=lambda call: (call.start, -call.end)):
        if call.is_tool:
            tools.append(call)
        elif call.caller is None:
            while tools and tools[-1].end <= call.start:
                tools.pop()
            call.caller = next((tool for tool in reversed(tools) if tool.end >= call.end), None)
            twin = outermost.get(call.identity)
            if twin and twin.name != call.name and twin.end >= call.end:
                call.caller = call.caller or twin
            else:
                outermost[call.identity] = call


def _callees(calls: list[_Call]) -> dict[_Call | None, list[_Call]]:
    """Who called whom, without the spans that only wrap an agent."""
    direct: dict[_Call | None, list[_Call]] = defaultdict(list)
    for call in calls:
        direct[call.caller].append(call)
    callees: dict[_Call | None, list[_Call]] = defaultdict(list)
    stack: list[tuple[_Call, _Call | None]] = [(call, None) for call in direct[None]]
    while stack:
        call, caller = stack.pop()
        holds_agent = any(inner.is_named and not inner.is_tool for inner in direct[call])
        is_wrapper = holds_agent and (call.is_tool or not call.is_named)
        is_twin = caller and caller.identity == call.identity
        if not (is_wrapper or is_twin):
            callees[caller].append(call)
            caller = call
        stack += [(inner, caller) for inner in direct[call]]
    for group in callees.values():
        group.sort(key=lambda call: (call.start, call.end, call.name))
    return callees


def _messages(calls: list[_Call]) -> Iterator[tuple[float, str, str]]:
    """In the order of the calls, which settles equal times."""
    callees = _callees(calls)
    # Outermost agents hand over to each other, and those that overlap work side by side.
    waves: list[list[_Call]] = []
    busy_until = float("-inf")
    for call in callees[None]:
        if call.start >= busy_until:
            waves.append([])
        waves[-1].append(call)
        busy_until = max(busy_until, call.end)
    if not waves:
        return
    user = [_Call(CALLER, busy_until, busy_until, is_tool=False, is_named=True)]
    for before, wave in pairwise([user, *waves, user]):
        for sender, recipient in product(before, wave):
            yield recipient.start, sender.name, recipient.name
        stack = [(root, call, False) for root in wave for call in reversed(callees[root])]
        while stack:
            caller, call, has_ended = stack.pop()
            if has_ended:
                yield call.end, call.name, caller.name
            else:
                yield call.start, caller.name, call.name
                stack.append((caller, call, True))
                stack += [(call, inner, False) for inner in reversed(callees[call])]
