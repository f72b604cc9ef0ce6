"""A program whose runs fill the parts of the commands' JSON that app.py leaves empty or null."""

from pathlib import Path

from pydantic import BaseModel
from pydantic_ai import Agent
from pydantic_ai.messages import ModelResponse, ToolCallPart
from pydantic_ai.models.function import FunctionModel

from podwall import (
    Artifact,
    Budget,
    Choreography,
    Claim,
    Fatal,
    Outcome,
    Pod,
    Position,
    Ref,
    Runtime,
    Transcript,
    agent_loop,
    context,
    pipeline,
    stage,
    tool,
    wait_for,
)
from podwall.core import budget
from podwall.investigate.pods import ENOUGH

IS_LATER = Path("later").exists()  # than the runs, so that the code has changed


class Note(BaseModel):
    text: str if IS_LATER else int


@stage
async def left(n: int) -> list[int]:
    return [int(IS_LATER)]


@stage
async def right(n: int) -> int:
    return n


@stage(irreversible=True)
async def send(a: list[int], b: int) -> int:
    return b


async def refuse(n: int) -> int:
    raise Fatal("No.")


@pipeline
def hazardous(n: Ref[int]) -> Ref[int]:
    first, second = stage(name="first")(refuse), stage(name="second")(refuse)
    return first.or_use(second)(send(left(n), right(n)))


@pipeline
def waits(note: Ref[Note]) -> Ref[int | None]:
    return wait_for("renamed" if IS_LATER else "arrived", int)


async def member(note: Artifact, talk: Transcript[bool]) -> Position[bool]:
    with context().budget.reserve(2) as spend:
        kind = getattr(budget, "CallUsage", budget.Usage)  # the release has it under that name
        spend.usage = kind("model", "provider", 1, 1)
    if note.text == "0":
        raise Fatal("No.")
    claim = Claim(statement="The number is positive", evidence=["note"])
    return Position(verdict=True, claims=[claim], dissent="It may have been mistyped.")


async def seconder(note: Artifact, talk: Transcript[bool]) -> Position[bool]:
    return await member(note, talk)


def accept(proposal: object, note: Artifact) -> None:
    return None


debate = Pod(
    "debate",
    owner="shop",
    members=[member, seconder],
    verdict=bool,
    budget=Budget(tokens=10, seconds=4e9, rounds=1),
    checkpoint=accept,
    default=False,
)


@pipeline
def debated(note: Ref[Artifact]) -> Ref[Outcome[bool]]:
    return debate(note)


def unfile() -> None:
    raise Fatal("No.")


class Filed(BaseModel):
    pass


@stage(compensate=unfile)
async def file(note: Note) -> Filed:
    return Filed()


@stage
async def stamp(filed: Filed) -> None:
    raise Fatal("No.")


desk = Choreography("desk", saga=[file, stamp])


def reply(messages, info):
    replies = [
        [ToolCallPart("file", {"note": {"text": "1"}}), ToolCallPart("inner", {"n": 1})],
        [ToolCallPart("send", {"a": [], "b": 1}), ToolCallPart("fail", {})],
    ]
    return ModelResponse(replies[len(messages) // 2])


def down(messages, info):
    raise Fatal("No.")


def words(n: int) -> str:
    return str(n)


@stage(irreversible=True)
async def fail() -> None:
    raise ConnectionError("Lost.")


inner = agent_loop(Agent(FunctionModel(down)), name="inner", prompt=words, at_most=1)
tools = [file, inner, tool(send, ask="shop"), tool(fail, ask="shop")]
outer = agent_loop(Agent(FunctionModel(reply)), name="outer", prompt=words, at_most=2, tools=tools)


@pipeline
def looped(n: Ref[int]) -> Ref[str]:
    return outer(n)


def clashes(history):
    stages = {version["stage"] for version in history}
    return "send" in stages or not stages >= {"left", "right"}


async def record(ledger):
    async with Runtime(ledger, serve=[desk]) as runtime:
        await runtime.run(hazardous, 1, id="hazardous")
        await runtime.run(waits, Note(text=1), id="waits")
        for n in range(ENOUGH + 1):
            await runtime.run(debated, Artifact(id="note", text=str(n)), id=f"debated-{n}")
        await runtime.run(looped, 1, id="looped")
        [question] = [one for one in await runtime.inbox() if "'fail'" in one.text]
        await runtime.answer(question.id, {"approved": True}, by="ann")
        await runtime.wait("looped")
        await runtime.publish(Note(text=1), id="closed")
        await runtime.idle()
