"""Values from outside a run, such as answers, which must be checked without the user's code."""

import json
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from functools import cache
from itertools import islice
from typing import Any

from pydantic_core import to_jsonable_python

from podwall.base.errors import ContractError, DefinitionError
from podwall.core.graph import ContractSpec, Path
from podwall.define import canonical, numpy_scalars
from podwall.define.binary import encoded, is_encoded
from podwall.define.compatibility import Schema, options_of
from podwall.define.contracts import Contract, Payload
from podwall.define.validation import Codec, contract_error

_SHOWN_ERRORS = 5


def as_json(value: object, what: str, *, binary: bool = False) -> Payload:
    """A value as canonical JSON. Bytes that are not UTF-8 are refused, unless `binary` is set."""
    try:
        return Payload.of(_written(value, binary))
    except ContractError as error:
        cause = error
    except BaseException as error:
        cause = contract_error(error, "one of its methods")
    raise type(cause)(f"{what} is refused: {cause}.") from None


def takes_bytes(spec: ContractSpec) -> bool:
    """Whether the contract has `bytes` in it. Any other would read their base64 as a dict."""
    return '"format": "binary"' in json.dumps(spec.schema)


def _written(value: object, binary: bool, *, is_plain: bool = False) -> bytes:
    try:
        return canonical.dumps(to_jsonable_python(value, by_alias=True))
    except ContractError:
        raise
    except (ValueError, TypeError, RecursionError) as error:
        if not is_plain and numpy_scalars.has_numpy(value):
            return _written(numpy_scalars.without_numpy(value), binary, is_plain=True)
        reason = next(canonical.unwritable(value, binary=binary), None)
        if binary and reason is None:
            with suppress(ValueError, TypeError, DefinitionError):
                return canonical.dumps(_with_base64(value))
        raise ContractError(reason or f"it cannot be written as JSON: {error}") from None


def _with_base64(value: Any) -> Any:
    """JSON data, with the bytes that are not UTF-8 in the form that a contract gives them."""
    with suppress(ValueError):
        return to_jsonable_python(value, by_alias=True)
    if isinstance(value, bytes):
        return encoded(value)
    if isinstance(value, Mapping):
        return to_jsonable_python({key: _with_base64(part) for key, part in value.items()})
    if isinstance(value, list | tuple | set | frozenset | deque):
        return [_with_base64(item) for item in value]
    return Codec(Contract.of(type(value)).adapter).dump(value, by_alias=True)


def check_against(spec: ContractSpec, data: object) -> None:
    """Its error is a clause, like those of a `Contract`."""
    from jsonschema import exceptions  # slow to import

    clauses = []
    for found in islice(_validator_class()(spec.schema).iter_errors(data), _SHOWN_ERRORS):
        error = exceptions.best_match([found])
        path = tuple(error.absolute_path)
        if error.validator == "required":
            lacking = (name for name in error.validator_value if name not in error.instance)
            clauses += [f"{canonical.field_name((*path, name))} is missing" for name in lacking]
        else:
            clauses.append(f"{canonical.field_name(path)}: {error.message:.200}")
    if clauses:
        raise ContractError("; ".join(dict.fromkeys(clauses)))


@cache
def _validator_class() -> Any:
    """It stops at a collection's first bad item, since `anyOf` keeps every error below it."""
    from jsonschema import Draft202012Validator, validators

    def first_only(keyword: Callable[..., Any]) -> Callable[..., Any]:
        return lambda *arguments: islice(keyword(*arguments), 1)

    names = ("items", "additionalProperties", "patternProperties", "propertyNames")
    keywords = {name: first_only(Draft202012Validator.VALIDATORS[name]) for name in names}

    def type_or_base64(validator: Any, wanted: Any, instance: Any, schema: Schema) -> Any:
        if not _is_bytes(instance, schema):
            yield from Draft202012Validator.VALIDATORS["type"](validator, wanted, instance, schema)

    keywords["type"] = type_or_base64
    return validators.extend(Draft202012Validator, keywords)  # type: ignore[no-untyped-call]


def _is_bytes(data: object, schema: Schema) -> bool:
    """The schema of `bytes` says only "string", though its base64 form is an object."""
    return schema.get("format") == "binary" and is_encoded(data)


def check_spelling(spec: ContractSpec, value: object) -> None:
    """A contract ignores a misspelt field, and would take its default for what a person said."""
    for path, known in _unknown_fields(value, [spec.schema], spec.schema, ()):
        raise ContractError(f"{canonical.field_name(path):.200} is none of {', '.join(known)}")


def _unknown_fields(
    value: object, schemas: list[Schema], root: Schema, path: Path
) -> Iterator[tuple[Path, list[str]]]:
    options = [option for schema in schemas for option in options_of(schema, root)]
    if any("type" not in option or _is_bytes(value, option) for option in options):
        return
    if isinstance(value, list):
        items = [o.get("items") or {} for o in options if o["type"] == "array"]
        for index, item in enumerate(value):
            yield from _unknown_fields(item, items, root, (*path, index))
    elif isinstance(value, dict):
        shapes = [option for option in options if option["type"] == "object"]
        if not shapes or any(s.get("additionalProperties", "properties" not in s) for s in shapes):
            return
        fields = [shape.get("properties", {}) for shape in shapes]
        for name, inner in value.items():
            if takers := [each[name] for each in fields if name in each]:
                yield from _unknown_fields(inner, takers, root, (*path, name))
            else:
                yield (*path, name), sorted({f"'{known}'" for each in fields for known in each})
