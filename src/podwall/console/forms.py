"""A form made from a JSON Schema, and the value that a filled form stands for.

A part of the schema that no control fits is typed as JSON. The value is checked where the command
line's is, so the form only has to read it.
"""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, Literal

from podwall.base.errors import InputError
from podwall.console.bodies import json_of
from podwall.core.graph import Path
from podwall.define.canonical import field_name
from podwall.define.compatibility import Schema, options_of
from podwall.define.decimals import fits_float, may_be_decimal

_DEEPEST = 3
_BLANK: Any = object()
_NUMBER = re.compile(r"[+-]?(\d+(\.\d*)?|\.\d+)([eE][+-]?\d+)?", re.ASCII)
_FORMATS = {"date-time": "Such as 2030-01-31T09:30:00Z.", "date": "Such as 2030-01-31."}


@dataclass(frozen=True)
class Field:
    name: str  # of its HTML control
    path: Path
    label: str
    kind: Literal["group", "choice", "text", "integer", "number", "either", "lines", "json"]
    hint: str = ""
    required: bool = True  # its key must be there, if only with null
    nullable: bool = False
    initial: str = ""
    choices: tuple[tuple[str, Any], ...] = ()  # each with its label
    fields: tuple["Field", ...] = ()
    least: float | None = None
    most: float | None = None
    is_prose: bool = True  # if not, as for a date, surrounding spaces are stripped

    @property
    def needs_entry(self) -> bool:
        return self.required and not self.nullable and self.kind != "lines"


def form_of(schema: Schema, label: str) -> Field:
    return _field(schema, schema, Field("value", (), label, "json"))


def _field(schema: Schema | bool, root: Schema, field: Field) -> Field:
    schema = schema if isinstance(schema, dict) else {}
    options = list(options_of(schema, root))
    others = [option for option in options if option.get("type") != "null"]
    only = others[0] if len(others) == 1 else {}
    hint = schema.get("description") or _FORMATS.get(only.get("format", ""), "")
    field = replace(field, hint=hint, nullable=len(others) < len(options))
    default, kind = schema.get("default"), only.get("type")
    if values := _choices(others):
        chosen = "" if default is None or default not in values else str(values.index(default))
        labelled = tuple((_label_of(value), value) for value in values)
        return replace(field, kind="choice", choices=labelled, initial=chosen)
    if only.get("properties") and len(field.path) < _DEEPEST and default is None:
        return replace(field, kind="group", fields=_members(only, root, field))
    if kind == "string":
        return replace(field, kind="text", initial=default or "", is_prose="format" not in only)
    if may_be_decimal(others):
        return replace(field, kind="either", initial="" if default is None else str(default))
    if kind == "array" and only.get("items") == {"type": "string"}:
        return replace(field, kind="lines", initial="\n".join(default or ()))
    field = replace(field, initial="" if default is None else json.dumps(default))
    if kind in ("integer", "number"):
        return replace(field, kind=kind, least=only.get("minimum"), most=only.get("maximum"))
    return field


def _members(schema: Schema, root: Schema, group: Field) -> tuple[Field, ...]:
    members = []
    for index, (key, member) in enumerate(schema["properties"].items()):
        label = re.sub(r"_|(?<=[a-z])(?=[A-Z])", " ", key).strip().capitalize()
        own = member.get("title") if isinstance(member, dict) else None
        if own and own.lower() != key.replace("_", " ").strip().lower():  # not pydantic's own
            label = own
        blank = Field(f"{group.name}.{index}", (*group.path, key), label, "json")
        members.append(
            _field(member, root, replace(blank, required=key in schema.get("required", ())))
        )
    return tuple(members)


def _choices(options: list[Schema]) -> list[Any]:
    values: list[Any] = []
    for option in options:
        if option.get("type") == "boolean" and "const" not in option:
            values += [True, False]
        elif "const" in option or "enum" in option:
            values += option.get("enum") or [option["const"]]
        else:
            return []
    return values


def _label_of(value: object) -> str:
    if isinstance(value, bool):
        return "Yes" if value else "No"
    return value if isinstance(value, str) else json.dumps(value)


def value_of(field: Field, posted: Mapping[str, str]) -> Any:
    if _is_untouched(field, posted):
        if not field.required:
            return None if field.nullable and field.initial else _BLANK
        if field.nullable:
            return None
        if field.kind not in ("lines", "group"):
            raise InputError(f"Fill in {field_name(field.path)}.")
    typed = posted.get(field.name, "")
    match field.kind:
        case "group":
            members = {member.path[-1]: value_of(member, posted) for member in field.fields}
            return {key: value for key, value in members.items() if value is not _BLANK}
        case "choice":
            values = {str(index): value for index, (_, value) in enumerate(field.choices)}
            if typed not in values:
                raise InputError(f"Pick one of the choices for {field_name(field.path)}.")
            return values[typed]
        case "text":
            return typed if field.is_prose else typed.strip()
        case "either":  # a decimal: sent as a number if a float holds it, else as text
            text = typed.strip()
            return _number(field, text) if _NUMBER.fullmatch(text) and fits_float(text) else text
        case "lines":
            return [line.strip() for line in typed.split("\n") if line.strip()]
        case "integer" | "number":
            return _number(field, typed)
    return json_of(typed, f"The text for {field_name(field.path)}")


def _is_untouched(field: Field, posted: Mapping[str, str]) -> bool:
    """A group that holds only its own defaults was not filled in. An emptied list is a list."""
    if field.kind == "group":
        return all(_is_as_offered(member, posted) for member in field.fields)
    was_emptied = field.kind in ("lines", "text") and field.initial and not field.nullable
    return not (posted.get(field.name, "").strip() or (was_emptied and field.name in posted))


def _is_as_offered(field: Field, posted: Mapping[str, str]) -> bool:
    typed = posted.get(field.name, field.initial)
    if field.kind != "group" and typed == field.initial:
        return True
    was_cleared = field.nullable and field.initial  # which asks for null
    return _is_untouched(field, posted) and not was_cleared


def _number(field: Field, typed: str) -> float:
    """A browser sends spellings that JSON lacks, such as .5 and 007."""
    for kind in (int, float):
        try:
            return kind(typed)
        except ValueError:
            continue
    raise InputError(f"Type a number for {field_name(field.path)}, not {typed!r:.40}.")
