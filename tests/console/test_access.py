from contextlib import asynccontextmanager

import pytest
from fastapi import FastAPI, HTTPException
from fastapi.responses import RedirectResponse

from podwall import InputError, Ref, Runtime, pipeline, wait_for
from podwall.console import access, create_app
from tests.cli.apps import delivery
from tests.cli.shell import Shell
from tests.console.serving import Page, client_of

TOKEN = "0123456789abcdef"
BEARER = {"Authorization": f"Bearer {TOKEN}"}
START = "/api/pipelines/delivery/runs"


@pytest.fixture
async def runtime():
    async with Runtime(":memory:", serve=[delivery]) as opened:
        yield opened


@pytest.mark.parametrize(
    "headers",
    [
        {"Origin": "http://other.test"},
        {"Origin": "http://127.0.0.1:1"},
        {"Origin": "null"},
        {"Sec-Fetch-Site": "cross-site"},
        {"Sec-Fetch-Site": "same-site"},
        {"Host": "other.test", "Origin": "http://other.test", "Sec-Fetch-Site": "same-origin"},
        {"Host": "127.0.0.1.other.test"},
    ],
    ids=str,
)
def test_another_page_cannot_answer(shop, headers):
    id = shop.run("orders", {"units": 1, "fate": "ask"})
    entry, form = shop.entry(id), {"action": "answer", "by": "x", "value.0": "1"}
    assert shop.post(f"/inbox/{entry}", data=form, headers=headers).status_code == 403
    reply = shop.post(f"/api/inbox/{entry}/answer", json={"units": 1}, headers=headers)
    assert reply.status_code == 403
    own = shop.post(f"/inbox/{entry}", data=form, headers={"Origin": shop.address})
    assert own.status_code == 303


def test_a_page_is_read_only_under_a_loopback_name_and_cannot_be_framed(shop):
    assert shop.get("/", headers={"Host": "other.test"}).status_code == 403
    for host in ("localhost:8720", "[::1]:8720"):
        reply = shop.get("/", headers={"Host": host})
        assert reply.status_code == 200
        assert "frame-ancestors 'none'" in reply.headers["content-security-policy"]


async def test_without_a_token_another_machine_is_refused(runtime):
    client = client_of(create_app(runtime), address="http://localhost")
    assert (await client.get("/")).status_code == 403


@pytest.mark.servers
def test_another_address_needs_a_token_and_a_busy_port_is_named(shop, tmp_path):
    shell = Shell(tmp_path)
    assert "needs a token" in shell("console", "--host", "0.0.0.0", code=2).err
    assert "Cannot listen" in shell("console", "--port", shop.base_url.port, code=2).err
    assert not any(tmp_path.iterdir())


async def test_a_weak_token_is_refused(runtime):
    for token in ("", "short", "sixteen with spaces"):
        with pytest.raises(InputError, match="at least 16"):
            create_app(runtime, token=token)


async def test_with_a_token_only_health_and_assets_are_open(runtime):
    client = client_of(create_app(runtime, token=TOKEN), "127.0.0.1", "http://localhost")
    for headers in ({}, {"Authorization": f"Bearer {TOKEN}x"}, {"Cookie": "podwall_session=9.9"}):
        for path in ("/", "/inbox", "/runs/x", "/api/runs", "/openapi.json"):
            assert (await client.get(path, headers=headers)).status_code == 401
        assert (await client.post(START, json=1, headers=headers)).status_code == 401
    assert (await client.get("/health")).json() == {"status": "ok"}
    assert (await client.head("/health")).status_code == 200
    assert (await client.get("/static/live.js")).status_code == 200
    assert (await client.post(START, json=1, headers=BEARER)).status_code == 202
    assert (await client.get("/openapi.json", headers=BEARER)).json()["security"] == [{"token": []}]


async def test_a_browser_trades_the_token_for_a_session_that_expires(runtime, monkeypatch):
    client = client_of(create_app(runtime, token=TOKEN))
    assert "/inbox?kind=page" in Page((await client.get("/inbox?kind=page")).text).values("value")
    assert (await client.post("/sign-in", data={"token": "guess"})).status_code == 401
    for back, location in (("/inbox", "/inbox"), ("//other.test", "/"), ("http://other.test", "/")):
        reply = await client.post("/sign-in", data={"token": TOKEN, "back": back})
        assert reply.headers["location"] == location
    assert TOKEN not in reply.headers["set-cookie"]
    assert (await client.get("/inbox")).status_code == 200
    foreign = await client.post(START, json=1, headers={"Origin": "http://other.test"})
    assert foreign.status_code == 403
    monkeypatch.setattr(access, "SESSION_SECONDS", -1)
    await client.post("/sign-in", data={"token": TOKEN})
    assert (await client.get("/inbox")).status_code == 401


async def test_mounted_in_an_app_it_acts_under_that_apps_user():
    runtime = Runtime(":memory:", serve=[delivery])

    @asynccontextmanager
    async def lifespan(_):
        async with runtime:
            yield

    async def identify(request):
        return request.headers.get("x-user")

    outer = FastAPI(lifespan=lifespan)
    outer.mount("/ops", create_app(runtime, identify=identify))
    client = client_of(outer)
    assert (await client.get("/ops/health")).status_code == 503
    async with lifespan(outer):
        assert (await client.get("/ops/")).status_code == 401
        client.headers["x-user"] = "signed-in"
        started = await client.post(f"/ops{START}", json=1, headers={"Idempotency-Key": "one"})
        assert started.headers["location"] == "/ops/api/runs/one"
        page = Page((await client.get("/ops/runs/one")).text)
        addresses = page.values("href") + page.values("src") + page.values("action")
        assert all(address.startswith("/ops/") for address in addresses)
        assert (await client.get(page.values("src")[0])).status_code == 200
        assert (await client.get("/ops/openapi.json")).json()["servers"] == [{"url": "/ops"}]
        await client.post("/ops/runs/one", data={"action": "cancel", "by": "someone else"})
        actors = {event.kind: event.actor async for event in runtime.events("one")}
        assert actors["cancel_requested"] == "signed-in"


async def test_identify_may_refuse_in_its_own_way(runtime):
    def identify(request):
        if request.method == "POST":
            raise HTTPException(403, "You may only read.")
        raise HTTPException(307, headers={"Location": "/login"})

    client = client_of(create_app(runtime, identify=identify))
    refused = await client.post(START, json=1)
    assert (refused.status_code, refused.json()) == (403, {"detail": "You may only read."})
    assert (await client.get("/inbox")).headers["location"] == "/login"


async def test_what_is_no_name_lets_nobody_in(runtime):
    client = client_of(create_app(runtime, identify=lambda _: RedirectResponse("/login")))
    with pytest.raises(TypeError, match="not a RedirectResponse"):
        await client.get("/api/runs")


async def test_a_signal_may_be_named_cancel():
    @pipeline
    def cooling_off(days: Ref[int]) -> Ref[int | None]:
        return wait_for("cancel", int, timeout=3600)

    async with Runtime(":memory:", serve=[cooling_off]) as runtime:
        client = client_of(create_app(runtime), "127.0.0.1", "http://localhost")
        for id in ("a", "a/signals"):
            await runtime.run(cooling_off, 1, id=id)
        assert (await client.post("/api/runs/a/signals/cancel", json=7)).json()["id"] == "a"
        assert (await runtime.wait("a", ended=True)).output == 7
        assert (await client.post("/api/runs/a%2Fsignals/cancel")).json()["id"] == "a/signals"
        assert (await runtime.wait("a/signals", ended=True)).status == "cancelled"
