"""Each way of changing a ledger past its triggers is found, and blamed on the right run."""

import json
from contextlib import closing
from pathlib import Path

import pytest

from podwall import NotFoundError
from podwall.core.values import digest_of
from podwall.ledger.database import Database
from podwall.ledger.verify import verify
from tests.ledger.direct import execute, past_the_triggers
from tests.ledger.recorder import RunRecorder


def digest(text):
    return digest_of(json.dumps(text).encode())


# By the run that it is done to: the damage, and the kind of problem that it must give.
DAMAGE = {
    "body": ("UPDATE events SET body = replace(body, 'token\"}', 'other\"}') WHERE {it}", "chain"),
    "junk": ("UPDATE events SET body = 'junk' WHERE {it} AND seq = 2", "chain"),
    "actor": ("UPDATE events SET actor = 'mallory' WHERE {it} AND seq = 2", "chain"),
    "time": ("UPDATE events SET at = at + 1 WHERE {it} AND seq = 1", "chain"),
    "named": ("UPDATE events SET payload = NULL WHERE {it}", "chain"),
    "middle": ("DELETE FROM events WHERE {it} AND seq = 2", "history"),
    "tail": ("DELETE FROM events WHERE {it} AND seq > 2", "history"),
    "all": ("DELETE FROM events WHERE {it}", "history"),
    "row": ("DELETE FROM runs WHERE id = 'row'", "history"),
    "status": ("UPDATE runs SET status = 'failed' WHERE id = 'status'", "summary"),
    "word": ("UPDATE runs SET status = 'fine' WHERE id = 'word'", "summary"),
    "output": ("UPDATE runs SET output = '{}' WHERE id = 'output'", "summary"),
    "head": ("UPDATE runs SET head = 'x' WHERE id = 'head'", "chain"),
    "graph": ("UPDATE runs SET graph = 'x' WHERE id = 'graph'", "graph"),
    "stage": ("UPDATE versions SET stage = 'x' WHERE {it} AND version = 1", "version"),
    "digest": ("UPDATE versions SET digest = 'x' WHERE {it} AND version = 2", "version"),
    "version": ("DELETE FROM versions WHERE {it} AND version = 0", "version"),
    "data": (f"UPDATE payloads SET data = '1' WHERE digest = '{digest('data out')}'", "payload"),
    "lost": (f"DELETE FROM payloads WHERE digest = '{digest('lost in')}'", "payload"),
}


def found(database, run_id=None):
    return sorted(
        (problem.run or "", problem.kind) for problem in verify(database, run_id).problems
    )


def test_a_sound_ledger_has_no_problems(database):
    recorder = RunRecorder(database)
    recorder.complete("done")
    recorder.fail("failed")
    recorder.begin("open")
    report = verify(database)
    assert (report.runs, report.payloads, report.problems) == (3, 5, [])
    with pytest.raises(NotFoundError):
        verify(database, "unknown")


def test_each_kind_of_damage_is_found_in_its_own_run(database, ledger_location):
    recorder = RunRecorder(database)
    for run_id in ("sound", *DAMAGE):
        recorder.complete(run_id)
    statements = [sql.replace("{it}", f"run = '{name}'") for name, (sql, _) in DAMAGE.items()]
    past_the_triggers(ledger_location, *statements)
    assert found(database) == sorted((run_id, kind) for run_id, (_, kind) in DAMAGE.items())
    assert found(database, "sound") == []
    assert found(database, "word") == [("word", "summary")]


def test_a_result_cut_from_an_unfinished_run_is_found(database, ledger_location):
    recorder = RunRecorder(database)
    recorder.begin("open")
    recorder.seal("open", "first", "result")
    past_the_triggers(ledger_location, "DELETE FROM events WHERE seq > 1")
    assert found(database) == [("open", "version")]


def test_a_changed_graph_is_found(database, ledger_location):
    RunRecorder(database).complete("done")
    past_the_triggers(ledger_location, "UPDATE graphs SET data = '{}'")
    assert found(database) == [("done", "graph")]


def test_a_trigger_that_is_gone_or_made_harmless_is_found(database, ledger_location):
    statements = [
        "DROP TRIGGER events_guard_update",
        "DROP TRIGGER runs_guard_delete",
        "CREATE TRIGGER runs_guard_delete BEFORE DELETE ON runs BEGIN SELECT 1; END",
    ]
    if "://" in ledger_location:
        statements = [
            "DROP TRIGGER events_guard ON events",
            "ALTER TABLE runs DISABLE TRIGGER runs_guard",
        ]
    for statement in statements:
        execute(ledger_location, statement)
    assert found(database) == [("", "trigger")] * 2


def test_a_damaged_file_is_a_finding_and_no_crash(tmp_path):
    path = Path(tmp_path / "ledger.db")
    with closing(Database(path)) as database:
        RunRecorder(database).complete("done")
    [(page,)] = execute(str(path), "SELECT rootpage FROM sqlite_master WHERE name = 'events'")
    with path.open("r+b") as file:
        file.seek((page - 1) * 4096)
        file.write(b"\xff" * 4096)
    with closing(Database(path)) as database:
        assert set(found(database)) == {("", "file")}
