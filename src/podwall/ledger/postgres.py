"""What only a PostgreSQL ledger needs: connection options, the server's clock, error codes."""

import time
from typing import Any

from sqlalchemy import URL, Connection, Engine, create_engine

from podwall.base.errors import LedgerError
from podwall.base.extras import needs_extra

IDLE_TIMEOUT = 15  # seconds for which a frozen worker may keep a transaction's locks

_NOW = "SELECT date_part('epoch', clock_timestamp())"
BEGIN_READ = f"BEGIN ISOLATION LEVEL REPEATABLE READ; {_NOW}"
# Whatever the server's defaults are, a read after a lock must see what the last holder wrote, and
# a commit must be on disk. The settings last for one transaction, so a pooler cannot lose them.
BEGIN_WRITE = (
    f"BEGIN ISOLATION LEVEL READ COMMITTED; {_NOW}, "
    f"set_config('idle_in_transaction_session_timeout', '{IDLE_TIMEOUT}s', true), "
    "CASE current_setting('synchronous_commit') "
    "WHEN 'off' THEN set_config('synchronous_commit', 'on', true) END"
)

# The URL's own query wins over these. Without keepalives, a lost server is noticed after hours.
_OPTIONS = {
    "application_name": "podwall",
    "connect_timeout": "5",
    "keepalives_idle": "10",
    "keepalives_interval": "5",
    "keepalives_count": "3",
    "tcp_user_timeout": "30000",
}

# SQLSTATE prefixes: connection, rollback, resources, operator and system; then a lock's timeout,
# the timeout above, and a primary that has become a standby.
_TRANSIENT = ("08", "40", "53", "57", "58", "55P03", "25P03", "25006")


class ServerClock:
    """The server's time, carried forward by this host's monotonic clock. Hosts' clocks differ."""

    def __init__(self) -> None:
        self._offset = time.time() - time.monotonic()

    def __call__(self) -> float:
        return self._offset + time.monotonic()

    def set_from(self, cursor: Any) -> None:
        """`cursor` has just begun a transaction."""
        cursor.nextset()
        self._offset = cursor.fetchone()[0] - time.monotonic()


def engine(url: URL) -> Engine:
    with needs_extra("postgres", "A PostgreSQL ledger"):
        return create_engine(
            url.set(query=_OPTIONS | dict(url.query)),
            pool_use_lifo=True,
            max_overflow=-1,
            # Nothing is prepared, since a pooler may give each transaction another connection.
            connect_args={"autocommit": True, "client_encoding": "utf8", "prepare_threshold": None},
        )


def is_transient(error: BaseException) -> bool:
    import psycopg

    if state := getattr(error, "sqlstate", None):
        return bool(state.startswith(_TRANSIENT))
    return isinstance(error, psycopg.OperationalError | psycopg.InterfaceError)


def check_encoding(connection: Connection, name: str) -> None:
    encoding = connection.exec_driver_sql("SHOW server_encoding").scalar()
    if encoding not in ("UTF8", "SQL_ASCII"):
        raise LedgerError(
            f"The database {name} is in {encoding}, which cannot hold all text. "
            "Create one with ENCODING 'UTF8'."
        )
