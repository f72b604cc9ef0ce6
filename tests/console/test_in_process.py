"""Pages and routes on a ledger that holds only the test's own runs."""

from decimal import Decimal

import pytest

from podwall import Ref, Runtime, ask, pipeline, wait_for
from podwall.console import create_app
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
