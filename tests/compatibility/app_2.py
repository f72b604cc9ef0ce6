"""The program that wrote format-2.db. It stands for a user's, so it must never need a change.

Its stages note their calls in calls.log.
"""

import asyncio
from datetime import datetime

from pydantic import BaseModel
from pydantic_ai import Agent
from pydantic_ai.messages import ModelResponse, TextPart, ToolCallPart
from pydantic_ai.models.function import FunctionModel

from podwall import (
    Queue,
    Records,
    Ref,
    Runtime,
    Schedule,
    agent_loop,
    ask,
    context,
    orchestrator,
    pipeline,
    stage,
    tool,
)

REFUNDS = Records("refunds", int)


class Message(BaseModel):
    customer: str
    euros: int


def called(name: str) -> None:
    with open("calls.log", "a") as log:
        print(context().run_id, name, context().key, file=log)


def reply(messages, info):
    called("model")
    last = messages[-1].parts[-1]
    if last.part_kind == "user-prompt":
        return ModelResponse([ToolCallPart("refund", {"euros": int(last.content)})])
    prompts = [p.content for m in messages for p in m.parts if p.part_kind == "user-prompt"]
    return ModelResponse([TextPart(f"So far: {', '.join(prompts)}. {last.content}")])


@stage(compensate=lambda: called("take_back"))
def refund(message: Message, euros: int) -> str:
    called("refund")
    total = REFUNDS.update(message.customer, lambda total: (total or 0) + euros)
    return f"In all {total} euros" + "." * 100


def is_large(message: Message, euros: int) -> bool:
    return euros > 100


def text_of(message: Message) -> str:
    return str(message.euros)


support = agent_loop(
    Agent(FunctionModel(reply, model_name="scripted"), model_settings={"max_tokens": 100}),
    name="support",
    prompt=text_of,
    at_most=4,
    remember=True,
    tools=[tool(refund, given=["message"], ask="boss", ask_when=is_large)],
)


@pipeline(
    owner="desk",
    dollars=1,
    labels=lambda m: {"customer": m.customer},
    queue=Queue("support", concurrency=2, fair_by="customer"),
    one_at_a_time="customer",
)
def chat(message: Ref[Message]) -> Ref[str]:
    return support(message)


@stage
def year_of(instant: datetime) -> int:
    called("year_of")
    return instant.year


@pipeline
def confirm(year: Ref[int]) -> Ref[bool]:
    return ask("books", "Close the year?", year, answer=bool)


@orchestrator(uses=[year_of, confirm], at_most=3)
async def close(instant: datetime) -> bool:
    first, _ = await asyncio.gather(year_of.call(instant), year_of.call(instant))
    return await confirm.call(first)


@pipeline(owner="books")
def closing(instant: Ref[datetime]) -> Ref[bool]:
    return close(instant)


yearly = Schedule(closing, cron="0 0 1 1 *", tz="Europe/Berlin", catch_up=0)


def runtime() -> Runtime:
    return Runtime(prices={"scripted": (1, 2)})
