"""`podwall run` and `podwall worker`."""

import os
import pty
import signal
from contextlib import suppress

import pytest

from tests.cli.shell import calls, finish, orders, until

APP = "app.py:orders"


def test_one_run_prints_its_output_and_the_same_id_repeats_nothing(shop):
    assert '"units": 3' in shop("run", APP, '{"units": 3}', "--id", "x").out
    again = shop("run", APP, "-", "--id", "x", "--json", stdin='{"units": 3}')
    output = {"units": 3, "note": ""}
    rest = {"error": None, "usage": {"tokens": 0, "dollars": "0"}}
    assert again.json == {"id": "x", "status": "completed", "output": output} | rest
    assert calls(shop, "pack") == ["x"]


def test_a_failure_names_its_stage_and_is_undone(shop):
    result = shop("run", APP, '{"units": 1, "fate": "fail"}', "--id", "x", code=1)
    assert "failed at stage 'ship'" in result.out and "no \\x1b[2Jtruck" in result.out
    assert calls(shop, "unpack") == ["x"]


def test_rows_run_side_by_side_and_are_reported_in_order_as_nothing_but_json(shop):
    process = shop.start("run", APP, orders(shop, "hold", "ask", "fail", "ship"), "--json")
    until(lambda: len(calls(shop, "ship")) == 4)
    shop.write("go", "")
    result = finish(process, code=1)
    assert [r["status"] for r in result.lines] == ["completed", "waiting", "failed", "completed"]
    assert [r["id"].rpartition("-")[2] for r in result.lines] == ["1", "2", "3", "4"]
    error = result.lines[2]["error"]
    assert error == {"stage": "ship", "kind": "exception", "message": "ValueError: no \x1b[2Jtruck"}
    assert "packing" in result.err and "2 completed, 1 waiting, 1 failed" in result.err


def test_without_an_id_each_command_starts_new_runs(shop):
    assert len({shop("run", APP, '{"units": 1}', "--json").json["id"] for _ in range(2)}) == 2


def test_a_long_batch_shows_a_bar_on_a_terminal_and_groups_what_went_wrong(shop):
    batch = orders(shop, *["ship"] * 20, *["fail"] * 3, "ask")
    screen, terminal = pty.openpty()
    process = shop.start("run", APP, batch, "--id", "b", stderr=terminal, env={"TERM": "xterm"})
    os.close(terminal)
    shown = b""
    with open(screen, "rb", buffering=0) as reader, suppress(OSError):
        while chunk := reader.read(4096):
            shown += chunk
    rows = [line.split()[:4] for line in finish(process, code=1).out.splitlines()]
    assert ["3", "b-21", "failed", "ship"] in rows and ["1", "b-24", "waiting"] in [
        row[:3] for row in rows
    ]
    assert b"24/24" in shown


def test_an_interrupted_batch_says_how_to_finish_it(shop):
    batch = orders(shop, "ship", "hold", "ship")
    process = shop.start("run", APP, batch, "--concurrency", 1)
    until(lambda: len(calls(shop, "ship")) == 2)
    process.send_signal(signal.SIGINT)
    until(lambda: "Stopping" in process.stderr.readline())
    shop.write("go", "")
    name = finish(process, code=130).err.split("--id ")[1].strip()
    assert len(calls(shop, "pack")) == 2
    shop("run", APP, batch, "--id", name)
    assert calls(shop, "ship") == [f"{name}-{n}" for n in (1, 2, 3)]


def test_a_worker_takes_over_from_a_killed_command_and_drains_on_sigterm(shop):
    with shop.start("run", APP, '{"units": 1, "fate": "hold"}', "--id", "x") as process:
        until(lambda: calls(shop, "ship"))
        process.kill()
    assert "If it has died: podwall worker" in shop("show", "x").out
    worker = shop.start("worker", "app.py", "--json", "--drain", 100)
    until(lambda: len(calls(shop, "ship")) == 2)
    worker.terminate()
    until(lambda: "Stopping" in worker.stderr.readline())
    shop.write("go", "")
    assert finish(worker).json["ended"] == {"completed": 1}
    assert calls(shop, "pack") == ["x"] and calls(shop, "ship") == ["x", "x"]


def test_flags_reach_the_apps_own_runtime_before_it_makes_a_ledger(podwall):
    podwall.write(
        "app.py",
        """
        from podwall import Ref, Resource, Runtime, pipeline, stage
        RATE = Resource[int]("rate")
        @stage
        def scale(n: int) -> int:
            return n * RATE.get()
        @pipeline(owner="me")
        def scaled(n: Ref[int]) -> Ref[int]:
            return scale(n)
        def runtime():
            with Runtime("own.db", resources={RATE: 7}) as made:
                yield made
        """,
    )
    assert podwall("run", "app.py", "-2", "--ledger", "other.db", "--json").json["output"] == -14
    assert [path.name for path in podwall.folder.glob("*.db")] == ["other.db"]
    assert podwall("run", "app.py", "1", "--id", "x").err.endswith(" --ledger own.db x\n")
    assert podwall("check", "app.py", "--json").json["warnings"] == []
    assert (podwall.folder / "own.db").exists() and not (podwall.folder / ".podwall").exists()


@pytest.mark.servers
def test_a_worker_exits_when_its_ledger_is_deleted(shop):
    worker = shop.start("worker", "app.py", "--ledger", "gone.db")
    assert "Serving" in worker.stderr.readline()
    (shop.folder / "gone.db").unlink()
    assert worker.wait(60) != 0
    assert "was deleted, moved or replaced" in worker.communicate()[1]
