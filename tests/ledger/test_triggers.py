"""The database itself refuses to rewrite history."""

import pytest

from podwall.core import breaker
from podwall.ledger import breakers, records
from podwall.ledger.prune import prune
from podwall.ledger.verify import verify
from tests.ledger.direct import REFUSED, execute
from tests.ledger.recorder import RunRecorder

# Each table of history, with a change to one of its columns.
CHANGES = {
    "runs": ("id", "owner"),
    "events": ("run, seq", "actor"),
    "versions": ("run, version", "stage"),
    "payloads": ("digest", "data"),
    "graphs": ("digest", "data"),
    "records": ("name, key, version", "actor"),
    "breaker_changes": ("name, generation", "actor"),
    "tombstones": ("run", "actor"),
}


def replacement(location, table, key, column):
    if "://" in location:
        return (
            f"INSERT INTO {table} SELECT * FROM {table} "
            f"ON CONFLICT ({key}) DO UPDATE SET {column} = 'x'"
        )
    names = [row[1] for row in execute(location, f"PRAGMA table_info({table})")]
    values = ", ".join("'x'" if name == column else f'"{name}"' for name in names)
    return f"INSERT OR REPLACE INTO {table} SELECT {values} FROM {table}"


def test_update_delete_and_replace_are_refused(database, ledger_location):
    RunRecorder(database).complete("gone")
    prune(database, 0, "me")
    RunRecorder(database).complete("kept")
    with database.write() as tx:
        records.swap(tx, "score", "ann", records.Stored(1, b"1", {}), "call", "me", None)
        breakers.change(tx, "bureau", breaker.reset, "me")
    for table, (key, column) in CHANGES.items():
        before = execute(ledger_location, f"SELECT * FROM {table}")
        assert before
        statements = [
            f"UPDATE {table} SET {column} = 'x'",
            f"DELETE FROM {table}",
            replacement(ledger_location, table, key, column),
        ]
        for statement in statements + [f"TRUNCATE {table}"] * ("://" in ledger_location):
            with pytest.raises(REFUSED, match=f"append-only: {table}"):
                execute(ledger_location, statement)
        assert execute(ledger_location, f"SELECT * FROM {table}") == before
    assert verify(database).problems == []


def test_an_unfinished_run_keeps_its_id_and_graph(database, ledger_location):
    RunRecorder(database).begin("open")
    for column in ("id", "graph"):
        with pytest.raises(REFUSED, match="append-only"):
            execute(ledger_location, f"UPDATE runs SET {column} = 'x'")
