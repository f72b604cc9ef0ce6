"""A script in a model's place, so that the example runs offline. It understands nothing.

It looks up the ticket's orders, refunds the delivered ones, sends one e-mail, and ends. If a
message names no order, it takes those that were last named in the conversation.
"""

import asyncio
import os
import re
from collections.abc import AsyncIterator

from pydantic_ai.messages import (
    ModelMessage,
    ModelResponse,
    TextPart,
    ToolCallPart,
    ToolReturnPart,
    UserPromptPart,
)
from pydantic_ai.models.function import AgentInfo, DeltaToolCall, DeltaToolCalls, FunctionModel
from shop import Order

SECONDS_PER_WORD = 0.05


def reply(messages: list[ModelMessage], info: AgentInfo) -> ModelResponse:
    parts = [part for message in messages for part in message.parts]
    prompts = {at: str(p.content) for at, p in enumerate(parts) if isinstance(p, UserPromptPart)}
    subject, _, customer = prompts[max(prompts)].partition(":\n")[0].rpartition(", from ")
    results = [part for part in parts[max(prompts) :] if isinstance(part, ToolReturnPart)]
    called = {part.tool_name for part in results}

    mentions = (re.findall(r"\b[A-Z]\d+\b", prompt) for prompt in reversed(prompts.values()))
    named = list(dict.fromkeys(next(filter(None, mentions), [])))
    if named and not called:
        calls = [ToolCallPart("look_up_order", {"order": order}) for order in named]
        return ModelResponse([TextPart("I will look at the orders."), *calls])

    orders = [part.content for part in results if isinstance(part.content, Order)]
    delivered = [order for order in orders if order.status == "delivered"]
    if delivered and "refund" not in called:
        refunds = [{"order": order.id, "euros": order.euros} for order in delivered]
        return ModelResponse([ToolCallPart("refund", arguments) for arguments in refunds])

    outcomes = [str(part.content) for part in results if part.tool_name == "refund"]
    summary = " ".join(outcomes) or "Nothing was refunded."
    if "send_email" not in called:
        mail = {"to": customer, "subject": subject, "text": summary}
        return ModelResponse([ToolCallPart("send_email", mail)])
    return ModelResponse([TextPart(summary)])


async def stream(
    messages: list[ModelMessage], info: AgentInfo
) -> AsyncIterator[str | DeltaToolCalls]:
    if log := os.environ.get("SUPPORT_REQUEST_LOG"):
        with open(log, "a") as file:
            print(f"{len(messages)} messages", file=file)
    for index, part in enumerate(reply(messages, info).parts):
        if isinstance(part, ToolCallPart):
            yield {index: DeltaToolCall(part.tool_name, part.args_as_json_str())}
        elif isinstance(part, TextPart):
            for word in re.findall(r"\S+\s*", part.content):
                await asyncio.sleep(SECONDS_PER_WORD)
                yield word


MODEL = FunctionModel(stream_function=stream, model_name="scripted")
