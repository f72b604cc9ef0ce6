"""A program whose runs fill the parts of the commands' JSON that app.py leaves empty or null."""

from pathlib import Path

from pydantic import BaseModel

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
    context,
    pipeline,
    stage,
    wait_for,
)
from podwall.core.budget import Usage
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
        spend.usage = Usage("model", "provider", 1, 1)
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


def clashes(history):
    stages = {version["stage"] for version in history}
    return "send" in stages or not stages >= {"left", "right"}


async def record(ledger):
    async with Runtime(ledger, serve=[desk]) as runtime:
        await runtime.run(hazardous, 1, id="hazardous")
        await runtime.run(waits, Note(text=1), id="waits")
        for n in range(ENOUGH + 1):
            await runtime.run(debated, Artifact(id="note", text=str(n)), id=f"debated-{n}")
        await runtime.publish(Note(text=1), id="closed")
        await runtime.idle()
