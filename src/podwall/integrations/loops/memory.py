"""A conversation: the messages that a loop begins with, and those that it leaves.

A loop that ends stores its new messages. Their long parts are in the ledger already, as the results
of its steps, so the stored messages only point there. If a loop was undone, its messages would tell
of effects that are gone, so they are made anew from what stands.
"""

from collections.abc import Iterator, Sequence
from typing import Any

from pydantic_ai.messages import ModelMessage, ModelMessagesTypeAdapter

from podwall.core.events import Inherited
from podwall.core.graph import Path
from podwall.core.state import Step
from podwall.core.subcalls import Remembered
from podwall.core.values import Value
from podwall.define.contracts import Payload
from podwall.investigate.effects import GONE, effects_of
from podwall.investigate.transcript import View, is_loop, transcripts
from podwall.ledger import history, origins, payloads
from podwall.ledger.analysis import RunAnalysis, orchestrator_of
from podwall.ledger.queues import places
from podwall.ledger.sql import Tx
from podwall.work.orchestrators.agent import AgentExecution

_FIELDS = ("content", "args")  # of a part: those that may be long
_ELSEWHERE = "podwall_stored"  # in a part: the digest and path of each field that it lacks
_SHORT = 100  # bytes, about those of a pointer


async def recall(execution: AgentExecution) -> list[ModelMessage]:
    node = execution.node

    def read(tx: Tx, run_id: str) -> list[ModelMessage]:
        earlier = places.remembered_by(tx, run_id, node.remember)
        found = [message for one in earlier for message in _left_by(tx, one, node.function)]
        return ModelMessagesTypeAdapter.validate_python(found)

    return await execution.read_past(read) if node.remember else []


async def keep(execution: AgentExecution, messages: Sequence[ModelMessage]) -> None:
    """Instructions and system prompts are left out, so that later runs have today's."""
    stored = {
        payloads.compact(part): [value.digest, [*value.path, *path]]
        for value, data in await execution.results()
        for path, part in _long_parts(data)
    }
    plain = ModelMessagesTypeAdapter.dump_python(list(messages), mode="json")
    for message in plain:
        message.pop("instructions", None)
        message["parts"] = [one for one in message["parts"] if one["part_kind"] != "system-prompt"]
        for part in message["parts"]:
            for name in _FIELDS:
                text = payloads.compact(part.get(name))
                if len(text) > _SHORT and text in stored:
                    part.setdefault(_ELSEWHERE, {})[name] = stored[text]
                    del part[name]
        for fields in (message, *message["parts"]):
            for name in [name for name in fields if fields[name] is None and name not in _FIELDS]:
                del fields[name]
    execution.remembered = Payload.of(payloads.compact(plain))


def _long_parts(result: Any) -> Iterator[tuple[Path, Any]]:
    """What a message may quote of a prompt, a tool's result or a model's reply."""
    yield (), result
    if not isinstance(result, dict):
        return
    for wrapper in ("value", "response"):
        if wrapper in result:
            yield from (((wrapper, *path), part) for path, part in _long_parts(result[wrapper]))
    for index, part in enumerate(result["parts"] if isinstance(result.get("parts"), list) else ()):
        if isinstance(part, dict):
            yield from ((("parts", index, name), part[name]) for name in _FIELDS if name in part)


def _left_by(tx: Tx, run_id: str, name: str | None) -> Iterator[View]:
    """The messages of one run's loops of that name."""
    past = history.load(tx, run_id)
    kept = {e.event.step: e.event.digest for e in past.entries if isinstance(e.event, Remembered)}
    undone = _undone_since(tx, run_id) if "correlation" in past.state.links else set()
    views: dict[str, View] = {}
    for step in past.state.steps.values():
        if not is_loop(step) or step.node.function != name:
            continue
        is_intact = step.result is not None and step.frame.saga.outermost_halted() is None
        is_intact = is_intact and not undone
        if is_intact and step.id in kept:
            yield from _expanded(tx, payloads.data(tx, kept[step.id]))
            continue
        views = views or {view["step"]: view for view in transcripts(tx, RunAnalysis(past))}
        yield from _what_stands(tx, step, views[step.id], run_id, undone)
        if is_intact and (
            text := "".join(one["text"] or "" for one in views[step.id]["replies"][-1:])
        ):
            yield _message("response", part_kind="text", content=text)  # it did not remember then


def _undone_since(tx: Tx, run_id: str) -> set[str]:
    """The steps of a completed delivery that the undo run of its correlation has taken back."""
    undone: set[str] = set()
    for other, _ in origins.copies_of(tx, [run_id]):
        past = history.load(tx, other)
        gone = {step.id for step, state in effects_of(RunAnalysis(past)).items() if state in GONE}
        for event in (entry.event for entry in past.entries):
            if isinstance(event, Inherited) and event.origin and event.step in gone:
                undone.update([event.origin[1]] if event.origin[0] == run_id else ())
    return undone


def _expanded(tx: Tx, messages: list[View]) -> list[View]:
    for part in (part for message in messages for part in message["parts"]):
        for name, (digest, path) in part.pop(_ELSEWHERE, {}).items():
            part[name] = payloads.data(tx, Value(digest=digest, path=tuple(path)))
    return messages


def _what_stands(tx: Tx, step: Step, view: View, run_id: str, undone: set[str]) -> Iterator[View]:
    """The prompt, and the tool calls that were made and not undone."""
    loop = orchestrator_of(step)
    assert loop is not None
    prompt = next(
        (loop.results.get(one.index) for one in loop.subcalls if one.key == "0/prompt"), None
    )
    if prompt is None:
        return
    yield _message("request", part_kind="user-prompt", content=payloads.data(tx, prompt))
    for call in (call for reply in view["replies"] for call in reply["calls"]):
        standing = [
            one for one in call["effects"] if one["state"] not in GONE and one["step"] not in undone
        ]
        if not (standing or (call["state"] == "done" and not call["effects"])):
            continue
        result = call["result"]
        if call["state"] != "done":
            result = "The call gave no result. It may have had its effect all the same."
        elif len(standing) < len(call["effects"]):
            result = {"result": result, "note": "Part of this call has been undone since."}
        # Models reuse their ids, and providers limit their length and their characters.
        named = {
            "tool_name": call["tool"],
            "tool_call_id": f"call_{places.key_of(run_id, call['steps'])[:24]}",
        }
        arguments = call["arguments"] if isinstance(call["arguments"], dict) else call["proposed"]
        yield _message(
            "response",
            part_kind="tool-call",
            args=arguments if isinstance(arguments, dict) else {},
            **named,
        )
        yield _message("request", part_kind="tool-return", content=result, **named)


def _message(kind: str, **part: Any) -> View:
    return {"kind": kind, "parts": [part]}
