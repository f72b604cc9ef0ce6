"""What the pages and the API say of ignored filters, of choices, and of who acted."""

import shlex
from dataclasses import dataclass

import pytest

from podwall import Choreography, NotFoundError, Ref, Runtime, ask, pipeline, stage
from podwall.console import create_app
from tests.console.serving import Page, client_of


@dataclass
class Ordered:
    units: int
    note: str = ""


@stage
def jam(order: Ordered) -> None:
    raise ConnectionError("the printer is jammed")


@pipeline(labels=lambda order: {"note": order.note})
def pack(order: Ref[Ordered]) -> Ref[None]:
    return jam(order)


@stage(irreversible=True)
async def pay(units: int) -> int:
    return units


@pipeline(owner="desk")
def sale(units: Ref[int]) -> Ref[int]:
    return ask("desk", "How many?", pay(units), answer=int)


@pytest.fixture
def ledger(tmp_path):
    return str(tmp_path / "my shop.db")


@pytest.fixture
async def runtime(ledger):
    async with Runtime(
        ledger, engine="local", serve=[sale, Choreography("shop", stages=[jam])]
    ) as opened:
        yield opened


@pytest.fixture
def client(runtime):
    return client_of(create_app(runtime), "127.0.0.1", "http://localhost")


async def text_of(client, path):
    return Page((await client.get(path)).text).text


async def test_an_unknown_parameter_is_named_in_a_warning(runtime, client):
    await runtime.run(sale, 1, id="r")
    reply = await client.get("/api/runs", params={"customer": "c7", "limit": 5, 'é"\n': ""})
    assert (reply.status_code, len(reply.json())) == (200, 1)
    assert "unknown parameter 'customer', '%C3%A9%22%0A'. Known" in reply.headers["warning"]
    assert "warning" not in (await client.get("/api/runs?status=waiting&limit=5")).headers
    assert "'who'" in (await client.post("/api/runs/r/cancel?who=desk")).headers["warning"]
    assert "Ignored the unknown parameter 'customer'" in await text_of(client, "/?customer=c7")
    assert "Ignored" not in await text_of(client, "/?owner=desk")


async def test_a_form_says_what_will_follow(runtime, client):
    await runtime.run(sale, 1, id="r")
    assert "The run is stuck at pay, which cannot be undone." in await text_of(client, "/runs/r")
    await runtime.cancel("r")
    assert "This takes the cancellation back." in await text_of(client, "/runs/r")


async def test_quoted_commands_name_the_ledger(runtime, client, ledger):
    option = f"--ledger {shlex.quote(ledger)}"
    await runtime.run(sale, 1, id="r 1")
    await runtime.cancel("r 1")
    for path in ("/runs/r 1", "/inbox"):
        assert f"podwall retry {option} 'r 1'" in await text_of(client, path)
    assert (await client.get("/api/runs/typo")).json()["detail"].endswith(f"podwall runs {option}")
    with pytest.raises(NotFoundError) as refused:
        await runtime.get("typo")
    assert str(refused.value).endswith(f"podwall runs {option}")


async def test_a_redelivery_that_dies_at_once_says_so(ledger):
    async with Runtime(ledger, serve=[Choreography("shop", stages=[pack])]) as runtime:
        await runtime.publish(Ordered(1, "x" * 201), id="o")  # too long for a label
        client = client_of(create_app(runtime), "127.0.0.1", "http://localhost")
        form = {"action": "redeliver", "about": "o:shop.pack", "seen": "1", "by": "desk"}
        reply = await client.post("/dead-letters", data=form, follow_redirects=True)
        assert "It was redelivered, but is a dead letter again." in Page(reply.text).text


async def test_an_owners_stuck_run_is_found_behind_those_of_others(runtime, client, monkeypatch):
    @pipeline(owner="other")
    def resale(units: Ref[int]) -> Ref[int]:
        return ask("other", "How many?", pay(units), answer=int)

    for name in ("MAX_COUNTED", "_URGENT_COUNTED"):
        monkeypatch.setattr(f"podwall.console.pages.runs.{name}", 1)
    for id, sold in (("mine", sale), ("theirs", resale)):
        await runtime.run(sold, 1, id=id)
        await runtime.cancel(id)
    urgent = (await text_of(client, "/?owner=desk")).partition("Needs a person")[2]
    assert urgent.startswith("Open the inbox stuck")


async def test_dismissing_and_discarding_keep_the_name(runtime, client):
    await runtime.run(sale, 1, id="r")
    await runtime.cancel("r")
    [page] = await runtime.inbox()
    await client.post(f"/inbox/{page.id}", data={"action": "dismiss", "by": "desk"})
    assert "desk dismissed it." in await text_of(client, f"/inbox/{page.id}")
    assert (await client.get(f"/api/inbox/{page.id}")).json()["closed_by"] == "desk"
    await runtime.retry("r")
    await runtime.cancel("r")
    assert (await client.get(f"/api/inbox/{page.id}")).json()["closed_by"] is None

    await runtime.publish(Ordered(1), id="o")
    await runtime.idle()
    await client.post(
        "/dead-letters", data={"action": "discard", "about": "o:shop.jam", "by": "desk"}
    )
    assert "discarded by desk" in await text_of(client, "/traces/o")
