"""Every route, with every role, in and out of its owners. All that is the zoo's says "zebra"."""

import asyncio
import json
import re
import secrets
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import fastapi.routing
import pytest

from podwall import (
    Breaker,
    Choreography,
    InputError,
    Queue,
    Ref,
    Runtime,
    Schedule,
    ask,
    pipeline,
    stage,
    wait_for,
)
from podwall.console import User, access, create_app, permissions
from podwall.ledger import schema, users
from podwall.ledger.database import Database
from podwall.ledger.sql import Query
from tests.cli.shell import Shell
from tests.console.apps import review
from tests.console.serving import Page, client_of

ZOO = "zebra-keepers"
TOKEN = "0123456789abcdef"


@dataclass
class ZebraFed:
    food: str


@stage
def sweep(event: ZebraFed) -> None:
    raise OSError("a zebra is in the way")


@stage(breaker=Breaker("zebra-gate", failures=1, cooldown=3600))
async def open_gate(note: str) -> str:
    raise ConnectionError("a zebra leans on it")


@stage
async def first_word(note: str) -> str:
    return note.split()[0]


@pipeline(owner=ZOO)
def zebra_question(note: Ref[str]) -> Ref[int]:
    return ask(ZOO, "How many zebras?", note, answer=int)


@pipeline(owner=ZOO, queue=Queue("zebra-line", concurrency=9))
def zebra_wait(note: Ref[str]) -> Ref[int | None]:
    return wait_for("zebra_came", int)


@pipeline(owner=ZOO)
def zebra_gate(note: Ref[str]) -> Ref[str]:
    return open_gate(note)


@pipeline(owner=ZOO)
def consult(note: Ref[str]) -> Ref[int]:
    return ask("vets", "Which dose?", first_word(note), answer=int)


@pipeline(owner=ZOO, labels=lambda fed: {"food": fed.food}, one_at_a_time="food")
def zebra_talk(fed: Ref[ZebraFed]) -> Ref[ZebraFed]:
    return fed


SERVED = [zebra_question, zebra_wait, zebra_gate, consult, Choreography("pen", stages=[sweep])]
SERVED += [Schedule(zebra_talk, cron="0 0 1 1 *", input=lambda _: ZebraFed("-"), overlap="allow")]

# Route: the least role, whose it is, and requests that succeed once, in this order, on `targets`.
LIST, OWNED, OWNERLESS = "list", "owned", "ownerless"
TABLE = {
    "GET /": ("viewer", LIST, ["/", "/?status=waiting", "/?since=1h", "/?label=food=zebra"]),
    "GET /inbox": ("viewer", LIST, ["/inbox", "/inbox?kind=page"]),
    "GET /pods": ("viewer", LIST, ["/pods"]),
    "GET /costs": ("viewer", LIST, ["/costs", "/costs?by=customer&days=7"]),
    "GET /openapi.json": ("viewer", LIST, ["/openapi.json"]),
    "GET /api/runs": (
        "viewer",
        LIST,
        ["/api/runs", f"/api/runs?owner={ZOO}", "/api/runs?label=food=zebra"],
    ),
    "GET /api/inbox": ("viewer", LIST, ["/api/inbox", "/api/inbox?run={asks}"]),
    "GET /runs/{run:path}": (
        "viewer",
        OWNED,
        [
            *("/runs/{waits}", "/runs/?id={waits}", "/runs/%20{waits}", "/runs/{failed}"),
            *("/runs/{asks}?version=0", "/runs/{asks}?version=0&raw=1", "/?past={waits}"),
        ],
    ),
    "GET /api/runs/{run:path}": (
        "viewer",
        OWNED,
        ["/api/runs/{asks}", "/api/runs/{asks}?whole=1&wait=1", "/api/runs?past={waits}"],
    ),
    "GET /api/runs/{run:path}/events": (
        "viewer",
        OWNED,
        ["/api/runs/{failed}/events", "/api/runs/{waits}/events?follow=false"],
    ),
    "GET /inbox/{item}": (
        "viewer",
        OWNED,
        ["/inbox/{question}", "/inbox/{page}", "/inbox/{question}?about=0", "/inbox?past={page}"],
    ),
    "GET /api/inbox/{item}": ("viewer", OWNED, ["/api/inbox/{question}", "/api/inbox?past={page}"]),
    "GET /conversations/{run:path}": ("viewer", OWNED, ["/conversations/{talks}"]),
    "GET /queues": ("viewer", OWNERLESS, ["/queues"]),
    "GET /api/queues": ("viewer", OWNERLESS, ["/api/queues"]),
    "GET /api/schedules": ("viewer", OWNERLESS, ["/api/schedules"]),
    "POST /queues": ("operator", OWNERLESS, ["/queues action=pause&about=zebra_talk"]),
    **{
        f"POST /api/schedules/{{name:path}}/{verb}": (
            "operator",
            OWNERLESS,
            [f"/api/schedules/zebra_talk/{verb}"],
        )
        for verb in ("pause", "resume", "run-now")
    },
    "GET /breakers": ("viewer", OWNERLESS, ["/breakers"]),
    "GET /traces": ("viewer", OWNERLESS, ["/traces", "/traces?id={event}"]),
    "GET /traces/{name:path}": ("viewer", OWNERLESS, ["/traces/{event}"]),
    "GET /dead-letters": ("viewer", OWNERLESS, ["/dead-letters"]),
    "POST /inbox/{item}": (
        "approver",
        OWNED,
        ["/inbox/{question} action=answer&value=1", "/inbox/{page} action=dismiss"],
    ),
    "POST /api/inbox/{item}/answer": ("approver", OWNED, ["/api/inbox/{question2}/answer 1"]),
    "POST /runs/{run:path}": ("operator", OWNED, ["/runs/?id={waits} action=cancel"]),
    "POST /api/runs/{run:path}/cancel": ("operator", OWNED, ["/api/runs/{waits2}/cancel"]),
    "POST /api/runs/{run:path}/signals/{name:path}": (
        "operator",
        OWNED,
        ["/api/runs/{waits3}/signals/zebra_came 1"],
    ),
    "POST /api/pipelines/{name:path}/runs": (
        "operator",
        OWNED,
        ['/api/pipelines/{pipeline}/runs "zebra"'],
    ),
    "POST /breakers": ("operator", OWNERLESS, ["/breakers action=reset&about=zebra-gate"]),
    "POST /dead-letters": (
        "operator",
        OWNERLESS,
        ["/dead-letters action=redeliver&about={event}:pen.sweep"],
    ),
    "POST /api/events/{name:path}": (
        "operator",
        OWNERLESS,
        ['/api/events/ZebraFed {{"food":"hay"}}'],
    ),
    "POST /sign-out": ("viewer", LIST, ["/sign-out"]),
}
PUBLIC = {"GET /health", "HEAD /health", "GET /sign-in", "POST /sign-in"}


def test_every_route_has_a_rule_and_a_row_in_the_table():
    app = create_app(Runtime(":memory:"))
    routes = list(getattr(fastapi.routing, "iter_route_contexts", iter)(app.routes))
    # Only FastAPI's own kind of route runs the dependency that applies the rules.
    ruled = [one for one in routes if getattr(one, "dependant", None)]
    assert [one.path for one in routes if one not in ruled] == ["/static"]
    assert all(one.dependant.dependencies[0].call is permissions.authorize for one in ruled)
    found = {f"{method} {one.path}" for one in ruled for method in one.methods}
    assert found == set(permissions.RULES) == {*TABLE, *PUBLIC}
    assert {name for name, rule in permissions.RULES.items() if rule is None} == PUBLIC


@pytest.fixture
async def runtime(ledger_location, request):
    is_local = not ledger_location.startswith("postgres")
    engine = "local" if is_local else request.getfixturevalue("temporal").url
    async with Runtime(ledger_location, engine=engine, serve=SERVED) as opened:
        yield opened


@pytest.fixture
async def local():
    async with Runtime(":memory:", engine="local", serve=SERVED) as opened:
        yield opened


async def write(runtime, change, **arguments):
    return await runtime._worker.ledger.write(partial(change, **arguments))


async def client_as(runtime, name, role, owners=None, app=None):
    client = client_of(app or create_app(runtime))
    client.token = await write(runtime, users.add, user=User(name, role, owners))
    client.headers["authorization"] = f"Bearer {client.token}"
    return client


async def targets(runtime):
    """Something new for each request of the table to act on."""
    kinds = dict.fromkeys(("waits", "waits2", "waits3"), zebra_wait) | {"failed": zebra_gate}
    kinds |= dict.fromkeys(("asks", "asks2"), zebra_question)
    ids = {name: f"zebra-{secrets.token_hex(4)}" for name in (*kinds, "event", "talks")}
    await runtime.run(zebra_talk, ZebraFed("zebra"), id=ids["talks"])
    await asyncio.gather(*(runtime.run(one, "zebra", id=ids[name]) for name, one in kinds.items()))
    await runtime.publish(ZebraFed("zebra feed"), id=ids["event"])
    await runtime.idle()
    entries = {item.run: item.id for item in await runtime.inbox()}
    named = {"question": "asks", "question2": "asks2", "page": "failed"}
    return (
        ids | {name: entries[ids[run]] for name, run in named.items()} | {"pipeline": "zebra_wait"}
    )


async def contents(runtime):
    tables = (schema.events, schema.inbox, schema.breakers, schema.deliveries, schema.published)
    tables += (schema.schedules,)
    return await runtime._read(lambda tx: [set(tx.all(Query(t.select()))) for t in tables])


def expected(route, role, owners):
    least, whose, _ = TABLE[route]
    if whose == OWNERLESS and owners is not None:
        return 404 if route.startswith("GET") else 403
    if whose == OWNED and owners is not None and ZOO not in owners:
        return 404
    return None if users.ROLES.index(role) >= users.ROLES.index(least) else 403


async def send(client, route, line, ids):
    path, _, body = line.format(**ids).partition(" ")
    return await client.request(route.split()[0], path, content=body)


async def test_every_route_with_every_role_in_and_out_of_its_owners(runtime):
    await runtime.run(review, "zebra")  # a pod of a third owner
    app, ids = create_app(runtime), await targets(runtime)
    absent = {name: f"absent-{name}" for name in ids}
    stranger = client_of(app, "127.0.0.1", "http://localhost")
    for role in users.ROLES:
        for owners in (["elsewhere"], [], [ZOO, "elsewhere"], None):
            client = await client_as(runtime, secrets.token_hex(4), role, owners, app)
            lines = [(route, line) for route, row in TABLE.items() for line in row[2]]
            is_outside, before = owners is not None and ZOO not in owners, await contents(runtime)
            for route, line in lines:
                if (status := expected(route, role, owners)) is None:
                    continue
                reply = await send(client, route, line, ids)
                assert reply.status_code == status, (line, role, owners)
                if status == 404:  # it reads the same as for something that does not exist
                    text = (await send(client, route, line, absent)).text
                    for name in sorted(ids, key=len, reverse=True):
                        text = text.replace(absent[name], ids[name])
                    assert reply.text == text, (line, role, owners)
            assert await contents(runtime) == before
            for route, line in lines:
                if expected(route, role, owners) is not None:
                    continue
                reply = await send(client, route, line, ids)
                assert reply.status_code in (200, 202, 303), (line, role, owners, reply.text)
                if reply.status_code == 200 and "past=" not in line:
                    is_hidden = is_outside or (line == "/pods" and owners is not None)
                    is_hidden |= line.startswith("/costs")  # the zoo calls no model
                    said = re.sub("food(=|%3D)zebra" * is_outside, "", reply.text)  # its own filter
                    assert ("zebra" not in said.lower()) == is_hidden, (line, role, owners)
                if is_outside and line == "/":
                    assert "count" not in Page(reply.text).values("class")
            if role != "viewer" and not is_outside:
                ids = await targets(runtime)
    for route, line in lines:
        assert (await send(stranger, route, line, ids)).status_code == 401


async def test_a_question_shows_its_own_values_and_not_its_run(local):
    await local.run(consult, "aspirin for the zebra", id="r")
    [question] = await local.inbox()
    vet = await client_as(local, "vet", "approver", ["vets"])
    keeper = await client_as(local, "keeper", "operator", [ZOO])
    for path in ("/", "/inbox", f"/inbox/{question.id}?about=0", f"/api/inbox/{question.id}"):
        text = (await vet.get(path)).raise_for_status().text
        assert "zebra" not in text and "/runs/r" not in text
        assert ("Which dose?" if path == "/" else "aspirin") in text
    assert (await vet.get("/api/runs/r")).status_code == 404
    answer = f"/api/inbox/{question.id}/answer?by=someone else"
    assert (await keeper.post(answer, json=1)).status_code == 404
    assert question.id not in (await keeper.get("/runs/r")).text
    reply = await vet.post(answer, json=2)
    assert (set(reply.json()), "location" in reply.headers) == ({"id", "status"}, False)
    assert {event.kind: event.actor async for event in local.events("r")}["answered"] == "vet"


async def test_a_form_that_is_forbidden_or_gone_shows_what_was_typed(local):
    await local.run(consult, "aspirin", id="r")
    [question] = await local.inbox()
    form = {"action": "decide", "note": "<b>Twice a day."}
    viewer = await client_as(local, "viewer", "viewer")
    for path, status in ((f"/inbox/{question.id}", 403), ("/inbox/q-gone", 404)):
        reply = await viewer.post(path, data=form)
        assert reply.status_code == status
        assert "&lt;b&gt;Twice a day." in reply.text and "<form" not in reply.text
    foreign = await viewer.post(path, data=form, headers={"sec-fetch-site": "cross-site"})
    assert foreign.status_code == 403 and "Twice" not in foreign.text


async def test_a_cached_fallback_does_not_name_another_owners_run(local):
    calls = []

    @stage
    async def look_up(note: str) -> str:
        calls.append(note)
        if calls[1:]:
            raise ConnectionError("down")
        return "found"

    def owned_by(owner):
        @pipeline(owner=owner, name="lookup")
        def lookup(note: Ref[str]) -> Ref[str]:
            return look_up.or_cached(max_age=3600)(note)

        return lookup

    await local.run(owned_by(ZOO), "hay", id="zebra-1")
    assert (await local.run(owned_by("vets"), "hay", id="r")).output == "found"
    vet = await client_as(local, "vet", "viewer", ["vets"])
    both = await client_as(local, "both", "viewer", ["vets", ZOO])
    for path in ("/runs/r", "/api/runs/r?whole=1", "/api/runs/r/events"):
        assert "zebra-1" in (await both.get(path)).text
        assert "zebra-1" not in (await vet.get(path)).raise_for_status().text, path


async def test_a_page_offers_only_what_the_role_may_do(local):
    ids = await targets(local)
    paths = [f"/runs/{ids['waits']}", f"/inbox/{ids['question']}", "/breakers", "/dead-letters"]
    paths.append("/queues")
    offered = {}
    for role in users.ROLES:
        client = await client_as(local, role, role)
        pages = [Page((await client.get(path)).text) for path in paths]
        offered[role] = ["post" in page.values("method") for page in pages]
    assert offered == {
        "viewer": [False] * 5,
        "approver": [False, True, False, False, False],
        "operator": [True] * 5,
    }
    keeper = await client_as(local, "keeper", "operator", [ZOO])
    assert "/breakers" not in (await keeper.get(f"/runs/{ids['failed']}")).text


async def test_an_id_that_looks_like_a_route_opens_no_other_run(local):
    @pipeline(owner="vets")
    def surgery(note: Ref[str]) -> Ref[int | None]:
        return wait_for("cancel", int)

    @pipeline(owner=ZOO)
    def zebra_care(note: Ref[str]) -> Ref[int | None]:
        return wait_for("cancel", int)

    for own, other in (("a", "a/events"), ("b/signals", "b"), ("c", " c")):
        await local.run(surgery, "", id=own)
        await local.run(zebra_care, "zebra", id=other)
    app = create_app(local)
    local._served.append(surgery)
    vet = await client_as(local, "vet", "operator", ["vets"], app)
    assert (await vet.get("/api/runs/a%2Fevents")).status_code == 404
    assert (await vet.post("/api/runs/b/signals/cancel", json=1)).status_code == 404
    assert "zebra" not in (await vet.get("/runs/%20c")).text
    taken = await vet.post("/api/pipelines/surgery/runs", json="", headers={"Idempotency-Key": "b"})
    assert taken.status_code == 409 and "zebra" not in taken.text


async def test_the_first_user_locks_loopback_and_a_removal_signs_out_at_once(runtime):
    app = create_app(runtime)
    browser = client_of(app, "127.0.0.1", "http://localhost")
    await runtime.run(zebra_wait, "", id="r")
    assert (await browser.get("/")).status_code == 200
    ann = await client_as(runtime, "ann", "viewer", app=app)
    assert (await browser.get("/")).status_code == 401
    assert (await browser.post("/sign-in", data={"token": ann.token[:-1] + "g"})).status_code == 401
    await browser.post("/sign-in", data={"token": f" {ann.token}\n"})
    assert (await browser.get("/")).status_code == 200
    session = browser.cookies["podwall_session"]
    assert (await client_of(app).post("/sign-in", data={"token": session})).status_code == 401
    stream = asyncio.create_task(ann.get("/api/runs/r/events"))
    assert not (await asyncio.wait([stream], timeout=0.3))[0]
    await write(runtime, users.remove, name="ann")
    assert (await stream).status_code in (200, 401)  # it has ended, though the run has not
    for client in (ann, browser, client_of(create_app(runtime), "127.0.0.1", "http://localhost")):
        assert (await client.get("/api/runs")).status_code == 401
    await client_as(runtime, "ann", "operator")
    assert {(await one.get("/api/runs")).status_code for one in (ann, browser)} == {401}


async def test_a_session_ends_when_it_expires_or_signs_out(local, monkeypatch):
    token, browser = (await client_as(local, "ann", "viewer")).token, client_of(create_app(local))
    await browser.post("/sign-in", data={"token": token})
    copied = {"cookie": f"podwall_session={browser.cookies['podwall_session']}"}
    assert (await browser.get("/", headers=copied)).status_code == 200
    await browser.post("/sign-out")
    assert (await browser.get("/", headers=copied)).status_code == 401
    monkeypatch.setattr(access, "SESSION_SECONDS", -1)
    cookie = (await browser.post("/sign-in", data={"token": token})).headers["set-cookie"]
    assert (await browser.get("/", headers={"cookie": cookie.partition(";")[0]})).status_code == 401


async def test_a_session_signed_with_no_token_lets_nobody_in(local):
    await client_as(local, "ann", "viewer")
    forged = {"cookie": f"podwall_session={access.Access()._signed('9' * 12)}"}
    assert (await client_of(create_app(local)).get("/", headers=forged)).status_code == 401


async def test_the_shared_token_stays_an_operator_and_identify_comes_before_users(local):
    ann = await client_as(local, "ann", "operator")
    start = partial(ann.post, "/api/pipelines/zebra_wait/runs", json="")
    ann._transport.app = create_app(local, token=TOKEN)
    assert (await start()).status_code == 202
    assert (await start(headers={"authorization": f"Bearer {TOKEN}"})).status_code == 202
    for user, status in (
        (None, 401),
        (User("bo", "viewer"), 403),
        (User("bo", "operator", []), 404),
        (User("bo", "operator", {ZOO}), 202),
        ("bo", 202),
    ):
        ann._transport.app = create_app(local, identify=lambda _, user=user: user)
        assert (await start()).status_code == status


async def test_a_route_that_an_application_adds_is_for_operators_of_everything(local):
    app = create_app(local)
    app.get("/mine")(lambda: "mine")
    for role, owners, status in (
        ("operator", None, 200),
        ("viewer", None, 403),
        ("operator", [ZOO], 404),
    ):
        client = await client_as(local, str(status), role, owners, app)
        assert (await client.get("/mine")).status_code == status


def test_a_user_with_a_wrong_role_or_one_text_as_owners_is_refused():
    with pytest.raises(InputError, match="viewer, approver, operator"):
        User("ann", "admin")
    with pytest.raises(InputError, match="list of names"):
        User("ann", "viewer", "desk")


def test_the_command_adds_lists_and_removes_and_the_ledger_has_no_token(ledger_location, tmp_path):
    shell, name = Shell(tmp_path), "نیک\u200cپی"
    options = ("--ledger", ledger_location, "--json")
    add = ("add", name, "--role", "approver", "--owner", "b", "--owner", "a")
    added = shell("users", *options, *add).json
    assert "already" in shell("users", *add, *options, code=2).err
    listed = shell("users", *options).json
    assert listed == [{"name": name, "role": "approver", "owners": ["a", "b"]}]
    with closing(Database(ledger_location)) as database, database.read() as tx:
        assert users.holder_of(tx, added["token"]).name == added["name"] == name
        rows = json.dumps(
            [tx.all(Query(table.select())) for table in (schema.users, schema.tokens)]
        )
    assert added["token"][-48:] not in rows
    assert shell("users", "remove", name, *options).json == {"name": name}
    assert "no user" in shell("users", "remove", name, *options, code=2).err
    assert not Path(tmp_path, ".podwall").exists()
