"""The callees of an agent loop, and the values that their steps take and give.

The ledger keeps these values, and `investigate/transcript.py` reads them, so their shapes stay.
"""

import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

from pydantic import BaseModel, ConfigDict, StrictBool

from podwall.core.graph import Node, NodeKind, Role
from podwall.core.subcalls import TOOL_OUTCOME
from podwall.define.builder import Builder
from podwall.define.contracts import Contract
from podwall.define.functions import Callee, Function, Input, is_async, positional_count
from podwall.define.orchestrator import callee_of
from podwall.define.refs import Ref
from podwall.define.stage import Stage, StageOptions, stage_of
from podwall.define.wiring import Wireable
from podwall.integrations.loops.tools import Tool
from podwall.work.orchestrators.agent import run_body

if TYPE_CHECKING:
    from podwall.integrations.models.runner import Runner

_CALL = (Input("name", Contract.of(str)), Input("arguments", Contract.of(dict[str, Any])))


@dataclass(frozen=True)
class Verdict:
    """What plain code says of a call."""

    refusal: str | None = None
    ask: str | None = None  # the label of the approval that it needs


class Approval(BaseModel):
    """Whether the call may go out. The model is told the note of a refusal."""

    model_config = ConfigDict(extra="forbid")

    approved: StrictBool
    note: str = ""


class _Question(Wireable[Approval, dict[str, Any]]):
    """An `ask`, whose owner may be left to the pipeline. The core adds the tool's name to it."""

    def __init__(self, loop: str, owner: str | None, timeout: float | None) -> None:
        self.name, self._loop, self._owner, self._timeout = f"{loop}.approval", loop, owner, timeout

    def _parameters(self) -> tuple[Input, ...]:
        return (Input("call", Contract.of(dict[str, Any])),)

    def _wire(self, refs: tuple[Ref[Any], ...]) -> Ref[Any]:
        builder, contract = Builder.current(self.name), Contract.of(Approval)
        silence = Approval(approved=False, note="Nobody answered in time.")
        node = Node(
            builder.new_id(self.name),
            self.name,
            NodeKind.ASK,
            inputs=builder.wire(self._parameters(), refs, self.name),
            contract=builder.contract_key(contract),
            timeout=self._timeout,
            owner=self._owner,
            text=f"May '{self._loop}' call",
            default=None if self._timeout is None else contract.seal(silence).raw.decode(),
            role=Role.APPROVAL,
        )
        return builder.add(node, Approval)


class Steps:
    """All that one loop may call. Stored graphs and records name these by their labels."""

    def __init__(self, loop: str, tools: Sequence[Tool], per_request: StageOptions) -> None:
        self._loop = loop
        self.tools: dict[Tool | None, Callee] = {one: self._tool(one) for one in tools}
        self.tools[None] = self._in_agent("tool", Role.TOOL, _CALL)
        self.prompt = self._in_agent("prompt", Role.PROMPT)
        self.listing = self._in_agent("tools", Role.LISTING)
        self.request = self._in_agent("model", Role.REQUEST, options=per_request)
        # What is known beforehand is an input, since the step may run in an agent that replays.
        known = Input("known", Contract.of(Verdict))
        guards = self._guards_of(tools)
        self.check = self._in_agent("check", Role.CHECK, (*_CALL, known), Verdict, text=guards)
        self.operation = self._in_agent("operation", Role.OPERATION)
        # Under None: for a tool that nothing describes, and for one that the agent wants approved.
        self.approvals: dict[Tool | None, Callee] = {
            one: callee_of(f"{loop}.approval.{one.name}", _Question(loop, one.ask, one.ask_timeout))
            for one in tools
            if one.ask
        }
        self.approvals[None] = callee_of(f"{loop}.approval", _Question(loop, None, None))

    def callees(self) -> tuple[Callee, ...]:
        """In the order in which a call meets them, which is also that of a dry run."""
        first = (self.prompt, self.listing, self.request, self.check)
        return (*first, *self.approvals.values(), *self.tools.values(), self.operation)

    def _tool(self, tool: Tool) -> Callee:
        if tool.wireable is not None:
            return callee_of(tool.wireable.name, tool.wireable)
        return self._in_agent(f"tool.{tool.name}", Role.TOOL, _CALL, options=tool.options)

    def _in_agent(
        self,
        name: str,
        role: Role,
        inputs: tuple[Input, ...] = (),
        output: Any = Any,
        options: StageOptions | None = None,
        text: str | None = None,
    ) -> Callee:
        name = f"{self._loop}.{name}"
        function = Function(name, run_body, inputs, Contract.of(output), role=role)
        stage = stage_of(function, options or {})
        if undo := stage._function.compensate:  # whose signature `stage_of` has checked by now
            stage = stage_of(function, {**(options or {}), "compensate": _given_plain_result(undo)})
        if text is not None:
            stage = Stage(stage._function, replace(stage._alternatives[0][0], text=text))
        return callee_of(name, stage)

    def _guards_of(self, tools: Sequence[Tool]) -> str | None:
        """For drawings: what guards each tool, as JSON by the label of its block."""
        guards = {
            self.tools[one].label: {
                "given": list(one.given),
                "check": one.check is not None,
                "ask_when": one.ask_when is not None,
            }
            for one in tools
            if one.given or one.check or one.ask_when
        }
        return json.dumps(guards, sort_keys=True) if guards else None


@dataclass(frozen=True, eq=False)
class Definition:
    """What every run of one loop shares."""

    runner: "Runner"
    prompt: Callable[..., Any]
    deps: Callable[..., Any] | None
    inputs: tuple[Input, ...]
    tools: tuple[Tool, ...]
    steps: Steps

    def tool_named(self, name: str) -> Tool | None:
        """What describes the tool that the model calls `name`, if anything does."""
        exact = (one for one in self.tools if one.name == name)
        return next(exact, None) or next((one for one in self.tools if one.matches(name)), None)


def _given_plain_result(undo: Callable[..., Any]) -> Callable[..., Any]:
    """A compensation gets what the tool returned, also where the ledger has more than that."""

    def call(result: Any, name: str, arguments: dict[str, Any]) -> Any:
        if isinstance(result, dict) and TOOL_OUTCOME in result:
            result = result["value"]
        return undo(*(result, name, arguments)[: positional_count(undo)[1]])

    async def call_async(result: Any, name: str, arguments: dict[str, Any]) -> Any:
        return await call(result, name, arguments)

    return call_async if is_async(undo) else call
