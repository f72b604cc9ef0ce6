"""Pruning takes whole runs that have ended and that nothing needs, and harms no other."""

import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

import pytest

from podwall import ConflictError, NotFoundError, Runtime
from podwall.core import events
from podwall.define.contracts import Payload
from podwall.ledger import graphs, inbox, references, runs, schema
from podwall.ledger.database import Database
from podwall.ledger.journal import Author, Journal
from podwall.ledger.prune import Pruned, prune
from podwall.ledger.verify import verify
from tests import orchestrated
from tests.ledger.direct import execute, past_the_triggers
from tests.ledger.recorder import RunRecorder


def left(database):
    assert verify(database).problems == []
    with database.read() as tx:
        return {summary.id for summary in runs.search(tx)}


def test_a_pruned_run_leaves_only_a_tombstone_and_cannot_run_again(database, ledger_location):
    recorder = RunRecorder(database)
    recorder.complete("old", "same")
    assert prune(database, 3600, "me") == Pruned(0, 0, 0, 0)
    assert prune(database, 0, "me", pipeline="other") == Pruned(0, 0, 0, 0)
    assert prune(database, 0, "me", dry_run=True) == Pruned(1, 0, 1, 6)
    assert left(database) == {"old"}

    assert prune(database, 0, "me") == Pruned(1, 0, 1, 6)
    for table in ("runs", "events", "versions", "payloads", "pruning"):
        assert execute(ledger_location, f"SELECT * FROM {table}") == []
    stones = execute(ledger_location, "SELECT run, status, actor FROM tombstones")
    assert stones == [(runs.hashed("old"), "completed", "me")]
    with pytest.raises(ConflictError, match="pruned"):
        recorder.begin("old")


def test_what_something_open_needs_is_kept(database):
    recorder = RunRecorder(database)
    for run_id in ("cause", "origin", "free"):
        recorder.complete(run_id)
    recorder.fail("paged")
    recorder.begin("open", "free out", links={"forked_from": "cause"})
    recorder.seal("open", "first", "origin out", origin=("origin", 2))
    pruned = prune(database, 0, "me")
    assert (pruned.runs, pruned.kept, pruned.payloads) == (1, 3, 2)
    assert left(database) == {"cause", "origin", "paged", "open"}

    recorder.seal("open", "second", "end")
    with database.write() as tx:
        inbox.dismiss(tx, inbox.open_items(tx)[0].id, "test")
    prune(database, 0, "me")
    assert left(database) == set()


def test_a_worker_that_last_saw_a_run_unfinished_cannot_write_to_it_once_it_is_pruned(database):
    stale, other = RunRecorder(database), RunRecorder(database)
    stale.begin("run")
    stale.seal("run", "first", "x")
    other.seal("run", "second", "y")
    prune(database, 0, "me")
    with pytest.raises(NotFoundError, match="pruned"):
        stale.append("run", events.CancelRequested())
    assert left(database) == set()


@pytest.mark.servers
def test_a_payload_that_a_commit_in_flight_makes_again_is_kept(postgres_url):
    with closing(Database(postgres_url)) as database, ThreadPoolExecutor() as pool:
        RunRecorder(database).complete("old", "same")
        with database.write() as tx:
            graph = graphs.get(tx, runs.get(tx, "old").graph)
            Journal().begin(tx, "new", graph, *Payload.of(b'"same"'), Author("me"))
            tx.flush()
            pruning = pool.submit(prune, database, 0, "me")
            while not execute(postgres_url, "SELECT 1 FROM pg_locks WHERE NOT granted"):
                assert not pruning.done()
        assert pruning.result() == Pruned(1, 0, 0, 0)
        assert left(database) == {"new"}


def test_pruning_beside_a_worker_loses_nothing_of_its_runs(database):
    def work():
        recorder = RunRecorder(database)
        for number in range(30):
            recorder.complete(f"run-{number}", f"value {number % 2}")

    removed = 0
    with ThreadPoolExecutor() as pool:
        working = pool.submit(work)
        while not working.done():
            removed += prune(database, 0, "me").runs
            left(database)
        working.result()
    assert removed + len(left(database)) == 30


def test_every_table_with_a_run_column_is_pruned_or_meant_to_outlive_its_runs():
    outliving = {"tombstones", "records", "breaker_changes"}
    outliving |= {"published", "deliveries"}  # these go with their whole correlation
    tables = {name for name, table in schema.metadata.tables.items() if "run" in table.c}
    assert tables - outliving <= {column.table.name for column in references.RUN_COLUMNS}


def test_the_commands(database, ledger_location):
    def podwall(*words):
        command = [Path(sys.executable).parent / "podwall", *words, "--ledger", ledger_location]
        return subprocess.run(command, capture_output=True, text=True)

    recorder = RunRecorder(database)
    recorder.complete("old")
    recorder.fail("paged")
    refused = podwall("prune", "--older-than", "30")
    assert refused.returncode == 2 and "such as 30d" in refused.stderr
    assert "Removed 1 run and 3 payloads" in podwall("prune", "--older-than", "0s").stdout

    past_the_triggers(ledger_location, "UPDATE events SET actor = 'x' WHERE seq = 1")
    checked = podwall("verify", "--json")
    report = json.loads(checked.stdout)
    assert (checked.returncode, report["ok"], report["problems"][0]["run"]) == (1, False, "paged")


async def test_a_calls_arguments_are_kept_checked_and_pruned_with_their_run(tmp_path):
    location, argument = str(tmp_path / "orchestrated.db"), b'["<b>only an argument</b>"]'
    async with Runtime(location) as runtime:
        for run_id in ("ended", "open"):
            await runtime.run(orchestrated.trip, 0, id=run_id)
        await orchestrated.finish(runtime, "ended")
    with closing(Database(location)) as database:
        prune(database, 0, "me")
        assert left(database) == {"open"}
        kept = {
            data: digest for digest, data in execute(location, "SELECT digest, data FROM payloads")
        }
        assert argument in kept and b"[7]" not in kept
        past_the_triggers(location, f"DELETE FROM payloads WHERE digest = '{kept[argument]}'")
        [problem] = verify(database).problems
        assert (problem.run, problem.kind) == ("open", "payload")
