"""A script in a model's place, so that the example runs offline. It understands nothing.

It looks up the ticket's orders, refunds the delivered ones, sends one e-mail, and ends.
"""

import re

from pydantic_ai.messages import (
    ModelMessage,
    ModelResponse,
    TextPart,
    ToolCallPart,
    ToolReturnPart,
    UserPromptPart,
)
from pydantic_ai.models.function import AgentInfo, FunctionModel
from shop import Order


def reply(messages: list[ModelMessage], info: AgentInfo) -> ModelResponse:
    parts = [part for message in messages for part in message.parts]
    prompt = next(str(part.content) for part in parts if isinstance(part, UserPromptPart))
    heading, _, text = prompt.partition(":\n")
    subject, _, customer = heading.rpartition(", from ")
    results = [part for part in parts if isinstance(part, ToolReturnPart)]
    called = {part.tool_name for part in results}

    named = list(dict.fromkeys(re.findall(r"\b[A-Z]\d+\b", text)))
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


MODEL = FunctionModel(reply, model_name="scripted")
