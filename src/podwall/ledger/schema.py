"""The tables. Events are the truth; the other tables about runs are kept in step with them.

Columns are of four plain types, so that a compiled query needs no conversion. Text that a user or
a model wrote is stored as JSON, since PostgreSQL refuses a NUL in text.
"""

from typing import Any

from sqlalchemy import (
    BigInteger,
    Column,
    ColumnElement,
    Double,
    Index,
    LargeBinary,
    MetaData,
    Table,
    Text,
    TextClause,
    func,
    text,
)

metadata = MetaData()

_ADDED = {"added": True}  # format 1 lacks it, and a reader of such a ledger finds it empty


def key(name: str, kind: Any = Text) -> Column[Any]:
    return Column(name, kind, primary_key=True, autoincrement=False)


def required(name: str, kind: Any = Text) -> Column[Any]:
    return Column(name, kind, nullable=False)


def added(name: str, kind: Any = Text) -> Column[Any]:
    return Column(name, kind, info=_ADDED)


def sparse_index(
    name: str, *columns: str | TextClause, where_set: str | None = None, unique: bool = False
) -> Index:
    """An index of only the rows in which a column is set: by default, its first."""
    where = text(f"{where_set or columns[0]} IS NOT NULL")
    return Index(name, *columns, unique=unique, sqlite_where=where, postgresql_where=where)


payloads = Table("payloads", metadata, key("digest"), required("data", LargeBinary))

graphs = Table("graphs", metadata, key("digest"), required("data", LargeBinary))

runs = Table(
    "runs",
    metadata,
    key("id"),
    required("pipeline"),
    required("owner"),
    required("graph"),
    required("status"),
    required("created", Double),
    required("updated", Double),
    Column("output", Text),
    Column("error", Text),
    # The last event at the latest change of status, by which `verify` sees a history cut short.
    required("seq", BigInteger),
    required("head", LargeBinary),
    Column("due", Double),  # the wake-up: when a worker should next look at the run
    Column("worker", Text),  # who holds it
    Column("starter", Text),  # who last started or joined it, and so has its code
    added("labels"),  # as a JSON object, if it has any
    Index("runs_by_time", "created"),
    Index("runs_by_status", "status", "created"),
    Index("runs_by_pipeline", "pipeline", "created"),
    Index("runs_by_owner", "owner", "created"),
    sparse_index("runs_due", "due"),
    sparse_index("runs_due_by_pipeline", "pipeline", "due", where_set="due"),
    sparse_index("runs_held", "worker"),
    sqlite_with_rowid=False,
)

# The index by which runs are found by a label, the newest first.
labels = Table(
    "labels",
    metadata,
    key("run"),
    key("name"),
    required("value"),
    required("created", Double),
    Index("labels_by_value", "name", "value", "created", "run"),
    sqlite_with_rowid=False,
    info=_ADDED,
)

# Queues and sequences: see `ledger/queues`.
queues = Table(
    "queues",
    metadata,
    key("name"),
    *(required(name, BigInteger) for name in ("concurrency", "max_depth")),
    *(required(name, BigInteger) for name in ("active", "queued", "counter")),
    sqlite_with_rowid=False,
    info=_ADDED,
)

lanes = Table(
    "lanes",
    metadata,
    key("id"),
    required("queue"),
    required("rank", BigInteger),
    required("ticket", BigInteger),
    Index("lanes_in_order", "queue", "rank", "ticket"),
    sqlite_with_rowid=False,
    info=_ADDED,
)

places = Table(
    "places",
    metadata,
    key("run"),
    required("state"),
    Column("since", Double),
    Column("queue", Text),
    Column("lane", Text),
    required("rank", BigInteger),
    required("position", BigInteger),
    Column("sequence", Text),
    required("turn", BigInteger),
    Column("holds", Text),
    Column("forked_at", BigInteger),
    required("remembers", BigInteger),
    sparse_index("places_in_queue", "queue", "state", "since"),
    sparse_index("places_in_lane", "lane", "state", "position"),
    sparse_index("places_in_sequence", "sequence", "turn", unique=True),
    sparse_index("places_holding", "holds", unique=True),
    sqlite_with_rowid=False,
    info=_ADDED,
)

# `data` is a `ScheduleState`.
schedules = Table(
    "schedules", metadata, key("name"), required("data"), sqlite_with_rowid=False, info=_ADDED
)


_PREFIX = 12  # as much of a digest as `events_by_payload` holds. All of it would double that index
events = Table(
    "events",
    metadata,
    key("run"),
    key("seq", BigInteger),
    required("at", Double),
    required("kind"),
    required("body"),
    required("actor"),
    Column("revision", Text),
    Column("payload", Text),  # the digest that the body names
    required("hash", LargeBinary),
    sparse_index(
        "events_by_payload", text(f"substr(payload, 1, {_PREFIX})"), "run", where_set="payload"
    ),
    sqlite_with_rowid=False,
)


def names_payload(digest: ColumnElement[str]) -> ColumnElement[bool]:
    """Whether an event names a payload, in the form that `events_by_payload` serves."""
    span = text("1"), text(str(_PREFIX))
    by_prefix = func.substr(events.c.payload, *span) == func.substr(digest, *span)
    # Given `=`, SQLite would put the digest in the column's place, and then miss the index.
    return by_prefix & events.c.payload.between(digest, digest)


versions = Table(
    "versions",
    metadata,
    key("run"),
    key("version", BigInteger),
    required("seq", BigInteger),
    required("at", Double),
    required("step"),
    required("stage"),
    required("contract"),
    required("digest"),
    required("parents"),
    Column("fallback", Text),
    Column("call", LargeBinary),  # a hash of stage, contract and inputs, for the cached fallback
    sparse_index("versions_by_call", "call", "at"),
    sqlite_with_rowid=False,
)

# Which other runs each run is a fork of, or has taken a value from.
origins = Table(
    "origins",
    metadata,
    key("run"),
    key("origin"),
    Index("origins_by_origin", "origin"),
    sqlite_with_rowid=False,
    info=_ADDED,
)

# `run` is the hash of a removed run's id, or the id itself if format 1 wrote the row.
tombstones = Table(
    "tombstones",
    metadata,
    key("run"),
    required("pipeline"),
    required("status"),
    required("at", Double),
    required("actor"),
)

# It has a row only inside a transaction of `prune` or `erase`, and that row lifts the triggers.
pruning = Table("pruning", metadata, key("actor"))

erasures = Table(
    "erasures",
    metadata,
    key("id"),
    required("at", Double),
    required("actor"),
    *(required(name, BigInteger) for name in ("runs", "records")),
    sqlite_with_rowid=False,
    info=_ADDED,
)

inbox = Table(
    "inbox",
    metadata,
    key("id"),
    Column("run", Text),
    required("owner"),
    required("kind"),
    required("subject"),  # a question's step, a page's cause
    required("text"),
    required("about"),
    Column("opened", Double),  # None once it is answered, cleared or dismissed
    Column("until", Double),
    Column("send_at", Double),  # the outbox: None once it has been sent
    required("sendings", BigInteger),
    added("sent_to"),  # the names of the targets that have it, as a JSON list
    added("closed_by"),  # who dismissed it
    Index("inbox_by_run", "run"),
    Index("inbox_by_kind", "kind", "opened"),
    Index("inbox_by_owner", "owner", "opened"),
    sparse_index("inbox_open", "opened"),
    sparse_index("inbox_unsent", "send_at"),
)

# `engine` is set once the worker runs stages, and not while it only reads and makes requests.
workers = Table("workers", metadata, key("id"), required("serves"), added("engine"))

declines = Table("declines", metadata, key("run"), key("worker"))

# Workers' leases on PostgreSQL: see `liveness.database_lease`.
pulses = Table("pulses", metadata, key("worker"), required("until", Double))

# One row, which keeps this ledger's workflows apart from another's in the same namespace.
identity = Table("identity", metadata, key("id"))

breakers = Table(
    "breakers",
    metadata,
    key("name"),
    required("position"),
    required("failures", BigInteger),
    required("until", Double),
    required("generation", BigInteger),
)

breaker_changes = Table(
    "breaker_changes",
    metadata,
    key("name"),
    key("generation", BigInteger),
    required("position"),
    required("at", Double),
    required("actor"),
    Column("run", Text),
    sparse_index("breaker_changes_by_run", "run"),
)

rates = Table("rates", metadata, key("name"), required("free_at", Double))

# Limits of tokens a minute: what counts against each, and the calls that wait. See `token_rates`.
rate_tokens = Table(
    "rate_tokens",
    metadata,
    key("id"),
    required("name"),
    required("tokens", BigInteger),
    required("until", Double),
    Index("rate_tokens_by_name", "name", "until"),
    sqlite_with_rowid=False,
    info=_ADDED,
)

rate_tickets = Table(
    "rate_tickets",
    metadata,
    key("id"),
    required("name"),
    required("number", BigInteger),
    required("worker"),
    required("run"),
    Index("rate_tickets_in_order", "name", "number"),
    sqlite_with_rowid=False,
    info=_ADDED,
)

# What runs were charged, and the same for runs that are gone. See `costs`. `hour` counts from 1970.
# Money takes two columns, since one of picodollars would overflow at nine million dollars.
CHARGED = ("tokens", "microdollars", "picodollars", "unpriced")
costs = Table(
    "costs",
    metadata,
    *map(key, ("run", "stage", "model")),
    key("hour", BigInteger),
    required("at", Double),  # of the latest charge
    *map(required, ("pipeline", "owner")),
    *(required(name, BigInteger) for name in CHARGED),
    sqlite_with_rowid=False,
    info=_ADDED,
)

cost_totals = Table(
    "cost_totals",
    metadata,
    key("hour", BigInteger),
    *map(key, ("pipeline", "owner", "stage", "model")),
    *(required(name, BigInteger) for name in CHARGED),
    *(required(f"{name}_runs", BigInteger) for name in ("pipeline", "stage", "model")),
    sqlite_with_rowid=False,
    info=_ADDED,
)

records = Table(
    "records",
    metadata,
    key("name"),
    key("key"),
    key("version", BigInteger),
    required("data", LargeBinary),
    required("versions"),
    required("at", Double),
    required("actor"),
    Column("run", Text),
    required("call"),  # the update that wrote it, which applies once
    Index("records_by_call", "call", unique=True),
    sparse_index("records_by_run", "run"),
)

# Who may use the console. `owners` is a JSON list, or None for every owner.
users = Table(
    "users",
    metadata,
    key("name"),
    required("role"),
    Column("owners", Text),
    Column("removed", Double),
    sqlite_with_rowid=False,
    info=_ADDED,
)

# Hashes of users' personal tokens, and of their browsers' sessions, which have an `until`.
tokens = Table(
    "tokens",
    metadata,
    key("id"),
    required("name"),
    required("digest"),
    Column("until", Double),
    sqlite_with_rowid=False,
    info=_ADDED,
)

# The bus. `wiring` holds a `ChoreographySpec`, so that any process can deliver to it.
choreographies = Table("choreographies", metadata, key("name"), required("wiring"))

published = Table(
    "published",
    metadata,
    key("id"),
    required("correlation"),
    required("contract"),
    required("digest"),
    required("source"),
    required("at", Double),
    required("traceparent"),
    Column("tracestate", Text),
    Column("cause", Text),
    Column("run", Text),
    required("hops", BigInteger),
    required("versions"),
    required("received", BigInteger),
    required("outbound", BigInteger),
    required("is_json", BigInteger),
    required("repeats", BigInteger),
    Column("send_at", Double),  # the outbox: None once the broker has it
    Column("awaits", Text),  # its contract, while it waits for a first subscriber
    Index("published_by_correlation", "correlation"),
    Index("published_by_time", "at"),
    Index("published_by_payload", "digest"),
    sparse_index("published_unsent", "send_at"),
    sparse_index("published_awaiting", "awaits"),
    sqlite_with_rowid=False,
)

deliveries = Table(
    "deliveries",
    metadata,
    key("id"),
    required("event"),
    required("subscriber"),
    required("choreography"),
    required("correlation"),
    required("tries", BigInteger),
    Column("run", Text),
    required("at", Double),
    required("state"),
    Column("failure", Text),
    Column("died", Double),  # set while it is a dead letter
    added("discarded_by"),
    Index("deliveries_by_correlation", "correlation", "choreography", "state"),
    Index("deliveries_by_run", "run"),
    sparse_index("deliveries_dead", "died"),
    sqlite_with_rowid=False,
)

closures = Table(
    "closures",
    metadata,
    key("correlation"),
    key("choreography"),
    required("closing"),
    required("at", Double),
    required("settled", BigInteger),
    Column("undo", Text),
)
