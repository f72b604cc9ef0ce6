"""What callers of a Runtime can count on."""

import asyncio
import json
import socket
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from podwall import NotFoundError, PodwallError, Ref, context, pipeline, stage
from tests.conformance.effects import bystander, effect, refuse
from tests.conformance.site import until
from tests.conformance.world import world


@pipeline
def held(n: Ref[int]) -> Ref[int]:
    return effect("a")(n)


def test_code_without_an_event_loop_can_run_a_pipeline(site):
    with site.runtime() as runtime:
        assert runtime.run_sync(bystander, 3).output == 3
    with pytest.raises(PodwallError, match="not open"):
        runtime.run_sync(bystander, 3)


async def test_cancelling_a_caller_never_cancels_its_run(site, runtime):
    site.world.set("hold a")
    caller = asyncio.create_task(runtime.run(held, 0, id="r"))
    await site.noted("a ")
    caller.cancel()
    site.world.set("free a")
    assert (await runtime.wait("r")).output == 1
    assert site.world.notes() == ["a 0"]


async def test_an_unknown_run_is_named(runtime):
    for method in (runtime.get, runtime.wait, runtime.cancel, runtime.retry):
        with pytest.raises(NotFoundError, match="nowhere"):
            await method("nowhere")


@stage
def talkative(n: int) -> int:
    context().progress({"done": 1})
    world().block_until("heard")
    context().progress({"done": 2})
    return n


@pipeline
def talking(n: Ref[int]) -> Ref[int]:
    return talkative(n)


async def test_events_stream_from_another_process_while_the_stage_runs(site, runtime):
    site.spawn(talking, start={"r": 0})
    await site.noted("worker ready")
    events = []
    async for event in runtime.events("r"):
        events.append(event)
        if event.kind == "progress":
            site.world.set("heard")
    progress = [(event.stage, event.data) for event in events if event.kind == "progress"]
    assert progress == [("talkative", {"done": 1}), ("talkative", {"done": 2})]
    assert [event.seq for event in events] == list(range(len(events)))
    assert [event async for event in runtime.events("r", after=2)] == events[3:]


@pytest.fixture
def webhook():
    class Hook(BaseHTTPRequestHandler):
        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            up = server.up or self.path == "/always"
            (server.taken if up else server.refused).append((self.path, body))
            self.send_response(200 if up else 503)
            self.end_headers()

        def log_message(self, *_):
            pass

    with HTTPServer(("127.0.0.1", 0), Hook) as server:
        server.up, server.taken, server.refused = False, [], []
        threading.Thread(target=server.serve_forever, args=[0.02], daemon=True).start()
        yield server
        server.shutdown()


async def test_a_page_reaches_a_webhook_that_was_down_at_first(site, webhook):
    @pipeline(owner="oncall")
    def failing(n: Ref[int]) -> Ref[int]:
        return refuse(n)

    hook = f"json://127.0.0.1:{webhook.server_port}"
    notify = {"oncall": f"{hook}/oncall", "others": f"{hook}/others"}
    async with site.runtime(notify=notify) as first:
        await first.run(failing, 0, id="r")
        await until(lambda: webhook.refused)
    webhook.up = True
    async with site.runtime(notify=notify) as second:
        site.clock.skip(600)
        await until(lambda: webhook.taken)
        site.clock.skip(5)
        assert len(await second.inbox()) == 1
    [(path, page)] = webhook.taken
    assert path == "/oncall"
    assert "'refuse'" in page["message"]
    assert page["message"].endswith(f"See: podwall why --ledger {site.ledger} r")


async def test_a_target_gets_a_page_once_although_another_is_broken(site, webhook):
    @pipeline(owner="oncall")
    def failing(n: Ref[int]) -> Ref[int]:
        return refuse(n)

    hook = f"json://127.0.0.1:{webhook.server_port}"
    for tries in (1, 2):  # each in another worker
        async with site.runtime(notify={"*": [f"{hook}/always", f"{hook}/broken"]}) as runtime:
            await runtime.run(failing, 0, id="r")
            await until(lambda tries=tries: len(webhook.refused) >= tries)
        site.clock.skip(600)
    assert [path for path, _ in webhook.taken] == ["/always"]


async def test_a_target_that_hangs_delays_no_page_to_another(site, webhook):
    @pipeline(owner="oncall")
    def failing(n: Ref[int]) -> Ref[int]:
        return refuse(n)

    with socket.create_server(("127.0.0.1", 0)) as silent:
        ports = {"always": webhook.server_port, "?rto=600": silent.getsockname()[1]}
        urls = [f"json://127.0.0.1:{port}/{path}" for path, port in ports.items()]
        async with site.runtime(notify={"oncall": urls}) as runtime:
            await asyncio.gather(*(runtime.run(failing, n) for n in range(10)))
            await asyncio.wait_for(until(lambda: len(webhook.taken) == 10), 25)
            silent.close()
