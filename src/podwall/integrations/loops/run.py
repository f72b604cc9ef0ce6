"""One run of a loop's agent: the key of each call, and the calls that are no tool's.

A key is a place and a kind. The place "3" is the model's fourth request and its reply, and "3.0"
the first tool call in that reply. A place that makes one kind of call again gets "+1", and so on.
No key uses the ids that a model gives its calls, since models reuse those.
"""

import json
from collections import Counter
from collections.abc import Awaitable, Callable, Sequence
from typing import Any

from pydantic_ai import RunContext
from pydantic_ai.exceptions import ModelAPIError
from pydantic_ai.messages import (
    ModelMessagesTypeAdapter,
    ModelRequest,
    ModelResponse,
    UserPromptPart,
)
from pydantic_ai.models import Model

from podwall.core.subcalls import OTHER_TOOLS
from podwall.core.values import ErrorKind
from podwall.define.functions import Callee
from podwall.define.orchestrator import CallError
from podwall.integrations.loops import private
from podwall.integrations.loops.steps import Definition
from podwall.integrations.models import call_optional
from podwall.integrations.models.faults import translate
from podwall.integrations.models.meter import Metering
from podwall.integrations.models.pieces import Pieces
from podwall.work.calls.faults import Fault
from podwall.work.orchestrators.agent import AgentExecution

_OWN_LIMIT, _CUT_AT = "podwall_own_limit", "podwall_cut_at"
_WAS_DICT = "podwall_dict"  # of a tool call, whose arguments are sealed as text
_REQUIRED = ("content", "args")  # of a part, even where they are null


class RequestFailed(ModelAPIError):
    """A request's failure as a pydantic-ai error, so that the agent can try its next model."""

    def __init__(self, model: str, error: CallError) -> None:
        super().__init__(model, error.failure.message)
        self.error = error


class AgentRun:
    def __init__(self, loop: Definition, execution: AgentExecution, values: Sequence[Any]) -> None:
        self.loop, self.execution = loop, execution
        self.metering = Metering(by_endpoint=loop.runner.by_endpoint)
        self.models: dict[str, Model] = {}
        self.requests = 0  # made so far
        self.indexes: dict[str, int] = {}  # of the latest reply's tool calls, by their ids
        self.listing: dict[str, Any] = {}  # the tools that the model is offered, as last sealed
        self.other_tools: dict[str, str] = {}  # those beside the listing: see `OTHER_TOOLS`
        self.needs_approval: set[str] = set()  # by the agent's own wish: tools' names, and places
        self._uses: Counter[tuple[str, str]] = Counter()
        self._latest: dict[str, str] = {}  # the key of each place's latest call
        self._latest_own = ""  # that of the latest call which is no tool's
        given = {name for tool in loop.tools for name in tool.given}
        values = [*values, *(one.default for one in loop.inputs[len(values) :])]
        # As JSON, so that no prompt, check or tool can change what a later call is given.
        self._given = {
            one.name: (one.contract, one.contract.seal(value, require=False).raw)
            for one, value in zip(loop.inputs, values, strict=True)
            if one.name in given
        }

    @property
    def is_past(self) -> bool:
        """Whether the record goes on to a later request. Nothing new may happen before that."""
        return self.has(f"{self.requests}/request")

    def has(self, key: str) -> bool:
        return key in self.execution.recorded

    def given(self, name: str) -> Any:
        contract, raw = self._given[name]
        return contract.read(raw, contract.versions)

    def place_of(self, call_id: str | None) -> str:
        """That of a tool call, or else of the latest reply. Only a hook makes up an id."""
        reply = str(self.requests - 1)
        return reply if call_id is None else f"{reply}.{self.indexes.get(call_id, f'({call_id})')}"

    def peek(self, place: str, kind: str) -> str:
        """The place, as it is written in the key of its next call of this kind."""
        uses = self._uses[place, kind]
        return f"{place}+{uses}" if uses else place

    def take(self, place: str, kind: str) -> str:
        taken = self.peek(place, kind)
        self._uses[place, kind] += 1
        return taken

    async def call(
        self, key: str, callee: Callee, values: Sequence[object] = (), **how: Any
    ) -> Any:
        """Make a call, as `AgentExecution.call` does, and work out which calls led to it."""
        place = key.partition("/")[0].partition("+")[0]
        if "." in place:
            after = [self._latest.get(place, self._latest_own)]
            self._latest[place] = key
        else:
            after = [*self._latest.values()] or [self._latest_own]
            self._latest, self._latest_own = {}, key
        return await self.execution.call(key, callee, values, after=after, **how)

    async def prompt(self, values: Sequence[Any]) -> Any:
        async def body() -> Any:
            prompt = await call_optional(self.loop.prompt, values)
            self.loop.runner.check_prompt(prompt)
            request = ModelRequest([UserPromptPart(prompt)])
            return ModelMessagesTypeAdapter.dump_python([request], mode="json")[0]["parts"][0][
                "content"
            ]

        content = await self.call("0/prompt", self.loop.steps.prompt, body=body)
        part = {"part_kind": "user-prompt", "content": content}
        [request] = ModelMessagesTypeAdapter.validate_python([{"kind": "request", "parts": [part]}])
        assert isinstance(request.parts[0], UserPromptPart)
        return request.parts[0].content

    async def request(
        self, model: str, send: Callable[[], Awaitable[Any]], asked: private.Request | None
    ) -> Any:
        """The reply as JSON. The step has no inputs, so the history is never stored again."""
        number, at_most = self.requests, self.execution.node.bound
        if number >= at_most:
            message = f"It gave no output in at_most={at_most:,} model requests."
            await self.execution.stop(Fault(ErrorKind.LIMIT, message, fatal=True))
        self.requests += 1

        async def body() -> Any:
            try:
                result = await send()
            except Exception as error:
                if (ours := translate(error)) is error:
                    raise
                raise ours from error
            self._prepare_reply(result.get("response", result))
            return result

        key = f"{number}/request"
        early = self.metering.reserver.early(*asked) if asked and not self.has(key) else None
        try:
            result = await self.call(key, self.loop.steps.request, body=body, with_start=early)
        except CallError as error:
            raise RequestFailed(model, error) from None
        self._restore_reply(result.get("response", result))
        return result

    async def operation(self, ctx: RunContext[Any] | None, name: str, body: Any) -> Any:
        place = self.take(self.place_of(ctx.tool_call_id if ctx else None), name)
        return await self.call(f"{place}/operation/{name}", self.loop.steps.operation, body=body)

    def begin_tool_calls(self, reply: ModelResponse) -> None:
        self.indexes = {call.tool_call_id: index for index, call in enumerate(reply.tool_calls)}

    def _prepare_reply(self, reply: dict[str, Any]) -> None:
        """Make it ready to be sealed: with an id for each call, and what a replay cannot know."""
        calls = [part for part in reply["parts"] if part["part_kind"] == "tool-call"]
        taken, seen = {call["tool_call_id"] for call in calls}, set()
        for index, call in enumerate(calls):
            if call["tool_call_id"] in seen:
                while call["tool_call_id"] in taken:
                    call["tool_call_id"] += f"_{index}"
                taken.add(call["tool_call_id"])
            seen.add(call["tool_call_id"])
            if isinstance(call["args"], dict):
                # The ledger sorts keys, and their order may matter to the tool: in a sort, say.
                text = json.dumps(call["args"], ensure_ascii=False)
                if text != json.dumps(call["args"], ensure_ascii=False, sort_keys=True):
                    call |= {"args": text, _WAS_DICT: True}
        for fields in (reply, *reply["parts"]):  # half of a short reply is fields that are not set
            for name in [name for name in fields if fields[name] is None and name not in _REQUIRED]:
                del fields[name]
        reply["usage"] = {name: count for name, count in reply["usage"].items() if count}
        if others := self.other_tools.keys() & {call["tool_name"] for call in calls}:
            reply[OTHER_TOOLS] = {name: self.other_tools[name] for name in others}
        if reply.get("finish_reason") == "length":
            reply |= {_OWN_LIMIT: self.metering.own_limit, _CUT_AT: self.metering.cut_at}
            if self.loop.runner.stream and self.metering.own_limit is None:
                Pieces(self.loop.runner.name).withdraw_reply()

    def _restore_reply(self, reply: dict[str, Any]) -> None:
        """Take out again what `_prepare_reply` has added."""
        self.metering.own_limit = reply.pop(_OWN_LIMIT, None)
        reply.pop(OTHER_TOOLS, None)
        self.metering.cut_at = reply.pop(_CUT_AT, None)
        for part in reply["parts"]:
            if part.pop(_WAS_DICT, False):
                part["args"] = json.loads(part["args"])
