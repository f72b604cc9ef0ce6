"""A ledger that was migrated step by step is the same as one made today.

A new table goes in ledger/schema.py and in the latest migration that has not been released.
"""

from contextlib import closing
from pathlib import Path

import pytest
from alembic.script import ScriptDirectory
from sqlalchemy import create_engine

from podwall.base.errors import LedgerError
from podwall.ledger import migrations, payloads, triggers
from podwall.ledger.database import Database
from podwall.ledger.removal import other_users
from tests.ledger.direct import execute

CATALOGUE = {
    "sqlite": [
        "SELECT name, iif(type = 'table', sql LIKE '%WITHOUT ROWID%', sql) FROM sqlite_master "
        "WHERE tbl_name != 'podwall_version'",
        "SELECT t.name, c.* FROM sqlite_master t, pragma_table_info(t.name) c "
        "WHERE t.name != 'podwall_version'",
    ],
    "postgresql": [
        "SELECT table_name, ordinal_position, column_name, data_type, is_nullable, column_default "
        "FROM information_schema.columns WHERE table_schema = 'public'",
        "SELECT indexdef FROM pg_indexes "
        "WHERE schemaname = 'public' AND tablename != 'podwall_version'",
        "SELECT conrelid::regclass::text, pg_get_constraintdef(oid) FROM pg_constraint "
        "WHERE connamespace = 'public'::regnamespace",
        "SELECT pg_get_triggerdef(oid), pg_get_functiondef(tgfoid) FROM pg_trigger",
    ],
}


def catalogue(location):
    queries = CATALOGUE["postgresql" if "://" in location else "sqlite"]
    return {row for query in queries for row in execute(location, query)}


def migrate(location):
    url = location.replace("postgresql:", "postgresql+psycopg:")
    style = "pyformat" if "://" in url else "named"
    engine = create_engine(url if "://" in url else f"sqlite:///{url}", paramstyle=style)
    with engine.begin() as connection:
        migrations.upgrade(connection)
    engine.dispose()


def test_the_migrations_yield_the_schema_and_triggers_of_a_fresh_ledger(ledger_location, request):
    on_server = "://" in ledger_location
    other = (
        request.getfixturevalue("postgres").new_database() if on_server else f"{ledger_location}2"
    )
    Database(ledger_location).close()
    migrate(other)
    assert catalogue(other) == catalogue(ledger_location)
    assert any("append-only" in str(row) for row in catalogue(other))

    migrated = Database(other, create=False)
    with migrated.read() as tx:
        assert triggers.missing(tx) == []
    migrated.close()


def test_an_upgrade_puts_back_the_triggers_that_it_took_off(ledger_location):
    Database(ledger_location).close()
    before = catalogue(ledger_location)
    migrate(ledger_location)
    assert catalogue(ledger_location) == before


def test_the_list_of_revisions_is_alembics():
    scripts = ScriptDirectory(str(Path(migrations.__file__).parent))
    assert [s.revision for s in scripts.walk_revisions()] == list(reversed(migrations.REVISIONS))


def test_a_ledger_from_a_newer_release_is_refused(ledger_location):
    Database(ledger_location).close()
    execute(ledger_location, "UPDATE podwall_version SET version_num = '9999'")
    with pytest.raises(LedgerError, match="newer podwall"):
        Database(ledger_location)


@pytest.mark.parametrize("ask", [payloads.unused, lambda tx, some: other_users(tx, some, (), ())])
def test_the_events_that_name_a_payload_are_found_through_their_index(tmp_path, ask):
    asked = []
    with closing(Database(tmp_path / "ledger.db")) as database, database.read() as tx:
        connection = tx._cursor.connection
        connection.set_trace_callback(asked.append)
        ask(tx, ["0" * 64])
        [query] = [one for one in asked if "FROM events" in one]
        plan = [row[-1] for row in connection.execute(f"EXPLAIN QUERY PLAN {query}")]
    assert any("events USING INDEX events_by_payload" in line for line in plan)
