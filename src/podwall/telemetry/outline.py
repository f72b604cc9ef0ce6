"""A run's history as spans. It is plain data, and every process finds the same ids."""

import hashlib
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from podwall.choreography.rules import span_of
from podwall.core import budget, events, pods
from podwall.core.breaker import BreakerChanged
from podwall.core.commands import Task
from podwall.core.events import Entry
from podwall.core.graph import NodeKind, Role
from podwall.core.state import Saga, Step
from podwall.core.subcalls import CallCancelled, CallMade
from podwall.core.values import ACTIVE, Failure, Status, Value
from podwall.ledger import codec, loops
from podwall.ledger.analysis import AttemptRecord, RunAnalysis, orchestrator_of

OPERATION = "gen_ai.operation.name"
ATTEMPT_ENDS = (
    events.Sealed,
    events.Chose,
    events.Counted,
    events.Compensated,
    events.AttemptFailed,
    events.Interrupted,
    events.Crashed,
)
# The events that show on a span, with those of their fields that hold no user's data.
_SHOWN: dict[type[events.Event], tuple[str, ...]] = {
    BreakerChanged: ("name", "position", "step"),
    events.Overran: ("step",),
    events.RetryScheduled: ("step", "until"),
    events.StatusChanged: ("status",),
    events.Asked: ("step", "owner"),
    events.Answered: ("step",),
    events.AwaitingSignal: ("step", "name"),
    events.Signalled: ("name",),
    events.Paged: ("owner", "cause"),
    events.CancelRequested: (),
    events.RetryRequested: (),
    events.Resolved: ("step", "finding"),
}


@dataclass(slots=True)
class Span:
    id: int
    parent: int | None
    name: str
    start: float
    attributes: dict[str, Any]
    end: Entry | None = None
    events: list[tuple[str, float, dict[str, Any]]] = field(default_factory=list)
    error: str | None = None  # its kind
    # These may hold users' data.
    inputs: tuple[Value, ...] = ()
    output: Value | None = None
    message: str | None = None
    traceback: str | None = None

    def fail(self, failure: Failure) -> None:
        self.error, self.message = failure.kind.value, failure.message
        self.attributes["podwall.error.stage"] = failure.stage


def is_settling(event: events.Event) -> bool:
    """Whether the run ends, waits or gets stuck with this event. Spans are sent then."""
    return isinstance(event, events.StatusChanged) and event.status not in {*ACTIVE, Status.QUEUED}


def span_id(run_id: str, kind: str, seq: int) -> int:
    return int(hashlib.sha256(f"{run_id}\n{kind}\n{seq}".encode()).hexdigest()[:16], 16)


class SpanBuilder:
    def __init__(self, analysis: RunAnalysis) -> None:
        self._analysis, self._graph = analysis, analysis.history.graph
        self._entries = analysis.history.entries
        self._spans: list[Span] = []
        self._run = self._open_run()
        self._attempts: dict[str, Span] = {}  # those under way, by step
        self._orchestrators: dict[str, Span] = {}  # by step: its latest, even if that has ended
        self._tool_calls: dict[str, dict[str, Span]] = {}  # the open ones, by loop and place
        self._tool_call_of: dict[Saga, Span] = {}  # by the saga of its check, approval or tool
        self._last_active: dict[int, float] = {}  # by a tool call's span: its latest event's time
        self._turns: dict[tuple[str, str], Span] = {}  # by step and member
        self._calls: dict[int, Span] = {}  # by the seq of the reservation
        self._unfinished: dict[str, list[Span]] = {}  # by step: what ends with its attempt
        self._last_turn_ended: dict[str, float] = {}  # when each pod's latest turn ended
        begun = {each.start.seq: each for tries in analysis.attempts.values() for each in tries}
        for entry in self._entries:
            if self._is_of_orchestrator(entry.event):
                self._read_orchestrator(entry)
            elif entry.seq in begun:
                self._open_attempt(begun[entry.seq])
            else:
                self._read(entry)
            self._follow_tool_calls(entry)
        if analysis.state.ended:
            self._end_run()

    def new_spans(self) -> Iterator[Span]:
        """The spans that ended since the run last settled. The run's own span comes last."""
        after = max(
            (each.seq for each in self._entries[:-1] if is_settling(each.event)), default=-1
        )
        return (span for span in (*self._spans, self._run) if span.end and span.end.seq > after)

    def _open_run(self) -> Span:
        graph, first, links = self._graph, self._entries[0], self._analysis.state.links
        attributes = {
            OPERATION: "invoke_workflow",
            "gen_ai.workflow.name": graph.name,
            "podwall.owner": graph.owner,
            "podwall.revision": first.revision,
            "podwall.queue": graph.queue.name if graph.queue else None,
            "podwall.event": links.get("event"),
            "podwall.correlation": links.get("correlation"),
        }
        # The events that a run publishes name this id as their parent.
        own, inputs = int(span_of(self._analysis.id), 16), (self._analysis.state.input,)
        return Span(own, None, graph.name, first.at, attributes, inputs=inputs)

    def _end_run(self) -> None:
        run, state = self._run, self._analysis.state
        for step in list(self._attempts):
            self._end_attempt(step, self._entries[-1])
        for step, span in self._orchestrators.items():
            if span.end is None:  # it was halted while it waited, so no event ends it
                self._end_tool_calls(step, self._entries[-1], events.Interrupted.kind)
                span.end = self._entries[-1]
                span.attributes["podwall.outcome"] = events.Interrupted.kind
        run.end, run.output = self._entries[-1], state.output
        run.attributes["podwall.status"] = state.status.value
        if account := state.spending.accounts.get(""):
            run.attributes |= _cost(account.spent.tokens, account.spent.dollars)
        if state.status is Status.FAILED and state.error:
            run.fail(state.error)

    def _open(self, kind: str, entry: Entry, parent: Span, name: str, more: dict[str, Any]) -> Span:
        span = Span(span_id(self._analysis.id, kind, entry.seq), parent.id, name, entry.at, more)
        self._spans.append(span)
        return span

    def _open_attempt(self, begun: AttemptRecord) -> None:
        entry, started = begun.start, begun.start.event
        assert isinstance(started, events.AttemptStarted)
        node = self._analysis.state.steps[started.step].node
        attributes = {
            "podwall.stage": node.stage,
            "podwall.step": started.step,
            "podwall.task": begun.task.value,
            "podwall.attempt": begun.number,
            "podwall.worker": entry.actor,
            "podwall.revision": entry.revision,
            "podwall.input.versions": [v.version for v in begun.inputs if v.version is not None],
        }
        name = node.stage if begun.task is Task.STAGE else f"{begun.task} {node.stage}"
        span = self._attempts[started.step] = self._open(
            "attempt", entry, self._parent_of(started.step), name, attributes
        )
        span.inputs = begun.inputs

    def _parent_of(self, step: str) -> Span:
        """The span of the nearest tool call or orchestrator around a step, or else the run's."""
        frame = self._analysis.state.steps[step].frame
        while frame.opener and frame.opener.id not in self._orchestrators:
            frame = frame.opener.frame
        if frame.opener is None:
            return self._run
        return self._tool_call_of.get(frame.saga) or self._orchestrators[frame.opener.id]

    def _is_of_orchestrator(self, event: events.Event) -> bool:
        return (
            isinstance(event, events.AttemptStarted | events.Report)
            and self._analysis.state.steps[event.step].node.kind is NodeKind.ORCHESTRATOR
        )

    def _read_orchestrator(self, entry: Entry) -> None:
        """One span covers all its short attempts. Only a retry after a failure opens another."""
        event = entry.event
        assert isinstance(event, events.AttemptStarted | events.Report)
        span, step = self._orchestrators.get(event.step), self._analysis.state.steps[event.step]
        if span is None or span.end is not None:
            attributes = {
                "podwall.stage": step.node.stage,
                "podwall.step": step.id,
                "podwall.task": Task.ORCHESTRATE.value,
                "podwall.revision": entry.revision,
                "podwall.input.versions": [v.version for v in step.inputs if v.version is not None],
                "podwall.calls": 0,
            }
            if step.node.role is Role.AGENT:
                attributes |= {OPERATION: "invoke_agent", "gen_ai.agent.name": step.node.stage}
            parent = self._parent_of(step.id)
            span = self._open("orchestrator", entry, parent, step.node.stage, attributes)
            span.inputs, self._orchestrators[step.id] = step.inputs, span
        if isinstance(event, CallMade):
            span.attributes["podwall.calls"] += 1
            self._read_agents_call(step, entry, event)
        elif isinstance(event, CallCancelled):
            span.events.append((event.kind, entry.at, {"podwall.index": event.index}))
        elif isinstance(event, events.Sealed | events.AttemptFailed):
            self._end_tool_calls(step.id, entry, "refused")
            _end(span, entry)

    def _read_agents_call(self, loop: Step, entry: Entry, made: CallMade) -> None:
        """A tool call is one span over its check, its approval and its tool."""
        key = loops.key_of(self._graph, loop.node, made.callee, made.key)
        orchestrator = orchestrator_of(loop)
        if key is None or orchestrator is None:
            return
        if not key.is_of_tool_call:
            self._end_tool_calls(loop.id, entry, "refused")
            return
        open_calls = self._tool_calls.setdefault(loop.id, {})
        if key.place not in open_calls:
            attributes = {
                OPERATION: "execute_tool",
                "gen_ai.tool.name": made.tool,
                "gen_ai.tool.call.id": key.place,
                "gen_ai.agent.name": loop.node.stage,
                "podwall.reply": key.reply + 1,
            }
            parent, name = self._orchestrators[loop.id], f"execute_tool {made.tool}"
            open_calls[key.place] = self._open("tool", entry, parent, name, attributes)
        span, saga = open_calls[key.place], orchestrator.frames[made.index].saga
        span.inputs, self._tool_call_of[saga] = (made.arguments(),), span
        if key.kind == "tool" and not loops.asks_for_approval(saga.failure):
            span.output = orchestrator.results.get(made.index)
            outcome = events.Sealed if span.output else events.Interrupted
            span.attributes["podwall.outcome"] = outcome.kind
            if saga.failure:
                span.attributes["podwall.outcome"] = events.AttemptFailed.kind
                span.fail(saga.failure)

    def _follow_tool_calls(self, entry: Entry) -> None:
        if self._tool_call_of and isinstance(entry.event, events.Report):
            for saga in self._analysis.state.steps[entry.event.step].frame.saga.lineage:
                if span := self._tool_call_of.get(saga):
                    self._last_active[span.id] = entry.at

    def _end_tool_calls(self, loop: str, entry: Entry, outcome: str) -> None:
        """That a call has no further step is known only when its loop goes on, so it is sent then.

        `outcome` is for a call that never reached its tool.
        """
        for span in self._tool_calls.pop(loop, {}).values():
            span.end = entry._replace(at=self._last_active.get(span.id, entry.at))
            span.attributes.setdefault("podwall.outcome", outcome)

    def _read(self, entry: Entry) -> None:
        event = entry.event
        step = getattr(event, "step", "")
        if (shown := _SHOWN.get(type(event))) is not None:
            plain = codec.plain(event)
            fields = {f"podwall.{name}": plain[name] for name in shown}
            fields["podwall.actor"] = entry.actor
            self._attempts.get(step, self._run).events.append((event.kind, entry.at, fields))
        elif step in self._attempts:
            if isinstance(event, ATTEMPT_ENDS):
                self._end_attempt(step, entry)
            else:
                self._read_inside(step, entry)

    def _end_attempt(self, step: str, entry: Entry) -> None:
        _end(self._attempts.pop(step), entry)
        for child in self._unfinished.pop(step, ()):
            if child.end is None:
                child.end, child.error = entry, "cut_off"

    def _read_inside(self, step: str, entry: Entry) -> None:
        match event := entry.event:
            case budget.Reserved():
                parent = self._attempts[step]
                if event.member:
                    parent = self._turn(step, entry, event.member, event.round)
                # Until it is settled, a call costs all that it holds.
                held = {"podwall.tokens.reserved": event.tokens} | _cost(
                    event.tokens, event.dollars
                )
                call = self._calls[entry.seq] = self._open("call", entry, parent, "call", held)
                self._unfinished.setdefault(step, []).append(call)
            case budget.Settled():
                _settle(self._calls.pop(event.reservation), entry, event)
            case pods.TurnEnded():
                _end_turn(self._turn(step, entry, event.member, event.round), entry, event)
                self._last_turn_ended[step] = entry.at
            case pods.WallDecided():
                self._decide(step, entry, event)

    def _turn(self, step: str, entry: Entry, member: str, round: int) -> Span:
        turn = self._turns.get((step, member))
        if turn is None or turn.end is not None:
            attributes = {
                OPERATION: "invoke_agent",
                "gen_ai.agent.name": member,
                "podwall.round": round,
            }
            turn = self._open(
                "turn", entry, self._attempts[step], f"invoke_agent {member}", attributes
            )
            self._turns[step, member] = turn
            self._unfinished.setdefault(step, []).append(turn)
        return turn

    def _decide(self, step: str, entry: Entry, event: pods.WallDecided) -> None:
        pod, terms = self._attempts[step], self._graph.node_of(step).pod
        decision = {"podwall.accepted": event.reason is None, "podwall.reason": event.reason}
        pod.attributes |= decision | {
            "podwall.rounds": event.rounds,
            "podwall.tokens": event.tokens,
        }
        if event.digest and terms:  # else no proposal reached the checkpoint
            span = self._open("wall", entry, pod, f"checkpoint {terms.checkpoint}", decision)
            span.start = max(pod.start, self._last_turn_ended.get(step, entry.at))
            span.end, span.inputs = entry, (Value(digest=event.digest),)
            span.message = event.detail


def _end(span: Span, entry: Entry) -> None:
    event = entry.event
    span.end, span.attributes["podwall.outcome"] = entry, event.kind
    match event:
        case events.Sealed():
            span.output = Value(event.version, event.digest)
            span.attributes["podwall.output.version"] = event.version
            span.attributes["podwall.output.contract"] = event.contract
            span.attributes["podwall.fallback"] = event.fallback
        case events.Chose():
            span.attributes["podwall.arm"] = event.arm
        case events.AttemptFailed() if loops.asks_for_approval(event.failure):
            span.attributes["podwall.outcome"] = loops.ASKED_FOR_APPROVAL
        case events.AttemptFailed():
            span.fail(event.failure)
            span.traceback = event.traceback
        case events.Crashed():
            span.error = "crash"


def _cost(tokens: int, dollars: str | None) -> dict[str, Any]:
    return {"podwall.tokens": tokens} | (
        {} if dollars is None else {"podwall.dollars": float(dollars)}
    )


def _settle(call: Span, entry: Entry, event: budget.Settled) -> None:
    call.end = entry
    call.attributes |= _cost(event.tokens, event.dollars)
    if usage := event.usage:
        call.name = f"chat {usage.model}"
        call.attributes |= {
            OPERATION: "chat",
            "gen_ai.provider.name": usage.provider,
            "gen_ai.request.model": usage.model,
            "gen_ai.usage.input_tokens": usage.input,
            "gen_ai.usage.output_tokens": usage.output,
        }


def _end_turn(turn: Span, entry: Entry, event: pods.TurnEnded) -> None:
    turn.start, turn.end = min(turn.start, event.began), entry
    turn.attributes["podwall.tokens"] = event.tokens
    if isinstance(event, pods.TurnTaken):
        turn.output = Value(digest=event.digest)
    elif isinstance(event, pods.TurnFailed):
        turn.error, turn.message, turn.traceback = event.reason, event.message, event.traceback
