"""Format 2. No row of format 1 is rewritten."""

from typing import Any

from alembic import op
from sqlalchemy import BigInteger, Column, Double, Text, TextClause, text

revision = "0002"
down_revision = "0001"


def upgrade() -> None:
    op.create_table(
        "users",
        Column("name", Text, primary_key=True),
        Column("role", Text, nullable=False),
        Column("owners", Text),
        Column("removed", Double),
        sqlite_with_rowid=False,
    )
    op.create_table(
        "tokens",
        Column("id", Text, primary_key=True),
        Column("name", Text, nullable=False),
        Column("digest", Text, nullable=False),
        Column("until", Double),
        sqlite_with_rowid=False,
    )
    op.add_column("workers", Column("engine", Text))
    op.add_column("inbox", Column("sent_to", Text))
    op.add_column("inbox", Column("closed_by", Text))
    op.add_column("deliveries", Column("discarded_by", Text))
    _sparse_index("runs_due_by_pipeline", "runs", ["pipeline", "due"], where_set="due")
    _add_labels()
    _add_queues()
    _add_costs()
    _add_erasure()


def _add_labels() -> None:
    op.add_column("runs", Column("labels", Text))
    op.create_table(
        "labels",
        Column("run", Text, primary_key=True),
        Column("name", Text, primary_key=True),
        Column("value", Text, nullable=False),
        Column("created", Double, nullable=False),
        sqlite_with_rowid=False,
    )
    op.create_index("labels_by_value", "labels", ["name", "value", "created", "run"])


def _add_queues() -> None:
    counts = ("concurrency", "max_depth", "active", "queued", "counter")
    op.create_table(
        "queues",
        Column("name", Text, primary_key=True),
        *(Column(name, BigInteger, nullable=False) for name in counts),
        sqlite_with_rowid=False,
    )
    op.create_table(
        "lanes",
        Column("id", Text, primary_key=True),
        Column("queue", Text, nullable=False),
        Column("rank", BigInteger, nullable=False),
        Column("ticket", BigInteger, nullable=False),
        sqlite_with_rowid=False,
    )
    op.create_index("lanes_in_order", "lanes", ["queue", "rank", "ticket"])
    op.create_table(
        "places",
        Column("run", Text, primary_key=True),
        Column("state", Text, nullable=False),
        Column("since", Double),
        Column("queue", Text),
        Column("lane", Text),
        Column("rank", BigInteger, nullable=False),
        Column("position", BigInteger, nullable=False),
        Column("sequence", Text),
        Column("turn", BigInteger, nullable=False),
        Column("holds", Text),
        Column("forked_at", BigInteger),
        Column("remembers", BigInteger, nullable=False),
        sqlite_with_rowid=False,
    )
    _sparse_index("places_in_queue", "places", ["queue", "state", "since"])
    _sparse_index("places_in_lane", "places", ["lane", "state", "position"])
    _sparse_index("places_in_sequence", "places", ["sequence", "turn"], unique=True)
    _sparse_index("places_holding", "places", ["holds"], unique=True)
    op.create_table(
        "schedules",
        Column("name", Text, primary_key=True),
        Column("data", Text, nullable=False),
        sqlite_with_rowid=False,
    )


def _add_erasure() -> None:
    op.create_table(
        "origins",
        Column("run", Text, primary_key=True),
        Column("origin", Text, primary_key=True),
        sqlite_with_rowid=False,
    )
    op.create_index("origins_by_origin", "origins", ["origin"])
    op.create_table(
        "erasures",
        Column("id", Text, primary_key=True),
        Column("at", Double, nullable=False),
        Column("actor", Text, nullable=False),
        *(Column(name, BigInteger, nullable=False) for name in ("runs", "records")),
        sqlite_with_rowid=False,
    )
    prefix = text("substr(payload, 1, 12)")
    _sparse_index("events_by_payload", "events", [prefix, "run"], where_set="payload")
    _sparse_index("breaker_changes_by_run", "breaker_changes", ["run"])
    _sparse_index("records_by_run", "records", ["run"])
    op.create_index("published_by_payload", "published", ["digest"])
    # Format 1 removed runs and their payloads in separate commits, so a kill could leave some.
    op.execute(
        "DELETE FROM payloads "
        "WHERE NOT EXISTS (SELECT 1 FROM events WHERE payload = payloads.digest "
        "AND substr(payload, 1, 12) = substr(payloads.digest, 1, 12)) "
        "AND NOT EXISTS (SELECT 1 FROM published WHERE published.digest = payloads.digest)"
    )


def _sparse_index(
    name: str,
    table: str,
    columns: list[str | TextClause],
    *,
    where_set: str | None = None,
    unique: bool = False,
) -> None:
    where = text(f"{where_set or columns[0]} IS NOT NULL")
    op.create_index(name, table, columns, unique=unique, sqlite_where=where, postgresql_where=where)


def _add_costs() -> None:
    def columns(kind: Any, *names: str, key: bool = False) -> list[Column[Any]]:
        return [
            Column(n, kind, primary_key=key, nullable=False, autoincrement=False) for n in names
        ]

    charged = ("tokens", "microdollars", "picodollars", "unpriced")
    op.create_table(
        "costs",
        *columns(Text, "run", "stage", "model", key=True),
        *columns(BigInteger, "hour", key=True),
        *columns(Double, "at"),
        *columns(Text, "pipeline", "owner"),
        *columns(BigInteger, *charged),
        sqlite_with_rowid=False,
    )
    op.create_table(
        "cost_totals",
        *columns(BigInteger, "hour", key=True),
        *columns(Text, "pipeline", "owner", "stage", "model", key=True),
        *columns(BigInteger, *charged, "pipeline_runs", "stage_runs", "model_runs"),
        sqlite_with_rowid=False,
    )
    op.create_table(
        "rate_tokens",
        *columns(Text, "id", key=True),
        *columns(Text, "name"),
        *columns(BigInteger, "tokens"),
        *columns(Double, "until"),
        sqlite_with_rowid=False,
    )
    op.create_index("rate_tokens_by_name", "rate_tokens", ["name", "until"])
    op.create_table(
        "rate_tickets",
        *columns(Text, "id", key=True),
        *columns(Text, "name"),
        *columns(BigInteger, "number"),
        *columns(Text, "worker", "run"),
        sqlite_with_rowid=False,
    )
    op.create_index("rate_tickets_in_order", "rate_tickets", ["name", "number"])
