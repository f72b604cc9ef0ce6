"""The support example, with its real MCP server: through the command, and under kills."""

import json
import os
import subprocess
import sys
from collections import Counter

import pytest

from tests.cli.shell import ROOT, Shell, until
from tests.console.serving import serving
from tests.servers import Server, free_port

pytestmark = [pytest.mark.servers, pytest.mark.timeout(900)]

EXAMPLE = ROOT / "examples/support"


def lines_of(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def refunds_in(folder):
    command = [sys.executable, "shop.py"]
    return subprocess.check_output(command, cwd=folder, text=True).splitlines()


def test_a_copy_refunds_asks_sends_and_undoes_as_its_docstring_says(tmp_path):
    podwall, down = Shell(tmp_path), {"SUPPORT_DOWN": "desk"}
    podwall("new", "support", ".")
    small = podwall("run", "app.py:desk", "small.json", "--id", "t1")
    assert "T-1 closed: Refunded 12 euros of order A1." in small.out
    assert "support: the same" in podwall("replay", "app.py", "t1").out

    podwall("run", "app.py:desk", "large.json", "--id", "t2", code=3)
    assert refunds_in(tmp_path) == ["A1 12 refunded", "B2 60 refunded"]
    [question] = json.loads(podwall("inbox", "--json").out)
    podwall("answer", question["id"], '{"approved": true}')
    podwall("run", "app.py:desk", "large.json", "--id", "t2", env=down, code=1)
    assert "B1 480 refunded" in refunds_in(tmp_path)

    podwall("resolve", "t2", "send_email", "--keep")
    podwall("run", "app.py:desk", "large.json", "--id", "t2", code=1)
    assert refunds_in(tmp_path) == ["A1 12 refunded", "B1 480 taken back", "B2 60 taken back"]
    mails = lines_of(tmp_path / "outbox.jsonl")
    assert [mail["subject"] for mail in mails] == ["Ticket T-1", "Ticket T-2"]


def test_the_demo_kills_resumes_approves_fails_and_undoes(tmp_path):
    command = [sys.executable, EXAMPLE / "demo.py", tmp_path]
    env = os.environ | {"PODWALL_LEDGER": str(tmp_path / "mine.db")}
    told = subprocess.check_output(command, env=env, text=True)
    assert [line for line in told.splitlines() if line.startswith("=> ")] == [
        "=> Refunds: B2 60 euros. Model requests: 2.",
        "=> Refunds: B2 60 euros. Model requests: 2.",
        "=> Refunds: B1 480 euros, B2 60 euros. Model requests: 4.",
        "=> Refunds: B1 480 euros (taken back), B2 60 euros (taken back). Model requests: 4.",
    ]
    [folder] = tmp_path.iterdir()
    assert len(lines_of(folder / "outbox.jsonl")) == 1


def test_a_reply_streams_to_a_client_and_the_next_message_continues_the_conversation(tmp_path):
    podwall = Shell(tmp_path, PODWALL_TOKEN=(token := "0123456789abcdef"))
    podwall("new", "support", ".")
    with serving(podwall, "serve", "app.py") as served:
        served.headers["Authorization"] = f"Bearer {token}"

        def client(ticket):
            command = [sys.executable, "client.py", ticket, served.address]
            env = os.environ | {"PODWALL_TOKEN": token, "no_proxy": "*"}
            return subprocess.Popen(command, cwd=tmp_path, env=env, stdout=-1, text=True)

        assert "\nRefunded 12 euros of order A1.\n" in client("small.json").communicate()[0]
        refused = "\nThe call failed: Order A1 has had its refund. It has no effect.\n"
        assert refused in client("follow-up.json").communicate()[0]
        second, _ = served.get("/api/runs", params={"label": "ticket=T-1"}).json()
        events = served.read(second["id"], whole=True)["events"]
        assert len([one for one in events if "text" in one.get("data", {})]) > 2  # of two replies
        whole = served.page(f"/conversations/{second['id']}").text
        assert whole.index("arrived broken") < whole.index("that refund twice")

        large = client("large.json")  # which cannot end until a supervisor has answered
        assert "I will look at the orders." in large.stdout.readline() + large.stdout.readline()
        [question] = until(lambda: served.get("/api/inbox").json())
        served.post(f"/api/inbox/{question['id']}/answer", json={"approved": True})
        rest = large.stdout.read()
        assert "Refunded 480 euros" in rest and rest.endswith("The run has completed.\n")
        assert large.wait() == 0


@pytest.mark.parametrize("engine", ["local", "temporal"])
def test_a_kill_at_any_write_repeats_no_finished_request_and_no_effect(tmp_path, request, engine):
    engine = engine if engine == "local" else request.getfixturevalue("temporal").url
    port, outbox = free_port(), tmp_path / "outbox.jsonl"
    outbox.touch()
    env = {"SUPPORT_MAIL_URL": f"http://127.0.0.1:{port}/mcp", "SUPPORT_DOWN": "desk"}
    mail = [sys.executable, EXAMPLE / "mail_server.py", port]
    with Server(mail, port=port, log=tmp_path / "mail.log", cwd=tmp_path):
        command = [sys.executable, "-m", "tests.examples.support_kills", tmp_path, engine]
        subprocess.run(command, cwd=ROOT, env=os.environ | env, check=True)

    mails, finished, findings = Counter(one["subject"] for one in lines_of(outbox)), set(), {}
    for folder in tmp_path.glob("T-*"):
        notes = lines_of(folder / "notes.jsonl")
        [kill] = [place for place, note in enumerate(notes) if "killed_with" in note]
        sealed = notes[kill]["killed_with"]
        assert [n["request"] for n in notes[kill:] if "request" in n] == [*range(sealed, 4)], folder
        undone = [["B1", 480, True], ["B2", 60, True]]
        assert notes[-1] == {"failed_at": "close_ticket", "refunds": undone}, folder
        found = findings[folder.name] = next((n["found"] for n in notes if "found" in n), None)
        if found == "not_done":  # the model is told, and does not try again
            assert mails[f"Ticket {folder.name}"] == 0, folder
        else:
            assert mails[f"Ticket {folder.name}"] == 1, folder
            landed = next(
                n["refunds_before_undoing"] for n in notes if "refunds_before_undoing" in n
            )
            assert landed == [["B1", 480, False], ["B2", 60, False]], folder
        finished.add(sealed)
    assert finished == {0, 1, 2, 3, 4}
    assert (findings["T-unsent"], findings["T-sent"]) == ("not_done", "result")
