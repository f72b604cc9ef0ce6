"""Queries, and the transaction that runs them.

SQLAlchemy compiles a query once per dialect, and the driver's own cursor runs it. That takes a
fifth of the time of `Connection.execute`, which would otherwise be most of a durable step.
"""

import json
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from functools import cache
from importlib import import_module
from itertools import islice
from operator import itemgetter
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from sqlalchemy import (
    ClauseElement,
    Column,
    ColumnElement,
    Dialect,
    Select,
    Table,
    Text,
    TextClause,
    bindparam,
    cast,
    func,
    null,
    select,
    text,
)
from sqlalchemy.sql import visitors

T = TypeVar("T")
Row = tuple[Any, ...]

_SQL_TYPES: dict[type, str] = {str: "TEXT", int: "BIGINT", float: "FLOAT", bytes: "BYTEA"}


class Compiled(NamedTuple):
    sql: str
    values: dict[str, Any]  # those that the statement itself binds
    tables: frozenset[str] | None  # that it reads or writes; None for plain SQL, which may use any


class Query:
    """A statement that is compiled once for each dialect. Plain SQL may name its `tables`."""

    def __init__(
        self,
        statement: ClauseElement | Callable[[Dialect], ClauseElement],
        tables: Collection[str] | None = None,
    ) -> None:
        self._statement, self._tables = statement, tables
        self._compiled: dict[tuple[str, bool], Compiled] = {}

    def compiled(self, dialect: Dialect, on_format_1: bool) -> Compiled:
        key = (dialect.name, on_format_1)
        if key not in self._compiled:
            given = self._statement
            statement: Any = given if isinstance(given, ClauseElement) else given(dialect)
            if on_format_1:
                statement = visitors.replacement_traverse(statement, {}, _null_if_added)
            compiled = statement.compile(dialect=dialect)
            expanded = compiled.construct_expanded_state(compiled.params)
            sql = (_empty_if_added(statement) if on_format_1 else "") + expanded.statement
            tables = _tables_of(statement) if self._tables is None else frozenset(self._tables)
            self._compiled[key] = Compiled(sql, dict(expanded.parameters), tables)
        return self._compiled[key]


def _tables_of(statement: ClauseElement) -> frozenset[str] | None:
    if isinstance(statement, TextClause):
        return None
    return frozenset(part.name for part in visitors.iterate(statement) if isinstance(part, Table))


def _null_if_added(element: Any, **_: Any) -> Any:
    is_added = isinstance(element, Column) and element.info.get("added")
    return cast(null(), element.type).label(element.name) if is_added else None


def chunks(items: Iterable[T], size: int = 500) -> Iterator[list[T]]:
    """By default, as many as one query can name."""
    rest = iter(items)
    while chunk := list(islice(rest, size)):
        yield chunk


def count_of(rows: Select[Any]) -> Query:
    return Query(select(func.count()).select_from(rows.subquery()))


class Among:
    """A query of the rows whose `column` has one of some texts. It too is compiled only once."""

    def __init__(self, rows: Select[Any], column: ColumnElement[Any]) -> None:
        def build(dialect: Dialect) -> ClauseElement:
            texts = bindparam("texts", type_=Text if dialect.name == "sqlite" else None)
            if dialect.name == "sqlite":
                return rows.where(column.in_(select(func.json_each(texts).table_valued("value"))))
            return rows.where(column == func.any(texts))

        self._query = Query(build)

    def all(self, tx: "Tx", texts: Iterable[str]) -> Sequence[Row]:
        listed = list(texts)
        return tx.all(self._query, texts=json.dumps(listed) if tx.dialect == "sqlite" else listed)


def _empty_if_added(statement: ClauseElement) -> str:
    """A WITH clause in which an empty table stands in for each that format 1 lacks."""
    parts = [getattr(part, "table", part) for part in visitors.iterate(statement)]
    named = [getattr(part, "element", part) for part in parts]  # behind an alias
    stand_ins = []
    for table in {one for one in named if isinstance(one, Table) and one.info.get("added")}:
        columns = (f'CAST(NULL AS {_SQL_TYPES[c.type.python_type]}) AS "{c.name}"' for c in table.c)
        stand_ins.append(f"{table.name} AS (SELECT {', '.join(columns)} WHERE 1 = 0)")
    return f"WITH {', '.join(stand_ins)} " if stand_ins else ""


def upsert(table: Table, *, overwrite: bool = True, keep: str | None = None) -> Query:
    """An insert that, where the key exists, leaves the row, or overwrites all of it but `keep`."""

    def build(dialect: Dialect) -> Any:
        insert = import_module(f"sqlalchemy.dialects.{dialect.name}").insert(table)
        if not overwrite:
            return insert.on_conflict_do_nothing()
        others = {c.name: insert.excluded[c.name] for c in table.c if not c.primary_key}
        others.pop(keep or "", None)
        return insert.on_conflict_do_update(index_elements=table.primary_key, set_=others)

    return Query(build)


class Append:
    """An insert whose rows may wait for others, and then share a statement.

    The driver gives up the interpreter's lock at every statement, and getting it back from a busy
    event loop costs more than the insert.
    """

    def __init__(self, table: Table, *, keep_first: bool = False) -> None:
        self.table = table.name
        self._columns = ", ".join(f'"{column.name}"' for column in table.c)
        self.in_order = itemgetter(*table.c.keys())  # from a row's values by name
        self._width = len(table.c)
        self._ending = " ON CONFLICT DO NOTHING" if keep_first else ""
        self._statement = cache(self._statement_for)

    def in_lock_order(self, waiting: list[Any]) -> list[Any]:
        """Others may insert the same rows. If all do so in one order, they cannot deadlock."""
        if not self._ending:
            return waiting
        return [value for row in sorted(chunks(waiting, self._width)) for value in row]

    def take(self, dialect: str, waiting: list[Any]) -> tuple[str, list[Any]]:
        """A statement for the first of the waiting values, and those, which it removes."""
        rows = min(len(waiting) // self._width, _MOST_ROWS)
        if dialect == "sqlite" and rows > _FEW_ROWS:
            rows = 1 << (rows.bit_length() - 1)
        taken = waiting[: rows * self._width]
        del waiting[: len(taken)]
        return self._statement(dialect, rows), taken

    def _statement_for(self, dialect: str, rows: int) -> str:
        marks = ", ".join(["?" if dialect == "sqlite" else "%s"] * self._width)
        values = ", ".join([f"({marks})"] * rows)
        return f"INSERT INTO {self.table} ({self._columns}) VALUES {values}{self._ending}"


_MOST_ROWS = 64  # in one insert
_FEW_ROWS = 4  # above this, only powers of two, so that SQLite's driver keeps each size prepared
_LOCK = Query(
    text(
        "SELECT pg_advisory_xact_lock(hashtextextended(name, 0)) "
        "FROM unnest(CAST(:names AS text[])) AS name"
    ),
    tables=(),
)


_Cache = dict[Query, dict[Row, Sequence[Row]]]  # by query, and then by its values


class Epoch:
    """Two transactions have the same one only if nobody else wrote between them."""

    def __init__(self) -> None:
        self.cached: _Cache = {}


class Tx:
    """`now` is the ledger's time when the transaction began, or when it last took a lock."""

    def __init__(
        self, cursor: Any, dialect: Dialect, clock: Callable[[], float], locks: Path | None
    ) -> None:
        self.now = clock()
        self.locks = locks  # the folder of the workers' lock files, on SQLite
        self.dialect = dialect.name
        self.on_format_1 = False  # the ledger has not been migrated, and is only read
        self.on_rollback: list[Callable[[], None]] = []
        self.on_commit: list[Callable[[], None]] = []  # these must not raise
        # By run: its new summary, for the writer to announce after the commit.
        self.changed_runs: dict[str, Any] = {}
        self._cursor, self._dialect, self._clock = cursor, dialect, clock
        self.locked: set[str] = set()  # the names of its locks, of which SQLite needs none
        self._cached: _Cache = {}
        self._waiting: defaultdict[Append, list[Any]] = defaultdict(list)  # rows, flattened
        self.epoch = Epoch()

    def add(self, append: Append, /, **row: Any) -> None:
        """Insert a row by the commit, or before the next query that uses its table."""
        self._waiting[append] += append.in_order(row)

    def flush(self, tables: Collection[str] | None = None) -> None:
        """Insert the rows that wait for these tables, or for any."""
        if not self._waiting:
            return
        due = [append for append in self._waiting if tables is None or append.table in tables]
        if self.dialect == "sqlite":
            for append in due:
                left = self._waiting.pop(append)
                while left:
                    self._cursor.execute(*append.take(self.dialect, left))
            return
        rows = {append: append.in_lock_order(self._waiting.pop(append)) for append in due}
        while inserts := [append.take(self.dialect, left) for append, left in rows.items() if left]:
            self._cursor.execute(*_together(inserts))

    def run(self, query: Query, /, **values: Any) -> int:
        """Execute, and give the number of rows changed."""
        sql, bound, tables = query.compiled(self._dialect, self.on_format_1)
        self.flush(tables)
        self._cursor.execute(sql, bound | values)
        changed: int = self._cursor.rowcount
        return changed

    def all(self, query: Query, /, **values: Any) -> Sequence[Row]:
        self.run(query, **values)
        rows: Sequence[Row] = self._cursor.fetchall()
        return rows

    def cached(self, query: Query, /, **values: Any) -> Sequence[Row]:
        """Like `all`, but cached until `invalidate`. Only on SQLite, which has one writer."""
        return self._through(self._cached, query, values)

    def cached_for_epoch(self, query: Query, /, **values: Any) -> Sequence[Row]:
        """Like `cached`, but also for later transactions. It is for small tables."""
        return self._through(self.epoch.cached, query, values)

    def _through(self, cache: _Cache, query: Query, values: dict[str, Any]) -> Sequence[Row]:
        known, key = cache.setdefault(query, {}), (*values.values(),)
        if key not in known or self.dialect != "sqlite":
            known[key] = self.all(query, **values)
        return known[key]

    def invalidate(self, query: Query) -> None:
        self._cached.pop(query, None)
        self.epoch.cached.pop(query, None)

    def stream(self, query: Query, /, **values: Any) -> Iterator[Row]:
        """For more rows than fit in memory. No other query may run until they have been read."""
        sql, bound, tables = query.compiled(self._dialect, self.on_format_1)
        self.flush(tables)
        read = self._cursor.execute if self.dialect == "sqlite" else self._cursor.stream
        yield from read(sql, bound | values)

    def one(self, query: Query, /, **values: Any) -> Row | None:
        rows = self.all(query, **values)
        return rows[0] if rows else None

    def lock(self, *names: str) -> None:
        """Take named locks until the commit. On SQLite a writer already has the whole ledger.

        Several are taken in sorted order, so that two who ask for the same ones cannot deadlock.
        """
        if self.dialect != "sqlite" and (new := sorted({*names} - self.locked)):
            self.all(_LOCK, names=new)
            self.locked.update(new)
            self.now = self._clock()  # the wait may have been long


def _together(inserts: Sequence[tuple[str, list[Any]]]) -> tuple[str, list[Any]]:
    """Inserts into several tables as one statement of PostgreSQL's, and so one round trip."""
    *others, (last, _) = inserts
    first = ", ".join(f"insert_{number} AS ({sql})" for number, (sql, _) in enumerate(others))
    values = [value for _, own in inserts for value in own]
    return f"WITH {first} {last}" if others else last, values
