"""Between the texts in a form's controls and the value that they stand for.

The value is checked where the command line's is, so a form only has to read it.
"""

import dataclasses
import json
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from datetime import UTC, datetime, tzinfo
from decimal import Decimal
from typing import Any, Literal
from zoneinfo import ZoneInfo

from podwall.base import text
from podwall.base.errors import InputError
from podwall.console.bodies import json_of
from podwall.core.graph import Path
from podwall.define import decimals
from podwall.define.canonical import field_name
from podwall.define.compatibility import Schema, options_of_part
from podwall.define.form_schema import DECIMAL, NAIVE_TIME

Kind = Literal[
    "group", "choice", "text", "word", "lines", "json", "nothing",
    "integer", "number", "decimal", "either", "date", "time", "moment", "naive",
]  # fmt: skip
# A field without a value is null, or is left out, so that the contract gives it its default.
Absence = Literal["none", "default"]
Texts = Mapping[str, str]  # by the name of a control

_LEFT_OUT: Any = object()
_NUMBER = re.compile(r"[+-]?(\d+(\.\d*)?|\.\d+)([eE][+-]?\d{1,3})?", re.ASCII)
_DATE, _TIME = r"\d{4}-\d\d-\d\d", r"\d\d:\d\d(?::\d\d)?"
_MOMENT = re.compile(rf"({_DATE}[T ]{_TIME})(Z|[+-]\d\d:\d\d)?", re.ASCII)
_SPELLINGS = {
    "integer": (_NUMBER, "a number"),
    "number": (_NUMBER, "a number"),
    "decimal": (_NUMBER, "a number"),
    "date": (re.compile(_DATE, re.ASCII), "a date such as 2030-01-31"),
    "time": (re.compile(_TIME, re.ASCII), "a time such as 09:30"),
    "moment": (_MOMENT, "a time such as 2030-01-31T09:30"),
    "naive": (_MOMENT, "a time such as 2030-01-31T09:30"),
}


@dataclasses.dataclass(frozen=True)
class Field:
    name: str  # of its HTML control
    path: Path
    label: str
    root: Schema
    options: tuple[Schema, ...] = ()  # what it may be, other than null
    kind: Kind = "json"
    hint: str = ""
    absences: tuple[Absence, ...] = ()
    has_switch: bool = False  # a choice between its absences and "given"; else empty is absent
    has_default: bool = False
    initial: Texts = dataclasses.field(default_factory=dict)
    choices: tuple[tuple[str, Any], ...] = ()  # each with its label
    fields: tuple["Field", ...] = ()
    least: float | None = None
    most: float | None = None

    @property
    def switch(self) -> str:
        return f"{self.name}:switch"

    @property
    def zone(self) -> str:
        return f"{self.name}:zone"

    @property
    def if_empty(self) -> Absence | None:
        return self.absences[0] if self.absences and not self.has_switch else None

    @property
    def needs_entry(self) -> bool:
        may_be_empty = self.kind == "text" and (self.has_default or self.has_switch)
        return not (self.if_empty or may_be_empty or self.kind in ("lines", "group", "nothing"))

    def text(self, posted: Texts, name: str) -> str:
        return posted.get(name, self.initial.get(name, ""))


def value_of(field: Field, posted: Texts) -> Any:
    """A control that was not posted counts as it was drawn."""
    typed = field.text(posted, field.name)
    if absence := _absence_of(field, posted):
        return None if absence == "none" else _LEFT_OUT
    if field.needs_entry and not typed.strip():
        raise InputError(f"Fill in {field_name(field.path)}.")
    if field.kind == "text":
        return typed
    typed = typed.strip()
    if (spelling := _SPELLINGS.get(field.kind)) and not spelling[0].fullmatch(typed):
        raise InputError(f"Type {spelling[1]} for {field_name(field.path)}, not {typed!r:.40}.")
    match field.kind:
        case "group":
            members = {member.path[-1]: value_of(member, posted) for member in field.fields}
            return {key: value for key, value in members.items() if value is not _LEFT_OUT}
        case "choice":
            values = {str(index): value for index, (_, value) in enumerate(field.choices)}
            if typed not in values:
                raise InputError(f"Pick one of the choices for {field_name(field.path)}.")
            return values[typed]
        case "lines":
            return [line.strip() for line in typed.split("\n") if line.strip()]
        case "integer" | "number":  # a browser sends spellings that JSON lacks, such as .5 and 007
            exact = Decimal(typed)
            is_whole = exact == exact.to_integral_value() and exact.adjusted() < 100
            return int(exact) if is_whole and field.kind == "integer" else float(typed)
        case "either":  # text, unless it reads the same as a number
            with suppress(ValueError):
                if _NUMBER.fullmatch(typed) and json.dumps(number := json.loads(typed)) == typed:
                    return number if decimals.fits_float(typed) else typed
        case "moment":
            return _moment(field, typed, field.text(posted, field.zone).strip())
        case "json":
            json_of(typed, f"The text for {field_name(field.path)}")
            data = json.loads(typed, parse_float=_Digits)
            return _as_typed(data, field.options, field.root, field.path)
    return typed


def texts_of(field: Field, value: Any) -> dict[str, str]:
    """What the controls hold to stand for a value, as nearly as they can."""
    texts = {field.switch: "none" if value is None else "given"} if field.has_switch else {}
    if field.kind == "group":
        for member in field.fields:
            if isinstance(value, dict) and member.path[-1] in value:
                texts |= texts_of(member, value[member.path[-1]])
        return texts
    written = value if isinstance(value, str) and field.kind != "json" else text.literal(value)
    if value is None and "none" in field.absences:
        written = ""
    elif field.kind == "choice":
        choices = [text.literal(one) for _, one in field.choices]  # since True == 1
        written = str(choices.index(text.literal(value))) if text.literal(value) in choices else ""
    elif field.kind == "lines" and isinstance(value, list):
        written = "\n".join(map(str, value))
    elif field.kind == "moment" and (parts := _MOMENT.fullmatch(written)):
        written, texts[field.zone] = parts[1], (parts[2] or "").replace("Z", "UTC")
    return texts | {field.name: written}


def typed_in(field: Field, posted: Texts) -> Iterator[tuple[str, str]]:
    """The label and the text of each box that someone has changed."""
    for member in field.fields:
        yield from typed_in(member, posted)
    typed = field.text(posted, field.name)
    if field.kind != "choice" and typed.strip() and typed != field.text({}, field.name):
        yield field.label, typed


def _absence_of(field: Field, posted: Texts) -> Absence | None:
    if not field.has_switch:
        is_empty = field.kind == "nothing" or not field.text(posted, field.name).strip()
        return field.if_empty if is_empty else None
    inside = (typed for name, typed in posted.items() if f"{name}.".startswith(f"{field.name}."))
    if field.switch not in posted and any(inside):  # a script need not know of the switch
        return None
    return next((one for one in field.absences if one == field.text(posted, field.switch)), None)


def _moment(field: Field, typed: str, zone: str) -> str:
    try:
        moment = datetime.fromisoformat(typed)
    except ValueError as error:
        raise InputError(f"{typed!r} is no time, for {field_name(field.path)}: {error}.") from None
    if zone and moment.tzinfo is None:
        moment = moment.replace(tzinfo=_zone(field, zone))
        if moment.utcoffset() != moment.replace(fold=1).utcoffset():
            raise InputError(
                f"The clocks change around {typed} in {zone}. "
                f"For {field_name(field.path)}, give an offset such as +01:00 as the zone."
            )
    return moment.isoformat().replace("+00:00", "Z")


def _zone(field: Field, name: str) -> tzinfo | None:
    try:
        if name[0] in "+-":
            return datetime.strptime(name, "%z").tzinfo
        return UTC if name.upper() in ("UTC", "Z") else ZoneInfo(name)
    except (ValueError, LookupError, OSError):
        raise InputError(
            f"The zone of {field_name(field.path)} is a name such as Europe/Berlin, or an offset "
            f"such as +01:00, not {name!r:.40}."
        ) from None


class _Digits(str):
    """A JSON number with a fraction or an exponent, as it was written."""


def _as_typed(data: Any, options: Sequence[Schema], root: Schema, path: Path) -> Any:
    """The rules of the other controls, for JSON: a Decimal keeps its digits, and no Unix times."""

    def part(key: str | int) -> Any:
        return _as_typed(data[key], options_of_part(options, key, root), root, (*path, key))

    if isinstance(data, dict):
        return {key: part(key) for key in data}
    if isinstance(data, list):
        return [part(index) for index in range(len(data))]
    formats = {option.get("format") for option in options if option.get("type") != "null"}
    if isinstance(data, _Digits):
        return str(data) if formats == {DECIMAL} else decimals.loads(data)
    is_time = formats and formats <= {"date", "date-time", NAIVE_TIME}
    if is_time and isinstance(data, str) and _NUMBER.fullmatch(data):
        raise InputError(
            f"Type a date such as 2030-01-31 for {field_name(path)}, not {data!r:.40}."
        )
    return data
