"""How a ledger for these tests is made: `python -m tests.compatibility.record FORMAT`.

Run it once for each new format. A ledger that has been committed is never made again.
"""

import json
import shutil
import signal
import sqlite3
import sys
import tempfile
from contextlib import closing
from pathlib import Path

from tests.cli.shell import Shell


def record(podwall):
    def run(name, value, run_id, code):
        podwall("run", f"app:{name}", json.dumps(value), "--id", run_id, code=code)

    def killed_in(call, name, value, run_id):
        trap = podwall.write(f"kill {call}", "")
        run(name, value, run_id, -signal.SIGKILL)
        trap.unlink()

    for fate, code in [("paid", 0), ("declined", 1), ("doubt", 1), ("asks", 3)]:
        run("sale", {"fate": fate, "items": [1, 2]}, fate, code)
    run("delivery", {"fate": "waits", "items": []}, "waits", 3)
    run("refund", {"id": "note", "text": "signed"}, "accepted", 0)
    run("refund", {"id": "note", "text": "blank"}, "rejected", 0)
    podwall("fork", "app", "paid", "--from=pay", "--force", "--id=forked", "--by=shop")
    podwall("publish", "app:books", "Receipt", '{"total": -1}', "--id=dead")
    podwall("worker", "app:books", "--until-idle")
    podwall("publish", "app:books", "Receipt", '{"total": 5}', "--id=undelivered")
    killed_in("release", "sale", {"fate": "declined", "items": [3]}, "half-undone")
    killed_in("auditor-2", "refund", {"id": "note", "text": "signed"}, "mid-debate")


def record_2(podwall):
    def say(customer, euros, run_id, code=0):
        message = json.dumps({"customer": customer, "euros": euros})
        podwall("run", "app:chat", message, "--id", run_id, "--label", "shop=1", code=code)

    say("ann", 5, "first")
    say("ann", 500, "asks", 3)
    say("ann", 7, "behind", 3)
    say("bob", 9, "erased")
    podwall("erase", "--label=customer=bob", "--record", "refunds", "bob", "--by=privacy")
    podwall("worker", "app", "--until-idle")
    podwall("schedules", "closing", "--run-now")
    podwall("worker", "app", "--until-idle")
    podwall("schedules", "closing", "--pause", "--by=books")
    podwall("users", "add", "boss", "--role=approver", "--owner=boss")


if __name__ == "__main__":
    program, write = {"1": ("app.py", record), "2": ("app_2.py", record_2)}[sys.argv[1]]
    target = Path(__file__).with_name(f"format-{sys.argv[1]}.db")
    with tempfile.TemporaryDirectory(prefix="shop-") as folder:
        shutil.copy(Path(__file__).with_name(program), Path(folder, "app.py"))
        write(Shell(folder, PODWALL_LEDGER="ledger.db", PODWALL_REVISION="1"))
        shutil.copy(Path(folder, "calls.log"), target.with_suffix(".calls"))
        with closing(sqlite3.connect(Path(folder, "ledger.db"))) as ledger:
            ledger.execute("PRAGMA journal_mode=DELETE")
            ledger.execute("PRAGMA page_size=1024")
            ledger.execute("VACUUM")
            ledger.execute("PRAGMA journal_mode=WAL")
        shutil.copy(Path(folder, "ledger.db"), target)
