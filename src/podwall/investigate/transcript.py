"""What was said and done in a run's agent loops, as JSON data. It needs no model library.

A loop is its prompt and then the model's replies. Each tool call in a reply has one `state`:

    checking, waiting   its check is under way; a person has yet to approve it
    refused             by its "contract", its "check", a "person" or "silence": see `refused_by`
    running, done
    failed              for good. If a later reply follows, the model was told
    in_doubt            it cannot be undone, and may or may not have happened
    stopped             the run failed or was cancelled before it had a result
    output              it is no tool, but how the model gave its output
    no_step             a capability of the agent serves it, as in a search for tools
    not_made            `reason` says why

What became of it afterwards is in its `effects`, which have the states of `effects.Effect`.
"""

import json
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from podwall.core import events
from podwall.core.commands import Task
from podwall.core.constructs.orchestrator import Orchestrator
from podwall.core.graph import Role
from podwall.core.state import Saga, Step
from podwall.core.subcalls import OTHER_TOOLS, TOOL_OUTCOME, Subcall
from podwall.core.values import ErrorKind, Failure, Value
from podwall.investigate.effects import Effect, effects_of, keepers
from podwall.ledger import codec, inbox, loops, payloads
from podwall.ledger.analysis import RunAnalysis, loop_around, orchestrator_of
from podwall.ledger.sql import Tx

View = dict[str, Any]

_DEEPEST = 50  # levels in a model's arguments; past that they are shown as the text that they were
_NOT_REACHED = "It was not reached."
_NOT_ACCEPTED = "The agent has not accepted it as its output."
_WITHOUT_STEPS: dict[str | None, View] = {  # a call that has none, by its kind of tool
    "step": {"reason": _NOT_REACHED},
    "output": {"reason": _NOT_ACCEPTED},
    "capability": {"state": "no_step"},
    None: {"reason": "The agent has no such tool."},
}


def transcripts(tx: Tx, analysis: RunAnalysis) -> list[View]:
    """One for each loop that began. A loop that is a tool comes after the one that called it."""
    begun = [step for step in analysis.state.steps.values() if is_loop(step)]
    reader = _Reader(tx, analysis) if begun else None
    return [reader.loop(step) for step in begun if reader]


def is_loop(step: Step) -> bool:
    return step.node.role is Role.AGENT and step.construct is not None


def said(response: View) -> View:
    """A model's reply, without the ids and times that differ whenever it is given."""
    parts = response.get("response", response).get("parts", [])
    calls = (part for part in parts if part["part_kind"] == "tool-call")
    return {
        "text": _joined(parts, "text"),
        "calls": [{"tool": one["tool_name"], "arguments": _parsed(one["args"])} for one in calls],
    }


def tool_calls(found: list[View]) -> Iterator[tuple[View, View, View]]:
    """Each call in some transcripts, after its loop and its reply."""
    for loop in found:
        for reply in loop["replies"]:
            yield from ((loop, reply, call) for call in reply["calls"])


def approval(tx: Tx, analysis: RunAnalysis, step: Step) -> View:
    """`approved` is None until it is decided. An answer counts before a worker has sealed it."""
    given, verdict = analysis.answers.get(step.id), step.result
    if given is None or given.seq in analysis.refused:
        given = None
    elif verdict is None and isinstance(given.event, events.Answered):
        verdict = Value(digest=given.event.digest)
    answer = payloads.data(tx, verdict) if verdict else {}
    return {
        "question": inbox.id_of(analysis.id, "question", step.id),
        "owner": step.node.owner or analysis.history.graph.owner,
        "approved": answer.get("approved"),
        "by": given.actor if given else None,
        "note": answer.get("note", ""),
        "timed_out": analysis.last(step.id, Task.DEFAULT) is not None,
    }


@dataclass(frozen=True)
class _Made:
    """One of a loop's subcalls, and how far it has come."""

    subcall: Subcall
    saga: Saga
    result: Value | None


_Try = dict[
    str, _Made
]  # one try at a tool call: its "check", "approval" and "tool", if it has them


class _Reader:
    def __init__(self, tx: Tx, analysis: RunAnalysis) -> None:
        self._tx, self._analysis = tx, analysis
        self._effects, self._keepers = effects_of(analysis), keepers(analysis.history)
        self._steps: defaultdict[Saga, list[Step]] = defaultdict(list)  # at any depth
        for step in analysis.state.steps.values():
            for saga in step.frame.saga.lineage[1:]:
                self._steps[saga].append(step)

    def loop(self, step: Step) -> View:
        orchestrator = orchestrator_of(step)
        assert orchestrator is not None
        prompt, offered, replies = None, set[str](), list[View]()
        for number, places in sorted(self._places(orchestrator).items()):
            own = list(places.get(str(number), {}).values())
            for one in own:
                if "prompt" in one and one["prompt"].result:
                    prompt = _text_of(self._data(one["prompt"].result))
                if "listing" in one and one["listing"].result:
                    offered = set(self._data(one["listing"].result))
            if own and "request" in own[0]:
                replies.append(self._reply(number, places, offered))
        self._explain_calls_not_made(step, replies)
        outer, halted = loop_around(step), step.frame.saga.outermost_halted()
        last = self._analysis.last(step.id, Task.ORCHESTRATE)
        failed = last.ending if last and isinstance(last.ending, events.AttemptFailed) else None
        state = (
            "done" if step.result else "failed" if failed else "stopped" if halted else "running"
        )
        return {
            "step": step.id,
            "stage": step.node.stage,
            "inside": outer.step.id if outer else None,
            "state": state,
            "at_most": step.node.bound,
            "prompt": prompt,
            "replies": replies,
            "output": step.result and self._data(step.result),
            "error": _plain(failed.failure if failed else None),
        }

    def _places(self, loop: Orchestrator) -> dict[int, dict[str, dict[str, _Try]]]:
        """The loop's subcalls, by reply, place, try and kind."""
        found: dict[int, dict[str, dict[str, _Try]]] = {}
        graph = self._analysis.history.graph
        for subcall, frame in zip(loop.subcalls, loop.frames, strict=True):
            if key := loops.key_of(graph, loop.step.node, subcall.callee, subcall.key):
                tries = found.setdefault(key.reply, {}).setdefault(key.place, {})
                made = _Made(subcall, frame.saga, loop.results.get(subcall.index))
                tries.setdefault(key.again, {})[key.kind] = made
        return found

    def _reply(self, number: int, places: dict[str, dict[str, _Try]], offered: set[str]) -> View:
        own = places[str(number)]
        request = own[""]["request"]
        data = self._data(request.result) if request.result else {}
        data = data.get("response", data)
        parts, usage = data.get("parts", []), data.get("usage") or {}
        asked = [part for part in parts if part["part_kind"] == "tool-call"]
        proposed = {f"{number}.{index}": part for index, part in enumerate(asked)}
        kinds = dict.fromkeys(offered, "step") | data.get(OTHER_TOOLS, {})
        calls = []
        for place in proposed | places:  # a hook can make a call that the model did not
            tries = [one for one in places.get(place, {}).values() if _first_step(one)]
            part = proposed.get(place)
            calls += [self._call(place, part, one) for one in _executions(tries)]
            if part and not tries:
                calls.append(
                    _blank_call(place, part) | _WITHOUT_STEPS[kinds.get(part["tool_name"])]
                )
        refusals = [self._arguments(one["output"])[2] for one in own.values() if "output" in one]
        return {
            "number": number + 1,
            "step": self._steps[request.saga][0].id,
            "state": _state_of(request),
            "version": request.result and request.result.version,
            "model": data.get("model_name"),
            "tokens": usage.get("input_tokens", 0) + usage.get("output_tokens", 0),
            "thinking": _joined(parts, "thinking"),
            "text": _joined(parts, "text"),
            "calls": calls,
            "output_refused": refusals[-1]["refusal"] if refusals else None,
            "error": _plain(request.saga.failure),
        }

    def _explain_calls_not_made(self, loop: Step, replies: list[View]) -> None:
        """What became of these shows only in what followed their reply."""
        for reply in replies:
            is_last = reply is replies[-1]
            gave_output = reply["output_refused"] is not None or (is_last and loop.result)
            for call in reply["calls"]:
                if call["state"] != "not_made":
                    continue
                if call["reason"] == _NOT_REACHED and (loop.result or not is_last):
                    call["reason"] = "The agent passed it over."
                elif call["reason"] == _NOT_ACCEPTED and gave_output:
                    call |= {"state": "output", "reason": None}

    def _call(self, place: str, part: View | None, made: _Try) -> View:
        first = _first_step(made)
        assert first is not None
        steps = [step for one in made.values() for step in self._steps[one.saga]]
        view = _blank_call(place, part) | {"tool": first.subcall.tool}
        view["steps"] = [step.id for step in steps]
        view["state"] = "stopped" if first.saga.outermost_halted() else "running"
        sealed: Any = None  # the arguments, as the record has them
        if check := made.get("check"):
            _, arguments, known = self._arguments(check)
            sealed = arguments if known["refusal"] is None else None
            view |= self._checked(check, "check" if known["refusal"] is None else "contract")
        if asked := made.get("approval"):
            sealed = self._arguments(asked)[0]["arguments"]
            view |= self._approved(self._steps[asked.saga][0])
        if called := made.get("tool"):
            inside, values = self._steps[called.saga], self._arguments(called)
            if inside and inside[0].node.role is Role.TOOL:
                sealed = values[1]
            elif not _has_values(values, view["arguments"] if sealed is None else sealed):
                sealed = values  # a stage takes them by position, and only a check keeps the names
            view |= self._called(called, inside)
        if sealed is not None:
            is_changed = part is not None and not _holds(sealed, view["arguments"])
            view |= {"arguments": sealed, "proposed": view["arguments"] if is_changed else None}
        return view

    def _checked(self, check: _Made, by: str) -> View:
        if failure := check.saga.failure:
            reason = f"Its check failed: {failure.message}"
            return {
                "state": "refused",
                "refused_by": by,
                "reason": reason,
                "error": _plain(failure),
            }
        if check.result is None:
            return {"state": "stopped" if check.saga.outermost_halted() else "checking"}
        reason = self._data(check.result)["refusal"]
        return {} if reason is None else {"state": "refused", "refused_by": by, "reason": reason}

    def _approved(self, step: Step) -> View:
        found = approval(self._tx, self._analysis, step)
        view: View = {"approval": found}
        if found["approved"] is False:
            by = "silence" if found["timed_out"] else "person"
            return view | {"state": "refused", "refused_by": by, "reason": found["note"]}
        return view | ({"state": "waiting"} if step.id in self._analysis.state.waits else {})

    def _called(self, called: _Made, inside: list[Step]) -> View:
        effects = {step: self._effects[step] for step in inside if step in self._effects}
        view: View = {"state": _state_of(called), "error": _plain(called.saga.failure)}
        if loops.asks_for_approval(called.saga.failure):  # and the question has not been put
            view = {"state": "stopped" if called.saga.lineage[-2].outermost_halted() else "running"}
        for step, effect in effects.items():
            if effect is Effect.IN_DOUBT and step.id in self._analysis.state.blockers:
                doubt = Failure(step.node.stage, ErrorKind.IN_DOUBT, step.doubt or "it overran")
                view = {"state": "in_doubt", "error": _plain(doubt)}
        if called.result is not None:
            view |= {"version": called.result.version} | self._result(called, inside)
        caller = orchestrator_of(called.saga.opener)
        return view | {
            "effects": [
                {
                    "step": step.id,
                    "state": effect.value,
                    "irreversible": step.node.irreversible,
                    "kept_by": self._keepers.get(step.id),
                }
                for step, effect in effects.items()
            ],
            "loops": [step.id for step in inside if is_loop(step) and loop_around(step) is caller],
        }

    def _result(self, called: _Made, inside: list[Step]) -> View:
        """An agent's own tool can also end with a message that tells the model to do otherwise."""
        assert called.result is not None
        result = self._data(called.result)
        is_own = bool(inside) and inside[0].node.role is Role.TOOL
        if not (is_own and isinstance(result, dict) and TOOL_OUTCOME in result):
            return {"result": result}
        outcome = result[TOOL_OUTCOME]
        problems = "; ".join(error["msg"] for error in outcome.get("errors", ()))
        if (message := outcome.get("message", problems or None)) is None:
            return {"result": result["value"]}
        failure = Failure(inside[0].node.stage, ErrorKind.EXCEPTION, message)
        return {"state": "failed", "error": _plain(failure)}

    def _data(self, value: Value) -> Any:
        return payloads.shown(self._tx, value)

    def _arguments(self, made: _Made) -> Any:
        return self._data(made.subcall.arguments)


def _blank_call(place: str, part: View | None) -> View:
    nothing = ("proposed", "refused_by", "reason", "approval", "result", "version", "error")
    return {
        "place": place,
        "tool": part and part["tool_name"],
        "arguments": _parsed(part["args"]) if part else {},
        "state": "not_made",
        **dict.fromkeys(nothing),
        **{key: [] for key in ("effects", "loops", "steps")},
    }


def _first_step(made: _Try) -> _Made | None:
    return made.get("check") or made.get("approval") or made.get("tool")


def _executions(tries: list[_Try]) -> list[_Try]:
    """A try that only asked for approval, or only got it, is one call with the try after it."""
    merged: list[_Try] = []
    for one in tries:
        last = merged[-1] if merged else {}
        has_asked = "tool" in last and loops.asks_for_approval(last["tool"].saga.failure)
        if has_asked or last.keys() == {"approval"}:
            merged[-1] = {kind: made for kind, made in last.items() if kind != "tool"} | one
        else:
            merged.append(one)
    return merged


def _state_of(made: _Made) -> str:
    if made.result is not None:
        return "done"
    if made.saga.failure:
        return "failed"
    return "stopped" if made.saga.outermost_halted() else "running"


def _plain(failure: Failure | None) -> View | None:
    return codec.plain(failure) if failure else None


def _joined(parts: list[View], kind: str) -> str:
    return "\n\n".join(part["content"] for part in parts if part["part_kind"] == kind)


def _text_of(content: Any) -> str:
    pieces = content if isinstance(content, list) else [content]
    return "\n".join(piece if isinstance(piece, str) else "[a file]" for piece in pieces)


def _parsed(arguments: Any) -> Any:
    """A model writes its arguments as text, which stays text unless it is a sound JSON object."""
    if not isinstance(arguments, str) or not arguments:
        return arguments or {}
    try:
        parsed = json.loads(arguments)
        json.dumps(parsed, allow_nan=False, ensure_ascii=False).encode()
    except (ValueError, RecursionError):
        return arguments
    return parsed if isinstance(parsed, dict) and _is_shallow(parsed, _DEEPEST) else arguments


def _is_shallow(data: Any, levels: int) -> bool:
    if not isinstance(data, dict | list):
        return True
    parts = data.values() if isinstance(data, dict) else data
    return levels > 0 and all(_is_shallow(part, levels - 1) for part in parts)


def _holds(sealed: Any, proposed: Any) -> bool:
    """Whether the sealed arguments are the proposed ones, but for defaults that were filled in."""
    if isinstance(sealed, dict) and isinstance(proposed, dict):
        return all(key in sealed and _holds(sealed[key], part) for key, part in proposed.items())
    if isinstance(sealed, list) and isinstance(proposed, list) and len(sealed) == len(proposed):
        return all(map(_holds, sealed, proposed))
    return bool(sealed == proposed)


def _has_values(values: list[Any], proposed: Any) -> bool:
    return isinstance(proposed, dict) and all(
        any(_holds(value, part) for value in values) for part in proposed.values()
    )
