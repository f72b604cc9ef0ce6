"""The triggers that make history append-only. Only `prune` and `erase` can lift them."""

from typing import NamedTuple

from sqlalchemy import Connection, text

from podwall.ledger.payloads import LOCK_KEY
from podwall.ledger.sql import Query, Tx


class _Guard(NamedTuple):
    table: str
    keys: tuple[str, ...]
    may_delete: str = "FALSE"
    may_update: str = "FALSE"
    may_repeat: str = "FALSE"  # an insert of a key that exists; SQLite's REPLACE fires no other

    @property
    def refusal(self) -> str:
        return f"the ledger is append-only: {self.table} cannot change"


_PRUNED = "EXISTS (SELECT 1 FROM tombstones WHERE run = OLD.{})"
_PRUNING = "EXISTS (SELECT 1 FROM pruning)"
_UNFINISHED = (
    "OLD.status NOT IN ('completed', 'failed', 'cancelled') "
    "AND NEW.id = OLD.id AND NEW.graph = OLD.graph"
)
_ON_FORMAT_1 = (
    _Guard("runs", ("id",), _PRUNED.format("id"), may_update=_UNFINISHED),
    _Guard("events", ("run", "seq"), _PRUNED.format("run")),
    _Guard("versions", ("run", "version"), _PRUNED.format("run")),
    _Guard("payloads", ("digest",), _PRUNING, may_repeat="data = NEW.data"),
    _Guard("graphs", ("digest",), may_repeat="data = NEW.data"),
    _Guard("records", ("name", "key", "version")),
    _Guard("breaker_changes", ("name", "generation")),
    _Guard("tombstones", ("run",)),
)
_LOSES_ITS_RUN = f"{_PRUNING} AND NEW.run IS NULL"
_GUARDS = (
    _Guard("runs", ("id",), _PRUNING, may_update=_UNFINISHED),
    _Guard("events", ("run", "seq"), _PRUNING),
    _Guard("versions", ("run", "version"), _PRUNING),
    _Guard("payloads", ("digest",), _PRUNING, may_repeat="data = NEW.data"),
    _Guard("graphs", ("digest",), may_repeat="data = NEW.data"),
    _Guard("records", ("name", "key", "version"), _PRUNING, may_update=_LOSES_ITS_RUN),
    _Guard("breaker_changes", ("name", "generation"), may_update=_LOSES_ITS_RUN),
    _Guard("tombstones", ("run",), _PRUNING),
    _Guard("erasures", ("id",)),
)

# An insert of a payload that exists locks no row, so a prune could delete the payload before the
# event that names it is committed. So each insert shares a lock that `payloads.lock` waits for.
_SHARE_LOCK = f"""
    CREATE FUNCTION payloads_lock() RETURNS trigger LANGUAGE plpgsql AS $$
    BEGIN
        PERFORM pg_advisory_xact_lock_shared({LOCK_KEY.format("NEW.digest")});
        RETURN NEW;
    END$$;
    CREATE TRIGGER payloads_lock BEFORE INSERT ON payloads
    FOR EACH ROW EXECUTE FUNCTION payloads_lock()"""


_INSTALLED = {
    "sqlite": "SELECT name, sql FROM sqlite_master WHERE type = 'trigger'",
    "postgresql": "SELECT tgname, prosrc FROM pg_trigger JOIN pg_proc ON pg_proc.oid = tgfoid "
    "WHERE tgenabled IN ('O', 'A') AND pg_table_is_visible(tgrelid)",
}


def install(connection: Connection) -> None:
    run = connection.exec_driver_sql
    if connection.dialect.name != "sqlite":
        run(_SHARE_LOCK)
    for guard in _GUARDS:
        if connection.dialect.name == "sqlite":
            for statement in _sqlite(guard).values():
                run(statement)
            continue
        name, table = f"{guard.table}_guard", guard.table
        run(f"CREATE FUNCTION {name}() RETURNS trigger LANGUAGE plpgsql AS $${_body(guard)}$$")
        call = f"EXECUTE FUNCTION {name}()"
        run(f"CREATE TRIGGER {name} BEFORE UPDATE OR DELETE ON {table} FOR EACH ROW {call}")
        run(f"CREATE TRIGGER {name}_truncate BEFORE TRUNCATE ON {table} {call}")


def remove(connection: Connection) -> None:
    if connection.dialect.name != "sqlite":
        connection.exec_driver_sql("DROP FUNCTION IF EXISTS payloads_lock CASCADE")
    for guard in _GUARDS:
        if connection.dialect.name == "sqlite":
            for name in _sqlite(guard):
                connection.exec_driver_sql(f"DROP TRIGGER IF EXISTS {name}")
        else:
            connection.exec_driver_sql(f"DROP FUNCTION IF EXISTS {guard.table}_guard CASCADE")


def missing(tx: Tx) -> list[str]:
    """The names of those that have been dropped, disabled or rewritten."""
    installed: dict[str, str] = dict(tx.all(Query(text(_INSTALLED[tx.dialect]))))
    definitions = _sqlite if tx.dialect == "sqlite" else _postgresql
    return [
        name
        for guard in (_ON_FORMAT_1 if tx.on_format_1 else _GUARDS)
        for name, source in definitions(guard).items()
        if installed.get(name) != source
    ]


def _sqlite(guard: _Guard) -> dict[str, str]:
    same = " AND ".join(f'"{key}" = NEW."{key}"' for key in guard.keys)
    allowed = {
        "update": guard.may_update,
        "delete": guard.may_delete,
        "insert": f"NOT EXISTS (SELECT 1 FROM {guard.table} "
        f"WHERE {same} AND NOT ({guard.may_repeat}))",
    }
    return {
        f"{guard.table}_guard_{action}": (
            f"CREATE TRIGGER {guard.table}_guard_{action} BEFORE {action} ON {guard.table} "
            f"WHEN NOT ({condition}) BEGIN SELECT RAISE(ABORT, '{guard.refusal}'); END"
        )
        for action, condition in allowed.items()
    }


def _postgresql(guard: _Guard) -> dict[str, str]:
    return dict.fromkeys((f"{guard.table}_guard", f"{guard.table}_guard_truncate"), _body(guard))


def _body(guard: _Guard) -> str:
    return f"""
        BEGIN
            IF TG_OP = 'UPDATE' THEN
                IF {guard.may_update} THEN RETURN NEW; END IF;
            ELSIF TG_OP = 'DELETE' THEN
                IF {guard.may_delete} THEN RETURN OLD; END IF;
            END IF;
            RAISE integrity_constraint_violation USING MESSAGE = '{guard.refusal}';
        END"""
