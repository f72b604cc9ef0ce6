"""The arguments of an agent's own tool: what checks and approvers see is what the tool gets."""

import dataclasses
from collections import deque
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any

from pydantic import AliasChoices, BaseModel, RootModel
from pydantic.fields import FieldInfo
from pydantic_core import PydanticSerializationError, to_jsonable_python

from podwall.base.errors import ContractError, Fatal
from podwall.define import canonical

Arguments = dict[str, Any]  # as JSON

_MASK = b'"**********"'  # all that is kept of a `SecretStr`


def as_json(values: dict[str, Any]) -> Arguments:
    """Raises `ContractError` for arguments that the ledger cannot keep."""
    arguments = {}
    try:
        for name, value in values.items():
            try:
                arguments[name] = _plain(value)
            except PydanticSerializationError:
                arguments[name] = _dump(value)
        canonical.dumps(arguments)
    except (ValueError, RecursionError) as error:
        raise ContractError(f"The arguments cannot be written as JSON: {error}") from None
    return arguments


def as_recorded(values: dict[str, Any], recorded: Arguments, validator: Any) -> dict[str, Any]:
    """Undo what a replay's hooks and default factories, or a failed attempt, have changed.

    Raises `Fatal` if that cannot be done, as when a validator would change a value a second time.
    """

    def read() -> dict[str, Any]:
        again = validator.validate_json(canonical.dumps(recorded))
        return {name: again[name] for name in changed}

    if _is_flat(values) and values == recorded:
        return values
    with suppress(ContractError, KeyError, ValueError):
        # Reading an iterator uses it up, so each value is read twice and none is checked and used.
        readings = (as_json(values), as_json(values))
        changed = {
            name: value
            for name, value in recorded.items()
            if any(name not in one or one[name] != value for one in readings)
        }
        kept = {name: value for name, value in values.items() if name in recorded}
        if not changed:
            return kept
        if _MASK not in canonical.dumps(changed) and as_json(read()) == changed:
            return kept | read()
    raise Fatal("It was not called, since its arguments do not come back from JSON as recorded.")


def misfit(schema: dict[str, Any], arguments: Arguments) -> str | None:
    """Why arguments do not fit a JSON Schema. One that cannot be used is left to its server."""
    from jsonschema import Draft202012Validator, exceptions, validators  # slow to import
    from referencing import Registry

    try:
        kind = validators.validator_for(schema, default=Draft202012Validator)
        # Without a registry of its own, it would fetch what the schema refers to.
        error = exceptions.best_match(kind(schema, registry=Registry()).iter_errors(arguments))
    except Exception:
        return None
    if error is None:
        return None
    place = ".".join(map(str, error.absolute_path)) or "arguments"
    return f"its arguments are not valid. {place}: {error.message:.200}."


def _is_flat(values: dict[str, Any]) -> bool:
    """Whether each is its own JSON, as most tools' arguments are."""
    return set(map(type, values.values())) <= {str, int, bool, type(None)}


def _plain(value: Any) -> Any:
    """Unlike a dump it uses no serializer, since one may mask or exclude what the model has set."""
    if isinstance(value, RootModel):
        return _plain(value.root)
    if isinstance(value, BaseModel) or dataclasses.is_dataclass(value):
        return _fields(value)
    if isinstance(value, Mapping):
        keys = _dump(dict.fromkeys(value))
        return dict(zip(keys, map(_plain, value.values()), strict=True))
    if isinstance(value, set | frozenset):
        return sorted(map(_plain, value), key=canonical.dumps)
    if isinstance(value, list | tuple | deque | Iterator):
        return [_plain(item) for item in value]
    if isinstance(value, bytes):
        with suppress(UnicodeDecodeError):
            return value.decode()
    return to_jsonable_python(value, bytes_mode="base64")


def _fields(value: Any) -> dict[str, Any]:
    """Those of a pydantic model or a dataclass, by the names that the model is offered."""
    fields = getattr(type(value), "__pydantic_fields__", None)
    if fields is None:
        fields = {one.name: FieldInfo() for one in dataclasses.fields(value)}
    extras = getattr(value, "__pydantic_extra__", None) or {}
    if getattr(value, "__pydantic_config__", {}).get("extra") == "allow":  # of a dataclass
        extras = {name: part for name, part in vars(value).items() if name not in fields}
    data: dict[str, Any] = _plain(extras)
    for name, field in fields.items():
        is_set = name in getattr(value, "model_fields_set", fields)
        if field.init_var or (field.exclude and not is_set):
            continue
        alias, part = field.validation_alias, getattr(value, name, None)
        alias = alias.choices[0] if isinstance(alias, AliasChoices) else alias
        key = alias if isinstance(alias, str) else name
        try:
            data[key] = _plain(part)
        except PydanticSerializationError:  # a type that only the field's serializer knows
            dumped, written = _dump(value), field.serialization_alias or name
            is_dumped = isinstance(dumped, dict) and written in dumped
            data[key] = dumped[written] if is_dumped else _dump(part)
    return data


def _dump(value: Any) -> Any:
    return to_jsonable_python(value, bytes_mode="base64", fallback=str)
