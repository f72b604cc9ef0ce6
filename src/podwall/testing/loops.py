"""A fake model for an agent loop. This file is imported late, since it needs pydantic-ai."""

import inspect
import json
import re
from collections.abc import AsyncIterator, Callable, Iterator
from typing import Any, NamedTuple

from jsonschema import Draft202012Validator
from pydantic_ai.messages import (
    ModelMessage,
    ModelResponse,
    RetryPromptPart,
    TextPart,
    ToolCallPart,
    ToolReturnPart,
    UserPromptPart,
)
from pydantic_ai.models.function import AgentInfo, DeltaToolCall, FunctionModel
from pydantic_ai.toolsets import FunctionToolset
from pydantic_core import to_jsonable_python

from podwall.work.programs import name_of_key

Part = TextPart | ToolCallPart


class FakeModel(FunctionModel):
    """`fake` gets what the model has just been told, and gives a reply as `script` takes it.

    The names of tools that it calls, though they were not offered, are added to `unoffered`.
    """

    def __init__(self, fake: Callable[[list[Any]], Any], unoffered: set[str]) -> None:
        super().__init__(self._reply, stream_function=self._stream, model_name="scripted")
        self._fake, self._unoffered = fake, unoffered

    async def _reply(self, messages: list[ModelMessage], info: AgentInfo) -> ModelResponse:
        told = (UserPromptPart, ToolReturnPart, RetryPromptPart)
        reply = self._fake([part.content for part in messages[-1].parts if isinstance(part, told)])
        response = ModelResponse(_parts(await reply if inspect.isawaitable(reply) else reply, info))
        offered = {tool.name for tool in (*info.function_tools, *info.output_tools)}
        self._unoffered |= {call.tool_name for call in response.tool_calls} - offered
        return response

    async def _stream(self, messages: list[ModelMessage], info: AgentInfo) -> AsyncIterator[Any]:
        for index, part in enumerate((await self._reply(messages, info)).parts):
            if isinstance(part, ToolCallPart):
                yield {index: DeltaToolCall(part.tool_name, part.args_as_json_str())}
            elif isinstance(part, TextPart):
                yield part.content


def tool_names(agent: Any) -> set[str] | None:
    """Those of the agent's own tools, or None if some are known only during a run."""
    if not all(isinstance(one, FunctionToolset) for one in agent.toolsets):
        return None
    return {name for one in agent.toolsets for name in one.tools}


def _parts(reply: Any, info: AgentInfo) -> list[Part]:
    items = reply if isinstance(reply, list) and any(map(_is_call, reply)) else [reply]
    return [_part(item, info, is_alone=len(items) == 1) for item in items]


def _is_call(item: object) -> bool:
    match item:
        case tuple((name, dict())):
            return isinstance(name, str) or callable(name)
    return False


def _part(item: Any, info: AgentInfo, *, is_alone: bool) -> Part:
    if _is_call(item):
        what, arguments = item
        name = name_of_key(what)
        if not isinstance(what, str):  # a stage is offered without the signs that providers refuse
            name = re.sub(r"[^A-Za-z0-9_-]", "_", name)
        return ToolCallPart(name, to_jsonable_python(arguments))
    takes_text = info.allow_text_output and info.model_request_parameters.output_object is None
    if isinstance(item, str) and (takes_text or not is_alone):
        return TextPart(item)
    data = to_jsonable_python(item)

    def fit(form: _Form) -> tuple[bool, bool]:
        return Draft202012Validator(form.schema).is_valid(form.data), form.title == type(
            item
        ).__name__

    best = max(_forms(data, info), key=fit, default=_Form(None, None, {}, data))
    text = json.dumps(best.data)
    return TextPart(text) if best.tool is None else ToolCallPart(best.tool, text)


class _Form(NamedTuple):
    """One way to write an output. An agent has one for each of its output types."""

    tool: str | None  # None if the output is given as text
    title: str | None  # the name of its type
    schema: dict[str, Any]
    data: Any


def _forms(data: Any, info: AgentInfo) -> Iterator[_Form]:
    for tool in info.output_tools:
        schema, key = tool.parameters_json_schema, tool.outer_typed_dict_key
        yield _Form(tool.name, schema.get("title"), schema, {key: data} if key else data)
    if output := info.model_request_parameters.output_object:
        schema = output.json_schema
        members = schema.get("properties", {}).get("result", {}).get("anyOf", ())
        kinds = [one.get("properties", {}).get("kind", {}).get("const") for one in members]
        for inner in (data, {"response": data}):  # pydantic-ai wraps what is no object
            yield _Form(None, None, schema, inner)
            for kind in filter(None, kinds):
                yield _Form(None, kind, schema, {"result": {"kind": kind, "data": inner}})
