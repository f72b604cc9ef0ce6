"""A model that follows a script, and what tests want to know of it."""

import json

from pydantic_ai.messages import ModelResponse, TextPart, ToolCallPart, ToolReturnPart
from pydantic_ai.models.function import DeltaToolCall, FunctionModel
from pydantic_ai.usage import RequestUsage

from podwall import Ref, agent_loop, pipeline


def call(name, arguments=None, id=None, **more):
    """One tool call. `arguments` may be raw text."""
    return name, more if arguments is None else arguments, id


class Script(FunctionModel):
    """Each reply is text, a call, a list of calls, or a function of the messages that gives one.

    The place in the script follows from the history, so any process can go on. The last reply
    repeats.
    """

    def __init__(self, *replies, on_request=None):
        super().__init__(self._reply, stream_function=self._stream, model_name="scripted")
        self.replies, self.on_request = replies, on_request
        self.requests, self.offered, self.messages = [], [], []

    @property
    def told(self):
        """The results of tool calls in the latest request."""
        parts = (part for message in self.messages for part in message.parts)
        return [part.content for part in parts if isinstance(part, ToolReturnPart)]

    async def _reply(self, messages, info):
        number = sum(isinstance(message, ModelResponse) for message in messages)
        self.requests.append(number)
        self.messages, self.offered = messages, info.function_tools
        if self.on_request:
            self.on_request(number)
        reply = self.replies[min(number, len(self.replies) - 1)]
        reply = reply(messages) if callable(reply) else reply
        if isinstance(reply, ModelResponse):
            return reply
        parts = [
            TextPart(one)
            if isinstance(one, str)
            else ToolCallPart(one[0], one[1], tool_call_id=one[2] or f"c{number}-{index}")
            for index, one in enumerate(reply if isinstance(reply, list) else [reply])
        ]
        return ModelResponse(parts, usage=RequestUsage(input_tokens=100, output_tokens=10))

    async def _stream(self, messages, info):
        for index, part in enumerate((await self._reply(messages, info)).parts):
            if isinstance(part, TextPart):
                yield part.content
            else:
                arguments = json.dumps(part.args)
                yield {
                    index: DeltaToolCall(part.tool_name, arguments, tool_call_id=part.tool_call_id)
                }


def as_given(text: str) -> str:
    return text


def around(agent, tokens=None, **options):
    """A pipeline of one loop, named "loop", on a text."""
    loop = agent_loop(agent, **{"name": "loop", "prompt": as_given, "at_most": 8} | options)

    @pipeline(owner="desk", tokens=tokens)
    def whole(text: Ref[str]):
        return loop(text)

    return whole


async def approve(runtime, run, approved=True):
    """Answer the run's first question, and give the run when it next rests."""
    question = next(item for item in await runtime.inbox() if item.kind == "question")
    await runtime.answer(question.id, {"approved": approved}, by="test")
    return await runtime.wait(run.id)
