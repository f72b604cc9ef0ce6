"""An agent loop, whose model and check are others once the file "later" exists."""

from pathlib import Path

from pydantic_ai import Agent
from pydantic_ai.messages import ModelResponse, TextPart, ToolCallPart
from pydantic_ai.models.function import FunctionModel

from podwall import Ref, agent_loop, pipeline, stage, tool

IS_LATER = Path("later").exists()


def reply(messages, info):
    replies = [
        ToolCallPart("add_note", {"text": "Asks for a refund"}),
        ToolCallPart("refund", {"amount": 50}),
        *[ToolCallPart("refund", {"amount": 20})] * IS_LATER,
        ToolCallPart("send_mail", {"to": "customer"}),
        TextPart("Refunded."),
    ]
    return ModelResponse([replies[len(messages) // 2]])


def add_note(text: str) -> str:
    return "noted"


def send_mail(to: str) -> str:
    return "sent"


@stage(compensate=lambda: None)
def refund(amount: int) -> int:
    return amount


def within_policy(amount: int) -> str | None:
    return "That is too much." if IS_LATER and amount > 20 else None


def text_of(ticket: str) -> str:
    return ticket


support = agent_loop(
    Agent(FunctionModel(reply), tools=[add_note, send_mail]),
    name="support",
    prompt=text_of,
    at_most=9,
    tools=[tool(refund, check=within_policy), tool("send_*", irreversible=True)],
)


@pipeline(owner="desk")
def desk(ticket: Ref[str]) -> Ref[str]:
    return support(ticket)


def has_no_note(history):
    return all(version["data"] != "noted" for version in history)


def has_no_reply(history):
    return all(version["stage"] != "support.model" for version in history)
