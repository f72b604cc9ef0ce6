"""The release leaves a ledger with runs in every state. Today's code reads and finishes it."""

import asyncio
import re
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

from podwall import Runtime
from tests.cli.shell import finish
from tests.cli.warm import WarmShell
from tests.compatibility.app import SOLD
from tests.compatibility.record import record

pytestmark = [pytest.mark.servers, pytest.mark.timeout(600)]

RELEASED_LEASE = 8  # seconds for which a dead worker on Temporal still counts as alive

# Each run's status and kind of error: as the release leaves it, and in the end.
RUNS = {
    "paid": ("completed", "completed"),
    "forked": ("completed", "completed"),
    "accepted": ("completed", "completed"),
    "rejected": ("completed", "completed"),
    "declined": ("failed exception", "failed exception"),
    "cancelled": ("cancelled", "cancelled"),
    "mid-stage": ("running", "completed"),
    "mid-payment": ("running", "completed"),
    "mid-debate": ("running", "completed"),
    "half-undone": ("compensating exception", "failed exception"),
    "asks": ("waiting", "completed"),
    "waits": ("waiting", "completed"),
    "backing-off": ("running", "completed"),
    "doubt": ("stuck in_doubt", "completed"),
    "past-return": ("stuck in_doubt", "completed"),
    "not-undone": ("stuck compensation", "failed exception"),
    "overdue": ("stuck timeout", "completed"),
    "stranded": ("stuck incompatible", "completed"),
}
READINGS = [
    *(f"{command} {run}" for command in ("show", "why") for run in RUNS),
    *("runs", "show paid --version 0", "diff paid declined", "diff paid forked", "pods"),
    *("inbox", "breakers", "breakers tax", "trace", "trace dead", "dead-letters"),
    *("check app.py", "replay app.py paid", "bisect paid --check app.py:never_holds", "verify"),
    "prune --older-than 30m --dry-run",
]
# What podwall words for people, and may improve. These keep their type, and may change their value.
WORDING = re.compile(r"\.(message|text|detail|next|warnings|steps\[\d+]\.reason)$")
USERS_DATA = re.compile(r"\.(data|output)\b")


@pytest.fixture(params=["sqlite-local", "postgresql-temporal"])
def shells(request, release, tmp_path):
    """The release's command and today's, in one folder and on one ledger."""
    env = {"PODWALL_LEDGER": str(tmp_path / "ledger.db"), "PODWALL_REVISION": "1"}
    if request.param == "postgresql-temporal":
        env["PODWALL_LEDGER"] = request.getfixturevalue("postgres_url")
        env["PODWALL_ENGINE"] = request.getfixturevalue("temporal").url
    for name in ("app.py", "states.py"):
        shutil.copy(Path(__file__).with_name(name), tmp_path)
    with release.shell(tmp_path, **env) as released:
        yield released, WarmShell(tmp_path, **env)


def leave_every_state(released):
    record(released)
    script = [sys.executable, "states.py"]
    done = subprocess.run(script, cwd=released.folder, env=released.env, capture_output=True)
    assert done.returncode == -signal.SIGKILL, done.stderr.decode()
    pruned = released("prune", "--older-than=30m", "--pipeline=obsolete", "--json").json
    assert pruned["runs"] == 1
    if "PODWALL_ENGINE" in released.env:
        time.sleep(RELEASED_LEASE)


def read(podwall):
    results = {line: podwall(*line.split(), "--json", code=None) for line in READINGS}
    return {line: {"exit": result.code, "json": result.json} for line, result in results.items()}


def differences(old, new, path=""):
    """Where `new` lacks or changes something of `old`. It may have more keys."""
    if WORDING.search(path) and not USERS_DATA.search(path) and type(old) is type(new):
        return
    if isinstance(old, dict) and isinstance(new, dict):
        for key, value in old.items():
            if key in new:
                yield from differences(value, new[key], f"{path}.{key}")
            else:
                yield f"{path}.{key} is gone"
    elif isinstance(old, list) and isinstance(new, list) and len(old) == len(new):
        for place, pair in enumerate(zip(old, new, strict=True)):
            yield from differences(*pair, f"{path}[{place}]")
    elif old != new:
        yield f"{path} was {old!r}, and is {new!r}"


def runs_of(podwall):
    return {run["id"]: run for run in podwall("runs", "--json").json}


def states_of(runs):
    return {
        id: " ".join([run["status"], run["error"]["kind"]] if run["error"] else [run["status"]])
        for id, run in runs.items()
        if id in RUNS
    }


def calls_in(podwall):
    """Each call's run, stage and idempotency key."""
    lines = (podwall.folder / "calls.log").read_text().splitlines()
    return [tuple(line.split()) for line in lines]


async def orders_sold(podwall):
    ledger, engine = podwall.env["PODWALL_LEDGER"], podwall.env.get("PODWALL_ENGINE")
    async with Runtime(ledger, engine=engine) as runtime:
        return await runtime.read_record(SOLD, "orders")


def finish_every_run(podwall):
    [question] = podwall("inbox", "--owner=sales", "--json").json
    podwall("answer", question["id"], "5")
    podwall("signal", "waits", "arrived", '"at the door"')
    podwall("resolve", "doubt", "pay", "--result", '{"total": 7}')
    for run in ("past-return", "not-undone", "stranded"):
        podwall("retry", run)
    podwall("worker", "app.py", "--until-idle")
    pipelines = "changing, hurried, obsolete, payment, plain, prepaid"  # without `changed`
    podwall.write("served.py", f"from states import {pipelines}")
    podwall("worker", "served.py", "--until-idle")
    assert states_of(runs_of(podwall))["mid-payment"] == "stuck in_doubt"
    podwall("resolve", "mid-payment", "work", "--result", "7")
    podwall("worker", "served.py", "--until-idle")


def test_todays_code_reads_the_ledger_the_same_and_finishes_its_runs(shells):
    released, today = shells
    leave_every_state(released)
    assert states_of(runs_of(released)) == {id: left for id, (left, _) in RUNS.items()}
    before, earlier_calls = read(released), calls_in(released)
    assert not list(differences(before, read(today)))
    # The release refuses any revision but its own, so this shows that reading migrated nothing.
    assert released("verify", "--json").json == before["verify"]["json"]

    finish_every_run(today)
    runs = runs_of(today)
    assert states_of(runs) == {id: end for id, (_, end) in RUNS.items()}
    outputs = {"asks": {"total": 25}, "waits": "at the door", "doubt": {"total": 7}}
    outputs |= {"mid-payment": 7, "past-return": 10}
    outputs |= dict.fromkeys(["mid-stage", "backing-off", "overdue", "stranded"], 20)
    assert {id: runs[id]["output"] for id in outputs} == outputs
    assert runs["declined"]["error"]["message"] == "The card was declined."
    outcome = runs["mid-debate"]["output"]
    assert (outcome["accepted"], outcome["verdict"], outcome["rounds_used"]) == (True, True, 2)

    # clerk-2 raced with the kill, so it may or may not have been sealed.
    calls = [call for call in calls_in(today)[len(earlier_calls) :] if call[1] != "clerk-2"]
    repeated = sorted(call[:2] for call in calls if call in earlier_calls)
    assert repeated == [  # with the keys that they had before
        ("backing-off", "work"),
        ("half-undone", "release"),
        ("mid-debate", "auditor-2"),
        ("mid-stage", "work"),
        ("not-undone", "unbook"),
        ("overdue", "work"),
        ("past-return", "work"),
    ]
    new = sorted(call[1] for call in calls if call not in earlier_calls)
    assert new == ["book", "pay", "work"]
    assert asyncio.run(orders_sold(today)) == [call[1] for call in earlier_calls].count("hold")
    assert runs["undelivered:books.book"]["status"] == "completed"
    assert len(today("dead-letters", "--json").json) == 1
    assert "been pruned" in today("run", "served.py:obsolete", "1", "--id=pruned", code=2).err
    assert today("verify", "--json").json["ok"]


def test_the_ledger_is_not_migrated_while_a_worker_of_the_release_lives(shells):
    released, today = shells
    released("run", "app.py:delivery", '{"fate": "waits", "items": []}', "--id=waits", code=3)
    arrive = ("signal", "waits", "arrived", '"at the door"')
    with released.start("worker", "app.py") as worker:
        try:
            assert "Serving" in worker.stderr.readline()
            for command in (arrive, ("worker", "app.py", "--until-idle")):
                refusal = today(*command, code=2).err
                assert "must be migrated" in refusal and "Stop them first" in refusal
                assert f"-{worker.pid}-" in refusal, "it does not name the worker"
            assert runs_of(today)["waits"]["status"] == "waiting"
            assert runs_of(released)["waits"]["status"] == "waiting"
        finally:
            worker.terminate()
            finish(worker)
    today(*arrive)
    today("worker", "app.py", "--until-idle")
    assert runs_of(today)["waits"]["output"] == "at the door"
    assert "from a newer podwall" in released("runs", code=2).err


def test_a_kill_at_any_statement_of_the_migration_leaves_one_format_or_the_other(shells):
    released, today = shells
    released("run", "app.py:refund", '{"id": "note", "text": "signed"}', "--id=accepted")
    released("run", "app.py:sale", '{"fate": "paid", "items": [1]}', "--id=paid")
    released("fork", "app.py", "paid", "--from=pay", "--force", "--id=forked")
    ledger = today.env["PODWALL_LEDGER"]
    location = ledger if "://" in ledger else today.folder / ledger
    command = [sys.executable, "-m", "tests.compatibility.migration_kills", location]
    assert int(subprocess.check_output(command, cwd=Path(__file__).parents[2])) > 50
    assert today("verify", "--json").json["ok"]
    assert today("costs", "--json").json[0]["tokens"] == 160
    assert today("erase", "--run=paid", "--json").json["runs"] == 2
