"""The calls of orchestrators on a run's page, and in its events."""

import asyncio
import json

import pytest

from podwall import Ref, Runtime, orchestrator, pipeline, wait_for
from podwall.console import calls, create_app
from podwall.console.timeline import timeline_of
from podwall.ledger import history
from podwall.ledger.analysis import RunAnalysis
from tests.console.serving import Page, client_of
from tests.orchestrated import approval, book, finish, trip


@pytest.fixture
async def runtime():
    async with Runtime(":memory:", engine="local") as opened:
        await opened.run(trip, 0, id="r")
        yield opened


@pytest.fixture
def client(runtime):
    return client_of(create_app(runtime), "127.0.0.1", "http://localhost")


async def page_of(client, query=""):
    return Page((await client.get(f"/runs/r{query}")).raise_for_status().text)


def call_states(page):
    return [state for node, state in page.node_states().items() if " call " in node]


async def test_each_call_shows_its_state_its_arguments_and_its_result(runtime, client):
    assert call_states(await page_of(client)) == ["waiting", "done", "done", "failed", "waiting"]
    await finish(runtime, "r")
    page = await page_of(client)
    assert call_states(page) == ["cancelled", "done", "done", "failed", "done", "done"]
    assert "0 · booked_approval cancelled, undone [50]" in page.text
    assert '3 · refuse failed 1 2 ["<b>only an argument</b>"] refuse: sold <out>' in page.text
    assert "5 · book done 4 [7] v5 8" in page.text
    assert "spare not called" in page.text and "6 calls" in page.text
    assert "Made in call 5 of plan" in (await page_of(client, "?version=5")).text
    assert (await client.get("/runs/r?arguments=5")).json() == [7]
    assert (await client.get("/runs/r?arguments=6")).status_code == 404


async def test_a_cancelled_run_shows_which_calls_were_undone(runtime, client):
    await runtime.cancel("r")
    await runtime.wait("r", ended=True)
    states = call_states(await page_of(client))
    assert states == ["stopped", "undone", "undone", "failed", "stopped"]


async def test_many_calls_are_paged_and_can_be_chosen_by_state(client, monkeypatch):
    monkeypatch.setattr(calls, "MAX_CALLS", 2)
    page = await page_of(client, "?calls=2")
    assert page.values("data-call") == ["2", "3"] and "2 of 5 calls shown" in page.text
    assert {"/runs/r?calls=0#calls", "/runs/r?calls=4#calls"} <= {*page.values("href")}
    assert (await page_of(client, "?state=waiting")).values("data-call") == ["0", "4"]
    assert "No call is in that state" in (await page_of(client, "?state=undone")).text


async def test_the_timeline_has_one_bar_for_it_and_ends_a_cancelled_wait(runtime, client):
    @pipeline
    def signal() -> Ref[int]:
        return wait_for("never", int)

    @orchestrator(uses=[signal, book, approval], at_most=3)
    async def race(n: int) -> int:
        loser = asyncio.create_task(signal.call())
        await book.call(n)
        loser.cancel()
        return await approval.call(n)

    @pipeline
    def racing(n: Ref[int]) -> Ref[int]:
        return race(n)

    await runtime.run(racing, 0, id="race")
    past = await client._transport.app.state.site.read_async(lambda tx: history.load(tx, "race"))
    now = past.entries[-1].at + 3600
    timeline = timeline_of(RunAnalysis(past), now)
    own, cancelled, _, asked = timeline.rows
    assert (own.step, own.attempts, [bar.state for bar in own.bars]) == ("race", 0, ["running"])
    assert cancelled.bars[0].ended < asked.bars[0].ended == now == timeline.pauses[-1].ended


async def test_events_carry_a_calls_arguments(runtime, client):
    await finish(runtime, "r")
    lines = (await client.get("/api/runs/r/events")).text.splitlines()
    sent = [json.loads(line[6:]) for line in lines if line.startswith("data: ")]
    given = [{"kind": event.kind, **event.data} async for event in runtime.events("r")]
    for events in (sent, given):
        made = [event for event in events if event["kind"] == "call_made"]
        assert [event["arguments"] for event in made[:3]] == [[50], [0], [10]]
        assert (made[3]["callee"], made[3]["after"]) == ("refuse", [1, 2])
        assert [event["index"] for event in events if event["kind"] == "call_cancelled"] == [0]
