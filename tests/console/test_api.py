import json
import socket

import httpx
import pytest

from tests.cli.shell import until
from tests.console.serving import serving, shop_in

ORDERS = "/api/pipelines/orders/runs"


def messages(lines):
    return (json.loads(line[5:]) for line in lines if line.startswith("data:"))


def test_a_run_is_started_and_read_where_the_reply_points(shop):
    reply = shop.post(ORDERS, json={"units": 3})
    assert reply.status_code == 202
    run = shop.get(reply.headers["location"], params={"wait": 60}).json()
    assert (run["status"], run["output"]["units"], run["error"]) == ("completed", 3, None)
    assert shop.read(run["id"], whole=True) == shop.shell("show", run["id"], "--json").json


def test_a_key_starts_one_run_and_refuses_another_input(shop):
    for key in ("once", "once", '"once"'):
        assert shop.start("orders", {"units": 1}, key) == "once"
    events = shop.reaches("once", "completed")["events"]
    assert [event["kind"] for event in events].count("run_started") == 1
    reply = shop.post(ORDERS, json={"units": 2}, headers={"Idempotency-Key": "once"})
    assert reply.status_code == 409
    assert "another input" in reply.json()["detail"]


@pytest.mark.parametrize("id", ["a/b c?d#e%2F", "x/events", "y/signals/z", ".."])
def test_any_id_can_be_read_and_signalled(shop, id):
    reply = shop.post("/api/pipelines/delivery/runs", json=1, headers={"Idempotency-Key": id})
    assert shop.post(reply.headers["location"] + "/signals/arrived", json=7).status_code == 202
    until(lambda: shop.get(reply.headers["location"]).json()["output"] == 7)


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        (b'{"units": 0}', "field 'units'"),
        (b"{}", "field 'units': Field required"),
        (b'{"units": 1,', "line 1 column 12"),
        (b"", "Invalid JSON"),
        (b"\xff\xfe{\x00", "Invalid JSON"),
        (b'{"units": 1, "note": "\\ud800"}', "Invalid JSON"),
        (b'{"units": ' + b"[" * 100_000, "100 levels"),
    ],
    ids=lambda given: str(given)[:30],
)
def test_a_bad_body_is_refused_with_its_cause_and_starts_nothing(shop, body, cause):
    reply = shop.post(ORDERS, content=body, headers={"Idempotency-Key": "bad"})
    assert reply.status_code == 422
    assert cause in reply.json()["detail"]
    assert shop.get("/api/runs/bad").status_code == 404


def test_a_body_with_a_byte_order_mark_reads_like_a_clean_one(shop):
    assert shop.post(ORDERS, content='{"units": 1}'.encode("utf-8-sig")).status_code == 202


def test_an_oversized_body_is_refused_before_it_is_sent(shop):
    with socket.create_connection((shop.base_url.host, shop.base_url.port), 120) as line:
        line.sendall(b"POST /api/pipelines/orders/runs HTTP/1.1\r\nHost: localhost\r\n")
        line.sendall(b"Content-Length: 9000000000\r\n\r\n")
        assert line.recv(100).startswith(b"HTTP/1.1 413")


def test_an_oversized_body_of_unstated_length_is_refused(shop):
    reply = shop.post(ORDERS, content=(b" " * 2**20 for _ in range(17)))
    assert (reply.status_code, reply.json()) == (
        413,
        {"detail": "The body is past the limit of 16 MiB."},
    )


@pytest.mark.parametrize(
    ("method", "path", "status", "cause"),
    [
        ("POST", "/api/pipelines/nope/runs", 404, "There are: delivery, "),
        ("POST", "/api/events/Nope", 404, "There are: Placed, "),
        ("POST", "/api/runs/nope/cancel", 404, "no run 'nope'"),
        ("POST", "/api/inbox/nope/answer", 404, "no entry 'nope'"),
        ("GET", "/api/runs/nope/events", 404, "no run 'nope'"),
        ("GET", "/api/runs/%00?wait=1", 404, "no run"),
        ("GET", "/api/runs?status=asleep", 422, "query 'status'"),
        ("GET", "/api/runs?since=yesterday", 422, "'since'"),
        ("GET", "/api/runs?limit=0", 422, "query 'limit'"),
    ],
)
def test_a_refusal_names_its_cause(shop, method, path, status, cause):
    reply = shop.request(method, path, content=b"1" if method == "POST" else None)
    assert reply.status_code == status
    assert cause in reply.json()["detail"]


def test_a_wrong_answer_leaves_the_question_open_and_the_first_right_one_wins(shop):
    id = shop.run("orders", {"units": 4, "fate": "ask"})
    entry = f"/api/inbox/{shop.entry(id)}"
    question = shop.get(entry).json()
    assert (question["about"][0]["units"], question["schema"]["required"]) == (4, ["units"])
    wrong = shop.post(f"{entry}/answer", json={"units": "many"})
    assert wrong.status_code == 422
    assert "field 'units'" in wrong.json()["detail"]
    assert shop.post(f"{entry}/answer?by=approver", json={"units": 2}).status_code == 202
    assert shop.post(f"{entry}/answer", json={"units": 3}).status_code == 409
    assert shop.reaches(id, "completed")["output"]["units"] == 2
    assert shop.actor(id, "answered") == "approver"


def test_a_cancelled_run_says_who_asked(shop):
    id = shop.run("delivery", 1)
    assert shop.post(f"/api/runs/{id}/cancel").status_code == 202
    shop.reaches(id, "cancelled")
    assert shop.actor(id, "cancel_requested") == "api"


def test_a_wait_that_runs_out_gives_the_run_as_it_is(shop):
    id = shop.start("orders", {"units": 1, "fate": "hold"})
    assert shop.read(id, wait=0.05)["status"] == "running"
    shop.shell.write(f"{id}.go", "")


def test_events_arrive_as_they_happen_and_resume_after_the_last_one_seen(shop):
    id = shop.start("orders", {"units": 1, "fate": "hold"})
    path, seen = f"/api/runs/{id}/events", []
    with shop.stream("GET", path) as stream:
        for event in messages(stream.iter_lines()):
            seen.append(event)
            if event["kind"] == "progress":  # the run cannot end before this has arrived
                shop.shell.write(f"{id}.go", "")
    assert seen == shop.reaches(id, "completed")["events"]
    rest = shop.get(path, headers={"Last-Event-ID": "2"})
    assert list(messages(rest.text.splitlines())) == seen[3:]
    assert shop.get(path, params={"after": seen[-1]["seq"]}).status_code == 204


def test_runs_are_listed_in_pages(shop):
    ids = [shop.run("quote", number) for number in range(3)]
    first = shop.get("/api/runs", params={"pipeline": "quote", "limit": 2}).json()
    second = shop.get("/api/runs", params={"pipeline": "quote", "past": first[-1]["id"]}).json()
    assert [run["id"] for run in first + second[:1]] == ids[::-1]


def test_an_event_is_published_once_and_delivered(shop):
    def publish(data):
        return shop.post("/api/events/Placed", json=data, headers={"Idempotency-Key": "sale"})

    assert "field 'item'" in publish({}).json()["detail"]
    assert [publish({"item": "lamp"}).json() for _ in range(2)] == [{"id": "sale"}] * 2
    assert publish({"item": "rug"}).status_code == 409
    assert shop.reaches("sale:desk.bill", "completed")["versions"][0]["data"] == {"item": "lamp"}


def test_openapi_is_made_from_the_contracts(shop):
    document = shop.get("/openapi.json").json()

    def body(path):
        content = document["paths"][path]["post"]["requestBody"]["content"]
        return content["application/json"]["schema"]

    assert body(ORDERS) == {"$ref": "#/components/schemas/Order"}
    assert document["components"]["schemas"]["Order"]["properties"]["units"]["maximum"] == 1000
    assert body("/api/events/Placed") == {"$ref": "#/components/schemas/Placed"}
    assert body("/api/runs/{run}/signals/arrived") == {"type": "integer"}
    assert "Terms" in body("/api/inbox/{item}/answer")["$ref"]


@pytest.mark.servers
def test_an_accepted_run_survives_a_kill_and_a_stream_does_not_hold_up_a_stop(tmp_path):
    shell = shop_in(tmp_path)
    with serving(shell, "serve", "app.py:delivery") as first:
        assert first.post(ORDERS, json={"units": 1}).status_code == 404
        id = first.start("delivery", 1)
        first.process.kill()
    with serving(shell, "serve", "app.py:delivery") as second:
        second.reaches(id, "waiting")
        with httpx.stream("GET", f"{second.address}/api/runs/{id}/events", timeout=120) as stream:
            second.process.terminate()
            assert "awaiting_signal" in stream.read().decode()  # it ended, and was not cut off
        assert second.process.wait(120) == 0
