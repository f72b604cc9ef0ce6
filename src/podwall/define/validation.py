"""Pydantic's validators and serializers for one type, adjusted for payloads, and their errors."""

import json
from collections.abc import Callable
from functools import cached_property
from typing import Any

from pydantic import TypeAdapter, ValidationError
from pydantic_core import SchemaSerializer, SchemaValidator

from podwall.base.errors import ContractError, LimitError
from podwall.define import binary, canonical
from podwall.define.usercode import is_from_signal, shown

_SHOWN_ERRORS = 5
_MANY_ERRORS = 1000
_COLLECTIONS = {"list", "tuple", "set", "frozenset", "deque"}
_MAPPINGS = {"dict", "frozendict", "ordered-dict", "counter"}
_NOT_SCHEMAS = {"default", "metadata", "expected", "config", "custom_error_context"}


class Codec:
    """Validates and dumps one type, stopping at the first bad item of each collection.

    Pydantic's own validators make an error for every bad item, at a thousand times the item's
    size. `_use_prebuilt=False` keeps pydantic from reusing those for the models inside the type.
    """

    def __init__(self, adapter: TypeAdapter[Any]) -> None:
        self._adapter = adapter

    @cached_property
    def validator(self) -> SchemaValidator:
        return SchemaValidator(self._schema(_failing_fast), _use_prebuilt=False)

    def validator_for(self, raw: bytes | str) -> SchemaValidator:
        """The validator for this JSON: one that also decodes base64, if the JSON has any."""
        has_base64 = binary.MARK.decode() in raw if isinstance(raw, str) else binary.MARK in raw
        return self._binary_validator if has_base64 else self.validator

    def dump(self, value: object, *, by_alias: bool = False) -> Any:
        """As plain JSON data."""
        options: Any = {"mode": "json", "by_alias": by_alias, "round_trip": True, "warnings": False}
        try:
            return self._adapter.dump_python(value, **options)
        except ValueError:
            return self._binary_serializer.to_python(value, **options)

    @cached_property
    def _binary_validator(self) -> SchemaValidator:
        schema = self._schema(lambda node: binary.with_base64_reader(_failing_fast(node)))
        return SchemaValidator(schema, _use_prebuilt=False)

    @cached_property
    def _binary_serializer(self) -> SchemaSerializer:
        return SchemaSerializer(self._schema(binary.with_base64_writer), _use_prebuilt=False)

    def _schema(self, change: Callable[[dict[str, Any]], Any]) -> Any:
        return _rewritten(self._adapter.core_schema, change)


def _rewritten(part: Any, change: Callable[[dict[str, Any]], Any]) -> Any:
    """A copy of a core schema, with each of its nodes changed."""
    if type(part) in (list, tuple):
        return type(part)(_rewritten(item, change) for item in part)
    if not isinstance(part, dict):
        return part
    is_node = isinstance(part.get("type"), str)  # and not, say, a model's fields by their names
    copy = {
        key: inner if is_node and key in _NOT_SCHEMAS else _rewritten(inner, change)
        for key, inner in part.items()
    }
    return change(copy) if is_node else copy


def _failing_fast(node: dict[str, Any]) -> dict[str, Any]:
    has_items = node["type"] in _COLLECTIONS or node["type"] in _MAPPINGS
    return node | {"fail_fast": True} if has_items else node


def contract_error(error: BaseException, raiser: str = "a validator") -> ContractError:
    """Turn what checking a value raised into a `ContractError`. A real Ctrl-C is raised again."""
    if is_from_signal(error):
        raise error
    if not isinstance(error, ValidationError):
        return ContractError(f"{raiser} raised {shown(error)}")
    try:
        problems = _problems(error)
    except Exception:  # pydantic asks a validator's ValueError for its text only now
        return ContractError(f"{raiser} raised an error that cannot be printed")
    if any(p["type"] == "recursion_loop" or "recursion limit" in p["msg"] for p in problems):
        return LimitError(canonical.TOO_DEEP)
    clauses = []
    for problem in problems[:_SHOWN_ERRORS]:
        where = f"{canonical.field_name(problem['loc'])}: " if problem["loc"] else ""
        plain = problem["type"] in ("require", "missing", "json_invalid") or "input" not in problem
        got = "" if plain else f", got {shown(problem['input']):.60}"
        clauses.append(where + problem["msg"] + got)
    if error.error_count() > _SHOWN_ERRORS:
        clauses.append(f"and {error.error_count() - _SHOWN_ERRORS} more")
    return ContractError("; ".join(clauses))


def _problems(error: ValidationError) -> list[Any]:
    if error.error_count() <= _MANY_ERRORS:
        return error.errors(include_url=False)
    # A model that forbids extra fields has an error for each. Pydantic gives all or none, and
    # they are far smaller as JSON text, of which only the beginning is read.
    text = error.json(include_url=False, include_context=False, include_input=False)
    problems, end = [], 0
    for _ in range(_SHOWN_ERRORS):
        problem, end = json.JSONDecoder().raw_decode(text, end + 1)
        problems.append(problem)
    return problems
