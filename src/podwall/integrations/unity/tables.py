"""Registering the exported Delta tables as external tables."""

from podwall.base.errors import ConflictError
from podwall.integrations.delta.rows import COLUMNS, DOLLARS, Column
from podwall.integrations.delta.tables import PROPERTIES, Tables, field_of
from podwall.integrations.unity.catalog import Catalog, JsonObject, parts_of

_TYPE_NAMES = {
    "string": "STRING",
    "bigint": "LONG",
    "timestamp": "TIMESTAMP",
    DOLLARS: "DECIMAL",
    "array<bigint>": "ARRAY",
}


class Registrar:
    def __init__(self, schema: str) -> None:
        self._place = parts_of(schema, "CATALOG.SCHEMA")
        self._catalog = Catalog()

    async def register(self, tables: Tables) -> list[str]:
        """The full names of the tables that were not registered before."""
        catalog, schema = self._place
        added = []
        for name, columns in COLUMNS.items():
            full_name, location = f"{catalog}.{schema}.{name}", tables.location(name)
            table = {
                "name": name,
                "catalog_name": catalog,
                "schema_name": schema,
                "table_type": "EXTERNAL",
                "data_source_format": "DELTA",
                "storage_location": location,
                "comment": f"The {name} of a podwall ledger. Append-only.",
                "properties": PROPERTIES,
                "columns": [_described(column, n) for n, column in enumerate(columns)],
            }
            if await self._catalog.create("tables", table):
                added.append(full_name)
                continue
            theirs = (await self._catalog.get("tables", full_name)).get("storage_location") or ""
            if theirs.rstrip("/") != location:
                raise ConflictError(
                    f"The table {full_name} exists, and is not the one at {location}. "
                    "Give these tables a schema of their own."
                )
        return added


def _described(column: Column, position: int) -> JsonObject:
    return {
        "name": column.name,
        "position": position,
        "type_text": column.type,
        "type_name": _TYPE_NAMES[column.type],
        "type_json": field_of(column).to_json(),
        "nullable": True,
        "comment": column.comment,
    } | ({"type_precision": 38, "type_scale": 12} if column.type == DOLLARS else {})
