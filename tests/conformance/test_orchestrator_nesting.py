"""Orchestrators in and around the other constructs."""

import asyncio

from pydantic import BaseModel

from podwall import (
    Artifact,
    Budget,
    Choreography,
    Claim,
    Pod,
    Position,
    Ref,
    branch,
    orchestrator,
    pipeline,
    repeat,
    stage,
)
from tests.conformance.effects import error_of, refuse
from tests.conformance.test_orchestrators import a, around, b
from tests.conformance.world import world


@orchestrator(uses=[a, b], at_most=2)
async def twice(n: int) -> int:
    return await b.call(await a.call(n))


def is_large(n: int) -> bool:
    return n >= 4


@pipeline
def grown(n: Ref[int]) -> Ref[int]:
    large = repeat(n, twice, until=is_large, at_most=5)
    return branch(is_large, large, then=lambda: twice(large), otherwise=lambda: large)


async def test_each_iteration_and_arm_has_its_own_bound_and_all_share_one_saga(site, runtime):
    async def plan(n: int) -> int:
        return await refuse.call(await grown.call(n))

    run = await runtime.run(around(plan, grown, refuse, at_most=2), 0)
    assert error_of(run) == ("failed", "refuse", "exception")
    assert site.world.notes("undo") == [f"undo {'ba'[n % 2]} {n}" for n in range(6, 0, -1)]


def agrees(case: Artifact, talk: object) -> Position[bool]:
    claim = Claim(statement="It says so", evidence=[case.id])
    return Position(verdict=True, claims=[claim], dissent="It may be wrong.")


def agrees_too(case: Artifact, talk: object) -> Position[bool]:
    return agrees(case, talk)


def only_small(proposal: object, case: Artifact) -> str | None:
    return None if case.text == "small" else "too_large"


async def test_each_call_of_a_pod_is_a_debate_of_its_own(runtime):
    panel = Pod(
        "panel",
        owner="desk",
        members=[agrees, agrees_too],
        verdict=bool,
        budget=Budget(tokens=1000, seconds=60, rounds=2),
        checkpoint=only_small,
        default=False,
    )

    async def plan(n: int) -> int:
        cases = [Artifact(id="case", text=text) for text in ("small", "large")]
        small, large = await asyncio.gather(*map(panel.call, cases))
        return 10 * small.verdict + large.verdict

    assert (await runtime.run(around(plan, panel), 0)).output == 10


class Asked(BaseModel):
    n: int


class Found(BaseModel):
    n: int


async def test_a_subscriber_may_hold_one(site):
    @orchestrator(uses=[twice], at_most=1)
    async def find(asked: Asked) -> Found:
        return Found(n=await twice.call(asked.n))

    @pipeline
    def finding(asked: Ref[Asked]) -> Ref[Found]:
        return find(asked)

    @stage
    def tell(found: Found) -> None:
        world().note(f"found {found.n}")

    async with site.runtime(Choreography("desk", owner="desk", stages=[finding, tell])) as runtime:
        await runtime.publish(Asked(n=1))
        await site.noted("found")
    assert site.world.notes() == ["a 1", "b 2", "found 3"]
