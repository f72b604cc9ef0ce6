"""Why a run is as it is, as JSON data. It needs none of the user's code."""

from typing import Any

from podwall.core import events
from podwall.core.breaker import BreakerChanged, CircuitState
from podwall.core.commands import Task
from podwall.core.events import Entry, RecordRead, RecordWritten
from podwall.core.graph import NodeKind, Role
from podwall.core.state import Step
from podwall.core.values import ErrorKind, Failure, Value
from podwall.investigate import views
from podwall.investigate.advice import advice
from podwall.investigate.costs import rate_wait
from podwall.investigate.debates import debates
from podwall.investigate.effects import effects_of, keepers, key_of
from podwall.investigate.queues import awaited
from podwall.investigate.subcalls import canceller_of, caught_calls, is_suspended
from podwall.investigate.transcript import is_loop, tool_calls, transcripts
from podwall.investigate.verdicts import verdict
from podwall.investigate.views import View, timestamp
from podwall.ledger import breakers, codec, inbox, lookups, loops, origins, payloads
from podwall.ledger.analysis import SET, AttemptRecord, RunAnalysis, tool_of
from podwall.ledger.history import History, entries
from podwall.ledger.sql import Tx
from podwall.work.worker_context import is_worker_name

_PREVIEW = 200
_BREAKER_CHANGES = 3
_WENT_WRONG = ("failed", "in_doubt", "refused")
_REQUESTS = (
    events.Answered,
    events.Signalled,
    events.CancelRequested,
    events.RetryRequested,
    events.Resolved,
)


def why(tx: Tx, history: History) -> View:
    """The run's summary, what it is `queued` for, its `rate_wait`, and these lists, maybe empty:

    causes      what stops or stopped it, the first cause first, with inputs and attempts
    fallbacks   the stages that failed, and what served in their place or caught the failure
    tool_calls  those of agent loops that failed, are in doubt or were refused, the latest first
    breakers    those that the run met, with their last transitions and their state now
    effects     of compensable and irreversible stages, with their keys, and who kept them
    records     the shared records that it read and wrote
    waiting     questions, signals and backoffs
    pages       those that are open
    requests    what people asked of it, and whether a worker `refused` the value
    pods        each debate's decision, with its claims and their evidence
    steps       who acted, in which order, on which versions
    next        commands to type, each with its reason, and for a request what `follows`
    """
    analysis = RunAnalysis(history)
    met, pods = _breakers(tx, analysis), [verdict(debate) for debate in debates(tx, history)]
    items = inbox.open_items(tx, run_id=analysis.id)
    spoken = list(tool_calls(transcripts(tx, analysis)))
    calls = [_tool_call(*one) for one in spoken]
    # A loop comes before those inside it, so a step is left with the innermost call.
    call_of = {
        step: view for (*_, call), view in zip(spoken, calls, strict=True) for step in call["steps"]
    }
    return views.summary(tx, history.summary) | {
        "queued": awaited(tx, history.summary),
        "rate_wait": rate_wait(tx, analysis.id),
        "links": analysis.links,
        "revision": history.entries[0].revision,
        "causes": [one | {"call": call_of.get(one["step"])} for one in _causes(tx, analysis)],
        "fallbacks": _fallbacks(analysis),
        "tool_calls": [call for call in reversed(calls) if call["state"] in _WENT_WRONG],
        "breakers": met,
        "effects": _effects(analysis),
        "records": [_record(e.event) for e in history.entries if isinstance(e.event, RecordRead)],
        "waiting": [one | {"call": call_of.get(one["step"])} for one in _waiting(analysis)],
        "pages": [views.inbox_entry(i) | {"cause": i.subject} for i in items if i.kind == "page"],
        "requests": [_request(analysis, e, k) for e in history.entries if (k := _request_kind(e))],
        "pods": pods,
        "steps": _steps(tx, analysis),
        "next": advice(
            tx,
            analysis,
            open_breakers=[one["name"] for one in met if one["state"] != "closed"],
            rejected=[pod["step"] for pod in pods if pod["checked"] and not pod["accepted"]],
        ),
    }


def source(tx: Tx, analysis: RunAnalysis, value: Value) -> View:
    """An input: its data, the version that it is or is part of, and who made that."""
    view: View = {"version": value.version, "stage": value.stage, "path": list(value.path)}
    view |= {"contract": None, "fallback": None, "data": payloads.shown(tx, value)}
    if value.version is not None:
        made = analysis.history.versions[value.version]
        view |= {"stage": analysis.place_of(made), "contract": made.contract}
        view["fallback"] = made.fallback
    return view


def _tool_call(loop: View, reply: View, call: View) -> View:
    """`told` is whether the model has replied since, and so has heard what became of the call."""
    later = (one for one in reversed(loop["replies"]) if one["state"] == "done")
    told = next(later, reply)["number"] > reply["number"]
    keys = ("place", "tool", "arguments", "state", "refused_by", "reason", "approval", "error")
    where = {"loop": loop["step"], "reply": reply["number"], "told": told}
    return where | {key: call[key] for key in keys}


def _steps(tx: Tx, analysis: RunAnalysis) -> list[View]:
    """The input, and then each step that began."""
    history = analysis.history
    first: View = {"step": "input", "stage": "input", "outcome": "sealed", "version": 0}
    first |= {"role": None, "tool": None}
    first |= {"inputs": [], "attempts": 0, "began": timestamp(history.summary.created)}
    first |= {"seconds": 0.0, "origin": None, "detail": _preview(tx, history.versions[0].digest)}
    return [first, *(_step(tx, analysis, name) for name in analysis.attempts)]


def _step(tx: Tx, analysis: RunAnalysis, name: str) -> View:
    step = analysis.state.steps[name]
    tries = [one for one in analysis.attempts[name] if one.task is not Task.COMPENSATE]
    if step.doubt and step.result is None:  # a refused result is not how the stage ended
        tries = [one for one in tries if one.task is Task.STAGE]
    last, view = tries[-1], dict[str, Any](version=None, origin=None, detail="")
    outcome, inputs = _outcome(last), step.parents(last.inputs)
    seconds = last.end and last.end.at - tries[0].start.at
    match last.ending:
        case events.Sealed() as sealed:
            view = {"version": sealed.version, "detail": _preview(tx, sealed.digest)}
            view["origin"] = _origin(sealed)
            inputs = sealed.parents if last.task is Task.ORCHESTRATE else inputs
        case events.Chose(arm=arm):
            view["detail"] = arm
        case events.Counted(items=items):
            view["detail"] = str(items)
        case events.AttemptFailed(failure=failure) if loops.asks_for_approval(failure):
            outcome = loops.ASKED_FOR_APPROVAL
        case events.AttemptFailed(failure=failure):
            view["detail"] = failure.message
        case events.Interrupted() if canceller := canceller_of(step):
            view["detail"] = f"by {canceller.id}, which cancelled the call"
    if is_suspended(analysis, step):
        is_stopped = step.frame.saga.outermost_halted() is not None
        outcome, seconds = events.Interrupted.kind if is_stopped else "running", None
    return view | {
        "step": name,
        "stage": step.node.stage,
        "role": step.node.role and step.node.role.value,
        "tool": tool_of(step),
        "outcome": outcome,
        "inputs": list(inputs),
        "attempts": sum(one.task is Task.STAGE for one in tries),
        "began": timestamp(tries[0].start.at),
        "seconds": seconds,
    }


def _preview(tx: Tx, digest: str) -> str:
    return payloads.raw(tx, digest)[: 4 * _PREVIEW].decode(errors="ignore")[:_PREVIEW]


def _origin(sealed: events.Sealed) -> View | None:
    return {"run": sealed.origin[0], "version": sealed.origin[1]} if sealed.origin else None


def _outcome(attempt: AttemptRecord) -> str:
    if isinstance(attempt.ending, events.AttemptFailed):
        return "failed"
    return attempt.ending.kind if attempt.ending else "running"


def _attempt(attempt: AttemptRecord) -> View:
    start, ending = attempt.start, attempt.ending
    failure = ending.failure if isinstance(ending, events.AttemptFailed) else None
    return {
        "attempt": attempt.number,
        "task": attempt.task.value,
        "outcome": _outcome(attempt),
        "kind": failure and failure.kind.value,
        "message": failure and failure.message,
        "began": timestamp(start.at),
        "seconds": attempt.end and attempt.end.at - start.at,
        "worker": start.actor,
        "revision": start.revision,
    }


def _causes(tx: Tx, analysis: RunAnalysis) -> list[View]:
    state, found = analysis.state, []
    if state.stranded:
        nothing: View = {"traceback": None, "inputs": [], "attempts": [], "fallbacks": []}
        nothing |= {"refused": [], "finding": None, "tool": None}
        found.append(codec.plain(state.stranded) | {"step": state.stranded.stage} | nothing)
    # A `recover` can be stuck in its undoing, while the run's own saga has not failed.
    blocked = (blocker.step.frame.saga.outermost_halted() for blocker in state.blockers.values())
    for saga in dict.fromkeys([state.saga, *blocked]):
        if saga and saga.failure and (failed := analysis.failed_step(saga)):
            found.append(_cause(tx, analysis, failed, saga.failure, undoing=False))
    for blocker in state.blockers.values():
        step, undoing = blocker.step, blocker.job is not None
        if step not in state.saga.landed:  # a landed step blocks the undoing, but did not fail
            found.append(_cause(tx, analysis, step, blocker.failure, undoing=undoing))
    return found


def _cause(tx: Tx, analysis: RunAnalysis, step: Step, failure: Failure, *, undoing: bool) -> View:
    tries = [
        t for t in analysis.attempts.get(step.id, []) if (t.task is Task.COMPENSATE) == undoing
    ]
    # A worker's check of a value that a person gave is no attempt at the stage.
    checks = [t.ending for t in tries if t.task is Task.ACCEPT]
    tries = [t for t in tries if t.task is not Task.ACCEPT]
    endings = [t.ending for t in tries if isinstance(t.ending, events.AttemptFailed)]
    view: View = codec.plain(failure)
    if step.id in analysis.state.blockers and endings and endings[-1] is tries[-1].ending:
        view["message"] = endings[-1].failure.message  # the blocker's message is mostly advice
    elif step.id in analysis.state.blockers and step.doubt:
        view["message"] = f"It gave no result: {step.doubt}."
    fallbacks = [] if undoing or step.primary else analysis.chain(step)[1:]
    if fallbacks and step.failure:
        view["message"] = step.failure.message
    return view | {
        "step": step.id,
        "tool": tool_of(step),
        "fallbacks": [{"step": s.id, **codec.plain(s.failure)} for s in fallbacks if s.failure],
        "traceback": next((e.traceback for e in reversed(endings) if e.traceback), None),
        "inputs": [source(tx, analysis, v) for v in (tries[-1].inputs if tries else step.inputs)],
        "attempts": [_attempt(one) for one in tries if one.task is not Task.ORCHESTRATE],
        "refused": [e.failure.message for e in checks if isinstance(e, events.AttemptFailed)],
        "finding": _finding(analysis, step),
    }


def _finding(analysis: RunAnalysis, step: Step) -> str | None:
    """What a person said to settle a doubt."""
    said = analysis.findings.get(step.id)
    if said is None or step.doubt is None or step.id in analysis.state.blockers:
        return None
    assert isinstance(said.event, events.Resolved)
    return said.event.finding.value


def _fallbacks(analysis: RunAnalysis) -> list[View]:
    """The failures that a fallback made up for, or that a `recover` or an orchestrator caught."""
    found = []
    for step in analysis.state.steps.values():
        for saga in caught_calls(analysis, step):
            if saga.failure and (failed := analysis.failed_step(saga)):
                if is_loop(step) and not _is_own_request(step, failed):
                    continue  # the model was told of it, and it is among the tool calls
                caught = {"version": None, "origin": None, "served": f"caught:{step.id}"}
                found.append(_made_up_for(analysis, failed, saga.failure) | caught)
        if step.primary or step.failure is None:
            continue
        last, view = analysis.chain(step)[-1], dict[str, Any](version=None, origin=None)
        if step.node.kind is NodeKind.RECOVER:
            view["served"] = "recover"
        elif last is step or last.failure:
            continue
        else:
            is_stage = last.node.kind is NodeKind.STAGE
            view["served"] = f"use:{last.node.function}" if is_stage else last.node.kind.value
            if last.result and last.result.version is not None:
                sealed = analysis.sealing(analysis.history.versions[last.result.version])
                view |= {"version": last.result.version, "origin": sealed and _origin(sealed)}
        found.append(_made_up_for(analysis, step, step.failure) | view)
    return found


def _is_own_request(loop: Step, step: Step) -> bool:
    return step.frame.opener is loop and step.node.role in (Role.REQUEST, Role.OPERATION)


def _made_up_for(analysis: RunAnalysis, step: Step, failure: Failure) -> View:
    tries = sum(one.task is Task.STAGE for one in analysis.attempts.get(step.id, []))
    return {"step": step.id, **codec.plain(failure), "attempts": tries}


def _breakers(tx: Tx, analysis: RunAnalysis) -> list[View]:
    circuits = breakers.circuits(tx)
    met: dict[str, float] = {}  # when the run last met each breaker
    for _, at, event, *_ in analysis.history.entries:
        if isinstance(event, BreakerChanged):
            met[event.name] = at
        elif isinstance(event, events.AttemptFailed):
            own = analysis.history.graph.node_of(event.step).breaker
            if (
                event.failure.kind is ErrorKind.BREAKER_OPEN
            ):  # a model's breaker is not in the graph
                met |= {name: at for name in circuits if f"'{name}'" in event.failure.message}
            elif own in circuits and event.called:
                met[own or ""] = at
    found = []
    for name, at in met.items():
        changes = lookups.breaker_changes_until(tx, name, at, _BREAKER_CHANGES)
        now = views.breaker(name, breakers.circuit(tx, name))
        found.append(now | {"changes": [_change(tx, change) for change in changes]})
    return found


def _change(tx: Tx, change: breakers.BreakerChange) -> View:
    """A breaker's transition, with the error that opened it, which may be in another run."""
    cause = None
    if change.position is CircuitState.OPEN and change.run:
        step = None
        for entry in entries(tx, change.run):
            event = entry.event
            if isinstance(event, BreakerChanged) and (event.name, entry.at) == (
                change.name,
                change.at,
            ):
                step = event.step
            elif isinstance(event, events.AttemptFailed) and event.step == step:
                cause = event.failure.message
                break
    return views.breaker_change(change) | {"cause": cause}


def _effects(analysis: RunAnalysis) -> list[View]:
    kept_by = keepers(analysis.history)
    return [
        {
            "step": step.id,
            "stage": step.node.stage,
            "tool": tool_of(step),
            "state": effect.value,
            "irreversible": step.node.irreversible,
            "kept_by": kept_by.get(step.id),
            "version": step.result.version if step.result else None,
            "key": key_of(analysis.id, step) if step.called or not step.result else None,
        }
        for step, effect in effects_of(analysis).items()
    ]


def _record(event: RecordRead) -> View:
    place = {"step": event.step, "name": event.name, "key": event.key, "version": event.version}
    return place | {"written": isinstance(event, RecordWritten)}


def _waiting(analysis: RunAnalysis) -> list[View]:
    state, found = analysis.state, []
    for name, step in state.waits.items():
        kind = "question" if step.node.kind is NodeKind.ASK else "signal"
        owner = step.node.owner or state.graph.owner if kind == "question" else None
        what = {"kind": kind, "owner": owner, "text": step.node.text}
        found.append({"step": name, **what, "until": timestamp(step.deadline)})
    for name in state.timers.keys() & state.jobs.keys():
        ending = analysis.attempts[name][-1].ending
        text = ending.failure.message if isinstance(ending, events.AttemptFailed) else "It crashed."
        what = {"kind": "backoff", "owner": None, "text": text}
        found.append({"step": name, **what, "until": timestamp(state.timers[name])})
    return found


def _request_kind(entry: Entry) -> str | None:
    """The kind of request, if it was a person who caused the event."""
    event = entry.event
    if isinstance(event, events.CancelRequested) and is_worker_name(entry.actor):
        return None  # which cancels the runs of a correlation that it closes
    if isinstance(event, events.RunStarted) and origins.FORKED_FROM in event.links:
        return "forked"
    if isinstance(event, events.Sealed) and event.fallback == SET:
        return SET
    return event.kind if isinstance(event, _REQUESTS) else None


def _request(analysis: RunAnalysis, entry: Entry, kind: str) -> View:
    event = entry.event
    about = getattr(event, "step", None) or getattr(event, "name", None)
    finding = event.finding.value if isinstance(event, events.Resolved) else None
    is_refused = entry.seq in analysis.refused
    who: View = {"by": entry.actor, "at": timestamp(entry.at)}
    who["took_cancel_back"] = entry.seq in analysis.cancels_taken_back
    return {"kind": kind, "about": about, "finding": finding, "refused": is_refused, **who}
