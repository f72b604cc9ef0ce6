"""A governed function as the catalog has it now, and how it fits a stage's contracts."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from pydantic import TypeAdapter
from sqlglot import exp

from podwall.base.errors import ContractError
from podwall.define.annotations import is_open, union_members
from podwall.define.contracts import Contract
from podwall.integrations.remote.stages import Contracts
from podwall.integrations.unity.catalog import JsonObject
from podwall.integrations.unity.sqltypes import (
    DIALECT,
    SqlType,
    fields_on_the_wire,
    mismatches,
    record_of,
    sql_type,
)

_BY_NAME = "its arguments go by name, in a model or a dict"
_ANYTHING: TypeAdapter[Any] = TypeAdapter(Any, config={"ser_json_inf_nan": "constants"})


@dataclass(frozen=True)
class FunctionDefinition:
    name: list[str]  # catalog, schema, function
    language: str
    body: str
    parameters: dict[str, SqlType]
    optional: frozenset[str]
    result: SqlType  # of a table function, an ARRAY of its rows
    is_table: bool

    @classmethod
    def of(cls, name: list[str], record: JsonObject) -> "FunctionDefinition":
        parameters = _in_order(record, "input_params")
        result = record.get("full_data_type") or record.get("data_type") or ""
        if is_table := record.get("data_type") == "TABLE_TYPE":
            columns = _in_order(record, "return_params")
            fields = ", ".join(f"{quoted(c['name'])}: {c['type_text']}" for c in columns)
            result = f"ARRAY<STRUCT<{fields}>>"
        is_sql = record.get("routine_body") == "SQL"
        return cls(
            name,
            "SQL" if is_sql else (record.get("external_language") or "PYTHON").upper(),
            record.get("routine_definition") or "",
            {p["name"]: sql_type(p["type_text"]) for p in parameters},
            frozenset(p["name"] for p in parameters if p.get("parameter_default") is not None),
            sql_type(result),
            is_table,
        )

    def mismatches(self, contracts: Contracts) -> Iterator[str]:
        for request in union_members(contracts.request.annotation):
            if fields := fields_on_the_wire(request, sending=True):
                yield from self._misnamed(fields)
                for name in filter(fields.__contains__, self.parameters):
                    place = f"the parameter {name}"
                    yield from mismatches(
                        fields[name][0], self.parameters[name], place, sending=True
                    )
            elif not (is_open(request) or getattr(request, "__origin__", request) is dict):
                yield f"{_BY_NAME}, not in {contracts.request.name}"
        yield from mismatches(contracts.result.annotation, self.result, "the result", sending=False)

    def arguments(self, request: Any) -> dict[str, Any]:
        """JSON data as the parameters' values, in their order."""
        if not isinstance(request, dict):
            raise ContractError(_BY_NAME)
        if problems := list(self._misnamed(request)):
            raise ContractError("; ".join(problems))
        checked = Contract(record_of(self.parameters)).check(request, coerce=True)
        return {name: checked[name] for name in self.parameters if name in checked}

    def result_of(self, data: Any) -> str:
        """What it gave, as JSON in which a decimal keeps all its digits."""
        value = Contract(self.result.annotation).check(data, coerce=True)
        return _ANYTHING.dump_json(value).decode()

    def _misnamed(self, given: dict[str, Any]) -> Iterator[str]:
        yield from (f"it has no parameter {name}" for name in given if name not in self.parameters)
        for name in self.parameters:
            if name not in given and name not in self.optional:
                yield f"the parameter {name} is not given"


def quoted(name: str, dialect: str = DIALECT) -> str:
    return exp.to_identifier(name, quoted=True).sql(dialect)


def _in_order(record: JsonObject, key: str) -> list[JsonObject]:
    parameters = (record.get(key) or {}).get("parameters") or []
    return sorted(parameters, key=lambda parameter: parameter["position"])
