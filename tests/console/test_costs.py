"""The page of costs."""

from podwall import Budget, Position, Ref, Runtime, Transcript, context, pipeline, stage
from podwall.console import User, create_app
from tests.conformance.world import SkippingClock
from tests.console.serving import Page, client_of
from tests.pods import triage

DAY = 86_400


@stage
async def call(tokens: int) -> int:
    async with context().budget.reserve(tokens, model="small"):
        return tokens


@pipeline(owner="desk")
def answers(tokens: Ref[int]) -> Ref[int]:
    return call(tokens)


@pipeline(owner="lab")
def secret(tokens: Ref[int]) -> Ref[int]:
    return call(tokens)


def viewing(runtime, owners=None):
    app = create_app(runtime, identify=lambda request: User("ann", "viewer", owners))
    return client_of(app, "127.0.0.1", "http://localhost")


async def test_costs_are_drawn_by_day_for_the_owners_that_a_user_has(tmp_path):
    clock = SkippingClock(tmp_path)
    async with Runtime(
        ":memory:", engine="local", prices={"small": (1, 1)}, clock=clock
    ) as runtime:
        client = viewing(runtime, ["desk"])
        assert "/costs" not in Page((await client.get("/")).text).values("href")
        assert "No model calls in 30 days" in Page((await client.get("/costs")).text).text
        await runtime.run(answers, 9_000_000)
        clock.skip(7 * DAY)
        await runtime.run(answers, 1_000_000, labels={"customer": "<b>ann</b>"})
        clock.skip(2 * DAY)
        await runtime.run(answers, 4_000_000, id="last")
        await runtime.run(secret, 2_000_000)
        assert "/costs" in Page((await client.get("/")).text).values("href")
        week = Page((await client.get("/costs?days=7")).text)
        heights = [float(e["height"]) for e in week.elements if e.get("class") == "bar"]
        assert heights == [0, 0, 0, 0, 25, 0, 100]
        assert "$5.00 for 5,000,000 tokens in 7 days" in week.text and "secret" not in week.text
        assert "<b>ann</b>" in Page((await client.get("/costs?by=customer")).text).text
        assert "4,000,000 tokens, $4.00" in Page((await client.get("/runs/last")).text).text
        usage = (await client.get("/api/runs/last")).json()["usage"]
        assert usage == {"tokens": 4_000_000, "dollars": "4"}
        whole = Page((await viewing(runtime).get("/costs")).text)
        assert "$16.00" in whole.text and "secret" in whole.text


async def test_a_pod_with_only_dollars_shows_them():
    async def reader(
        case: triage.Case, talk: Transcript[triage.Verdict]
    ) -> Position[triage.Verdict]:
        async with context().budget.reserve(250_000, model="small"):
            return triage.position()

    pod = triage.pod_of(reader, budget=Budget(dollars=2, seconds=60, rounds=1))
    async with Runtime(":memory:", engine="local", prices={"small": (1, 1)}) as runtime:
        await runtime.run(triage.pipeline_of(pod), triage.CASE, id="r")
        for path in ("/pods", "/runs/r?pod=triage"):
            assert "$0.25 of $2.00" in Page((await viewing(runtime).get(path)).text).text
