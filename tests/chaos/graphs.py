"""Random pipelines that really run, and leave their traces in the outside world.

Every call returns a receipt with a number of its own. So a call that takes a receipt proves that
the stage behind it had been sealed.
"""

import asyncio
import time
from enum import StrEnum
from itertools import count
from random import Random

from pydantic import BaseModel
from pydantic_ai import Agent
from pydantic_ai.messages import ModelResponse, TextPart, ToolCallPart
from pydantic_ai.models.function import FunctionModel

from podwall import (
    Artifact,
    Budget,
    CallError,
    Claim,
    Outcome,
    Pod,
    Position,
    Proposal,
    Queue,
    Ref,
    Retry,
    Transcript,
    agent_loop,
    ask,
    branch,
    context,
    each,
    orchestrator,
    pipeline,
    recover,
    repeat,
    stage,
    tool,
)
from tests.chaos.outside import OUTSIDE

TURN_TOKENS, POD_TOKENS, RUN_TOKENS = 100, 500, 1200
QUEUE = Queue("chaos", concurrency=2)
SMALL, LARGE, FORBIDDEN = 1, 2, 3  # the amounts of tool calls. A large one needs approval
RETRY = Retry(2, delay=0.01)


class Receipt(BaseModel):
    call: int  # below 1 if no stage made it
    item: int = 0
    evidence: Artifact = Artifact(id="receipt", text="It was done.")


class Vote(StrEnum):
    YES = "yes"
    NO = "no"


def work_of(*inputs):
    return f"{context().stage} {[(each.call, each.item) for each in inputs]}"


class Call:
    def __init__(self, *inputs):
        now = context()
        self.place = (now.run_id, now._step, work_of(*inputs))
        self.id = OUTSIDE.get().call(*self.place, [each.call for each in inputs])
        self._rng = Random(f"{now.run_id} {now._step} {now.attempt}")
        self.seconds = self._rng.random() * 0.02

    def take_effect(self, kind):
        if kind != "plain":
            OUTSIDE.get().apply(context().key if kind == "hold" else None, *self.place, self.id)

    def result(self):
        if self._rng.random() < 0.2:
            raise RuntimeError("The service failed after it had acted.")
        return Receipt(call=self.id)


async def release(_: Receipt | None) -> None:
    await asyncio.sleep(0.005)
    OUTSIDE.get().undo(context().key)
    await asyncio.sleep(0.005)


def new_stage(name, kind, rng):
    def blocking(first: Receipt, second: Receipt) -> Receipt:
        call = Call(first, second)
        time.sleep(call.seconds)
        call.take_effect(kind)
        time.sleep(call.seconds)
        return call.result()

    async def waiting(first: Receipt, second: Receipt) -> Receipt:
        call = Call(first, second)
        await asyncio.sleep(call.seconds)
        call.take_effect(kind)
        await asyncio.sleep(call.seconds)
        return call.result()

    options = {"retry": RETRY} if kind != "pay" and rng.random() < 0.6 else {}
    options |= {"hold": {"compensate": release}, "pay": {"irreversible": True}}.get(kind, {})
    return stage(rng.choice([blocking, waiting]), name=name, **options)


def split(whole: Receipt) -> list[Receipt]:
    call = Call(whole)
    return [Receipt(call=call.id, item=item) for item in range(3)]


def merge(parts: list[Receipt]) -> Receipt:
    return Receipt(call=Call(*parts).id)


def conclude(outcome: Outcome[Vote], case: Receipt) -> Receipt:
    return Receipt(call=Call(case).id)


def is_even(receipt: Receipt) -> bool:
    return receipt.call % 2 == 0


def member(name):
    async def speak(case: Receipt, talk: Transcript[Vote]) -> Position[Vote]:
        async with context().budget.reserve(TURN_TOKENS) as spend:
            OUTSIDE.get().spend(context().run_id, work_of(case), TURN_TOKENS)
            await asyncio.sleep(0.02)
            spend.used(TURN_TOKENS)
        vote = Random(context().key).choice(list(Vote))
        claim = Claim(statement="It was done", evidence=["receipt"])
        return Position(verdict=vote, claims=[claim], dissent="The receipt may be forged.")

    speak.__name__ = name
    return speak


def accept(proposal: Proposal[Vote], case: Receipt) -> str | None:
    return None


POD = {
    "owner": "chaos",
    "members": [member(name) for name in ("first", "second", "third")],
    "verdict": Vote,
    "budget": Budget(tokens=POD_TOKENS, seconds=600, rounds=4),
    "checkpoint": accept,
    "default": Vote.NO,
}


def new_loop(name):
    async def model(messages, info):
        number = OUTSIDE.get().request(context().run_id, context()._step)
        amounts = (SMALL, LARGE, FORBIDDEN) if len(messages) == 1 else ()
        parts = [ToolCallPart(f"{name}_hold", {"amount": amount}) for amount in amounts]
        await asyncio.sleep(0.02)
        return ModelResponse(parts or [TextPart("Done.")], provider_response_id=str(number))

    def note(passed, case, amount):
        OUTSIDE.get().tool(passed, context().run_id, f"{name}_hold", dict(case), amount)

    async def hold(case: Receipt, amount: int) -> Receipt:
        note("made", case, amount)
        call = Call(case, Receipt(call=0, item=amount))
        call.take_effect("hold")
        await asyncio.sleep(call.seconds)
        return call.result()

    def check(case: Receipt, amount: int) -> str | None:
        if amount == FORBIDDEN:
            return "That is too much."
        note("check", case, amount)
        return None

    def is_large(case: Receipt, amount: int) -> bool:
        return amount == LARGE

    def prompt(case: Receipt) -> str:
        return case.evidence.text

    held = stage(hold, name=f"{name}_hold", compensate=release)
    guarded = tool(held, given=["case"], check=check, ask="approver", ask_when=is_large)
    agent = Agent(FunctionModel(model))
    return agent_loop(agent, name=name, prompt=prompt, at_most=2, tools=[guarded])


def after_loop(reply: str, case: Receipt) -> Receipt:
    return Receipt(call=Call(case).id)


def random_pipelines(seed, number):
    """Every third has agent loops in place of pods. Some are in the queue, a sequence, or both."""
    gates = [
        {},
        {"queue": QUEUE},
        {"one_at_a_time": "item"},
        {"queue": QUEUE, "one_at_a_time": "item"},
        {},
    ]
    return [
        _RandomPipeline(Random(f"{seed} {n}"), has_loops=n % 3 == 1).pipeline(
            f"graph{n}", gates[n % 5]
        )
        for n in range(number)
    ]


class _RandomPipeline:
    """A step's first input is always made in its own item or iteration, so its work is its own."""

    def __init__(self, rng, *, has_loops):
        self.rng, self.numbers, self.has_loops = rng, count(), has_loops

    def pipeline(self, name, gates):
        def draw(given: Ref[Receipt]) -> Ref[Receipt]:
            return self.block([given], [], depth=2, steps=self.rng.randint(3, 5))

        cap = {} if self.has_loops else {"tokens": RUN_TOKENS}
        return pipeline(
            name=name, owner="chaos", labels=lambda r: {"item": r.item}, **cap, **gates
        )(draw)

    def block(self, own, outer, depth, steps=None):
        own, kinds = list(own), [self.stage] * 7 + [self.ask, self.orchestrator]
        kinds += [self.loop] * 3 if self.has_loops else [self.pod]
        if depth:
            kinds += [self.branch, self.each, self.repeat, self.recover]
        for _ in range(steps or self.rng.randint(1, 2)):
            own.append(self.rng.choice(kinds)(own, outer, depth - 1))
        return own[-1]

    def name(self, kind):
        return f"{kind}{next(self.numbers)}"

    def any_stage(self):
        [kind] = self.rng.choices(["plain", "hold", "pay"], [3, 6, 1])
        return new_stage(self.name(kind), kind, self.rng)

    def stage(self, own, outer, _):
        chosen = self.any_stage()
        if self.rng.random() < 0.3:
            chosen = chosen.or_use(self.any_stage())
        return chosen(self.rng.choice(own), self.rng.choice(own + outer))

    def ask(self, own, outer, _):
        return self.any_stage()(own[-1], ask("chaos", "Go on?", own[-1], answer=Receipt))

    def pod(self, own, outer, _):
        case = self.rng.choice(own)
        return stage(conclude, name=self.name("conclude"))(Pod(self.name("pod"), **POD)(case), case)

    def loop(self, own, outer, _):
        case = self.rng.choice(own)
        return stage(after_loop, name=self.name("after"))(new_loop(self.name("loop"))(case), case)

    def orchestrator(self, own, outer, _):
        left, right, spare, last = (self.any_stage() for _ in range(4))

        async def either(given):
            try:
                return await left.call(given, given)
            except CallError:
                return await spare.call(given, given)

        async def plan(given: Receipt) -> Receipt:
            return await last.call(*await asyncio.gather(either(given), right.call(given, given)))

        made = orchestrator(uses=[left, right, spare, last], at_most=4, name=self.name("plan"))
        return made(plan)(self.rng.choice(own))

    def branch(self, own, outer, depth):
        def arm():
            return self.block(own, outer, depth)

        return branch(is_even, self.rng.choice(own), then=arm, otherwise=arm)

    def each(self, own, outer, depth):
        parts = stage(split, name=self.name("split"))(self.rng.choice(own))
        done = each(parts, lambda part: self.block([part], own + outer, depth), concurrency=2)
        return stage(merge, name=self.name("merge"))(done)

    def repeat(self, own, outer, depth):
        def body(last):
            return self.block([last], own + outer, depth)

        return repeat(self.rng.choice(own), body, until=is_even, at_most=3, on_limit="last")

    def recover(self, own, outer, depth):
        def arm(*_):
            return self.block(own, outer, depth)

        return recover(arm, otherwise=arm)
