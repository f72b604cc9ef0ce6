"""Pages and routes on a ledger that holds only the test's own runs."""

import asyncio
from decimal import Decimal

import pytest

from podwall import LedgerError, Ref, Runtime, ask, pipeline, wait_for
from podwall.console import create_app
from podwall.console.site import Site
from tests.console.serving import Page, client_of


@pipeline(owner="desk")
def bargain(offer: Ref[Decimal]) -> Ref[Decimal]:
    return ask("desk", "How much?", offer, answer=Decimal)


@pipeline(owner="desk")
def auction(offer: Ref[Decimal]) -> Ref[Decimal | None]:
    return wait_for("bid", Decimal)


@pytest.fixture
async def runtime():
    async with Runtime(":memory:", engine="local", serve=[bargain, auction]) as opened:
        yield opened


@pytest.fixture
def client(runtime):
    return client_of(create_app(runtime), "127.0.0.1", "http://localhost")


async def test_a_long_decimal_is_kept_as_an_input_and_needs_quotes_in_a_request(runtime, client):
    long = "12345678901234567.89"
    await runtime.run(bargain, Decimal(1), id="asks")
    await runtime.run(auction, Decimal(1), id="waits")
    [question] = await runtime.inbox()
    started = (await client.post("/api/pipelines/auction/runs", content=long)).json()["id"]
    assert long in (await client.get(f"/runs/{started}?version=0")).text
    for path in (f"inbox/{question.id}/answer", "runs/waits/signals/bid"):
        refused = await client.post(f"/api/{path}", content=long)
        assert refused.status_code == 422 and f'quotes: "{long}"' in refused.json()["detail"]
        assert (await client.post(f"/api/{path}", json=long)).status_code == 202
    for id in ("asks", "waits"):
        await runtime.wait(id, ended=True)
        assert (await client.get(f"/api/runs/{id}")).json()["output"] == long


async def test_entries_past_the_first_few_are_counted_and_listed_when_chosen(runtime, client):
    for number in range(27):
        await runtime.run(bargain, Decimal(number))
    assert "and 24 more" in Page((await client.get("/")).text).text
    last = (await runtime.inbox())[-1].id
    page = Page((await client.get(f"/inbox/{last}")).text)
    assert [e["data-key"] for e in page.elements if {"aria-current", "data-key"} <= {*e}] == [last]


async def test_a_form_that_meets_an_outage_or_a_lost_sign_in_is_kept(runtime, client, monkeypatch):
    await runtime.run(bargain, Decimal(1))
    path = f"/inbox/{(await runtime.inbox())[0].id}"
    form = {"action": "answer", "seen": "0", "by": "ann", "value": "12.50"}

    def is_kept(reply):
        boxes = [one for one in Page(reply.text).elements if one["tag"] == "input"]
        return form.items() <= {(one["name"], one["value"]) for one in boxes}

    def is_down(*_):
        raise LedgerError("The disk is full.")

    stranger = client_of(create_app(runtime, identify=lambda _: None))
    assert is_kept(await stranger.post(path, data=form))
    foreign = await client.post(path, data=form, headers={"sec-fetch-site": "cross-site"})
    assert foreign.status_code == 403 and not is_kept(foreign)
    with monkeypatch.context() as patch:
        patch.setattr(Runtime, "_request", is_down)
        reply = await client.post(path, data=form)
        assert is_kept(reply) and "may not have been recorded" in reply.text
        patch.setattr(Site, "read", is_down)
        assert is_kept(reply := await client.post(path, data=form)) and reply.status_code == 503


async def test_rivals_that_come_at_the_same_moment_count_once(runtime, client):
    await runtime.run(auction, Decimal(1), id="r")
    form = {"action": "signal", "about": "bid", "seen": "0", "value": "5"}
    names = ["ann", "bo"] * 3
    replies = await asyncio.gather(*(client.post("/runs/r", data=form | {"by": n}) for n in names))
    [winner] = [event.actor async for event in runtime.events("r") if event.kind == "signalled"]
    assert [one.status_code for one in replies] == [303 if n == winner else 409 for n in names]
