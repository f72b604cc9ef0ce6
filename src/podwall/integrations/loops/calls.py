"""One tool call: the model proposes it, and plain code lets it out.

Its steps are a check, an approval and the tool, of which it makes only those that it needs. The
check seals the arguments, and the later steps take them from there. So what was checked is what is
approved, and what was approved is what runs, also after a crash or a deploy.
"""

import json
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

from pydantic_ai import RunContext, ToolFailed
from pydantic_ai.messages import TextPart, ToolCallPart, ToolReturnPart, UserPromptPart

from podwall.base.errors import ContractError, Fatal
from podwall.core.subcalls import NEEDS_APPROVAL
from podwall.define.functions import Input
from podwall.define.orchestrator import CallError
from podwall.integrations.loops.arguments import Arguments
from podwall.integrations.loops.run import AgentRun
from podwall.integrations.loops.steps import Verdict
from podwall.ledger import payloads
from podwall.work.calls.faults import storable
from podwall.work.calls.invocation import Invocation

OwnTool = Callable[[Arguments, bool], Awaitable[Any]]  # also told whether a person approved

_TURNS, _TURN_LENGTH = 6, 600  # how much of the conversation an approval shows
_REFUSAL_LENGTH = 2_000


@dataclass
class ToolCall:
    run: AgentRun
    ctx: RunContext[Any]
    name: str
    place: str

    def __post_init__(self) -> None:
        self._tool, self._steps = self.run.loop.tool_named(self.name), self.run.loop.steps
        self._callee = self._steps.tools[self._tool]
        self._is_stage = self._tool is not None and self._tool.wireable is not None
        self._versions: Mapping[str, int] = self._callee.versions

    @property
    def is_recorded(self) -> bool:
        return self._has("check") or self._has("tool")

    async def make(
        self, arguments: Arguments, own: OwnTool | None, *, needs_approval: bool = False
    ) -> Any:
        """Give the tool's result, or raise `ToolFailed` with what the model is to be told."""
        self._refuse_if_past()
        tool, is_approved, owners = self._tool, False, self._steps.approvals[None].label
        is_guarded = needs_approval or (tool is not None and bool(tool.check or tool.ask))
        is_guarded |= not self.run.execution.can_call(self._callee.label)
        if self._has("check") or (is_guarded and not self._has("tool")):
            verdict = await self._check(arguments, Verdict(ask=owners if needs_approval else None))
            if not self._has("tool"):
                (_, arguments, _), self._versions = await self.run.execution.arguments(
                    self._key("check")
                )
            if verdict.ask is not None:
                await self._approve(arguments, verdict.ask)
                is_approved = True
        try:
            return await self._call(arguments, own, is_approved)
        except CallError as error:
            if error.failure.message == NEEDS_APPROVAL and not is_approved:
                place = self.run.take(self.place.partition("+")[0], "call")
                return await replace(self, place=place).make(arguments, own, needs_approval=True)
            raise ToolFailed(_failure_for_model(error)) from None

    async def refuse(self, reason: str) -> None:
        """Put a refusal of the arguments on record, and raise it as `ToolFailed`.

        It returns only if the record says that they were accepted, by earlier code.
        """
        self._refuse_if_past()
        if self._has("check") or not self._has("tool"):
            # The reply has the arguments, which may be no JSON at all.
            await self._check({}, Verdict(storable(reason, _REFUSAL_LENGTH)))

    async def _approve(self, arguments: Arguments, label: str) -> None:
        """Return once a person has approved the call, or else raise `ToolFailed`."""
        shown: Arguments = {}
        if not self._has("approval"):
            given = {one.name: self._given_json(one) for one in self._given()}
            shown = {"tool": self.name, "arguments": arguments, "turns": _latest_turns(self.ctx)}
            shown |= {"given": given} if given else {}
        callee = replace(self._steps.approvals[None], label=label)
        answer = await self.run.call(self._key("approval"), callee, [shown], tool=self.name)
        if not answer.approved:
            raise ToolFailed(f"The call was not approved, and was not made. {answer.note}".strip())

    def seal_arguments(self, values: Arguments) -> Arguments:
        """The model's arguments for a stage, with defaults, as JSON. Raises `ContractError`."""
        sealed = {}
        for one in self._callee.inputs:
            if one not in self._given():
                try:
                    value = values.get(one.name, one.default)
                    sealed[one.name] = json.loads(one.contract.seal(value).raw)
                except ContractError as error:
                    raise ContractError(
                        f"'{one.name}' is no valid {one.contract.name}: {error}"
                    ) from None
        return sealed

    async def _check(self, arguments: Arguments, known: Verdict) -> Verdict:
        try:
            verdict: Verdict = await self.run.call(
                self._key("check"),
                self._steps.check,
                [self.name, arguments, known],
                body=self._judge,
                tool=self.name,
                versions=self._versions,
            )
        except CallError as error:
            reason = f"its check failed: {error.failure.message}"
            raise ToolFailed(f"The call was refused, and was not made: {reason}") from None
        if verdict.refusal is not None:
            raise ToolFailed(f"The call was refused, and was not made: {verdict.refusal}")
        return verdict

    async def _judge(self, name: str, arguments: Arguments, known: Verdict) -> Verdict:
        """The body of the check's step. Whatever it raises refuses the call."""
        tool, approval = self._tool, known.ask
        if known.refusal is not None:
            return known
        if tool is not None and tool.check is not None:
            reason = await _result_of(tool.check, self._parameters(arguments))
            if isinstance(reason, str):
                return Verdict(storable(reason, _REFUSAL_LENGTH) or "No reason was given.")
            if reason is not None:
                raise Fatal(f"check= must return None or a reason as text, not {reason!r:.60}.")
        if tool is not None and tool.ask is not None:
            asks = not tool.ask_when or await _result_of(tool.ask_when, self._parameters(arguments))
            if asks not in (True, False):
                raise Fatal(f"ask_when= must return True or False, not {asks!r:.60}.")
            approval = self._steps.approvals[tool].label if asks else approval
        if not all(map(self.run.execution.can_call, filter(None, (self._callee.label, approval)))):
            return Verdict("This run began before the tool was set up as it is now.")
        return Verdict(ask=approval)

    async def _call(self, arguments: Arguments, own: OwnTool | None, is_approved: bool) -> Any:
        values: list[Any] = []
        if not self._has("tool"):
            try:
                values = self._parameters(arguments)
            except ContractError as error:
                await self.run.execution.diverge(f"cannot read a call of '{self.name}': {error}")
        body = None if own is None else lambda _, recorded: own(recorded, is_approved)
        return await self.run.call(
            self._key("tool"), self._callee, values, body=body, tool=self.name
        )

    def _parameters(self, arguments: Arguments) -> list[Any]:
        """What a check and the tool take. Each gets copies of its own."""
        if not self._is_stage:
            return [self.name, json.loads(json.dumps(arguments))]

        def value_of(one: Input) -> Any:
            if one in self._given():
                return self.run.given(one.name)
            if one.name not in arguments and one.required:
                raise ContractError(f"it has no '{one.name}'")
            if one.name not in arguments:
                return one.default
            return one.contract.read(payloads.compact(arguments[one.name]), self._versions)

        return [value_of(one) for one in self._callee.inputs]

    def _given(self) -> list[Input]:
        return [one for one in self._callee.inputs if self._tool and one.name in self._tool.given]

    def _given_json(self, one: Input) -> Any:
        return json.loads(one.contract.seal(self.run.given(one.name), require=False).raw)

    def _refuse_if_past(self) -> None:
        """Today's code may let a call through that the run went on without."""
        if self.run.is_past and not self.is_recorded:
            raise ToolFailed("The call was not made.")

    def _key(self, kind: str) -> str:
        return f"{self.place}/{kind}"

    def _has(self, kind: str) -> bool:
        return self.run.has(self._key(kind))


async def _result_of(fn: Callable[..., Any], arguments: list[Any]) -> Any:
    invocation = Invocation(fn, arguments)
    try:
        await invocation.wait()
    finally:
        invocation.cancel()
    if invocation.error is not None:
        raise invocation.error
    return invocation.result


def _failure_for_model(error: CallError) -> str:
    fate = (
        "It may have had its effect all the same."
        if error.may_have_happened
        else "It has no effect."
    )
    return f"The call failed: {error.failure.message.rstrip('.')}. {fate}"


def _latest_turns(ctx: RunContext[Any]) -> list[dict[str, str]]:
    """They follow the prompt, which says what the call is for."""
    turns = []
    own = [message for message in ctx.messages if message.run_id == ctx.run_id] or ctx.messages
    messages = [*own[:1], *own[1:][-_TURNS:]]
    for part in (part for message in messages for part in message.parts):
        match part:
            case UserPromptPart(content=content):
                pieces = [content] if isinstance(content, str) else content
                turns.append(
                    ("user", " ".join(p if isinstance(p, str) else "[a file]" for p in pieces))
                )
            case TextPart():
                turns.append(("model", part.content))
            case ToolCallPart():
                turns.append(("model", f"{part.tool_name}({part.args_as_json_str()})"))
            case ToolReturnPart():
                turns.append(("tool", f"{part.tool_name}: {part.model_response_str()}"))
    shown = [*turns[:1], *turns[1:][-_TURNS:]]
    return [{"from": who, "text": storable(text, _TURN_LENGTH)} for who, text in shown]
