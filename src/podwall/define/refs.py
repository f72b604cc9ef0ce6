"""`Ref`, a value to come, and `pick`, a part of one."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from enum import Enum
from types import GenericAlias, NoneType
from typing import TYPE_CHECKING, Any, Generic, NoReturn, TypeVar, get_args, get_origin

from typing_extensions import is_typeddict

from podwall.base.errors import ContractError, DefinitionError
from podwall.core.graph import Path, Source
from podwall.define.annotations import fields_of, is_open, item_of, type_of, union, union_members
from podwall.define.contracts import Contract
from podwall.define.functions import users_line
from podwall.define.naming import describe

T = TypeVar("T")
U = TypeVar("U")
T_co = TypeVar("T_co", covariant=True)

_CONDITION = "branch(test, ref, then=, otherwise=) or switch(key, ref, cases)"
_COMPUTATION = "a stage that takes it as an input"
_MISUSES = {
    ("__bool__",): ("a condition", _CONDITION),
    ("__eq__", "__ne__", "__lt__", "__le__", "__gt__", "__ge__"): ("a comparison", _CONDITION),
    ("__iter__", "__len__", "__contains__"): ("a collection", "each(ref, body)"),
    ("__format__", "__str__"): ("text", _COMPUTATION),
    ("__int__", "__float__", "__index__", "__neg__", "__abs__", "__round__"): (
        "a number",
        _COMPUTATION,
    ),
    tuple(
        f"__{side}{operator}__"
        for operator in ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "and", "or")
        for side in ("", "r")
    ): ("an operand", _COMPUTATION),
}


def _misuse(what: str, use: str, instead: str) -> DefinitionError:
    return DefinitionError(
        f"{users_line()}: {what} is used as {use}, but it has no value yet: the pipeline function "
        f"runs once, at definition. Use {instead}."
    )


def _refuse_use_as_value(cls: type[T]) -> type[T]:
    def refuser(use: str, instead: str) -> Callable[..., NoReturn]:
        def refuse(self: object, *_: object) -> NoReturn:
            raise _misuse(repr(self), use, instead)

        return refuse

    for methods, (use, instead) in _MISUSES.items():
        for method in methods:
            setattr(cls, method, refuser(use, instead))
    return cls


@_refuse_use_as_value
class Ref(Generic[T_co]):
    """A value that a run will have. Pass it to a stage, or to a construct such as `branch`.

    It has no value while the pipeline function runs, so using it in `if`, `for`, arithmetic or an
    f-string raises `DefinitionError`. For a field or an item, use `pick`.
    """

    __slots__ = ("_annotation", "_block", "_may_be_missing", "_producer", "_source")

    def __init__(
        self, source: Source, annotation: Any, producer: str, block: object = None
    ) -> None:
        self._source = source
        self._annotation = annotation
        self._producer = producer  # for messages, such as "stage 'credit_score'"
        self._block = block  # where it was made, and so where it may be used
        self._may_be_missing = False  # true for a picked item, such as a key that a dict may lack

    def __class_getitem__(cls, item: Any) -> GenericAlias:
        # Generic's own has a cache, which gives Ref[A | B] for a later Ref[B | A].
        return GenericAlias(cls, NoneType if item is None else item)

    @staticmethod
    def of(value: T) -> "Ref[T]":
        """The Ref of a constant. `value` is stored in the graph, so it must survive JSON.

        It is evaluated once, at definition: `Ref.of(date.today())` is the same in every run.
        """
        annotation = type_of(value)
        try:
            raw = Contract.of(annotation).seal(value, require=False).raw
        except ContractError as error:
            raise DefinitionError(f"{users_line()}: Ref.of cannot store this: {error}.") from None
        return Ref(Source(literal=raw.decode()), annotation, f"the constant {value!r:.40}")

    def __repr__(self) -> str:
        return f"the Ref[{describe(self._annotation)}] from {self._producer}"

    if not TYPE_CHECKING:  # so that mypy reports these too

        def __getattr__(self, name):
            if name.startswith("_"):
                raise AttributeError(name)
            raise _misuse(repr(self), f"an object (.{name})", f"pick(ref, lambda p: p.{name})")

        def __getitem__(self, key):
            raise _misuse(repr(self), "a collection", f"pick(ref, lambda p: p[{key!r}])")


@_refuse_use_as_value
class Recorder:
    """Stands in for a value in the lambda of `user`, and notes the path taken through it."""

    def __init__(
        self,
        annotation: Any,
        user: str,
        path: Path = (),
        may_be_missing: bool = False,
        is_excluded: bool = False,
    ) -> None:
        self._annotation, self._user = annotation, user
        self._path, self._may_be_missing, self._is_excluded = path, may_be_missing, is_excluded

    def __repr__(self) -> str:
        return f"the argument of {self._user}'s function"

    def __getattr__(self, name: str) -> "Recorder":
        if name.startswith("__"):
            raise AttributeError(name)
        return self[name]

    def __getitem__(self, key: Any) -> "Recorder":
        key = key.value if isinstance(key, Enum) else key
        options = union_members(self._annotation)
        found = [_part_of(option, key, self._user) for option in options]
        may_be_missing = self._may_be_missing or not all(
            _always_has(option, key) for option in options
        )
        is_excluded = self._is_excluded or any(
            field.exclude for option in options if (field := _model_field(option, key))
        )
        kind, path = union([kind for kind, _ in found]), self._path + found[0][1]
        return Recorder(kind, self._user, path, may_be_missing, is_excluded)

    def __call__(self, *_: object, **__: object) -> NoReturn:
        raise _misuse(repr(self), "a function", _COMPUTATION)


def _part_of(annotation: Any, key: Any, user: str = "pick") -> tuple[Any, Path]:
    """The type of a field or an item, and the path to it in the JSON."""
    fields, arguments = fields_of(annotation), get_args(annotation)
    origin = get_origin(annotation) or annotation
    if isinstance(key, str | int) and is_open(annotation):
        return Any, (key,)
    if isinstance(key, int) and -len(fields) <= key < len(fields) and issubclass(origin, tuple):
        key = list(fields)[key]
    if isinstance(key, str) and key in fields:
        if getattr(origin, "__pydantic_root_model__", False):
            return fields[key], ()
        return fields[key], (list(fields).index(key) if issubclass(origin, tuple) else key,)
    if isinstance(key, str | int) and isinstance(origin, type) and not fields:
        if issubclass(origin, Mapping):
            return (arguments[1] if arguments else Any), (str(key),)
        if isinstance(key, int) and origin is tuple and arguments and ... not in arguments:
            if -len(arguments) <= key < len(arguments):
                return arguments[key], (key,)
        elif isinstance(key, int) and (item := item_of(annotation)) is not None:
            return item, (key,)
    known = f" Its fields are {', '.join(fields)}." if fields else ""
    raise DefinitionError(
        f"{users_line()}: {user} finds no stored field {key!r} in {describe(annotation)}.{known}"
    )


def _model_field(annotation: Any, key: Any) -> Any:
    return getattr(get_origin(annotation) or annotation, "model_fields", {}).get(key)


def _always_has(annotation: Any, key: Any) -> bool:
    origin, arguments = get_origin(annotation) or annotation, get_args(annotation)
    if is_typeddict(origin):  # which keys it requires is not known under postponed annotations
        return False
    if field := _model_field(annotation, key):
        return not (field.exclude or getattr(field, "exclude_if", None))
    return bool(fields_of(annotation) or (origin is tuple and arguments and ... not in arguments))


def type_at(annotation: Any, path: Path) -> Any:
    """The type at a path that `pick` has stored. Raises `DefinitionError` if it is gone."""
    for key in path:
        options = union_members(annotation)
        while any(roots := [getattr(o, "__pydantic_root_model__", False) for o in options]):
            unwrapped = zip(options, roots, strict=True)
            options = union_members(
                union([fields_of(o)["root"] if root else o for o, root in unwrapped])
            )
        annotation = union([_part_of(option, key)[0] for option in options])
    return annotation


def pick(ref: Ref[T], field: Callable[[T], U]) -> Ref[U]:
    """The Ref of a field or an item of `ref`, as in `pick(order, lambda o: o.lines[0].price)`.

    `field` runs once, now, on a stand-in that records the path. So it can only use attributes and
    indexes: no properties, calls or arithmetic. An item that turns out to be missing fails the
    stage that takes it.
    """
    ref = as_ref(ref, "pick")
    start: Any = Recorder(ref._annotation, "pick", (), ref._may_be_missing)
    end = field(start)
    if not isinstance(end, Recorder):
        raise DefinitionError(
            f"{users_line()}: pick's function must return one field or item of its argument, "
            f"such as lambda p: p.amount. For anything more, use {_COMPUTATION}."
        )
    source = replace(ref._source, path=ref._source.path + end._path)
    picked: Ref[U] = Ref(source, end._annotation, ref._producer, ref._block)
    picked._may_be_missing = end._may_be_missing
    return picked


def inherit_missing(ref: Ref[T], *given: Ref[Any]) -> Ref[T]:
    """Mark `ref` as possibly missing if any of `given` is, since it may pass one on unread."""
    ref._may_be_missing = any(one._may_be_missing for one in given)
    return ref


def as_ref(given: object, consumer: str) -> Ref[Any]:
    if not isinstance(given, Ref):
        raise DefinitionError(
            f"{users_line()}: {consumer} takes a Ref, not {given!r:.60}. "
            "For a constant, use Ref.of(value)."
        )
    return given
