"""Questions about type annotations: what is inside one, and whether one fits another."""

import dataclasses
import types
from collections.abc import Mapping
from enum import Enum, Flag
from typing import Annotated, Any, Literal, TypeVar, Union, get_args, get_origin, get_type_hints

from pydantic import BaseModel
from typing_extensions import is_protocol, is_typeddict

NoneType = type(None)


def bare(annotation: Any) -> Any:
    """The type itself, without `Annotated`, an alias or a `NewType` around it."""
    while True:
        if annotation is None:
            return NoneType
        if get_origin(annotation) is Annotated:
            annotation = get_args(annotation)[0]
        elif type(annotation).__name__ == "TypeAliasType":  # typing's, or its backport
            annotation = annotation.__value__
        elif hasattr(annotation, "__supertype__"):
            annotation = annotation.__supertype__
        else:
            return annotation


def union_members(annotation: Any) -> tuple[Any, ...]:
    """The bare members of a union, or else the one bare type."""
    annotation = bare(annotation)
    if get_origin(annotation) in (Union, types.UnionType):
        return tuple(member for arg in get_args(annotation) for member in union_members(arg))
    return (annotation,)


def union(annotations: list[Any]) -> Any:
    return Union[tuple(annotations)] if annotations else Any  # noqa: UP007


def is_open(annotation: Any) -> bool:
    """Whether the annotation allows any value."""
    return annotation is Any or annotation is object or isinstance(annotation, TypeVar)


def fields_of(annotation: Any) -> dict[str, Any]:
    """The annotations of a model's, dataclass's, TypedDict's or NamedTuple's fields."""
    cls = get_origin(annotation) or annotation
    fields = _declared_fields(cls)
    if not fields or cls is annotation:
        return fields
    given = dict(zip(getattr(cls, "__parameters__", ()), get_args(annotation), strict=False))
    return {name: _filled_in(field, given) for name, field in fields.items()}


def _filled_in(field: Any, given: dict[Any, Any]) -> Any:
    if isinstance(field, TypeVar):
        return given.get(field, field)
    if get_origin(field) and (variables := getattr(field, "__parameters__", ())):
        return field[tuple(given.get(variable, variable) for variable in variables)]
    return field


def _declared_fields(cls: Any) -> dict[str, Any]:
    if not isinstance(cls, type):
        return {}
    if issubclass(cls, BaseModel):
        return {name: field.annotation for name, field in cls.model_fields.items()}
    if dataclasses.is_dataclass(cls):
        hints = get_type_hints(cls, localns={cls.__name__: cls})
        return {field.name: hints[field.name] for field in dataclasses.fields(cls)}
    if is_typeddict(cls) or hasattr(cls, "_fields"):
        return get_type_hints(cls, localns={cls.__name__: cls})
    return {}


def item_of(annotation: Any) -> Any | None:
    """The type of the items of a list, set or tuple, or None for any other type."""
    annotation = bare(annotation)
    if is_open(annotation):
        return Any
    origin = get_origin(annotation) or annotation
    listlike = isinstance(origin, type) and hasattr(origin, "__iter__") and not fields_of(origin)
    if not listlike or issubclass(origin, str | bytes | Mapping):
        return None
    return union([arg for arg in get_args(annotation) if arg is not ...])


def type_of(value: object) -> Any:
    """The annotation that a constant would be given."""
    if type(value) in (list, set, frozenset):
        return types.GenericAlias(type(value), _union_of(value))
    if type(value) is tuple:
        return types.GenericAlias(tuple, tuple(map(type_of, value)))
    if type(value) is dict:
        return types.GenericAlias(dict, (_union_of(value), _union_of(value.values())))
    return type(value)


def _union_of(values: Any) -> Any:
    return union([type_of(value) for value in values])


def fits(given: Any, wanted: Any, _assumed: frozenset[tuple[int, int]] = frozenset()) -> bool:
    """Whether every value of `given` is also a value of `wanted`.

    `list[bool]` fits `list[int]`, though mypy would refuse that, because each reader gets a copy.
    `_assumed` holds the pairs that are being compared already.
    """
    pair = (id(given), id(wanted))
    if pair in _assumed:  # a recursive alias has led back to this pair
        return True
    return all(
        any(_member_fits(one, other, _assumed | {pair}) for other in union_members(wanted))
        for member in union_members(given)
        for one in _split_into_literals(member)
    )


def _split_into_literals(member: Any) -> list[Any]:
    """One `Literal` per value, since each value may fit a different member of a union."""
    if get_origin(member) is Literal:
        return [Literal[value] for value in get_args(member)]
    if member is bool:
        return [Literal[True], Literal[False]]
    if isinstance(member, type) and issubclass(member, Enum) and not issubclass(member, Flag):
        return [Literal[value] for value in member] or [member]
    return [member]


def _member_fits(given: Any, wanted: Any, assumed: frozenset[tuple[int, int]]) -> bool:
    if given == wanted or is_open(given) or is_open(wanted):
        return True
    if get_origin(given) is Literal:
        [value] = get_args(given)
        if get_origin(wanted) is Literal:
            return value in get_args(wanted)
        given = type(value)
    ours, theirs = get_origin(given) or given, get_origin(wanted) or wanted
    if not isinstance(ours, type) or not isinstance(theirs, type):
        return get_origin(wanted) is not Literal
    if is_typeddict(theirs):
        have = fields_of(ours) if is_typeddict(ours) else {}
        return all(
            name in have and fits(have[name], field, assumed)
            for name, field in fields_of(theirs).items()
            if name in have or name in theirs.__required_keys__  # type: ignore[attr-defined]
        )
    if is_protocol(theirs):  # accept it: only mypy can check a protocol's structure
        return True
    if issubclass(ours, theirs):
        return _arguments_fit(given, wanted, assumed)
    if issubclass(ours, BaseModel) and issubclass(theirs, BaseModel):
        return _generic_models_fit(ours, theirs, assumed)
    return ours is int and theirs is float


def _generic_models_fit(
    given: type[BaseModel], wanted: type[BaseModel], assumed: frozenset[tuple[int, int]]
) -> bool:
    """Pydantic makes `Page[int]` a class of its own, with no arguments that `typing` can see."""
    ours, theirs = given.__pydantic_generic_metadata__, wanted.__pydantic_generic_metadata__
    if ours["origin"] is None or ours["origin"] is not theirs["origin"]:
        return False
    pairs = zip(ours["args"], theirs["args"], strict=True)
    return all(fits(one, other, assumed) for one, other in pairs)


def _arguments_fit(given: Any, wanted: Any, assumed: frozenset[tuple[int, int]]) -> bool:
    ours, theirs = get_args(given), get_args(wanted)
    if not ours or not theirs:
        return True
    if get_origin(given) is tuple and (get_origin(wanted) is not tuple or ... in theirs):
        return fits(item_of(given), theirs[0], assumed)
    return (
        len(ours) == len(theirs)
        and ... not in ours
        and all(fits(one, other, assumed) for one, other in zip(ours, theirs, strict=True))
    )
