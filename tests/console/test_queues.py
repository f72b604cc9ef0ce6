"""Labels, queues, conversations and schedules, in the API and on the pages."""

import asyncio
import threading
from datetime import datetime

import pytest
from pydantic import BaseModel

from podwall import Queue, Ref, Runtime, Schedule, pipeline, stage, wait_for
from podwall.console import User, create_app
from podwall.console.pages import conversation
from tests.console.serving import MARKUP, Page, client_of

GO = threading.Event()
PRESS = Queue("press", concurrency=1, max_depth=2)


class Message(BaseModel):
    customer: str
    text: str = ""


@stage
async def iron(message: Message) -> str:
    while not GO.is_set():
        await asyncio.sleep(0.01)
    return message.text


@pipeline(owner="laundry", labels=lambda m: {"customer": m.customer}, queue=PRESS)
def shirts(message: Ref[Message]) -> Ref[str]:
    return iron(message)


@pipeline(owner="hotel", queue=PRESS)
def sheets(message: Ref[Message]) -> Ref[str]:
    return iron(message)


@pipeline(labels=lambda m: {"customer": m.customer}, one_at_a_time="customer")
def chat(message: Ref[Message]) -> Ref[str | None]:
    return wait_for("reply", str)


@pipeline
def report(night: Ref[datetime]) -> Ref[str | None]:
    return wait_for("filed", str)


@pytest.fixture
async def runtime():
    GO.clear()
    served = [shirts, sheets, chat, Schedule(report, name="new year", cron="0 0 1 1 *")]
    async with Runtime(":memory:", engine="local", serve=served) as opened:
        yield opened
        GO.set()


@pytest.fixture
def client(runtime):
    return client_of(create_app(runtime), "127.0.0.1", "http://localhost")


def start(client, name, id, customer="c1", **query):
    options = {"params": query, "headers": {"Idempotency-Key": id}}
    return client.post(f"/api/pipelines/{name}/runs", json={"customer": customer}, **options)


async def page_of(client, path, **query):
    return Page((await client.get(path, params=query or None)).raise_for_status().text)


async def test_a_start_adds_labels_by_which_the_api_and_the_page_find_it(client):
    started = await start(client, "chat", "a", label=["tier=gold", f"note=a={MARKUP}"])
    assert started.json()["labels"] == {"customer": "c1", "tier": "gold", "note": f"a={MARKUP}"}
    await start(client, "chat", "b", "c2", label="tier=gold")
    for labels, ids in ((["tier=gold"], "ba"), (["tier=gold", "customer=c1"], "a"), (["x=y"], "")):
        found = (await client.get("/api/runs", params={"label": labels})).json()
        page = await page_of(client, "/", label=[*labels, ""])
        assert [run["id"] for run in found] == page.values("data-key", "tr") == [*ids]
    page = await page_of(client, "/runs/a")
    assert "/?label=tier%3Dgold" in page.values("href") and "planted" not in page.values("id")


@pytest.mark.parametrize(
    ("query", "cause"),
    [
        ({"label": "gold"}, "NAME=VALUE"),
        ({"label": "customer=c2"}, "from its input"),
        ({"label": "a=\0"}, "control character"),
        ({"label": [f"a{n}=1" for n in range(2000)]}, "label"),
        ({"priority": "high"}, "priority"),
        ({"priority": 10**9}, "priority"),
    ],
)
async def test_a_bad_label_or_priority_is_refused_by_name(client, query, cause):
    reply = await start(client, "chat", "a", **query)
    assert reply.status_code == 422 and cause in reply.json()["detail"]
    assert (await client.get("/api/runs")).json() == []


async def test_a_queue_goes_by_priority_says_what_is_awaited_and_refuses_when_full(runtime, client):
    for id, priority in (("first", 0), ("low", 0), ("high", 5)):
        started = await start(client, "shirts", id, priority=priority)
    assert started.json()["status"] == "queued"
    full = await start(client, "shirts", "late")
    assert (full.status_code, full.headers["retry-after"]) == (429, "1")
    assert (await start(client, "shirts", "low")).status_code == 202  # a repeat is no new run
    [queue] = (await client.get("/api/queues")).json()
    assert (queue["name"], queue["active"], queue["queued"]) == ("press", 1, 2)
    assert (await client.get("/api/runs/high")).json()["queued"]["runs"] == ["first"]
    assert "press 1 of 1 active 2 queued" in (await page_of(client, "/queues")).text
    assert "with priority 5. It waits on first." in (await page_of(client, "/runs/high")).text
    front = (await page_of(client, "/")).text
    assert "2 queued" in front and "waits for a place in the queue 'press'" in front
    GO.set()
    await runtime.idle()
    ended = {run["id"]: run["updated"] for run in (await client.get("/api/runs")).json()}
    assert ended["high"] <= ended["low"]
    assert "queued" not in (await client.get("/api/runs/low")).json()


async def test_an_owner_learns_nothing_of_the_others_in_a_shared_queue(runtime, client):
    await start(client, "sheets", "theirs")
    hers = client_of(create_app(runtime, identify=lambda _: User("ann", "operator", ["laundry"])))
    *_, full = [await start(hers, "shirts", id) for id in "abc"]
    assert full.status_code == 429
    for reply in (full, *[await hers.get(path) for path in ("/", "/runs/a", "/api/runs/a")]):
        assert not [word for word in ("theirs", "1 active", "2 runs") if word in reply.text]
    assert "a place in the queue 'press'" in reply.text


async def test_a_sequence_is_shown_in_order_from_any_of_its_runs(runtime, client, monkeypatch):
    monkeypatch.setattr(conversation, "TURNS", 2)
    for id, customer in zip("abxc", ("c1", "c1", "c2", "c1"), strict=True):
        await runtime.run(chat, Message(customer=customer, text=f"said in {id}"), id=id)
    assert (await client.get("/api/runs/c")).json()["queued"]["ahead"] == "a"
    assert "/conversations/c#this" in (await page_of(client, "/runs/c")).values("href")
    await runtime.signal("a", "reply", "the first reply")
    await runtime.wait("a")
    for path, ids in (("a", "ab"), ("c", "c"), ("c?page=1", "ab"), ("a?page=9", "c"), ("x", "x")):
        page = await page_of(client, f"/conversations/{path}")
        assert page.values("data-key", "section") == [*ids]
    text = (await page_of(client, "/conversations/b")).text
    assert text.index("said in a") < text.index("the first reply") < text.index("said in b")
    await start(client, "shirts", "alone")
    assert (await client.get("/conversations/alone")).status_code == 404


async def test_a_schedule_is_paused_run_once_for_a_key_and_resumed(runtime, client):
    path = "/api/schedules/new year"
    paused = (await client.post(f"{path}/pause?by=ann")).json()
    assert (paused["paused_by"], paused["next"]) == ("ann", None)
    key = {"Idempotency-Key": "once"}
    run = (await client.post(f"{path}/run-now", headers=key)).json()["run"]
    while not await runtime.runs(pipeline=report):
        await asyncio.sleep(0.02)
    assert (await client.post(f"{path}/run-now", headers=key)).json()["run"] == run
    assert "do not overlap" in (await client.post(f"{path}/run-now")).json()["detail"]
    assert (await client.post(f"{path}/resume")).status_code == 202
    [listed] = (await client.get("/api/schedules")).json()
    assert (listed["paused"], listed["last_run"], listed["next"][5:10]) == (False, run, "01-01")
    assert (await client.post("/api/schedules/no%00ne/pause")).status_code == 404


async def test_the_menu_has_only_the_pages_that_the_ledger_uses(client):
    async def menu(client, path="/"):
        return (await page_of(client, path)).values("href", "a")

    assert await menu(client) == ["/", "/", "/inbox", "/queues"]
    async with Runtime(":memory:", engine="local") as bare:
        client = client_of(create_app(bare), "127.0.0.1", "http://localhost")
        assert await menu(client) == ["/", "/", "/inbox"]
        assert await menu(client, "/breakers") == ["/", "/", "/inbox", "/breakers"]
