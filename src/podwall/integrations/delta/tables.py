"""The three Delta tables: creating them, appending to them, and asking what they hold."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import accumulate, chain
from typing import Any

from arro3.core import Array, DataType, Table, list_array
from deltalake import CommitProperties, DeltaTable, Field, QueryBuilder, Schema, write_deltalake
from deltalake.exceptions import CommitFailedError, DeltaError
from deltalake.schema import ArrayType, PrimitiveType

from podwall.base.errors import InputError, PodwallError
from podwall.integrations.delta.rows import COLUMNS, DOLLARS, Column, Row

PROPERTIES = {"delta.appendOnly": "true"}

_TYPES: dict[str, Any] = {
    "string": PrimitiveType("string"),
    "bigint": PrimitiveType("long"),
    "timestamp": PrimitiveType("timestamp"),
    DOLLARS: PrimitiveType(DOLLARS),
    "array<bigint>": ArrayType(PrimitiveType("long")),
}
_COST_COLUMNS = 2  # the last of `runs`, which tables of an older podwall lack
_UNFINISHED = "WHERE run_id NOT IN (SELECT run_id FROM runs) GROUP BY run_id"


class CommitConflictError(PodwallError):
    """Somebody else has committed to a table since it was opened. Nothing was appended."""


def field_of(column: Column) -> Field:
    """Without its comment, since DataFusion cannot plan a recursive query over commented fields."""
    return Field(column.name, _TYPES[column.type])


class Tables:
    """Each table as of its opening, plus what was appended through this object."""

    def __init__(self, folder: str) -> None:
        self.folder = folder
        self._tables = {name: self._open(name) for name in COLUMNS}

    def location(self, name: str) -> str:
        return self._tables[name].table_uri.rstrip("/")

    def starts(self) -> dict[str, int]:
        """When each run with any event here began, in microseconds."""
        return self._pairs("SELECT run_id, CAST(recorded_at AS BIGINT) FROM events WHERE seq = 0")

    def finished(self) -> set[str]:
        return set(self._pairs("SELECT run_id, 0 FROM runs"))

    def last_seqs(self, name: str) -> dict[str, int]:
        """How far a table has come with each run that is not yet in `runs`."""
        return self._pairs(f"SELECT run_id, max(seq) FROM {name} {_UNFINISHED}")

    def append(self, name: str, rows: Sequence[Row]) -> None:
        table = self._tables[name]
        schema = table.schema().to_arrow()
        arrays = [
            _array([row[column.name] for row in rows], column, schema.field(column.name).type)
            for column in COLUMNS[name]
        ]
        # Without retries a commit is a compare-and-swap on the table's version, so rows that were
        # chosen by looking at one version can never land on top of another.
        once = CommitProperties(max_commit_retries=0)
        with self._reporting(name):
            data = Table.from_arrays(arrays, schema=schema)
            write_deltalake(table, data, mode="append", commit_properties=once)

    def _open(self, name: str) -> DeltaTable:
        place = f"{self.folder.rstrip('/')}/{name}"
        schema = Schema([field_of(column) for column in COLUMNS[name]])
        with self._reporting(name):
            if not DeltaTable.is_deltatable(place):
                once = CommitProperties(max_commit_retries=0)
                DeltaTable.create(
                    place, schema, "ignore", configuration=PROPERTIES, commit_properties=once
                )
            table = DeltaTable(place)
            if name == "runs" and _shape(table.schema()) == _shape(schema)[:-_COST_COLUMNS]:
                table.alter.add_columns(schema.fields[-_COST_COLUMNS:])
        if _shape(table.schema()) != _shape(schema):
            raise InputError(f"{place} is a Delta table with other columns. Use another folder.")
        return table

    def _pairs(self, query: str) -> dict[str, int]:
        with self._reporting(""):
            builder = QueryBuilder()
            for name, table in self._tables.items():
                builder.register(name, table)
            return {
                key: value
                for batch in builder.execute(query)
                for key, value in zip(*(c.to_pylist() for c in batch.columns), strict=True)
            }

    @contextmanager
    def _reporting(self, name: str) -> Iterator[None]:
        try:
            yield
        except CommitFailedError as error:
            raise CommitConflictError(f"A commit to {self.folder}/{name} failed: {error}") from None
        except (DeltaError, OSError) as error:
            cause = " ".join(str(error).split())
            raise PodwallError(f"{self.folder}/{name} cannot be used: {cause:.400}") from None


def _shape(schema: Schema) -> list[tuple[str, str]]:
    return [(field.name, field.type.to_json()) for field in schema.fields]


def _array(values: list[Any], column: Column, kind: DataType) -> Array:
    if column.type == "string":
        return Array(values, DataType.string())
    if column.type == DOLLARS:
        return Array(values, DataType.string()).cast(kind)
    if column.type == "array<bigint>":
        offsets = Array([0, *accumulate(map(len, values))], DataType.int32())
        return list_array(offsets, Array(list(chain(*values)), DataType.int64()), type=kind)
    return Array(values, DataType.int64()).cast(kind)
