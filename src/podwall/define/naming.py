"""The names and versions of contracts, and the upgrade of data that an older version wrote."""

import inspect
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Literal, TypeVar, get_args, get_origin

from pydantic import TypeAdapter, ValidationError
from pydantic_core import to_json, to_jsonable_python

from podwall.base.errors import ContractError, DefinitionError
from podwall.define.annotations import NoneType, bare, fields_of, item_of, union_members
from podwall.define.policies import check_name
from podwall.define.usercode import is_from_signal, shown
from podwall.define.validation import Codec, contract_error

C = TypeVar("C", bound=type)


@dataclass(frozen=True)
class Identity:
    """The name and version of a contract, and how to upgrade its older data."""

    name: str
    version: int = 1
    upgrade: Callable[..., Any] | None = None

    def __str__(self) -> str:
        return f"{self.name}@v{self.version}"


def contract(
    name: str, *, version: int = 1, upgrade: Callable[..., Any] | None = None
) -> Callable[[C], C]:
    """A class decorator that gives a type the name and version under which its values are stored.

    A type without it is version 1 under its class name. A subclass does not inherit it.

    Args:
        name: The contract's name. Events are routed by it.
        version: Default: 1. Raise it for a change that stored values would not fit, which `podwall
            check` finds.
        upgrade: `upgrade(data)` or `upgrade(data, version)` gets the JSON data that any older
            version stored, and returns data or an instance of this version. Default: none, so that
            older values cannot be read.
    """
    check_name(name, "A contract")
    if not isinstance(version, int) or version < 1:
        raise DefinitionError(f"Contract '{name}' needs a version of 1 or more, not {version!r}.")
    if upgrade is not None and not callable(upgrade):
        raise DefinitionError(f"Contract '{name}': upgrade= takes a function, not {upgrade!r:.60}.")

    def label(cls: C) -> C:
        cls.__podwall_contract__ = Identity(name, version, upgrade)  # type: ignore[attr-defined]
        return cls

    return label


def identity_of(cls: Any) -> Identity | None:
    """A class's name and version, or None for a type with no fields or `@contract`, like `int`."""
    cls = get_origin(cls) or cls
    if not isinstance(cls, type):
        return None
    own: Identity | None = vars(cls).get("__podwall_contract__")  # a subclass is another contract
    return own or (Identity(cls.__name__) if fields_of(cls) else None)


def describe(annotation: Any, *, versions: bool = False, _depth: int = 0) -> str:
    """An annotation as text, such as "list[Order]", or with `versions` "list[Order@v2]"."""

    def inner(argument: Any) -> str:
        deep = argument is ... or _depth > 4
        return "..." if deep else describe(argument, versions=versions, _depth=_depth + 1)

    options = union_members(annotation)
    if len(options) > 1:
        return " | ".join(map(inner, options))
    [annotation] = options
    origin, arguments = get_origin(annotation), get_args(annotation)
    if origin is Literal:
        return f"Literal[{', '.join(map(repr, arguments))}]"
    if origin is not None and arguments:
        return f"{inner(origin)}[{', '.join(map(inner, arguments))}]"
    if identity := identity_of(annotation):
        return str(identity) if versions else identity.name
    return "None" if annotation is NoneType else getattr(annotation, "__name__", str(annotation))


def classes_in(annotation: Any) -> Iterator[tuple[Identity, type]]:
    """Every contract that an annotation reaches, through fields too."""
    seen: list[Any] = []
    pending = [annotation]
    while pending:
        for member in union_members(pending.pop()):
            if member not in seen and get_origin(member) is not Literal:
                seen.append(member)
                pending += [*get_args(member), *fields_of(member).values()]
                if identity := identity_of(member):
                    yield identity, member


def upgraded_json(annotation: Any, data: Any, stored: Mapping[str, int]) -> bytes:
    """`upgraded`, as JSON text. It raises nothing but `ContractError`."""
    try:
        return to_json(upgraded(annotation, data, stored))
    except ContractError:
        raise
    except BaseException as error:  # an upgrade may give what JSON cannot hold
        raise contract_error(error, "the upgrade") from None


def upgraded(annotation: Any, data: Any, stored: Mapping[str, int]) -> Any:
    """Upgrade JSON data to this code's versions. `stored` has the data's versions, if over 1."""
    options = [option for option in union_members(annotation) if option is not NoneType]
    if data is None or not options:
        return data
    for option in options[:-1]:
        try:
            candidate = _upgraded_as(option, data, stored)
            raw = to_json(candidate)
            Codec(TypeAdapter(option)).validator_for(raw).validate_json(raw, by_name=True)
        except (ContractError, ValidationError):
            continue
        return candidate
    return _upgraded_as(options[-1], data, stored)


def _upgraded_as(annotation: Any, data: Any, stored: Mapping[str, int]) -> Any:
    if identity := identity_of(annotation):
        data = _apply(identity, data, stored.get(identity.name, 1))
        # An instance that an upgrade made is of today's versions all the way down.
        is_instance = (get_origin(annotation) or annotation) in type(data).__mro__
        data = to_jsonable_python(data, by_alias=False, round_trip=True)
        if is_instance:
            return data
    fields, arguments = fields_of(annotation), get_args(bare(annotation))
    if list(fields) == ["root"] and getattr(annotation, "__pydantic_root_model__", False):
        return upgraded(fields["root"], data, stored)
    if isinstance(data, dict):
        others = arguments[1] if len(arguments) == 2 and not fields else Any
        return {key: upgraded(fields.get(key, others), item, stored) for key, item in data.items()}
    if isinstance(data, list):
        fixed = get_origin(annotation) is tuple and ... not in arguments
        slots = list(arguments if fixed else fields.values())
        if len(slots) != len(data):
            slots = [item_of(annotation) or Any] * len(data)
        return [upgraded(slot, item, stored) for slot, item in zip(slots, data, strict=True)]
    return data


def _apply(identity: Identity, data: Any, version: int) -> Any:
    if version == identity.version:
        return data
    if version > identity.version or identity.upgrade is None:
        fix = "has no upgrade=" if version < identity.version else "is older"
        raise ContractError(f"it is {identity.name}@v{version}, and this code's {identity} {fix}")
    parameters = inspect.signature(identity.upgrade).parameters.values()
    takes_version = sum(p.kind <= p.VAR_POSITIONAL for p in parameters) > 1
    own = to_jsonable_python(data)  # a copy, since the next member of a union reads `data` again
    try:
        return identity.upgrade(own, version) if takes_version else identity.upgrade(own)
    except BaseException as error:
        if is_from_signal(error):
            raise
        raise ContractError(f"the upgrade to {identity} raised {shown(error)}") from error
