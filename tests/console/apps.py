"""The app behind the console's tests. Flag files in the working folder steer its stages."""

import asyncio
from datetime import date
from enum import StrEnum
from itertools import pairwise
from pathlib import Path
from typing import Literal

from pydantic import BaseModel, Field

from podwall import (
    Artifact,
    Breaker,
    Budget,
    Choreography,
    Claim,
    Outcome,
    Pod,
    Position,
    Proposal,
    Ref,
    Retry,
    Transcript,
    ask,
    branch,
    context,
    each,
    pipeline,
    stage,
)
from tests.cli.apps import delivery, payment  # noqa: F401  (they are served too)


class Order(BaseModel):
    units: int = Field(ge=1, le=1000)
    fate: Literal["ship", "hold", "fail", "ask", "stick"] = "ship"
    note: str = ""


class Address(BaseModel):
    street: str
    floor: int | None = None


class Terms(BaseModel):
    units: int = Field(ge=1, description="How many may be shipped.")
    carrier: Literal["post", "courier"] = "post"
    insured: bool = False
    deliver_by: date | None = None
    remarks: list[str] = []
    address: Address | None = None
    weights: dict[str, float] = {}


def flag(name):
    return Path(f"{context().run_id}.{name}").exists()


def unpack(result: int | None, order: Order) -> None:
    if order.fate == "stick" and not flag("mended"):
        raise OSError("the warehouse is shut")


@stage(compensate=unpack)
def pack(order: Order) -> int:
    return order.units


@stage(retry=Retry(attempts=2, delay=0.01))
async def ship(order: Order, units: int) -> Terms:
    if order.fate == "hold":
        context().progress("loading the truck")
        while not flag("go"):
            await asyncio.sleep(0.02)
    if order.fate in ("fail", "stick"):
        raise ValueError(f"no truck {order.note}")
    return Terms(units=units, remarks=[order.note] if order.note else [])


def needs_approval(order: Order) -> bool:
    return order.fate == "ask"


@pipeline(owner="shop")
def orders(order: Ref[Order]) -> Ref[Terms]:
    shipped = ship(order, pack(order))
    return branch(
        needs_approval,
        order,
        then=lambda: ask("manager", "On which terms?", order, shipped, answer=Terms),
        otherwise=lambda: shipped,
    )


@stage(breaker=Breaker("exchange", failures=1, cooldown=3600))
async def exchange_rate(amount: int) -> float:
    raise ConnectionError("the exchange is down")


@pipeline(owner="treasury")
def quote(amount: Ref[int]) -> Ref[float | None]:
    return exchange_rate.or_skip()(amount)


class Verdict(StrEnum):
    FLAKY = "flaky"
    BROKEN = "broken"
    UNKNOWN = "unknown"


@stage
def gather(text: str) -> list[Artifact]:
    return [Artifact(id="log", text=f"ReadTimeout {text}"), Artifact(id="diff", text="+retry")]


def member(name, verdicts, cited):
    def speak(case: list[Artifact], talk: Transcript[Verdict]) -> Position[Verdict]:
        turn = min(talk.round, len(verdicts)) - 1
        quoted = next(one.text for one in case if one.id == cited[turn])
        claim = Claim(statement=f"It says {quoted}", evidence=[cited[turn]], quote=quoted[4:])
        return Position(verdict=verdicts[turn], claims=[claim], dissent=f"Unless {case[0].text}")

    speak.__name__ = name
    return speak


def was_rerun(proposal: Proposal[Verdict], case: list[Artifact]) -> str | None:
    return None if "rerun" in case[0].text else f"no rerun after {case[0].text}"


panel = Pod(
    "panel",
    owner="ci-oncall",
    members=[
        member("firm", [Verdict.FLAKY], ["log"]),
        member("persuaded", [Verdict.BROKEN, Verdict.FLAKY], ["diff", "log"]),
        member("follower", [Verdict.BROKEN, Verdict.FLAKY], ["diff", "diff"]),
    ],
    verdict=Verdict,
    budget=Budget(tokens=10_000, seconds=300, rounds=3),
    checkpoint=was_rerun,
    default=Verdict.UNKNOWN,
)


@pipeline(owner="ci-oncall")
def review(text: Ref[str]) -> Ref[Outcome[Verdict]]:
    return panel(gather(text))


async def add_one(number: int) -> int:
    return number + 1


async def add(first: int, second: int) -> int:
    return first + second


@stage
async def count_to(number: int) -> list[int]:
    return list(range(number % 50))


@stage
async def total(numbers: list[int]) -> int:
    return sum(numbers)


@pipeline(owner="data")
def forty(number: Ref[int]) -> Ref[int]:
    sources = ("orders", "stock", "prices", "returns", "reviews", "weather")
    layer = [stage(add_one, name=f"fetch_{name}")(number) for name in sources]
    for verb in ("clean", "check"):
        layer = [stage(add_one, name=f"{verb}_{n}")(r) for n, r in zip(sources, layer, strict=True)]
    for verb in ("join", "model", "score", "rank", "merge"):
        pairs = enumerate(pairwise(layer), 1)
        layer = [stage(add, name=f"{verb}_{index}")(*pair) for index, pair in pairs]
    summed = total(each(count_to(layer[0]), stage(add_one, name="audit")))
    signed = stage(add, name="sign")(summed, number)
    return stage(add_one, name="archive")(stage(add_one, name="announce")(signed))


class Placed(BaseModel):
    item: str


class Billed(BaseModel):
    item: str


class Mailed(BaseModel):
    item: str


@stage
def bill(event: Placed) -> Billed:
    return Billed(item=event.item)


@stage
def mail(event: Billed) -> Mailed:
    if event.item.startswith("lost") and not Path("post-is-open").exists():
        raise OSError(f"no post for {event.item}")
    return Mailed(item=event.item)


desk = Choreography("desk", owner="shop", stages=[bill, mail])
