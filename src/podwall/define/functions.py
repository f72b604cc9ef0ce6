"""A user's callable, with the contracts that its annotations give."""

import inspect
import re
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial
from types import SimpleNamespace
from typing import Any, get_type_hints

from podwall.base.errors import ContractError, DefinitionError
from podwall.core.graph import Role
from podwall.define import canonical
from podwall.define.contracts import Contract, Payload
from podwall.define.policies import Breaker, Rate, check_name

_POSITIONAL = (inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD)
_OWN_PACKAGES = (
    "podwall.define",
    "podwall.integrations",
    "podwall.work",
    "podwall.runtime",
    "asyncio",
)


@dataclass(frozen=True)
class Input:
    name: str
    contract: Contract
    default: Any = field(default=inspect.Parameter.empty, compare=False)

    @property
    def required(self) -> bool:
        return self.default is inspect.Parameter.empty


@dataclass(frozen=True, eq=False)
class Callee:
    """One entry of an orchestrator's `uses`."""

    label: str  # of its block in the graph
    wireable: Any
    inputs: tuple[Input, ...]
    output: Contract

    @cached_property
    def versions(self) -> dict[str, int]:
        return {name: n for one in self.inputs for name, n in one.contract.versions.items()}

    def seal(self, values: Sequence[object]) -> Payload:
        """A call's arguments as one list, with the defaults of those that are left out."""
        if not sum(one.required for one in self.inputs) <= len(values) <= len(self.inputs):
            wanted = ", ".join(f"{one.name}: {one.contract.name}" for one in self.inputs)
            raise ContractError(f"it takes ({wanted}), but is given {len(values)} value(s)")
        raws = []
        for index, one in enumerate(self.inputs):
            value = values[index] if index < len(values) else one.default
            try:
                raws.append(one.contract.seal(value, require=False).raw)  # the callee requires
            except ContractError as error:
                raise type(error)(
                    f"'{one.name}' is no valid {one.contract.name}: {error}"
                ) from None
        raw = b"[%b]" % b",".join(raws)
        canonical.check_size(len(raw))
        return Payload.of(raw)


@dataclass(frozen=True)
class Function:
    """What a worker finds under a node's `function`."""

    name: str
    fn: Callable[..., Any]
    inputs: tuple[Input, ...] = field(compare=False)
    output: Contract = field(compare=False)
    compensate: Callable[..., Any] | None = None
    breaker: Breaker | None = None
    rate: Rate | None = None
    concurrency: int | None = None
    # Whether it is an agent with tools whose calls are no steps. A callable, since tools may be
    # added after definition.
    has_tools: Callable[[], bool] = field(default=lambda: False, compare=False)
    callees: tuple[Callee, ...] = field(default=(), compare=False)  # of an orchestrator
    role: Role | None = None  # in an agent loop
    agent: Any = field(default=None, compare=False)  # of an agent loop, for a Sandbox to script


def function_of(fn: Callable[..., Any], name: str | None = None, role: str = "Stage") -> Function:
    name = name_of(fn, name, role)
    who = f"{role} '{name}'"
    if is_generator(fn):
        raise DefinitionError(f"{who} is a generator. Return a list, or use context().progress.")
    parameters, hints = signature_of(fn, who)
    if "return" not in hints:
        raise DefinitionError(f"{who} needs a return annotation: it is the result's contract.")
    try:
        return Function(name, fn, _inputs(parameters, hints), Contract.of(hints["return"]))
    except DefinitionError as error:
        raise DefinitionError(f"{who}: {error}") from None


def inputs_of(fn: Callable[..., Any], who: str) -> tuple[Input, ...]:
    """The inputs of a function that needs no return annotation, such as a prompt function."""
    parameters, hints = signature_of(fn, who)
    try:
        return _inputs(parameters, hints)
    except DefinitionError as error:
        raise DefinitionError(f"{who}: {error}") from None


def _inputs(parameters: list[inspect.Parameter], hints: dict[str, Any]) -> tuple[Input, ...]:
    return tuple(Input(p.name, Contract.of(hints[p.name]), p.default) for p in parameters)


def name_of(fn: Callable[..., Any], name: str | None, role: str) -> str:
    if isinstance(fn, classmethod):
        raise _unbound(f"{role} '{fn.__name__}'", fn, "cls")
    if not callable(fn):
        raise DefinitionError(f"{role} {fn!r:.80} is not a function.")
    while isinstance(fn, partial):
        fn = fn.func
    name = getattr(fn, "__name__", type(fn).__name__) if name is None else name
    if name == "<lambda>":
        raise DefinitionError(
            f"{role} at {users_line()} is a lambda. Workers find code by its name and check it by "
            "its annotations, so write it with def."
        )
    return check_name(name, role)


def signature_of(
    fn: Callable[..., Any], who: str
) -> tuple[list[inspect.Parameter], dict[str, Any]]:
    """The parameters that are inputs, and their annotations and the result's, evaluated."""
    signature = inspect.signature(fn)
    parameters = [p for p in signature.parameters.values() if p.kind in _POSITIONAL]
    for p in signature.parameters.values():
        if p.kind is p.VAR_POSITIONAL or (p.kind is p.KEYWORD_ONLY and p.default is p.empty):
            raise DefinitionError(
                f"{who} has the parameter '{p}'. Inputs are positional and named one by one, and "
                "a keyword-only parameter needs a default."
            )
        if p.kind in _POSITIONAL and p.annotation is p.empty:
            if p is parameters[0] and p.name in ("self", "cls") and inspect.isfunction(fn):
                raise _unbound(who, fn, p.name)
            raise DefinitionError(f"{who} needs an annotation on '{p.name}': it is the contract.")
    return parameters, hints_of(fn, who)


def _unbound(who: str, method: Any, first: str) -> DefinitionError:
    bound = f"{'obj' if first == 'self' else 'Class'}.{method.__name__}"
    decorator = re.match("(?:a )?(stage|pipeline) ", who.lower())
    return DefinitionError(
        f"{who} is a method, and nothing would give it '{first}'. Leave it undecorated, and "
        f"write {f'{decorator[1]}({bound})' if decorator else bound} outside the class."
    )


def hints_of(fn: Callable[..., Any], who: str) -> dict[str, Any]:
    """The annotations that the positional parameters and the result have, evaluated."""
    signature = inspect.signature(fn)
    parameters = [p for p in signature.parameters.values() if p.kind in _POSITIONAL]
    written = {p.name: p.annotation for p in parameters if p.annotation is not p.empty}
    if isinstance(fn, type):
        written["return"] = fn
    elif signature.return_annotation is not signature.empty:
        written["return"] = signature.return_annotation
    try:
        return get_type_hints(
            SimpleNamespace(__annotations__=written),
            getattr(body_of(fn), "__globals__", {}),
            dict(_users_frame().f_locals),
            include_extras=True,
        )
    except NameError as error:
        raise DefinitionError(f"{who} has an annotation that cannot be found: {error}.") from None


def positional_hints(fn: Callable[..., Any]) -> dict[str, Any]:
    """The positional parameters' annotations, with Any where one is missing or unresolvable."""
    try:
        hints = hints_of(fn, "")
    except (DefinitionError, AttributeError, TypeError):
        hints = {}
    parameters = inspect.signature(fn).parameters.values()
    return {p.name: hints.get(p.name, Any) for p in parameters if p.kind in _POSITIONAL}


def body_of(fn: Callable[..., Any]) -> Any:
    """The function that holds the code, behind partials, decorators and `__call__`."""
    while isinstance(fn, partial):
        fn = fn.func
    return inspect.unwrap(fn if inspect.isroutine(fn) else type(fn).__call__)


def is_generator(fn: Callable[..., Any]) -> bool:
    return inspect.isgeneratorfunction(body_of(fn)) or inspect.isasyncgenfunction(body_of(fn))


def is_async(fn: Callable[..., Any]) -> bool:
    while isinstance(fn, partial):
        fn = fn.func
    return inspect.iscoroutinefunction(fn) or inspect.iscoroutinefunction(type(fn).__call__)


def positional_count(fn: Callable[..., Any]) -> tuple[int, int]:
    """The least and the most positional arguments that a callable takes."""
    parameters = inspect.signature(fn).parameters.values()
    named = [p for p in parameters if p.kind in _POSITIONAL]
    unbounded = any(p.kind is p.VAR_POSITIONAL for p in parameters)
    return sum(p.default is p.empty for p in named), sys.maxsize if unbounded else len(named)


def users_line() -> str:
    """The file and line of the user's code that called into podwall, for error messages."""
    frame = _users_frame()
    return f"{frame.f_code.co_filename}:{frame.f_lineno}"


def _users_frame() -> Any:
    frame = sys._getframe(1)
    while frame.f_back and frame.f_globals.get("__name__", "").startswith(_OWN_PACKAGES):
        frame = frame.f_back
    return frame
