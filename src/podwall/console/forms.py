"""A form made from a JSON Schema. `form_values` reads one that has been filled in.

What the form shows is what the stage gets. So it sends every value that it shows, defaults too, and
it leaves a field out only where it says so. A part that no control can show exactly is JSON.
"""

import re
from contextlib import suppress
from dataclasses import replace
from typing import Any

from podwall.base import text
from podwall.base.errors import InputError
from podwall.console.form_values import Absence, Field, Kind, texts_of, value_of
from podwall.core.graph import Graph, Node
from podwall.define.compatibility import Schema, options_of
from podwall.define.decimals import may_be_decimal
from podwall.define.form_schema import DECIMAL, NAIVE_TIME

_DEEPEST = 3
_UNKNOWN: Any = object()
_KINDS: dict[str, Kind] = {
    "": "text",
    "binary": "text",
    "date": "date",
    "time": "time",
    "date-time": "moment",
    NAIVE_TIME: "naive",
    DECIMAL: "decimal",
}
_HINTS = {"duration": "Such as P2DT1H30M."}


def form_for(graph: Graph, node: Node, label: str) -> Field:
    spec = graph.contracts.get(node.contract or "")
    return form_of((spec.form or spec.schema) if spec else {}, label)


def form_of(schema: Schema, label: str) -> Field:
    return _field(schema, Field("value", (), label, schema), _UNKNOWN, is_required=True)


def _field(schema: Schema | bool, blank: Field, default: Any, *, is_required: bool) -> Field:
    """`default` is this part of the default of the group around it, which replaces its own."""
    schema = schema if isinstance(schema, dict) else {}
    default = schema.get("default", _UNKNOWN) if default is _UNKNOWN else default
    options = list(options_of(schema, blank.root))
    others = [option for option in options if option.get("type") != "null"]
    only = others[0] if len(others) == 1 else {}
    is_nullable = len(others) < len(options) or (not only.get("type") and default is None)
    absences: tuple[Absence, ...] = ("none",) if is_nullable else ()
    hint = schema.get("description") or _HINTS.get(only.get("format", ""), "")
    blank = replace(blank, hint=hint, options=tuple(others), absences=absences)
    field = _with_control(blank, only, default)
    if default is not _UNKNOWN and (default is not None or is_nullable):
        for candidate in (field, blank):
            if shown := _showing(candidate, default):
                return shown
    if is_required:
        return _with_switch(field, "given")
    return _with_switch(replace(field, absences=(*absences, "default")), "default")


def _with_control(field: Field, only: Schema, default: Any) -> Field:
    kind = only.get("type")
    if not field.options:
        return replace(field, kind="nothing")
    if values := _choices(field.options):
        return replace(field, kind="choice", choices=_labelled(values))
    if only.get("properties") and len(field.path) < _DEEPEST:
        parts = default if isinstance(default, dict) else {}
        if parts.keys() <= only["properties"].keys():
            return replace(field, kind="group", fields=_members(only, field, parts))
    if kind == "string":
        return replace(field, kind=_KINDS.get(only.get("format", ""), "word"))
    if may_be_decimal(field.options):
        return replace(field, kind="either")
    if kind == "array" and only.get("items") == {"type": "string"}:
        return replace(field, kind="lines")
    if kind in ("integer", "number"):
        return replace(field, kind=kind, least=only.get("minimum"), most=only.get("maximum"))
    return field


def _showing(field: Field, default: Any) -> Field | None:
    """The field with its default filled in, unless it would then stand for another value."""
    field = _with_switch(replace(field, has_default=True), "given", is_blank=default == "")
    if field.kind == "group":  # whose members have their own
        return _with_switch(field, "none" if default is None else "given")
    field = replace(field, initial=texts_of(field, default))
    with suppress(InputError):
        back = value_of(field, {})
        is_same = back == default or (field.kind == "decimal" and back == str(default))
        if is_same and all(text.safe(one) == one for one in field.initial.values()):
            return field
    return None


def _with_switch(field: Field, initial: str, *, is_blank: bool = False) -> Field:
    """An empty control can say only one thing. Where there are more to say, a choice says which."""
    meanings = len(field.absences) + (field.kind in ("group", "lines") or is_blank)
    if meanings < 2:
        return field
    return replace(field, has_switch=True, initial={field.switch: initial})


def _members(schema: Schema, group: Field, defaults: dict[str, Any]) -> tuple[Field, ...]:
    members = []
    for index, (key, member) in enumerate(schema["properties"].items()):
        label = re.sub(r"_|(?<=[a-z])(?=[A-Z])", " ", key).strip().capitalize()
        own = member.get("title") if isinstance(member, dict) else None
        if own and own.lower() != key.replace("_", " ").strip().lower():  # not pydantic's own
            label = own
        blank = Field(f"{group.name}.{index}", (*group.path, key), label, group.root)
        is_required = key in schema.get("required", ())
        members.append(_field(member, blank, defaults.get(key, _UNKNOWN), is_required=is_required))
    return tuple(members)


def _choices(options: tuple[Schema, ...]) -> list[Any]:
    values: list[Any] = []
    for option in options:
        if option.get("type") == "boolean" and "const" not in option:
            values += [True, False]
        elif "const" in option or "enum" in option:
            values += option.get("enum") or [option["const"]]
        else:
            return []
    return values


def _labelled(values: list[Any]) -> tuple[tuple[str, Any], ...]:
    """Text is in quotes only where two choices would otherwise look alike, or one like nothing."""

    def label(value: object) -> str:
        if isinstance(value, bool):
            return "Yes" if value else "No"
        return " ".join(value.split()) if isinstance(value, str) else text.literal(value)

    labels = list(map(label, values))
    if len({*labels} - {""}) < len(labels):
        labels = list(map(text.literal, values))
    return tuple(zip(labels, values, strict=True))
