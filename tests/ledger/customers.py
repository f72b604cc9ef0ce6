"""Every feature, for one customer, whose name is planted wherever a user or a model can write."""

from pydantic import BaseModel
from pydantic_ai import Agent

from podwall import (
    Artifact,
    Breaker,
    Budget,
    Choreography,
    Claim,
    Fatal,
    Pod,
    Position,
    Proposal,
    Queue,
    Records,
    Ref,
    Transcript,
    agent_loop,
    context,
    pipeline,
    stage,
    tool,
)
from podwall.define.pipeline import program_of
from podwall.investigate.fork import Fork
from tests.loops.scripted import Script, call

NOTES = Records("notes", str)
down = set()  # the customers for whom `look_up` fails


class Case(BaseModel):
    customer: str
    text: Artifact


class Opened(Case): ...


class Assessed(Case): ...


class Booked(Case): ...


def by_customer(case):
    return {"customer": case.customer}


@stage(breaker=Breaker("bureau", failures=1, cooldown=0.001))
async def look_up(case: Case) -> str:
    context().progress({"about": case.customer})
    if case.customer in down:
        raise ConnectionError(f"no answer for {case.customer}")
    await NOTES.aupdate(case.customer, lambda old: f"{old} seen {case.customer}")
    return f"file of {case.customer} " * 400


@stage
async def decide(file: str) -> str:
    return f"decided on {file[:40]}"


@pipeline(labels=by_customer)
def scored(case: Ref[Case]) -> Ref[str]:
    return decide(look_up(case))


@pipeline
def unlabelled(case: Ref[Case]) -> Ref[str]:
    return decide(look_up.or_cached(max_age=3600)(case))


@pipeline(labels=by_customer)
def asked(case: Ref[Case]) -> Ref[str]:
    return look_up.or_ask("desk")(case)


async def refund(name: str) -> str:
    return f"refunded {name}"


def text_of(case: Case) -> str:
    return case.customer


def act(messages):
    last = messages[-1].parts[-1]
    return (
        call("refund", {"name": last.content}) if last.part_kind == "user-prompt" else last.content
    )


agent = Agent(Script(act), tools=[refund])
support = agent_loop(
    agent,
    name="support",
    prompt=text_of,
    at_most=3,
    remember=True,
    tools=[tool("refund", ask="boss")],
)


@pipeline(
    labels=by_customer,
    one_at_a_time="customer",
    queue=Queue("q", concurrency=1, fair_by="customer"),
)
def chat(case: Ref[Case]) -> Ref[str]:
    return support(case)


def first(case: Case, talk: Transcript[bool]) -> Position[bool]:
    claim = Claim(statement=f"It is {case.customer}", evidence=[case.text.id])
    return Position(verdict=True, claims=[claim], dissent=f"Or not {case.customer}")


def second(case: Case, talk: Transcript[bool]) -> Position[bool]:
    return first(case, talk)


def wall(proposal: Proposal[bool], case: Case) -> str | None:
    return f"not {case.customer}"


pod = Pod(
    "pod",
    owner="desk",
    members=[first, second],
    verdict=bool,
    budget=Budget(tokens=100, seconds=60, rounds=2),
    checkpoint=wall,
    default=False,
)


@pipeline(labels=by_customer)
def debated(case: Ref[Case]):
    return pod(case)


@stage(compensate=lambda: None)
async def assess(case: Opened) -> Assessed:
    return Assessed(**dict(case))


@stage(compensate=lambda: None)
async def reserve(case: Assessed) -> Booked:
    return Booked(**dict(case))


@pipeline(labels=by_customer)
def book(case: Ref[Assessed]) -> Ref[Booked]:
    return reserve(case)


@stage
async def notify(case: Booked) -> None:
    raise Fatal(f"cannot reach {case.customer}")


@pipeline(labels=lambda case: {"region": case.text.id}, one_at_a_time="region")
def audit(case: Ref[Booked]) -> Ref[None]:
    return notify(case)


events = Choreography("events", stages=[audit], saga=[assess, book, notify])


async def answer(runtime, run, value):
    [question] = [i for i in await runtime.inbox() if i.run == run.id and i.kind == "question"]
    await runtime.answer(question.id, value, by="staff")
    return await runtime.wait(run.id)


def scenes(runtime, name):
    """Each is a function that makes some runs and sees them end."""
    case = Case(customer=name, text=Artifact(id="letter", text=f"Yours, {name}"))

    async def stages():
        assert (await runtime.run(scored, case, id=f"{name}-1")).status == "completed"
        fork = Fork(f"{name}-1", program_of(scored), ["decide"])
        await runtime.wait((await fork.start(runtime, "staff"))["id"])
        down.add(name)
        assert (await runtime.run(unlabelled, case)).status == "completed"
        assert (await runtime.run(scored, case, id=f"{name}-2")).status == "failed"
        run = await runtime.run(asked, case, labels={"mail": f"{name}@example.org"})
        await answer(runtime, run, f"I know {name}")
        down.remove(name)

    async def conversation():
        for _ in range(2):
            run = await answer(
                runtime, await runtime.run(chat, case), {"approved": True, "note": name}
            )
            assert run.output == f"refunded {name}"

    async def debate():
        assert (await runtime.run(debated, case)).output.reason == f"not {name}"

    async def choreography():
        too_long = Artifact(id="x" * 201, text=name)  # for a label, so `audit` gets a dead letter
        await runtime.publish(Opened(customer=name, text=too_long), id=f"order-of-{name}")
        await runtime.idle()

    return [stages, conversation, debate, choreography]
