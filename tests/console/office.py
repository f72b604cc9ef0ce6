"""More pipelines beside the shop's, for the jobs that people do in a browser."""

from datetime import datetime
from decimal import Decimal

from pydantic import BaseModel, Field, field_validator
from pydantic_ai import Agent

from podwall import (
    Artifact,
    Budget,
    Choreography,
    Claim,
    Outcome,
    Pod,
    Position,
    Proposal,
    Queue,
    Ref,
    Schedule,
    Transcript,
    agent_loop,
    ask,
    pipeline,
    repeat,
    stage,
    wait_for,
)
from tests.console.apps import Verdict, delivery, desk, orders, payment, quote  # noqa: F401
from tests.looped import eventful  # noqa: F401
from tests.loops.scripted import Script, call


class Limits(BaseModel):
    daily_cap: int = 500
    currency: str = "EUR"


class Grant(BaseModel):
    limits: Limits | None = None
    signers: list[str] = Field(default_factory=lambda: ["ann", "bo"])
    due: datetime | None = None
    fee: Decimal = Decimal("0")
    code: float | str = "none"
    note: str = ""

    @field_validator("note")
    @classmethod
    def is_polite(cls, note: str) -> str:
        if "!" in note:
            raise ValueError("do not shout")
        return note


class Applicant(BaseModel):
    name: str
    correspondence_address: dict[str, dict[str, str]] = {
        "registered_office": {"street_and_number": "1 Mill Lane, behind the old water tower"}
    }


@pipeline(owner="credit")
def grant(applicant: Ref[Applicant]) -> Ref[Grant]:
    return ask("credit", "On which terms may this applicant borrow?", applicant, answer=Grant)


@stage(irreversible=True)
def wire(amount: int) -> Grant:
    raise ConnectionError("no reply")


@pipeline(owner="credit")
def transfer(amount: Ref[int]) -> Ref[Grant]:
    return wire(amount)


@pipeline(owner="credit")
def hurried(amount: Ref[int]) -> Ref[int]:
    return ask("credit", "How much, quickly?", amount, answer=int, timeout=0.2, default=250)


@stage
def book(total: int, paid: int | None) -> int:
    return total + (paid or 0)


def is_paid(total: int) -> bool:
    return total >= 1000


@pipeline(owner="credit")
def instalments(total: Ref[int]) -> Ref[int]:
    def next_one(so_far: Ref[int]) -> Ref[int]:
        return book(so_far, wait_for("paid", int, after=so_far))

    return repeat(total, next_one, until=is_paid, at_most=20)


@stage
def revise(text: str) -> str:
    return text.replace("thirty days", "ninety days")


@pipeline(owner="legal")
def contract(text: Ref[str]) -> Ref[str]:
    return revise(text)


@stage
def read_log(word: str) -> list[Artifact]:
    lines = [f"{number:04} the worker polled its queue and found nothing" for number in range(2000)]
    lines[700], lines[1900] = f"0700 first sign of {word}", f"1900 fatal {word}"
    return [Artifact(id="log", text="\n".join(lines))]


def reader(name, line, verdicts):
    def speak(case: list[Artifact], talk: Transcript[Verdict]) -> Position[Verdict]:
        quoted = case[0].text.split("\n")[line]
        claim = Claim(statement=f"{name} read the log", evidence=["log"], quote=quoted)
        verdict = verdicts[min(talk.round, len(verdicts)) - 1]
        return Position(verdict=verdict, claims=[claim], dissent="Unless the log is wrong.")

    speak.__name__ = name
    return speak


def always(proposal: Proposal[Verdict], case: list[Artifact]) -> str | None:
    return None


def never(proposal: Proposal[Verdict], case: list[Artifact]) -> str | None:
    return "unproven"


def judged_by(name, checkpoint, rounds, *verdicts):
    members = [reader("early", 700, [Verdict.FLAKY]), reader("late", 1900, verdicts)]
    budget = Budget(tokens=10_000, seconds=300, rounds=rounds)
    options = {
        "verdict": Verdict,
        "budget": budget,
        "checkpoint": checkpoint,
        "default": Verdict.UNKNOWN,
    }
    pod = Pod(f"{name}_pod", owner="judges", members=members, **options)

    @pipeline(owner="judges", name=name)
    def judged(word: Ref[str]) -> Ref[Outcome[Verdict]]:
        return pod(read_log(word))

    return judged


useful = judged_by("useful", always, 3, Verdict.BROKEN, Verdict.FLAKY)
hopeless = judged_by("hopeless", never, 3, Verdict.FLAKY)
brief = judged_by("brief", always, 1, Verdict.FLAKY)


class Booked(BaseModel):
    seat: int


class Held(BaseModel):
    seat: int


def release() -> None: ...


@stage(compensate=release)
def hold(event: Booked) -> Held:
    return Held(seat=event.seat)


@stage
def charge(event: Held) -> None:
    raise OSError("the card was declined")


booking = Choreography("booking", owner="travel", saga=[hold, charge])


class Message(BaseModel):
    customer: str
    chat: str
    text: str


def text_of(message: Message) -> str:
    return message.text


async def track(order: str) -> str:
    return f"Order {order} is at the depot."


talker = agent_loop(
    Agent(
        Script(call("track", order="A1"), "It is at the depot.", "You are welcome."), tools=[track]
    ),
    name="talker",
    prompt=text_of,
    at_most=5,
    remember=True,
)


@pipeline(
    owner="desk",
    labels=lambda message: {"customer": message.customer, "chat": message.chat},
    queue=Queue("chats", concurrency=2, fair_by="customer"),
    one_at_a_time=("customer", "chat"),
)
def chat(message: Ref[Message]) -> Ref[str]:
    return talker(message)


@pipeline(owner="desk")
def stocktake(at: Ref[datetime]) -> Ref[datetime]:
    return at


yearly = Schedule(stocktake, cron="0 2 1 1 *", tz="Europe/Berlin", overlap="allow")
