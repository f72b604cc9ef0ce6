"""The support example, with its real MCP server: through the command, and under kills."""

import json
import os
import subprocess
import sys
from collections import Counter

import pytest

from tests.cli.shell import ROOT, Shell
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
