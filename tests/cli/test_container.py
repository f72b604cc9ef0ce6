"""What a supervised worker offers: probes, and logs for a collector."""

import asyncio
import json
import socket
import sqlite3
import time
from contextlib import closing
from urllib.error import HTTPError
from urllib.request import ProxyHandler, build_opener

import pytest

from podwall import InputError, Runtime
from podwall.cli.health import Health
from tests.cli.shell import Shell, until
from tests.servers import free_port, is_listening

APP = """
    import logging, os, time
    from podwall import Ref, pipeline, stage

    logging.basicConfig(level=logging.INFO)

    @stage
    def weigh(n: int) -> int:
        logging.getLogger("shop").info("weighing\\n%d", n)
        open("weighing", "w").close()
        while not os.path.exists("go"):
            time.sleep(0.02)
        raise ValueError("too heavy")

    @pipeline
    def parcel(n: Ref[int]) -> Ref[int]:
        return weigh(n)
"""


def probe(port, path):
    try:
        reply = build_opener(ProxyHandler({})).open(f"http://127.0.0.1:{port}{path}", timeout=60)
    except HTTPError as refusal:
        reply = refusal
    with reply:
        return reply.status, None if reply.status == 404 else json.load(reply)["checks"]


@pytest.mark.servers
def test_a_worker_is_ready_until_it_drains_and_logs_only_json(tmp_path):
    shell, port = Shell(tmp_path), free_port()
    shell.write("app.py", APP)
    starter = shell.start("run", "app.py:parcel", "7", "--id", "r")
    until((tmp_path / "weighing").exists)
    starter.kill()
    starter.communicate()
    (tmp_path / "weighing").unlink()
    worker = shell.start("worker", "app.py", f"--health={port}", "--log-format=json", "--drain=100")
    try:
        until(lambda: is_listening(port) and probe(port, "/readyz")[0] == 200)
        until((tmp_path / "weighing").exists)
        worker.terminate()
        until(lambda: probe(port, "/readyz") == (503, {"serving": False}))
        assert (probe(port, "/healthz")[0], probe(port, "/")[0]) == (200, 404)
    except BaseException:
        worker.kill()
        raise
    (tmp_path / "go").touch()
    lines = [json.loads(line) for line in worker.communicate(timeout=100)[1].splitlines()]
    assert worker.returncode == 0
    about_the_run = [line for line in lines if line.get("run") == "r"]
    own, raised, ended = about_the_run
    assert {line["stage"] for line in about_the_run} == {"weigh"}
    assert (own["logger"], own["level"], own["message"]) == ("shop", "info", "weighing\n7")
    assert "ValueError: too heavy" in raised["message"] and raised["attempt"] == 1
    assert (ended["status"], ended["level"]) == ("failed", "warning")


@pytest.mark.servers
async def test_a_locked_ledger_or_an_absent_broker_is_unready_but_healthy(tmp_path, monkeypatch):
    monkeypatch.setattr("podwall.cli.health._CHECK_TIMEOUT", 0.2)
    port, path = free_port(), tmp_path / "ledger.db"
    async with Runtime(path, broker=f"nats://127.0.0.1:{free_port()}") as runtime:
        with Health(str(port)) as health, closing(sqlite3.connect(path)) as rival:
            health.checks = runtime._worker.check
            rival.execute("BEGIN IMMEDIATE")
            status, checks = await asyncio.to_thread(probe, port, "/readyz")
            assert (status, checks["ledger"], checks["broker"]) == (503, False, False)
            assert (await asyncio.to_thread(probe, port, "/healthz"))[0] == 200


async def test_an_event_loop_that_stays_blocked_is_unhealthy(monkeypatch):
    monkeypatch.setattr("podwall.cli.health._LONGEST_BLOCK", 0.05)
    with Health(str(port := free_port())):
        time.sleep(0.05)
        assert probe(port, "/healthz") == (503, {"event_loop": False})


@pytest.mark.parametrize("address", ["", "http", "127.0.0.1:", "0", "70000", "²"])
async def test_an_address_without_a_port_is_refused(address):
    with pytest.raises(InputError, match="PORT or HOST:PORT"):
        Health(address)


async def test_a_port_that_is_taken_is_named():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        address = f"127.0.0.1:{taken.getsockname()[1]}"
        with pytest.raises(InputError, match=f"cannot listen on '{address}'"):
            Health(address)
