"""Labels, queues and schedules on the command line."""

import json

import pytest

APP = """
from datetime import datetime
from pydantic import BaseModel
from podwall import Queue, Ref, Schedule, pipeline, stage, wait_for

class Message(BaseModel):
    customer: str

@stage
def when(instant: datetime) -> int:
    return instant.year

@pipeline(
    labels=lambda m: {"customer": m.customer},
    queue=Queue("support", concurrency=2),
    one_at_a_time="customer",
)
def chat(message: Ref[Message]) -> Ref[str]:
    return wait_for("reply", str)

@pipeline
def report(instant: Ref[datetime]) -> Ref[int]:
    return when(instant)

yearly = Schedule(report, cron="0 2 1 1 *", tz="Europe/Berlin", name="yearly")
"""


@pytest.fixture
def app(podwall):
    (podwall.folder / "app.py").write_text(APP)
    return podwall


def test_a_batch_enters_its_sequences_in_order_and_is_found_by_label(app):
    (app.folder / "bad.csv").write_text('customer\nann\n""\nbob\x07\n')
    assert (
        "line 4: The label 'customer' has a control"
        in app("run", "app.py:chat", "bad.csv", code=2).err
    )
    (app.folder / "rows.csv").write_text("customer\nann\nbob\nann\n")
    ran = app("run", "app.py:chat", "rows.csv", "--id", "b", "--label", "day=1", "--json", code=3)
    assert [json.loads(line)["status"] for line in ran.out.splitlines()] == [
        "waiting",
        "waiting",
        "queued",
    ]
    assert "podwall worker app.py" in ran.err and "app.py:chat" not in ran.err
    found = json.loads(app("runs", "--label", "customer=ann", "--label", "day=1", "--json").out)
    assert [(run["id"], run["labels"]["day"]) for run in found] == [("b-3", "1"), ("b-1", "1")]
    assert "waits for its turn after run 'b-1', which is waiting" in app("why", "b-3").out
    assert "customer=ann, day=1" in app("show", "b-3").out
    assert "one at a time by customer; queue support of 2" in app("graph", "app.py:chat").out
    [queue] = json.loads(app("queues", "--json").out)
    assert queue | {"oldest": None} == {
        "name": "support",
        "concurrency": 2,
        "active": 0,
        "queued": 1,
        "oldest": None,
    }
    assert queue["oldest"] == found[0]["created"]
    app("signal", "b-1", "reply", '"hello"')
    app("worker", "app.py", "--until-idle")
    assert json.loads(app("show", "b-3", "--json").out)["status"] == "waiting"


def test_a_batch_that_fills_its_queue_says_how_to_finish(app):
    (app.folder / "app.py").write_text(APP.replace("concurrency=2", "concurrency=2, max_depth=1"))
    (app.folder / "rows.csv").write_text("customer\nann\nann\nann\n")
    refused = app("run", "app.py:chat", "rows.csv", "--id", "b", code=2).err
    assert "The queue 'support' is full" in refused
    assert "repeat the command with --id b and a --concurrency" in refused


def test_a_schedule_is_listed_paused_and_run_by_hand(app):
    assert "does not fire 'yearly'" in app("worker", "app.py:chat", "--until-idle").err
    assert "podwall worker APP" in app("schedules").out
    assert "does not fire" not in app("worker", "app.py", "--until-idle").err
    listed = app("schedules")
    assert "-01-01 02:00:00 CET" in listed.out
    assert "not served" in listed.out
    assert "No worker serves 'yearly'" in listed.err
    assert "paused by ann" in app("schedules", "yearly", "--pause", "--by", "ann").out
    run = json.loads(app("schedules", "yearly", "--run-now", "--json").out)["run"]
    app("worker", "app.py:yearly", "--until-idle")
    assert json.loads(app("show", run, "--json").out)["status"] == "completed"
    resumed = json.loads(app("schedules", "yearly", "--resume", "--json").out)
    assert (resumed["last_run"], resumed["next"][4:16]) == (run, "-01-01T01:00")
    assert "no schedule 'daily'" in app("schedules", "daily", "--pause", code=2).err
