"""Bringing a database to today's schema. Alembic is slow to import, so only an upgrade loads it."""

import time
from pathlib import Path

from sqlalchemy import Column, Connection, MetaData, String, Table, inspect, select

from podwall.base.errors import LedgerError
from podwall.ledger import costs, origins, triggers
from podwall.ledger.schema import metadata
from podwall.ledger.sql import Tx

REVISIONS = ("0001", "0002")
VERSION_TABLE = Table(
    "podwall_version", MetaData(), Column("version_num", String(32), primary_key=True)
)


def revision_of(connection: Connection) -> str | None:
    if not inspect(connection).has_table(VERSION_TABLE.name):
        return None
    revision: str | None = connection.scalar(select(VERSION_TABLE.c.version_num))
    return revision


def is_behind(revision: str, name: str) -> bool:
    if revision not in REVISIONS:
        raise LedgerError(f"The ledger {name} is from a newer podwall. Upgrade podwall to open it.")
    return revision != REVISIONS[-1]


def upgrade(connection: Connection) -> None:
    """Triggers hold no data, so a migration runs without them and today's are put back after."""
    from alembic import command, config

    settings = config.Config(attributes={"connection": connection})
    settings.set_main_option("script_location", str(Path(__file__).parent).replace("%", "%%"))
    triggers.remove(connection)
    command.upgrade(settings, "head")
    tx = Tx(connection.connection.cursor(), connection.dialect, time.time, None)
    costs.fill_from_events(tx)
    origins.fill_from_events(tx)
    triggers.install(connection)


def create(connection: Connection, name: str) -> None:
    foreign = set(inspect(connection).get_table_names())
    if connection.dialect.name != "sqlite":  # a server's database may be shared
        foreign &= metadata.tables.keys()
    if foreign:
        raise LedgerError(f"{name} is not a podwall ledger: it has a table '{min(foreign)}'.")
    metadata.create_all(connection, checkfirst=False)
    triggers.install(connection)
    VERSION_TABLE.create(connection)
    connection.execute(VERSION_TABLE.insert().values(version_num=REVISIONS[-1]))
