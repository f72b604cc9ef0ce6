"""The loans example through the real command, with the two settings changed and no code."""

import os
import sqlite3
import subprocess
import sys
from contextlib import ExitStack, closing

import pytest

from podwall.ledger import history
from podwall.ledger.database import Database
from tests.cli.shell import ROOT, Shell, finish, until

pytestmark = pytest.mark.servers

LOANS = ROOT / "examples/loans"
APP = f"{LOANS}/app.py:loan"
GERMAN_CREDIT = ROOT / "../shared/data/credit/german_credit.csv"
ROWS = int(os.environ.get("PODWALL_TEST_ROWS", 60))  # `make chaos` takes all 1,000


@pytest.fixture
def shell(tmp_path, postgres_url, temporal):
    return Shell(tmp_path, PODWALL_LEDGER=postgres_url, PODWALL_ENGINE=temporal.url)


def bank_rows(shell):
    with closing(sqlite3.connect(shell.folder / "bank.db")) as bank:
        return [sorted(bank.execute(f"SELECT * FROM {table}")) for table in ("holds", "offers")]


@pytest.mark.timeout(600)
def test_a_loan_waits_and_is_answered_or_cancelled_by_commands_and_a_worker(shell):
    for run_id in ("yes", "no"):
        shell("run", APP, LOANS / "large.json", "--id", run_id, code=3)
    questions = {item["run"]: item["id"] for item in shell("inbox", "--json").json}
    shell("answer", questions["yes"], '{"approved": true, "reasons": ["known to us"]}')
    shell("cancel", "no")
    assert shell("worker", APP, "--until-idle", "--json").json["unfinished"] == {}

    statuses = {run["id"]: run["status"] for run in shell("runs", "--json").json}
    assert statuses == {"yes": "completed", "no": "cancelled"}
    assert shell("show", "yes", "--json").json["output"]["reasons"] == ["known to us"]
    assert [[row[1] for row in table] for table in bank_rows(shell)] == [["yes"], ["yes"]]
    assert "hold_funds" in shell("why", "no").out
    shell("verify")


@pytest.mark.timeout(1800)
@pytest.mark.skipif(not GERMAN_CREDIT.exists(), reason="the German Credit data is absent")
def test_german_credit_gets_the_same_decisions_as_on_the_local_engine(shell, tmp_path):
    (tmp_path / "local").mkdir()
    local = Shell(tmp_path / "local")
    rows = shell.write("rows.csv", "\n".join(GERMAN_CREDIT.read_text().splitlines()[: ROWS + 1]))
    batch = ("run", APP, rows, "--id", "x", "--json", "--concurrency")
    expected = local(*batch, 25).lines
    subprocess.run([sys.executable, LOANS / "bank.py"], cwd=shell.folder, check=True)
    with ExitStack() as stack:
        database = stack.enter_context(closing(Database(shell.env["PODWALL_LEDGER"])))

        def actors(*run_ids):
            with database.read() as tx:
                return {entry.actor for id in run_ids for entry in history.entries(tx, id)}

        # A row belongs to the command that starts it, so one that is ahead could take them all.
        # No run ends while the bank is locked: the second joins ten, and starts the next fifteen.
        # After that they race for every row.
        with closing(sqlite3.connect(shell.folder / "bank.db")) as bank:
            bank.execute("BEGIN IMMEDIATE")
            first = stack.enter_context(shell.start(*batch, 10))
            until(lambda: actors("x-10"))
            second = stack.enter_context(shell.start(*batch, 25, stdout=subprocess.DEVNULL))
            until(lambda: actors("x-25"))
        found = finish(first, seconds=1500).lines
        finish(second)
        assert len(actors(*(run["id"] for run in found))) == 2
    assert len(found) == ROWS and {run["output"]["approved"] for run in found} == {True, False}
    assert found == expected
    assert bank_rows(shell) == bank_rows(local)
