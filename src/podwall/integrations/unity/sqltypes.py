"""A function's SQL types: their values in Python, and whether an annotation suits them."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from datetime import UTC, date, datetime
from decimal import ROUND_HALF_UP, Context, Decimal
from enum import Enum
from typing import Annotated, Any, Literal, get_args, get_origin

from pydantic import AfterValidator, AwareDatetime, BeforeValidator, Field, NaiveDatetime
from sqlglot import exp
from sqlglot.errors import SqlglotError
from typing_extensions import TypedDict

from podwall.base.errors import ContractError
from podwall.define.annotations import NoneType, fields_of, is_open, item_of, union_members
from podwall.define.naming import describe

DIALECT = "databricks"

_BITS = {"TINYINT": 8, "SMALLINT": 16, "INT": 32, "BIGINT": 64}
_TEXTS = ("TEXT", "VARCHAR", "CHAR")
# Engines write an offset as +00, which pydantic does not read.
_ISO = BeforeValidator(lambda at: datetime.fromisoformat(at) if isinstance(at, str) else at)
_MOMENT = Annotated[AwareDatetime, _ISO, AfterValidator(lambda at: at.astimezone(UTC))]
_SCALARS: dict[str, tuple[type, Any]] = {
    "BOOLEAN": (bool, bool),
    "FLOAT": (float, float),
    "DOUBLE": (float, float),
    "DATE": (date, date),
    "TIMESTAMP": (datetime, _MOMENT),
    "TIMESTAMPTZ": (datetime, _MOMENT),
    "TIMESTAMPLTZ": (datetime, _MOMENT),
    "TIMESTAMPNTZ": (datetime, Annotated[NaiveDatetime, _ISO]),
}
_NUMBERS = (int, float, Decimal)


@dataclass(frozen=True)
class SqlType:
    parsed: exp.DataType
    kind: type  # of its values in Python
    annotation: Any  # which checks and converts one, and takes NULL
    item: "SqlType | None" = None  # of an ARRAY or a MAP
    fields: "dict[str, SqlType]" = field(default_factory=dict)  # of a STRUCT

    @property
    def text(self) -> str:
        return self.parsed.sql(DIALECT)


def sql_type(text: str) -> SqlType:
    try:
        return _of(exp.DataType.build(text, dialect=DIALECT))
    except (SqlglotError, ValueError, RecursionError):
        raise ContractError(f"its type {text!r:.80} cannot be read") from None


def record_of(fields: Mapping[str, SqlType]) -> Any:
    annotations = {name: one.annotation for name, one in fields.items()}
    record = TypedDict("Record", annotations, total=False)  # type: ignore[misc]
    record.__pydantic_config__ = {"extra": "forbid"}  # type: ignore[attr-defined]
    return record


def _of(parsed: exp.DataType) -> SqlType:
    name, inner = getattr(parsed.this, "name", ""), parsed.expressions
    kind: type
    annotation: Any
    item, fields = None, {}
    if name in _SCALARS:
        kind, annotation = _SCALARS[name]
    elif name in _TEXTS:
        kind = annotation = str
    elif name in _BITS:
        half = 1 << (_BITS[name] - 1)
        kind, annotation = int, Annotated[int, Field(ge=-half, lt=half)]
    elif name == "DECIMAL":
        kind, annotation = Decimal, _decimal(*(int(size.name) for size in inner))
    elif name == "ARRAY" and inner:
        item = _of(inner[0])
        kind, annotation = list, list[item.annotation]  # type: ignore[name-defined]
    elif name == "MAP" and len(inner) == 2 and inner[0].this.name in _TEXTS:
        item = _of(inner[1])
        kind, annotation = dict, dict[str, item.annotation]  # type: ignore[name-defined]
    elif name == "STRUCT" and inner:
        fields = {column.name: _of(column.args["kind"]) for column in inner}
        kind, annotation = dict, record_of(fields)
    else:
        raise ContractError(f"the type {parsed.sql(DIALECT)} is not supported")
    return SqlType(parsed, kind, annotation | None, item, fields)


def _decimal(precision: int = 10, scale: int = 0) -> Any:
    def cast(number: Decimal) -> Decimal:
        try:
            return number.quantize(Decimal(1).scaleb(-scale), ROUND_HALF_UP, Context(precision))
        except ArithmeticError:
            raise ValueError(f"too large for DECIMAL({precision}, {scale})") from None

    return Annotated[Decimal, AfterValidator(cast)]


def fields_on_the_wire(annotation: Any, *, sending: bool) -> dict[str, tuple[Any, bool]]:
    """Each field's annotation and whether it is required, by the name that the other side uses."""
    declared = getattr(annotation, "__pydantic_fields__", {})
    found = {}
    for name, inner in fields_of(annotation).items():
        if info := declared.get(name):
            alias = info.serialization_alias if sending else info.validation_alias
            found[alias if isinstance(alias, str) else name] = inner, info.is_required()
        else:
            required = getattr(annotation, "__required_keys__", None)
            found[name] = inner, name in required if required else not hasattr(annotation, name)
    return found


def mismatches(annotation: Any, sql: SqlType, place: str, *, sending: bool) -> Iterator[str]:
    """Why its values cannot all be sent as `sql`, or why none of `sql` can be read as it."""
    options = [member for member in union_members(annotation) if member is not NoneType]
    per_option = [list(_mismatches_of(option, sql, place, sending)) for option in options]
    if sending or all(per_option):
        yield from next(filter(None, per_option), [])


def _mismatches_of(member: Any, sql: SqlType, place: str, sending: bool) -> Iterator[str]:
    if is_open(member):
        return
    origin, arguments = get_origin(member) or member, get_args(member)
    ours = fields_on_the_wire(member, sending=sending)
    if list(ours) == ["root"] and getattr(member, "__pydantic_root_model__", False):
        yield from mismatches(ours["root"][0], sql, place, sending=sending)
    elif sql.kind is list and sql.item and (item := item_of(member)) is not None:
        yield from mismatches(item, sql.item, f"{place}[]", sending=sending)
    elif sql.kind is dict and ours:
        for name, (inner, required) in ours.items():
            if theirs := sql.item or sql.fields.get(name):
                yield from mismatches(inner, theirs, f"{place}.{name}", sending=sending)
            elif sending or required:
                yield f"{place} has no field '{name}' in the catalog"
    elif sql.kind is dict and isinstance(origin, type) and issubclass(origin, Mapping):
        for name, theirs in ({"*": sql.item} if sql.item else sql.fields).items():
            if not sending or sql.item:  # which keys a dict has shows only at the call
                value = arguments[1] if len(arguments) == 2 else Any
                yield from mismatches(value, theirs, f"{place}.{name}", sending=sending)
    elif not all(_suits(kind, sql.kind, sending) for kind in _kinds_of(member)):
        yield f"{place} is {sql.text} in the catalog and {describe(member)} here"


def _kinds_of(member: Any) -> list[Any]:
    if get_origin(member) is Literal:
        values = [value for value in get_args(member) if value is not None]
    elif isinstance(member, type) and issubclass(member, Enum):
        values = list(member)
    else:
        return [datetime if member in (AwareDatetime, NaiveDatetime) else member]
    return [type(value.value if isinstance(value, Enum) else value) for value in values]


def _suits(ours: Any, theirs: type, sending: bool) -> bool:
    if ours in _NUMBERS and theirs in _NUMBERS:  # only a fraction cannot become an integer
        source, target = (ours, theirs) if sending else (theirs, ours)
        return source is int or target is not int
    if theirs is str:  # such as a UUID, a URL or a date: what JSON spells as text
        is_plain = ours not in (bool, *_NUMBERS) and not fields_of(ours)
        return is_plain and item_of(ours) is None and (get_origin(ours) or ours) is not dict
    return ours is theirs
